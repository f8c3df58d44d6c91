from datetime import UTC, datetime, timedelta

import pytest

from tests.support.governed import POLICY, governing, refusal
from tests.support.peers import eventually


@pytest.fixture(params=["open", "connect", "across"])
def parties(request, lineage):
    """The delegator's run, and the delegate's peer."""
    site = request.getfixturevalue("embedded" if request.param == "open" else "served")
    delegate = site.vendor if request.param == "across" else site.bank
    with governing(delegate):
        yield site.bank.run(lineage, actor="agent"), delegate


def test_scope_and_actor(parties):
    run, peer = parties
    job = peer.accept(run.delegate("job", to=peer.partition, scope=["look*"]).ref, actor="first")
    refusal(job.commit, "tool", "pay", actor="early", by="builtin:scope")
    job.commit("tool", "lookup")
    refusal(job.commit, "tool", "lookup", actor="second", by="builtin:delegate")
    named = run.delegate("job", to=peer.partition, delegate="named")
    refusal(peer.accept(named.ref, actor="first").commit, "tool", "a", by="builtin:delegate")


def test_after_the_expiry_a_delegate_can_only_decline(parties):
    run, peer = parties
    order = run.delegate("job", to=peer.partition, expires=timedelta(milliseconds=20))
    eventually(lambda: datetime.now(UTC) > order.time + timedelta(milliseconds=21))
    job = peer.accept(order.ref, actor="late")
    refusal(job.commit, "tool", "lookup", by="builtin:expiry")
    refusal(job.reply, by="builtin:expiry")
    assert job.refuse().record == {"status": "refused"}


def test_delegating_onward_only_narrows(parties):
    run, peer = parties
    order = run.delegate("job", to=peer.partition, scope=["look*"], expires="1h")
    job = peer.accept(order.ref, actor="first")
    refusal(job.delegate, "wider", scope=["*"], by="builtin:narrowing")
    refusal(job.delegate, "longer", expires="2h", by="builtin:narrowing")
    assert job.delegate("same").record == order.record
    inner = peer.accept(job.delegate("less", scope=["lookup"], expires="5m"), actor="second")
    refusal(inner.commit, "tool", "lookout", by="builtin:scope")
    assert inner.commit("tool", "lookup").under == inner.request.ref


def test_a_join_of_delegations_names_its_own(parties):
    run, peer = parties
    orders = [run.delegate(name, to=peer.partition).ref for name in "abc"]
    job, other = (peer.accept(order, actor="worker") for order in orders[:2])
    both = [job.commit("tool", "x"), other.commit("tool", "y")]
    for under in (None, orders[1], orders[2]):
        refusal(job.commit, "tool", "join", parents=both, under=under, by="builtin:authority")
    assert job.commit("tool", "join", parents=both, under=orders[0]).under == orders[0]


def test_the_fan_out_bound_is_in_the_policy_of_its_time(parties):
    run, peer = parties
    order = run.delegate("job", to=peer.partition)
    job = peer.accept(order.ref, actor="agent")
    parents = [job.transition("payments")]
    made = [job.delegate("part", parents=parents) for _ in range(2)]
    refused = refusal(job.delegate, "part", parents=parents, by="builtin:fan-out")
    peer.set_policy(POLICY.replace("fan_out = 2", "fan_out = 3"))
    third = job.delegate("more", parents=parents)
    for node, bound in ((made[1], 2), (refused, 2), (third, 3)):
        assert f"fan_out = {bound}" in peer.get(node.decision["policy"]).fields["source"]
    review = peer.replay(job.lineage)
    assert (review.decisions, review.differing, review.not_rechecked) == (5, [], [])
