"""One case for each check of the verifier that no wider test depends on."""

import pytest

from fednode.errors import InvalidInput
from fednode.graph.envelope import seal
from fednode.graph.header import Header
from fednode.graph.names import delegated_lineage
from fednode.graph.times import SECOND
from fednode.proof.rerun.standing import background_of
from fednode.proof.trusted_core import sections
from fednode.structure.topology.topology import topology_digest
from fednode.v1 import bundle_pb2 as bundle
from fednode.v1 import node_pb2 as pb
from tests.support.logs import RUN, check, codes
from tests.support.trust import NOW

BANK, OTHER = "bank.example", "bank.example/other"
TOPOLOGY = {"nodes": ["wire"], "parentEdges": {}, "terminalNode": "wire"}
OBSERVED = {"observed": True, "labels": ["observed"]}
OWN_RULE = "fednode:predicate"


def audit(owner, nodes=None, *more, asked=None, **options):
    owner.anchor()
    return check(owner.world, owner.section(nodes, **options), *more, **asked or {})


def noted(report, code):
    """The nodes of which the report says that, as a failure or as a gap."""
    said = (*report.findings, *report.not_checked)
    return {ref for one in said if one.code == code for ref in one.refs}


def refs(*nodes):
    return {str(node.ref) for node in nodes}


def invalid(report):
    assert report.verdict == "invalid", report.findings
    return codes(report.findings)


def bind(owner, parents=(), **details):
    fields = {"topology": TOPOLOGY}
    return owner.record("binding", topology_digest(TOPOLOGY), parents, fields=fields, **details)


def recovered(owner, held):
    """The next generation, which has lost all but the first `held` entries."""
    world = owner.world.change(owner.world[BANK].next_generation(), heads=[owner.head()])
    return owner.copy(held, world=world)


def resume(owner, name="generation 2"):
    return owner.record("recovery", name, lineage=f"{BANK}/_recovery")


def test_a_step_that_ignores_its_runs_binding(bank):
    bind(bank)
    bank.step("anything")
    assert invalid(audit(bank)) == {"unbound"}


def test_a_binding_that_is_not_first_in_its_run(bank):
    bank.step("plan")
    bind(bank)
    assert invalid(audit(bank)) == {"unbound"}


def test_a_binding_with_a_parent(bank):
    bind(bank, [bank.step("plan")], lineage=OTHER)
    assert invalid(audit(bank)) == {"unbound"}


@pytest.mark.parametrize("begin", [bind, lambda bank: bank.close()], ids=["bound", "closed"])
def test_an_observed_node_in_a_run_that_takes_none(bank, begin):
    begin(bank)
    bank.record("tool", "wire", **OBSERVED)
    assert invalid(audit(bank)) == {"observed"}


def test_an_observed_step_may_end_after_its_run_and_is_noted(bank):
    seen = bank.record("tool", "wire", **OBSERVED)
    bank.close()
    ended = bank.outcome(seen, **OBSERVED)
    report = audit(bank, lineages=[RUN])
    assert report.verdict != "invalid"
    assert noted(report, "observed") == refs(seen, ended)


def test_a_node_that_no_gate_judges_cannot_change_zone(bank):
    bank.record("tool", "wire", [bank.step("plan")], zone="vault", **OBSERVED)
    assert invalid(audit(bank)) == {"zone"}


def test_an_outcome_between_zones_is_not_blamed_for_a_parent_that_is_absent(bank):
    step, aside = bank.step("wire"), bank.step("read", zone="other")
    between = bank.outcome(step, aside, zone="")
    assert audit(bank, [step, between]).verdict == "verified"
    assert audit(bank, [aside, between]).verdict == "verified"


@pytest.mark.parametrize("dropped", ["depth", "zones", "partitions"])
def test_an_envelope_covers_the_parents_that_are_shown(bank, vendor, dropped):
    advice = vendor.step("advice", audience=[BANK])
    shown, absent = bank.step("read", [advice]), bank.step("plan")
    honest = bank.copy().step("wire", [shown, absent], body=bank.bodies[absent.ref])
    envelope = pb.Envelope()
    envelope.CopyFrom(honest.envelope)
    if dropped == "depth":
        envelope.depth = shown.envelope.depth
    else:
        del getattr(envelope, dropped)[-1]
    wire = bank.append(Header.seal(honest.core, honest.core_bytes, envelope))
    assert invalid(audit(bank, [shown, wire])) == {"envelope"}


def test_a_step_may_diverge_twice_and_still_has_no_outcome(bank):
    wire = bank.step("wire")
    for _ in range(2):
        bank.record("divergence", "wire", [wire])
    report = audit(bank, asked={"expect": str(wire.ref)})
    assert report.verdict != "invalid"
    assert noted(report, "outcome") == refs(wire)


