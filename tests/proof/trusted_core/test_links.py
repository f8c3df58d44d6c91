"""An owner with the real keys commits nodes that do not fit their parents."""

import pytest

from fednode.graph.envelope import envelope_of, seal
from fednode.graph.header import Header
from fednode.v1 import node_pb2 as pb
from tests.support.logs import check, codes


def faults(owner, nodes=None, *more):
    owner.anchor()
    report = check(owner.world, owner.section(nodes), *more)
    assert report.verdict == ("invalid" if report.findings else "verified")
    return codes(report.findings)


def test_a_false_envelope_over_disclosed_parents(bank):
    tainted = bank.step("read", labels=["secret"])
    core, body = bank.draft("tool", "send", [tainted], decision=pb.Decision())
    envelope = envelope_of(core, core.SerializeToString(), [tainted])
    envelope.ClearField("labels")
    laundered = bank.append(Header.seal(core, core.SerializeToString(), envelope), body)
    assert faults(bank) == {"envelope"}
    report = check(bank.world, bank.section([laundered]))
    assert report.missing == {tainted.ref}
    assert "cut-edge" in codes(report.not_checked)


def test_a_child_before_its_parent(bank):
    core, body = bank.draft("tool", "plan", lineage="bank.example/other", decision=pb.Decision())
    parent = seal(core, [])
    bank.step("wire", [parent], lineage="bank.example/run")
    bank.append(parent, body)
    assert faults(bank) == {"parent-order"}


@pytest.mark.parametrize(("audience", "found"), [([], {"audience"}), (["bank.example"], set())])
def test_a_foreign_parent_must_have_been_shared(bank, vendor, audience, found):
    bank.step("wire", [vendor.step("advice", audience=audience)])
    assert faults(bank, None, vendor.section(bare=True)) == found


def test_an_outcome_of_a_refusal(bank):
    refusal = bank.step("wire", zone="")
    bank.record("outcome", "wire", [refusal], outcome=pb.Outcome(status="ok", step_kind="tool"))
    assert faults(bank) == {"subject"}


def test_an_outcome_that_misnames_its_step_behind_a_cut_edge(bank):
    step, hidden = bank.step("wire"), bank.step("hidden")
    outcome = bank.outcome(step, hidden, outcome=pb.Outcome(status="ok", step_kind="prompt"))
    assert faults(bank, [step, outcome]) == {"subject"}


def test_two_outcomes_of_one_step(bank):
    step = bank.step("wire")
    outcomes = [bank.outcome(step), bank.outcome(step, status="failed")]
    assert faults(bank) == faults(bank, outcomes) == {"recorded-twice"}


def test_two_approvals_of_one_refusal(bank):
    bank.set_policy('[[rule]]\nname = "ask"\nrequire = "approved"')
    refusal = bank.step("wire")
    bank.approve(refusal)
    assert faults(bank) == set()
    bank.approve(refusal)
    assert faults(bank) == {"recorded-twice"}


def test_only_a_direct_foreign_parent_may_lack_witnesses(world, bank, vendor):
    earlier = vendor.step("lookup")
    advice = vendor.step("advice", [earlier], audience=["bank.example"])
    bank.step("wire", [advice])
    bank.anchor()
    stored = vendor.section([advice], bare=True, cosigners=[])
    report = check(world, bank.section(), stored)
    assert report.verdict == "verified"
    assert "unwitnessed-parent" in codes(report.not_checked)

    def lacking(*sections, **options):
        report = check(world, *sections, **options)
        assert report.verdict == "insufficient"
        return [finding.ref for finding in report.findings if finding.code == "no-quorum"]

    assert lacking(bank.section(), vendor.section(bare=True, cosigners=[])) == [str(earlier.ref)]
    assert lacking(bank.section(), stored, expect=str(advice.ref)) == [str(advice.ref)]
    assert str(advice.ref) in lacking(bank.section(cosigners=[]), stored)
