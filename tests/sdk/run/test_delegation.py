from contextlib import suppress

import pytest

import fednode
from fednode import Declined, Proposal, Refused
from fednode.admission.policy import DEFAULT_FAN_OUT
from tests.support.peers import BANK, VENDOR
from tests.support.sites import rejected, running_site


@pytest.fixture(params=["open", "connect", "across"])
def parties(request, lineage):
    """The delegator, its run and the delegate. An embedded peer serves no other."""
    site = request.getfixturevalue("embedded" if request.param == "open" else "served")
    delegate = site.vendor if request.param == "across" else site.bank
    return site.bank, site.bank.run(lineage, actor="agent"), delegate


@pytest.mark.parametrize("by", ["reply", "delegation"])
def test_a_reply_becomes_the_delegations_outcome(parties, by):
    bank, run, delegate = parties
    order = run.delegate("screen", to=delegate.partition, scope=["look*"], fields={"payee": "Acme"})
    meanwhile = run.commit("tool", "wait")
    with rejected(bank, "not-found", "has not replied"):
        run.receive(order)
    with delegate.accept(order.ref, actor="screener") as job:
        with job.step("tool", "lookup", job.request.fields) as lookup:
            lookup.output(hits=0)
        reply = job.reply(verdict="clear")
    assert (lookup.node.fields, lookup.node.under) == ({"payee": "Acme"}, order.ref)
    result = run.receive(reply.ref if by == "reply" else order)
    assert (result.fields, result.parents) == ({"verdict": "clear"}, [order.ref, reply.ref])
    assert bank.get(order).outcome == {"ref": result.ref, "status": "ok"}
    assert run.receive(order) == run.receive(reply) == result
    assert run.commit("tool", "next").parents == [result.ref, meanwhile.ref]


def overstep(job):
    job.commit("tool", "outside-the-scope")


def crash(job):
    raise ValueError("a private detail")


@pytest.mark.parametrize(
    ("work", "status", "fields"),
    [
        (lambda job: job.refuse(why="no"), "refused", {"why": "no"}),
        (lambda job: job.fail(why="down"), "failed", {"why": "down"}),
        (overstep, "refused", {}),
        (crash, "failed", {}),
    ],
)
def test_a_delegate_that_declines(parties, work, status, fields):
    bank, run, delegate = parties
    order = run.delegate("screen", to=delegate.partition, scope=["look*"])
    with suppress(Refused, ValueError), delegate.accept(order, actor="screener") as job:
        work(job)
    with pytest.raises(Declined) as raised:
        run.receive(order)
    assert (raised.value.status, raised.value.reply.fields) == (status, fields)
    assert bank.get(order).outcome["status"] == status


def test_only_the_named_delegate_acts_and_only_until_its_reply(parties):
    _, run, delegate = parties
    order = run.delegate("screen", to=delegate.partition, delegate="screener")
    with pytest.raises(Refused, match="Only 'screener'"):
        delegate.accept(order, actor="other").commit("tool", "intrude")
    with delegate.accept(order) as job:
        assert job.reply().actor == "screener"
        with pytest.raises(Refused, match="closed"):
            job.commit("tool", "late")


def test_a_reply_is_received_only_by_the_run_that_asked(parties):
    bank, run, delegate = parties
    order = run.delegate("screen", to=delegate.partition)
    reply = delegate.accept(order, actor="screener").reply()
    with rejected(bank, "invalid-input", "answers a delegation of"):
        bank.run(f"{run.lineage}-other").receive(reply)


def test_a_sha256_peer_works_for_a_sha3_peer(site):
    order = site.vendor.run(f"{VENDOR}/orders").delegate("pay", to=BANK, fields={"n": b"\xff"})
    with site.bank.accept(order.ref, actor="teller") as job:
        step = job.commit("tool", "pay", job.request.fields)
    assert order.ref.startswith(f"{VENDOR}@sha3-512:")
    assert step.ref.startswith(f"{BANK}@sha256:")
    assert (step.parents, step.fields) == ([order.ref], {"n": b"\xff"})
    assert step.envelope.partitions == [BANK, VENDOR]
    assert list(site.bank.query(ancestors_of=step)) == [order]
    assert list(site.bank.query(descendants_of=order)) == [step]


def test_an_embedded_peer_receives_a_reply_until_its_owner_is_down(tmp_path, lineage):
    with running_site(tmp_path, "connect") as site:
        order = site.bank.run(lineage).delegate("screen", to=VENDOR)
        site.vendor.accept(order, actor="screener").reply(verdict="clear")
        shared = site.vendor.commit(Proposal("tool", f"{VENDOR}/r", "a", share_with=[BANK]))
        site.peers.stop(BANK)
        with fednode.open(site.peers[BANK]) as bank:
            assert bank.run(lineage).receive(order).fields == {"verdict": "clear"}
            site.peers.stop(VENDOR, kill=True)
            with rejected(bank, "unreachable", VENDOR) as raised:
                bank.commit(Proposal("tool", lineage, "use", [shared]))
            assert raised.value.retryable


def test_fan_out_is_bounded_for_each_parent(bank, run):
    with run.step("prompt", "plan") as plan:
        pass
    orders = [
        Proposal("delegation", run.lineage, "screen", [plan.ref if n % 2 else plan.outcome])
        for n in range(DEFAULT_FAN_OUT + 1)
    ]
    kinds = [node.kind for node in bank.commit_many(orders)]
    assert kinds == ["delegation"] * DEFAULT_FAN_OUT + ["refusal"]


def test_a_delegate_cannot_shed_its_bound_by_naming_no_parent(bank, run):
    job = bank.accept(run.delegate("screen"), actor="screener")
    with pytest.raises(Refused, match="needs a delegation"):
        job.delegate("onward", parents=[])