def test_a_parent_in_the_same_partition_gets_no_allowance_for_lacking_witnesses(bank):
    plan = bank.step("plan")
    wire = bank.step("wire", [plan])
    unwitnessed = bank.section([plan], size=1, bare=True, cosigners=[])
    assert noted(audit(bank, [wire], unwitnessed), "no-quorum") == refs(plan)


def test_a_foreign_parent_is_not_looked_for_in_this_log(bank, vendor):
    bank.step("read", [vendor.step("advice", audience=[BANK])])
    bank.anchor()
    report = check(bank.world, bank.section(bank.log[:-1], lineages=[BANK]))
    assert report.verdict != "invalid"


def test_only_the_subject_of_an_outcome_need_be_in_its_run(bank):
    elsewhere, step = bank.step("read", lineage=OTHER), bank.step("wire")
    done = bank.outcome(step, elsewhere)
    report = audit(bank, [step, done], lineages=[RUN])
    assert (noted(report, "missing-parent"), noted(report, "no-such-node")) == (refs(done), set())


def test_a_mutation_that_cites_nothing_still_answers_for_its_prior_value(bank):
    bank.set_policy("")
    bank.mutate("limit", 1)
    bank.marks.clear()
    stale = bank.mutate("limit", 2)
    assert noted(audit(bank), "stale-state") == refs(stale)


def test_a_refused_mutation_may_name_a_stale_prior_value(bank):
    policy = bank.set_policy("")
    bank.mutate("limit", 1)
    change = pb.Mutation(field="limit", policy=policy.ref.id)
    refusal = bank.step("set", kind="mutation", mutation=change, fields={"value": 2})
    assert (refusal.core.kind, audit(bank).verdict) == ("refusal", "verified")


def test_a_rule_that_reads_all_state_needs_the_whole_partition_even_if_there_is_none(bank):
    bank.set_policy("[[rule]]\nname = 'none'\nrequire = 'size(state) == 0'")
    wire = bank.step("wire")
    assert noted(audit(bank, lineages=[RUN]), "state-currency") == refs(wire)


def test_state_may_have_changed_in_what_a_recovery_lost(bank):
    bank.step("lost")
    new = recovered(bank, 0)
    resume(new)
    new.set_policy("")
    change = new.mutate("limit", 1)
    new.anchor()
    report = check(new.world, new.section(new.log[:-1], lineages=[BANK]))
    assert noted(report, "state-currency") == refs(change)


@pytest.mark.parametrize("false_start", ["step", "earlier"])
def test_only_its_own_recovery_says_where_a_log_carried_on(bank, false_start):
    bank.step("lost")
    new = recovered(bank, 0)
    if false_start == "step":
        new.step("generation 2", lineage=OTHER)
    else:
        resume(new, "generation 1")
    wire = new.step("wire")
    resume(new)
    assert refs(wire) <= noted(audit(new), "generation-gap")


def test_a_recovery_is_not_owed_for_a_parent_in_another_run(bank):
    earlier = bank.step("read", lineage=OTHER)
    bank.step("lost")
    new = recovered(bank, 1)
    resume(new)
    wire = new.step("wire", [earlier], lineage=RUN)
    report = audit(new, lineages=[RUN])
    assert (noted(report, "recovered"), noted(report, "generation-gap")) == (refs(wire), set())


def test_an_approval_whose_refusal_is_absent_is_owed(bank):
    policy = bank.set_policy("[[rule]]\nname = 'r'\nrequire = 'approved'")
    refusal = bank.step("wire")
    approval = bank.approve(refusal)
    retry = bank.retry(refusal, approval)
    assert refs(retry) <= noted(audit(bank, [policy, approval, retry]), "citation")


def test_a_fan_out_from_another_run_is_proven_only_by_the_whole_partition(bank):
    plan, here = bank.step("plan", lineage=OTHER), bank.step("plan")
    order = bank.delegate("vendor.example", [plan], lineage=RUN)
    bank.delegate("vendor.example", [here])
    assert noted(audit(bank, lineages=[RUN]), "fan-out") == refs(order)
    bank.anchor()
    report = check(bank.world, bank.section(bank.log[:-1], lineages=[BANK]))
    assert noted(report, "fan-out") == set()


def test_a_parent_that_a_rule_reads_is_owed_only_for_a_whole_run(bank):
    policy = bank.set_policy("[[rule]]\nname = 'r'\nrequire = 'size(parents) < 2'")
    wire = bank.step("wire", [bank.step("plan", lineage=OTHER)], lineage=RUN)
    assert noted(audit(bank, [policy, wire]), "citation") == set()
    assert noted(audit(bank, [policy, wire], lineages=[RUN]), "citation") == refs(wire)


