import pytest

import fednode
from fednode import Refused
from fednode.admission.policy import OWN_RULE
from tests.support import sites
from tests.support.governed import POLICY, policy, race, refusal  # noqa: F401
from tests.support.peers import BANK, VENDOR
from tests.support.sites import rejected


def test_only_a_gated_transition_changes_a_zone(run):
    run.commit("tool", "start")
    refusal(run.commit, "tool", "jump", zone="payments", by="builtin:zone")
    refusal(run.transition, "vault", by="builtin:gate")
    refused = refusal(run.transition, "payments", actor="intern", by="gate:default->payments")
    assert refused.zone == "default"
    assert run.transition("payments").record == {"source": "default", "destination": "payments"}
    after = run.commit("tool", "after")
    assert after.zone == "payments"
    assert after.envelope.zones == [f"{BANK}:default", f"{BANK}:payments"]


def test_only_a_transition_joins_zones_and_it_passes_each_gate(run):
    both = [run.commit("tool", "start"), run.transition("payments")]
    vault = run.commit("tool", "root", parents=[], zone="vault")
    refusal(run.commit, "tool", "join", parents=both, by="builtin:zone")
    join = {"to": "payments", "source": "default"}
    refusal(run.transition, **join, parents=[*both, vault], by="builtin:gate")
    assert run.transition(**join, parents=both).zone == "payments"


def test_of_32_racing_writers_one_wins(bank, run, lineage):
    prior = run.mutate("raced", -1, prior=bank.state("raced"))
    results = race(32, lambda n: bank.run(f"{lineage}/{n}").mutate("raced", n, prior=prior))
    (winner,) = [one for one in results if isinstance(one, fednode.Node)]
    assert [one.rules for one in results if one != winner] == [["builtin:prior-value"]] * 31
    state = bank.state("raced")
    assert (state.ref, state.value) == (winner.ref, results.index(winner))


def test_a_revoked_policy_authorises_nothing_and_old_mutations_stay(bank, run, policy):  # noqa: F811
    old = run.mutate("kept", 1, prior=bank.state("kept"))
    assert old.record["policy"] == policy.ref
    bank.revoke_policy(policy)
    refusal(run.mutate, "kept", 2, prior=old, by="builtin:policy")
    refusal(run.commit, "tool", "any", by="builtin:policy")
    assert (bank.state("kept").value, bank.get(old).fields) == (1, {"value": 1})
    renewed = bank.set_policy(POLICY)
    refusal(run.mutate, "kept", 3, prior=old, policy=policy, by="builtin:policy")
    assert run.mutate("kept", 4, prior=old).record["policy"] == renewed.ref != policy.ref
    review = bank.replay(run.lineage)
    assert (review.decisions, review.differing, review.not_rechecked) == (5, [], [])


def test_a_decision_cites_the_state_that_it_read(bank, run):
    limit = run.mutate("limit", 50, prior=bank.state("limit"))
    cites = [{"role": "state", "name": "limit", "ref": limit.ref}]
    assert run.commit("tool", "spend", {"amount": 50}).decision["cites"] == cites
    refused = refusal(run.commit, "tool", "spend", {"amount": 51}, by="within-limit")
    assert refused.decision["cites"] == cites
    assert bank.state("never-set") is None


def test_a_label_travels_through_an_outcome_until_it_is_cleared(run):
    with run.step("tool", "read") as read:
        read.label("pii", "secret")
    run.call("tool", "summarise", str)
    refusal(run.commit, "tool", "publish", by="no-pii-out")
    refusal(run.commit, "tool", "shortcut", clears=["pii"], by="clear:pii")
    refusal(run.commit, "tool", "redact", clears=["secret"], by="builtin:clear")
    with run.step("tool", "redact", clears=["pii"]) as clean:
        pass
    assert run.commit("tool", "publish").envelope.labels == [f"{BANK}:secret"]
    refusal(run.commit, "tool", "publish", parents=[clean, read], by="no-pii-out")


