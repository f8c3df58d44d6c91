"""Honest and lying bundles, each with the verdict and the code that the format page gives it.

A story is given the bank and the vendor. It returns its sections, or None for the bank's whole run.
"""

from typing import NamedTuple

from fednode.admission.policy import EMPTY_POLICY
from fednode.admission.policy_fields import policy_values
from fednode.admission.state import CLOSED, HOLDER, REVOCATION, SPENT, STATE
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.proof.forks import fork_proof
from fednode.v1 import bundle_pb2 as bundle
from fednode.v1 import node_pb2 as pb
from tests.support.logs import COMMITTED_AT, RUN, Owner, summary
from tests.support.peers import BANK, NOTARY, VENDOR
from tests.support.trust import make_federation, make_party

WORLD = make_federation(BANK, make_party(VENDOR, algorithm="sha3-512"), NOTARY)
POLICIES, OTHER_RUN, MADE_UP = f"{BANK}/_policy", f"{BANK}/other", bytes(32)
PREDICATE = "fednode:predicate"
TABLES = """\
[[gate]]
from = "default"
to = "payments"
[[zone]]
name = "*"
fan_out = 2
"""
LIMIT = "[[rule]]\nname = 'limit'\nrequire = 'fields.amount <= 1000 || approved'\n"
COMMENTED = r'''# Nothing here applies to a policy's own node.
[[rule]]
name = "site"  # as a comment: [[zone]]
when = 'node.name != "a//b" && node.name != r"\" // why "not"'
require = """
node.name != 'http://x' // caf\u00e9
  && true \
  // folded"""
[[clear]]
label = "pii"
language = "datalog"
require = 'allow if true; // always'
[[rule]]
name = "last"
warn = true
require = "true"
'''

STORIES = []


class Told(NamedTuple):
    name: str
    sections: list
    expect: tuple
    owners: tuple


def gives(verdict, code="", *, expect=(RUN,)):
    """Under `verified`, the code is of a gap. With none, nothing is left unchecked."""

    def listed(story):
        story.verdict, story.code, story.expect = verdict, code, expect
        STORIES.append(story)
        return story

    return listed


def tell(story):
    bank, vendor = Owner(WORLD, BANK), Owner(WORLD, VENDOR)
    sections = story(bank, vendor) or [whole(bank)]
    expect = story.expect(bank) if callable(story.expect) else story.expect
    return Told(story.__name__.replace("_", " "), sections, tuple(expect), (bank, vendor))


def whole(owner, nodes=None, lineages=(RUN,), **options):
    owner.anchor()
    return owner.section(nodes, lineages=lineages, **options)


def selection(owner, chance):
    """Any of its nodes, fields, sums and census proofs."""
    share = chance.choice([0.5, 0.8, 1])
    nodes = [header for header in owner.log if chance.random() < share] or owner.log[:1]
    names = sorted({field.name for body in owner.bodies.values() if body for field in body.fields})
    withhold = chance.random() < 0.15 or [name for name in names if chance.random() < 0.2]
    options = {"withhold": withhold, "cosigners": None if chance.random() < 0.9 else []}
    totals = sorted({one.name for openings in owner.openings.values() for one in openings})
    options["sums"] = [name for name in totals if chance.random() < 0.5]
    if chance.random() < 0.15:
        return owner.section(nodes, bare=True, **options)
    lineages = [name for name in (owner.prefix, *owner.runs) if chance.random() < 0.5]
    return owner.section(nodes, lineages=lineages, currency=chance.random() < 0.8, **options)


def manifests(world):
    return [bundle.Record(manifest=note) for note in world.federation.notes_after(1)]


def citing(role, id=MADE_UP, name=""):
    return lambda core: core.decision.cites.add(role=role, name=name, id=id)


def move(bank, parents=(), to="payments", source="default", **details):
    record = pb.ZoneTransition(source=source, destination=to)
    details = {"kind": kinds.ZONE_TRANSITION, "zone": to, "zone_transition": record} | details
    return bank.step("move", parents, **details)