def test_a_steps_own_rule_is_owed_when_its_body_is_withheld(bank):
    wire = bank.step("wire", predicate="cel", fields={OWN_RULE: "true"})
    report = audit(bank, withhold=True)
    assert refs(wire) <= noted(report, "rule-text")


def test_erasing_a_step_does_not_excuse_withholding_its_runs_topology(bank):
    binding = bind(bank)
    core, body = bank.draft("tool", "wire", fields={"amount": 1})
    core.decision.cites.add(role="binding", id=binding.ref.id)
    wire = bank.append(seal(core, []), body)
    erasure = bank.erase(wire, "amount")
    assert noted(audit(bank, withhold=["amount", "topology"]), "rule-text") == refs(wire)
    assert noted(audit(bank, [wire, erasure], withhold=["amount"]), "citation") == refs(wire)


def test_a_parent_from_another_run_owes_its_policy_if_its_fields_are_shown(bank):
    bank.set_policy("[[rule]]\nname = 'r'\nrequire = 'true'")
    earlier = bank.step("read", lineage=OTHER, fields={"amount": 1})
    wire = bank.step("wire", [earlier], lineage=RUN)
    assert noted(audit(bank, [earlier, wire]), "rule-text") == refs(earlier, wire)
    assert noted(audit(bank, [earlier, wire], withhold=True), "rule-text") == refs(wire)


def test_the_background_is_only_what_another_node_rests_on(bank):
    plan = bank.step("plan", lineage=OTHER)
    read = bank.step("read", [plan])
    wire = bank.step("wire", [read], lineage=RUN)
    order = bank.delegate(BANK)
    work = bank.step("look", [bank.step("start", [order], under=order)], under=order)
    shown = {node.ref: node for node in (plan, read, wire, order, work)}
    assert background_of(shown, set()) == {read.ref, order.ref}


def test_a_census_that_is_not_shown_as_a_node_does_not_make_its_run_whole(bank):
    bank.step("wire")
    bank.anchor()
    censuses = f"{BANK}/_census"
    report = audit(bank, None, bank.section(), lineages=[censuses], asked={"expect": censuses})
    assert "incomplete-run" in codes(report.findings)


def test_the_outcome_of_a_step_that_was_not_asked_for_is_a_selection(bank):
    wire, other = bank.step("wire"), bank.step("other")
    done = bank.outcome(other)
    assert noted(audit(bank, asked={"expect": str(wire.ref)}), "selection") == refs(other, done)


def test_a_copy_needs_its_owner_only_if_it_was_asked_for_or_is_delegated_work(bank, vendor):
    advice = vendor.step("advice", audience=[BANK])
    order = bank.delegate(vendor.prefix)
    reply = vendor.reply(order, [order])
    wire = bank.step("wire", [advice, order, reply])
    copies = vendor.section(bare=True)
    for target, needed in (wire, reply), (advice, advice):
        report = audit(bank, None, copies, asked={"expect": str(target.ref)})
        assert noted(report, "second-hand") == refs(needed)


def test_a_parent_under_a_bare_head_of_the_same_partition_is_no_copy(bank):
    plan = bank.step("plan")
    bank.step("wire", [plan])
    report = check(bank.world, bank.section(bare=True))
    assert noted(report, "other-partition") == set()
    assert refs(plan) <= noted(report, "policy-currency")


def test_an_unknown_expectation_is_not_ignored(world):
    with pytest.raises(TypeError, match="no option 'expects'"):
        check(world, expects=RUN)
    with pytest.raises(InvalidInput, match="not of a ref"):
        check(world, expect_absent=f"{BANK}@sha256:{'0' * 64}")


def test_no_outcome_is_owed_of_a_step_that_has_none_or_of_a_whole_run(bank):
    bank.set_policy("")
    change, wire = bank.mutate("limit", 1), bank.step("wire")
    assert noted(audit(bank, asked={"expect": str(change.ref)}), "outcome") == set()
    assert noted(audit(bank, lineages=[RUN], asked={"expect": str(wire.ref)}), "outcome") == set()


def test_a_run_is_not_proven_absent_by_a_change_of_case(bank):
    bank.step("wire")
    typed = RUN.replace("run", "Run")
    report = audit(bank, lineages=[BANK], asked={"expect_absent": typed})
    assert "not-absent" in codes(report.findings)
    report = audit(bank, [], lineages=[BANK], asked={"expect": typed})
    assert f"did you mean {RUN}?" in report.findings[0].message