@pytest.mark.parametrize("site", ["served"], indirect=True)
def test_labels_cross_a_partition_and_come_back(site, run):
    order = run.delegate("screen", to=VENDOR, labels=["pii"])
    site.vendor.set_policy(POLICY)
    try:
        with site.vendor.accept(order.ref, actor="screener") as job:
            job.commit("tool", "redact", clears=["pii"], labels=["scored"])
            reply = job.reply()
    finally:
        site.vendor.set_policy(sites.POLICY)
    theirs = [f"{BANK}:pii", f"{VENDOR}:from:{BANK}", f"{VENDOR}:scored"]
    assert reply.envelope.labels == theirs
    assert run.receive(order).envelope.labels == [f"{BANK}:from:{VENDOR}", *theirs]
    refusal(run.commit, "tool", "publish", by="no-pii-out")


def test_a_warning_admits_and_is_recorded(run):
    assert run.commit("tool", "risky").decision["warnings"] == ["watched"]
    assert run.commit("tool", "safe").decision["warnings"] == []


def test_a_steps_own_predicate_adds_to_the_policy(run):
    own = {"predicate": "fields.amount > 5"}
    assert run.call("tool", "wire", lambda amount: amount, {"amount": 6}, **own) == 6
    refusal(run.commit, "tool", "wire", {"amount": 5}, **own, by=OWN_RULE)
    refusal(run.commit, "tool", "wire", {"amount": 5000}, **own)


def test_a_draft_lists_the_verdicts_that_would_change_and_stores_nothing(bank, run):
    small, _ = run.commit("tool", "wire", {"amount": 9}), run.commit("tool", "same")
    large = refusal(run.commit, "tool", "wire", {"amount": 5000})
    risky = run.commit("tool", "risky")
    size = bank.status()["size"]
    draft = '[[rule]]\nname = "big"\nwhen = "has(fields.amount)"\nrequire = "fields.amount > 10"'
    review = bank.test_policy(draft, lineage=run.lineage)
    assert [(one.node, one.was, one.now, one.rules) for one in review.differing] == [
        (small, "admitted", "refused", ["big"]),
        (large, "refused", "admitted", []),
        (risky, "warned", "admitted", []),
    ]
    assert (review.decisions, bank.status()["size"]) == (4, size)
    assert bank.test_policy(POLICY, lineage=run.lineage).differing == []


def test_a_misspelt_lineage_does_not_pass_for_a_clean_one(bank, lineage):
    with rejected(bank, "not-found"):
        bank.replay(lineage)
    with rejected(bank, "not-found"):
        bank.test_policy(POLICY, lineage=lineage)


def test_of_racing_workers_one_claims(bank, run):
    queued = run.enqueue("tool", "send", {"to": "audit"})
    results = race(16, lambda n: bank.claim(queued.ref, actor=f"worker-{n}"))
    (claim,) = [one for one in results if not isinstance(one, fednode.FednodeError)]
    assert {one.code for one in results if one is not claim} == {"already-recorded"}
    assert list(bank.query(run.lineage, kind="dispatch")) == [claim.dispatch]
    assert list(bank.query(run.lineage, pending="running")) == [queued]
    with claim as task:
        task.output(sent=task.fields["to"])
    assert claim.outcome.parents == [queued.ref, claim.dispatch.ref]
    assert bank.get(claim.outcome).fields == {"sent": "audit"}
    assert list(bank.query(run.lineage, pending="running")) == []


def test_racing_workers_share_out_a_queue(bank, run):
    queued = [run.enqueue("tool", "send") for _ in range(5)]
    claims = race(8, lambda n: bank.claim_next(run.lineage, actor=f"worker-{n}"))
    assert sorted(one.ref for one in claims if one) == sorted(one.ref for one in queued)
    plain = run.commit("tool", "plain")
    with rejected(bank, "invalid-input", "not queued"):
        bank.claim(plain)
    with pytest.raises(Refused):
        run.enqueue("tool", "wire", {"amount": 5000})
    assert bank.claim_next(run.lineage) is None
