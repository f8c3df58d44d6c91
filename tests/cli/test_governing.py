import re

import pytest

import fednode
from tests.support.governed import NO, POLICY, YES, open_rigged, refusal
from tests.support.peers import BANK, cli, eventually

RUN = f"{BANK}/run"


def wire(peer, lineage=RUN, amount=5000):
    fields = {"amount": amount, "memo": "\x1b[2J"}
    return peer.run(lineage, actor="agent").call("tool", "wire", lambda **_: "TX", fields)


def test_a_mutation_needs_a_policy(bank):
    with fednode.open(bank) as peer:
        refusal(peer.run(RUN).mutate, "limit", 1, by="builtin:policy")
        assert peer.state("limit") is None


def test_approve_then_replay_and_try_a_draft(bank, tmp_path):
    with fednode.open(bank) as peer:
        peer.set_policy(POLICY)
        refused = refusal(wire, peer)
    listed = cli("approve", "-C", bank).out
    assert refused.ref in listed and "amount = 5000" in listed and "\x1b" not in listed
    approval = cli("approve", refused.ref, "--note", "Checked", "--json", "-C", bank).json
    assert (approval["actor"], approval["fields"]) == ("operator", {"note": "Checked"})
    with fednode.open(bank) as peer:
        assert wire(peer) == "TX"
        (retry,) = peer.query(kind="tool")
    because = f"Because   operator of {refused.partition} approved it, after the rule "
    assert because in cli("why", retry.ref, "-C", bank).out
    assert "Of 3 decisions, 0 differ" in cli("replay", "-C", bank).out
    draft = tmp_path / "draft.toml"
    draft.write_text(POLICY.replace("1000", "9000"))
    rows = cli("policy", "test", draft, "--json", "-C", bank).rows
    assert (rows[0]["ref"], rows[0]["was"], rows[0]["now"]) == (refused.ref, "refused", "admitted")


def test_deny_ends_the_wait_and_tells_the_agent(bank):
    with fednode.open(bank) as peer:
        peer.set_policy(POLICY)
        refused = refusal(wire, peer)
    assert refused.ref in cli("deny", "-C", bank).out
    short = refused.header.ref.id.hex()[:8]
    denial = cli("deny", short, "--note", "Who?", "--json", "-C", bank).json
    assert (denial["kind"], denial["parents"]) == ("denial", [refused.ref])
    assert "already denied" in cli("deny", short, "-C", bank, expect=2).err
    with fednode.open(bank) as peer, pytest.raises(fednode.Refused, match=r"by operator: Who\?"):
        wire(peer)


def test_a_remedy_fits_the_rule_that_refused(bank):
    def refused(attempt, *arguments, **options):
        with pytest.raises(fednode.Refused) as raised:
            attempt(*arguments, **options)
        return raised.value

    with fednode.open(bank) as peer:
        peer.set_policy(POLICY)
        run = peer.run(f"{RUN}/remedies", actor="agent")
        no_gate = refused(run.transition, "nowhere")
        assert "add a [[gate]]" in no_gate.remedy and "idempotency key" in no_gate.remedy
        assert "add a [[clear]]" in refused(run.commit, "tool", "wash", clears=["odd"]).remedy
        run.mutate("limit", 1)
        assert "`prior`" in refused(run.mutate, "limit", 2).remedy
        waiting = refusal(wire, peer)
        assert "--actor" in refused(peer.approve, waiting, actor=waiting.actor).remedy
    said = cli("approve", no_gate.refusal.ref, "-C", bank, expect=1).err
    assert "No approval can admit" in said and f"fednode why {no_gate.refusal.ref}" in said


def test_replay_reports_a_faulty_evaluator(bank):
    with open_rigged(bank, YES) as peer:
        peer.set_policy(POLICY)
        wire(peer, f"{RUN}/lenient")
        wire(peer, f"{RUN}/right", 5)
    with open_rigged(bank, NO) as peer, pytest.raises(fednode.Refused):
        peer.run(f"{RUN}/harsh", actor="agent").transition("payments")
    rows = cli("replay", "--json", "-C", bank, expect=1).rows
    assert [(row["lineage"], row["result"]) for row in rows] == [
        (f"{RUN}/lenient", "differs"),
        (f"{RUN}/harsh", "differs"),
    ]
    assert cli("replay", "--lineage", f"{RUN}/rihgt", "-C", bank, expect=None).code > 1


def test_resolve(bank):
    with fednode.open(bank) as peer:
        step = peer.run(RUN).commit("tool", "pay")
    for wrong in (["--ok", "--retry"], ["--ok", "--result", "TX-1"]):
        assert cli("resolve", step.ref, *wrong, "-C", bank, expect=None).code > 1
    cli("resolve", step.ref, "--ok", "--result", '"TX-1"', "-C", bank)
    with fednode.open(bank) as peer:
        assert peer.run(RUN).call("tool", "pay", pytest.fail) == "TX-1"


def test_an_unclaimed_step_is_overdue_and_a_slow_one_is_not(bank):
    with fednode.open(bank) as peer:
        run = peer.run(RUN)
        slow, unclaimed = run.enqueue("tool", "slow"), run.enqueue("tool", "unclaimed")
        peer.claim(slow, actor="worker")
        assert (peer.status()["queued"], peer.status()["overdue"]) == (1, 0)
    config = bank / "fednode.toml"
    others = re.sub(r"(?m)^claim_within.*$", "", config.read_text())
    config.write_text(f"claim_within = 0.1\n{others}")
    with fednode.open(bank) as peer:
        eventually(lambda: peer.status()["overdue"])
    status = cli("status", "--json", "-C", bank).json
    assert (status["overdue"], status["running"]) == (1, 1)
    for flag, step in (("--overdue", unclaimed), ("--running", slow)):
        assert [row["ref"] for row in cli("query", flag, "--json", "-C", bank).rows] == [step.ref]