def test_nothing_is_absent_from_a_partition_that_nobody_owns(bank):
    bank.step("wire")
    report = audit(bank, asked={"expect_absent": "nobody.example/run"})
    assert (codes(report.findings), report.absent) == ({"no-census"}, [])


def test_a_run_that_is_short_is_not_said_to_be_missing(bank):
    plan, _ = bank.step("plan"), bank.step("wire")
    (finding,) = audit(bank, [plan], lineages=[RUN], asked={"expect": RUN}).findings
    assert "has 2 nodes" in finding.message


def test_after_a_loss_no_census_proves_that_a_run_never_was(bank):
    bank.step("lost")
    new = recovered(bank, 0)
    resume(new)
    report = audit(new, lineages=[RUN], asked={"expect": RUN})
    assert codes(report.findings) == {"generation-gap", "incomplete-run"}


def test_after_a_loss_no_census_proves_that_work_never_started(bank, vendor):
    bank.step("lost")
    new = recovered(bank, 0)
    order = vendor.delegate(BANK)
    vendor.anchor()
    own = vendor.section(lineages=[order.core.lineage])
    work = delegated_lineage(BANK, order.ref.id)
    report = audit(new, [], own, lineages=[work], asked={"expect": order.core.lineage})
    assert (report.not_started, noted(report, "delegation-not-followed")) == ([], refs(order))


@pytest.mark.parametrize(("seconds", "proven"), [(NOW, True), (NOW + 1, False)])
def test_work_has_not_started_as_of_the_witnesses_time(bank, vendor, seconds, proven):
    order = bank.delegate(vendor.prefix, time=seconds * SECOND)
    work = delegated_lineage(vendor.prefix, order.ref.id)
    vendor.anchor()
    report = audit(
        bank, None, vendor.section(lineages=[work]), lineages=[RUN], asked={"expect": RUN}
    )
    assert report.not_started == [work] * proven


@pytest.mark.parametrize(("limit", "most"), [("_MOST_MANIFESTS", 2), ("_MOST_MANIFEST_BYTES", 20)])
def test_a_bundle_carries_only_so_many_manifests(world, monkeypatch, limit, most):
    def too_many(count):
        report = check(world, [bundle.Record(manifest=b"0123456789")] * count)
        return "has at most" in report.findings[0].message

    monkeypatch.setattr(sections, limit, most)
    assert (too_many(2), too_many(3)) == (False, True)


def test_an_entry_just_beyond_its_head(bank):
    bank.step("wire")
    records = bank.section(bare=True)
    records[1].entry.index = 1
    assert invalid(check(bank.world, records)) == {"malformed"}


def test_a_forged_entry_cannot_hide_behind_the_census_at_its_index(bank):
    bank.step("plan")
    forged = bank.copy().step("forged")
    bank.anchor()
    records = bank.section()
    records.insert(2, bundle.Record(entry=bundle.Entry(index=1, header=forged.raw)))
    assert invalid(check(bank.world, records)) == {"census"}


@pytest.mark.parametrize(
    "stamp", [{"size": 1}, {"size": 2}, {"root": b"r" * 32}, {"hashes": [b"h" * 32]}]
)
def test_a_timestamp_names_a_later_head_or_none(bank, stamp):
    bank.step("wire")
    report = audit(bank, None, [bundle.Record(timestamp=bundle.Timestamp(token=b"t", **stamp))])
    assert invalid(report) == {"consistency"}
    assert "not later" in report.findings[0].message


def test_an_anchor_is_not_extended_by_a_bundle_of_another_partition(bank, vendor):
    vendor.anchor()
    bank.step("wire")
    assert codes(audit(bank, asked={"since": [vendor.head()]}).findings) == {"not-extended"}


def test_a_child_in_the_same_partition_does_not_tie_a_node_to_the_kept_anchor(bank):
    bank.step("plan")
    bank.anchor()
    rival = bank.copy(1)
    rival.step("aside", lineage=OTHER)
    stray = rival.step("stray", lineage=OTHER)
    kept = bank.head()
    bank.step("hidden")
    wire = bank.step("wire", [stray], lineage=RUN)
    other = rival.section([stray], bare=True)
    bank.anchor()
    report = check(bank.world, bank.section([wire]), bank.prefix_proof(2), other, since=[kept])
    assert [one.ref for one in report.findings if one.code == "not-extended"] == [str(stray.ref)]


def test_a_step_that_reads_no_state_owes_none(bank):
    bank.close()
    refusal = bank.step("late")
    assert len(refusal.judged.decision.cites) == 1
    assert noted(audit(bank, lineages=[RUN]), "state-currency") == set()