def approved_wire(bank):
    bank.set_policy(LIMIT)
    refusal = bank.step("wire", fields={"amount": 5000})
    approval = bank.approve(refusal)
    bank.retry(refusal, approval)
    return refusal, approval


def both(bank, vendor):
    return [whole(bank), whole(vendor, lineages=[VENDOR])]


def recovered(bank, held):
    world = WORLD.change(WORLD[BANK].next_generation(), heads=[bank.head()])
    later = bank.copy(held, world=world)
    later.record(kinds.RECOVERY, "generation 2", lineage=f"{BANK}/_recovery")
    return later


@gives("verified")
def a_gate_that_requires_nothing(bank, _):
    bank.set_policy(TABLES)
    bank.outcome(move(bank, [bank.step("plan")]))
    return [whole(bank, withhold=["source", "fednode:table/1"])]


@gives("verified")
def honest_refusals(bank, _):
    policy = bank.set_policy(TABLES)
    plan = bank.step("plan")
    bank.step("wire", [move(bank, [plan], "nowhere")], zone="payments", clears=["pii"])
    bank.step("wire", [plan], predicate="cel")
    bank.close()
    bank.revoke(policy)
    bank.step("late", [plan])


@gives("verified")
def a_policy_with_no_parts(bank, _):
    bank.set_policy(TABLES, {"source": TABLES})
    move(bank)


@gives("insufficient", "rule-text")
def a_policy_with_no_parts_withheld(bank, vendor):
    a_policy_with_no_parts(bank, vendor)
    return [whole(bank, withhold=["source"])]


@gives("insufficient", "rule-text")
def a_closed_gate(bank, _):
    bank.set_policy(TABLES)
    move(bank)
    return [whole(bank, withhold=["source", "fednode:table/0"])]


@gives("insufficient", "rule-text", expect=())
def a_closed_zone(bank, _):
    bank.set_policy(TABLES)
    bank.delegate(VENDOR)
    return [whole(bank, withhold=["source", "fednode:table/1"])]


@gives("insufficient", "rule-text")
def a_closed_clearance(bank, _):
    bank.set_policy("[[clear]]\nlabel = 'pii'\nrequire = 'false'")
    bank.step("scrub", clears=["pii"], admit=True)
    return [whole(bank, withhold=["source", "fednode:table/0"])]


@gives("insufficient", "rule-text")
def a_closed_rule_with_no_when(bank, _):
    bank.set_policy(LIMIT)
    bank.step("wire", fields={"amount": 5000}, admit=True)
    return [whole(bank, withhold=["source", "fednode:table/0"])]


@gives("insufficient", "rule-text")
def closed_selectors(bank, _):
    bank.set_policy(TABLES)
    bank.step("wire")
    return [whole(bank, withhold=["fednode:selectors"])]


@gives("insufficient", "rule-text")
def a_closed_predicate(bank, _):
    bank.step("wire", predicate="cel", admit=True, body=predicate_body(bank))
    return [whole(bank, withhold=[PREDICATE])]


def predicate_body(bank, *others):
    text = pb.Field(name=PREDICATE, value=b'"false"')
    return bank.draft(kinds.TOOL, "wire", fields=[*others, text])[1]


def guarded_wire(bank, **details):
    body = predicate_body(bank, pb.Field(name="amount", value=b"900"))
    return bank.step("wire", predicate="cel", admit=True, body=body, **details)


def bound_wire(bank, parents=(), **details):
    binding = bank.record(kinds.BINDING, "digest", fields={"plan": {}}, **details)
    details |= {"fields": {"amount": 900}, "edit": citing("binding", binding.ref.id)}
    return binding, bank.step("wire", parents, **details)


@gives("verified", "decision")
def a_predicate_erased_with_every_field(bank, _):
    bank.erase(guarded_wire(bank), "amount", PREDICATE)
    return [whole(bank, withhold=["amount", PREDICATE])]


@gives("insufficient", "rule-text")
def a_predicate_erased_alone(bank, _):
    bank.erase(guarded_wire(bank), PREDICATE)
    return [whole(bank, withhold=["amount", PREDICATE])]


@gives("insufficient", "rule-text")
def an_erased_predicate_with_no_body(bank, _):
    bank.erase(guarded_wire(bank), "amount", PREDICATE)
    return [whole(bank, withhold=True)]


@gives("verified", "decision")
def a_plan_erased_with_every_field(bank, _, erased=("plan", "amount")):
    for subject, name in zip(bound_wire(bank), ("plan", "amount"), strict=True):
        if name in erased:
            bank.erase(subject, name)
    return [whole(bank, withhold=["amount", "plan"])]


@gives("insufficient", "rule-text")
def a_plan_erased_alone(bank, vendor):
    return a_plan_erased_with_every_field(bank, vendor, ["plan"])


@gives("insufficient", "rule-text")
def a_plan_withheld_from_an_erased_step(bank, vendor):
    return a_plan_erased_with_every_field(bank, vendor, ["amount"])


@gives("insufficient", "rule-text")
def a_closed_plan_beside_an_absent_parent(bank, vendor):
    bound_wire(bank, [vendor.step("note", audience=[BANK])])
    return [whole(bank, withhold=["plan"])]


@gives("insufficient", "rule-text")
def an_open_background_step_with_a_closed_predicate(bank, _, withhold=()):
    bank.step("notify", [guarded_wire(bank, lineage=OTHER_RUN)], lineage=RUN)
    return [whole(bank, withhold=[PREDICATE, *withhold])]


@gives("verified", "decision")
def a_closed_background_step_with_a_closed_predicate(bank, vendor):
    return an_open_background_step_with_a_closed_predicate(bank, vendor, ["amount"])


@gives("verified", "decision")
def an_open_background_step_with_a_closed_plan(bank, _):
    bank.step("notify", [bound_wire(bank, lineage=OTHER_RUN)[1]], lineage=RUN)
    return [whole(bank, withhold=["plan"])]


@gives("insufficient", "citation")
def an_open_background_step_without_its_citation(bank, _, withhold=()):
    policy = bank.set_policy("")
    _, limit = (bank.mutate("limit", value, lineage=OTHER_RUN) for value in (1, 2))
    wire = bank.step("wire", [limit], lineage=RUN)
    return [whole(bank, [policy, limit, wire], withhold=withhold)]


@gives("verified", "decision")
def a_closed_background_step_without_its_citation(bank, vendor):
    return an_open_background_step_without_its_citation(bank, vendor, ["value"])


@gives("insufficient", "rule-text")
def a_closed_plan(bank, _):
    binding = bank.record(kinds.BINDING, "digest", fields={"plan": {}})
    bank.step("wire", edit=citing("binding", binding.ref.id))
    return [whole(bank, withhold=["plan"])]


@gives("invalid", "unbound")
def a_binding_ignored(bank, _):
    bank.record(kinds.BINDING, "digest", fields={"plan": {}})
    bank.step("wire")


@gives("invalid", "unbound")
def a_late_binding(bank, _):
    bank.step("wire")
    bank.record(kinds.BINDING, "digest", fields={"plan": {}})


@gives("verified", expect=(POLICIES,))
def a_source_with_comments(bank, _):
    bank.record(kinds.POLICY, "policy", lineage=POLICIES, fields=policy_values(COMMENTED))
    return [whole(bank, lineages=[POLICIES])]


@gives("invalid", "policy-source")
def a_source_that_disagrees(bank, _):
    bank.set_policy(TABLES, policy_values(TABLES) | {"source": TABLES.replace("2", "1")})
    bank.step("wire")


@gives("invalid", "stale-policy")
def no_policy_cited(bank, _):
    bank.set_policy(TABLES)
    bank.policy = b"", EMPTY_POLICY
    bank.step("wire")


@gives("insufficient", "policy-currency")
def no_policy_cited_or_shown(bank, vendor):
    no_policy_cited(bank, vendor)
    return [whole(bank, bank.runs[RUN])]


@gives("invalid", "stale-policy")
def a_made_up_policy(bank, _):
    bank.policy = MADE_UP, EMPTY_POLICY
    bank.step("wire")


@gives("invalid", "stale-policy")
def a_revocation_ignored(bank, _):
    policy = bank.set_policy(TABLES)
    bank.revoke(policy)
    del bank.marks[REVOCATION, policy.ref.id.hex()]
    bank.step("wire")


@gives("verified", "state-currency")
def two_mutations(bank, _):
    bank.set_policy("")
    bank.mutate("limit", 1)
    bank.mutate("limit", 2)


@gives("invalid", "stale-state")
def a_stale_prior_value(bank, _):
    bank.set_policy("")
    bank.mutate("limit", 1)
    del bank.marks[STATE, "limit"]
    bank.mutate("limit", 2)


@gives("invalid", "decision")
def a_mutation_with_no_policy(bank, _):
    bank.mutate("limit", 1, admit=True)


@gives("invalid", "no-such-node")
def a_made_up_citation_in_a_whole_run(bank, _):
    bank.step("wire", edit=citing("binding"))


@gives("insufficient", "citation")
def a_cited_mutation_left_out(bank, _):
    bank.set_policy("")
    bank.mutate("limit", 1, lineage=OTHER_RUN)
    bank.mutate("limit", 2)
    return [whole(bank, [*bank.runs[POLICIES], *bank.runs[RUN]])]


@gives("invalid", "decision")
def a_citation_that_nothing_reads(bank, _):
    bank.step("wire", edit=citing(STATE, name="limit"))


@gives("insufficient", "missing-parent")
def a_made_up_parent(bank, _):
    bank.step("wire", edit=lambda core: core.parents.add(id=MADE_UP))


@gives("invalid", "no-such-node")
def a_made_up_parent_in_a_whole_partition(bank, vendor):
    a_made_up_parent(bank, vendor)
    return [whole(bank, bank.log[:], [BANK])]


@gives("invalid", "envelope")
def a_label_dropped_beside_an_absent_parent(bank, _):
    plan = bank.step("plan", labels=["model"])
    wire = bank.copy().step("wire", [plan], edit=lambda core: core.parents.add(id=MADE_UP))
    del wire.envelope.labels[:]
    bank.append(Header.seal(wire.core, wire.core_bytes, wire.envelope))


@gives("invalid", "zone")
def a_close_in_another_zone(bank, _):
    record = pb.Close(status="ok")
    bank.record(kinds.CLOSE, "close", [bank.step("plan")], zone="payments", close=record)


@gives("invalid", "decision")
def a_step_in_another_zone(bank, _):
    bank.step("wire", [bank.step("plan")], zone="payments", admit=True)


@gives("invalid", "decision")
def a_join_past_a_gate(bank, _):
    bank.set_policy(TABLES)
    move(bank, [bank.step("plan"), bank.step("read", zone="web")], admit=True)


@gives("invalid", "decision")
def a_join_past_a_gate_beside_an_absent_foreign_parent(bank, vendor):
    stranger = vendor.step("note", audience=[BANK])
    bank.set_policy(TABLES)
    move(bank, [bank.step("plan"), bank.step("read", zone="web"), stranger], admit=True)


def past_an_absent_parent(bank, **details):
    bank.set_policy(TABLES)
    hidden = bank.step("hidden", lineage=OTHER_RUN)
    move(bank, [hidden], lineage=RUN, admit=True, **details)
    return [whole(bank, [*bank.runs[POLICIES], *bank.runs[RUN]])]


@gives("insufficient", "missing-parent")
def a_join_past_a_gate_beside_an_absent_local_parent(bank, _):
    policy = bank.set_policy(TABLES)
    parents = [bank.step("plan"), bank.step("read", zone="web")]
    join = move(bank, [*parents, bank.step("hidden", lineage=OTHER_RUN)], admit=True)
    return [whole(bank, [policy, *parents, join])]


@gives("invalid", "decision")
def a_transition_with_no_source_beside_an_absent_parent(bank, _):
    return past_an_absent_parent(bank, source="")


@gives("invalid", "decision")
def a_transition_outside_its_destination_beside_an_absent_parent(bank, _):
    return past_an_absent_parent(bank, zone="web")


@gives("invalid", "closed")
def a_step_after_the_close(bank, _):
    bank.close()
    del bank.marks[CLOSED, RUN]
    bank.step("wire")


@gives("verified", "observed")
def an_observed_step(bank, _):
    bank.record(kinds.TOOL, "wire", observed=True, labels=["observed"])


@gives("invalid", "observed")
def an_observed_step_after_the_close(bank, vendor):
    bank.close()
    an_observed_step(bank, vendor)


@gives("verified", "gate-lacked-input")
def a_refusal_for_want_of_an_engine(bank, _):
    bank.step("wire", predicate="rego")


@gives("invalid", "approval-spent")
def an_approval_used_twice(bank, _):
    refusal, approval = approved_wire(bank)
    del bank.marks[SPENT, approval.ref.id.hex()]
    bank.retry(refusal, approval)


@gives("invalid", "decision")
def an_approval_by_the_actor(bank, _):
    bank.set_policy(LIMIT)
    refusal = bank.step("wire", fields={"amount": 5000})
    bank.step("approve", [refusal], kind=kinds.APPROVAL, admit=True)


@gives("invalid", "decision", expect=())
def too_many_delegations(bank, _):
    bank.set_policy(TABLES)
    bank.siblings = 2
    bank.delegate(VENDOR, admit=True)


@gives("invalid", "siblings", expect=())
def delegations_undercounted(bank, _):
    plan = bank.step("plan")
    bank.delegate(VENDOR, [plan])
    bank.delegate(VENDOR, [bank.outcome(plan)])


@gives("verified", "fan-out", expect=())
def a_delegation_from_another_run(bank, _):
    plan = bank.step("plan", lineage=OTHER_RUN)
    bank.delegate(VENDOR, [plan], lineage=RUN)


@gives("verified")
def delegated_work(bank, vendor):
    order = bank.delegate(VENDOR, scope=["look?p-*"], expires=COMMITTED_AT + 1)
    lookup = vendor.step("lookup-payee", [order], under=order)
    vendor.step("wire", [lookup], under=order)
    vendor.step("lookup-more", [lookup], under=order, actor="other", time=COMMITTED_AT + 2)
    vendor.delegate(NOTARY, [lookup], under=order, scope=["look*p-a"], expires=COMMITTED_AT)
    bank.outcome(order, vendor.reply(order, [vendor.outcome(lookup)]))
    return both(bank, vendor)


@gives("verified")
def work_that_never_started(bank, vendor):
    bank.delegate(VENDOR)
    return both(bank, vendor)


@gives("insufficient", "delegation-not-followed")
def delegated_work_left_out(bank, _):
    bank.delegate(VENDOR)


@gives("invalid", "decision")
def a_step_outside_its_scope(bank, vendor):
    order = bank.delegate(VENDOR, scope=["lookup-*"])
    vendor.step("wire", [order], under=order, admit=True)
    return both(bank, vendor)


@gives("invalid", "holder")
def two_actors_under_one_delegation(bank, vendor):
    order = bank.delegate(VENDOR)
    first = vendor.step("lookup", [order], under=order)
    del vendor.marks[HOLDER, first.core.lineage]
    vendor.step("lookup", [order], under=order, actor="other")
    return both(bank, vendor)


@gives("verified", "other-partition", expect=())
def a_copy(bank, vendor):
    vendor.step("note", [bank.step("wire", audience=[VENDOR])])
    return [bank.section(bare=True), whole(vendor, lineages=[VENDOR])]


@gives("insufficient", "second-hand", expect=lambda bank: [str(bank.log[0].ref)])
def an_expected_copy(bank, vendor):
    return a_copy(bank, vendor)


@gives("verified", "other-partition", expect=lambda bank: [str(bank.runs[RUN][-1].ref)])
def a_copy_in_an_expected_ancestry(bank, vendor):
    bank.outcome(bank.step("wire", [vendor.step("note", audience=[BANK])]))
    return [vendor.section(bare=True), whole(bank)]


@gives("insufficient", "second-hand", expect=lambda bank: [str(bank.runs[RUN][-1].ref)])
def a_copy_of_delegated_work_in_an_expected_ancestry(bank, vendor):
    order = bank.delegate(VENDOR)
    bank.outcome(order, vendor.reply(order, [order]))
    return [vendor.section(bare=True), whole(bank)]


@gives("invalid", "false-census")
def a_run_hidden_from_the_whole_partition(bank, _):
    wire = bank.step("wire")
    bank.step("hidden", lineage=OTHER_RUN)
    bank.anchor(claim={OTHER_RUN: None})
    return [bank.section([wire], lineages=[BANK])]


@gives("invalid", "false-census", expect=())
def a_run_made_up_in_the_whole_partition(bank, _):
    bank.anchor(claim={OTHER_RUN: summary([bank.step("wire")])})
    return [bank.section([], lineages=[BANK])]


@gives("insufficient", "generation-gap")
def a_run_across_a_recovery(bank, _):
    bank.step("wire", [bank.step("plan")])
    later = recovered(bank, 1)
    return [manifests(later.world), whole(later)]


@gives("verified", "recovered")
def a_run_after_a_recovery(bank, _, held=1, policy=TABLES):
    bank.step("plan", lineage=OTHER_RUN)
    bank.set_policy(LIMIT)
    later = recovered(bank, held)
    if policy:
        later.set_policy(policy)
    later.step("wire", fields={"amount": 5000})
    return [manifests(later.world), whole(later, later.log[held:])]


@gives("insufficient", "policy-before-recovery")
def no_policy_since_a_recovery(bank, vendor):
    return a_run_after_a_recovery(bank, vendor, policy=None)


@gives("insufficient", "policy-before-recovery")
def no_policy_since_the_whole_log_was_lost(bank, vendor):
    return a_run_after_a_recovery(bank, vendor, held=0, policy=None)


@gives("verified", "replaced-signers")
def a_head_of_a_retired_key(bank, _):
    bank.step("wire")
    section = whole(bank)
    bank.anchor()
    return [manifests(WORLD.change(WORLD[BANK].rotated("log"), heads=[bank.head()])), section]


@gives("verified", expect=())
def a_period(bank, _, claim=None):
    bank.step("plan")
    opening = whole(bank, [])
    bank.step("wire")
    bank.anchor(claim=claim)
    return [opening, bank.consistency(2), bank.section([], lineages=[RUN]), bank.prefix_proof(2)]


@gives("invalid", "false-census", expect=())
def a_run_that_vanishes_within_a_period(bank, vendor):
    return a_period(bank, vendor, {RUN: None})


def fork(later, one, other):
    heads = (party.head(1, bytes([n]) * 32) for n, party in enumerate((one, other)))
    return [manifests(later), [bundle.Record(fork=fork_proof(*heads))]]


@gives("invalid", "fork", expect=())
def a_fork_by_a_removed_member(bank, vendor):
    heads = [owner.head() for owner in (bank, vendor, Owner(WORLD, NOTARY))]
    return fork(WORLD.change(remove=[BANK], heads=heads), WORLD[BANK], WORLD[BANK])


@gives("untrusted", "untrusted-head", expect=())
def a_retired_key_against_its_successor(bank, _):
    later = WORLD.change(WORLD[BANK].rotated("log"), heads=[bank.head()])
    return fork(later, WORLD[BANK], later[BANK])
