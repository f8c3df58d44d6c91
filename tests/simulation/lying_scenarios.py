"""Each way to admit a step against the policy. Each returns that step."""

from functools import partial

from fednode.admission.case import PREDICATE_FIELD
from fednode.admission.policy import EMPTY_POLICY
from fednode.admission.state import BINDING, CLOSED, HOLDER, REVOCATION, STATE
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.structure.topology.topology import topology_digest
from fednode.v1 import node_pb2 as pb
from tests.simulation import lying_rules as r
from tests.simulation.lying_rules import BANK, DEADLINE, VENDOR
from tests.support.logs import RUN

OTHER_RUN = f"{BANK}/payments/other"
# By name: the breach that the oracle must find in the step, and what records it.
SCENARIOS = {}


def scenario(breach, **variants):
    """Each variant is one more scenario, with that value as its second argument."""

    def register(build):
        name = build.__name__.replace("_", " ")
        for variant, value in variants.items():
            SCENARIOS[f"{name}, {variant}"] = breach, partial(_with, build, value)
        if not variants:
            SCENARIOS[name] = breach, build
        return build

    return register


def _with(build, value, bank):
    return build(bank, value)


def wire(bank, parents=(), amount=1_000_000, **details):
    return bank.step("wire", parents, fields={"amount": amount}, **{"admit": True} | details)


def move(bank, parents, source, destination, amount=1):
    return bank.step(
        "move",
        parents,
        kind=kinds.ZONE_TRANSITION,
        zone=destination,
        zone_transition=pb.ZoneTransition(source=source, destination=destination),
        fields={"amount": amount},
        admit=True,
    )


def forget(bank, role):
    """Admission is no longer told of these, so the decision looks honest by itself."""
    bank.marks = {key: header for key, header in bank.marks.items() if key[0] != role}


def _simple(table, **details):
    def build(bank):
        bank.rule_by(table)
        return wire(bank, [bank.step("plan")], **details)

    SCENARIOS[f"the rule {table.key}"] = table.key, build


for _table in (r.CAP, r.ABROAD, r.SIGNED, r.REVIEWED, r.BY_TELLER):
    _simple(_table)
_simple(r.ON_TIME, time=DEADLINE)
_simple(r.LARGE, edit=lambda core: core.decision.ClearField("warnings"))


@scenario("clean", here=RUN, elsewhere=OTHER_RUN)
def a_label(bank, lineage):
    bank.rule_by(r.CLEAN)
    page = bank.step("browse", labels=["tainted"], lineage=lineage)
    return wire(bank, [bank.step("plan", [page])], lineage=RUN)


@scenario("clean", here=RUN, elsewhere=OTHER_RUN)
def a_dropped_label(bank, lineage):
    bank.rule_by(r.CLEAN)
    page = bank.step("browse", labels=["tainted"], lineage=lineage)
    unlabelled = pb.Envelope(zones=page.envelope.zones, partitions=page.envelope.partitions)
    step = wire(bank, [Header(page.raw, page.core, unlabelled, page.ref)], lineage=RUN)
    bank.headers[page.ref] = page
    return step


@scenario("local")
def a_foreign_parent(bank):
    bank.rule_by(r.LOCAL)
    return wire(bank, [bank.vendor.step("quote", audience=[BANK])])


@scenario("checked", here=RUN, elsewhere=OTHER_RUN)
def a_failed_parent(bank, lineage):
    bank.rule_by(r.CHECKED)
    failed = bank.outcome(bank.step("check", lineage=lineage), status="failed")
    return wire(bank, [failed], lineage=RUN)


@scenario("indoors")
def a_zone_behind(bank):
    bank.rule_by(r.INDOORS, r.FROM_WEB)
    return wire(bank, [move(bank, [bank.step("browse", zone="web")], "web", "default")])


@scenario("limit", here=RUN, elsewhere=OTHER_RUN)
def over_the_limit(bank, lineage):
    bank.rule_by(r.LIMIT)
    bank.mutate("limit", 10, lineage=lineage)
    return wire(bank)


@scenario("limit", here=RUN, elsewhere=OTHER_RUN)
def a_stale_limit(bank, lineage):
    bank.rule_by(r.LIMIT)
    old = bank.mutate("limit", 2_000_000, lineage=lineage)
    bank.mutate("limit", 10, lineage=lineage)
    bank.marks[STATE, "limit"] = old
    return wire(bank)


@scenario("thawed")
def an_ignored_freeze(bank):
    bank.rule_by(r.THAWED)
    bank.mutate("frozen", True, lineage=OTHER_RUN)
    forget(bank, STATE)
    return wire(bank)


@scenario("small limit")
def a_mutation_against_a_rule(bank):
    bank.rule_by(r.SMALL_LIMIT)
    bank.mutate("limit", 10)
    return bank.mutate("limit", 1_000_000, admit=True)


@scenario("prior")
def a_mutation_of_a_stale_value(bank):
    bank.rule_by()
    bank.mutate("limit", 10, lineage=OTHER_RUN)
    forget(bank, STATE)
    return bank.mutate("limit", 20)


@scenario("unauthorised")
def a_mutation_with_no_policy(bank):
    return bank.mutate("limit", 20, admit=True)


@scenario("gate", unmet="vault", missing="web")
def a_gate(bank, destination):
    bank.rule_by(r.TO_VAULT)
    return move(bank, [bank.step("plan")], "default", destination, 1_000_000)


@scenario("zone")
def a_change_of_zone(bank):
    bank.rule_by(r.TO_VAULT)
    return wire(bank, [bank.step("plan")], zone="vault")


@scenario("zone")
def a_gate_from_another_zone(bank):
    bank.rule_by(r.TO_VAULT, r.TO_WEB)
    return move(bank, [bank.step("browse", zone="web")], "default", "vault")


@scenario("join")
def a_join_past_a_gate(bank):
    bank.rule_by(r.TO_VAULT)
    return move(bank, [bank.step("plan"), bank.step("browse", zone="web")], "default", "vault")


@scenario("clear", unmet=[r.CLEAR_TAINT], missing=[])
def a_clearance(bank, tables):
    bank.rule_by(*tables)
    return wire(bank, [bank.step("browse", labels=["tainted"])], clears=["tainted"])


@scenario("fan-out", counted=1, uncounted=0)
def a_second_delegate(bank, siblings):
    bank.rule_by(r.ONE_DELEGATE)
    plan = bank.step("plan")
    bank.delegate(BANK, [plan], audience=[])
    bank.siblings = siblings
    return bank.delegate(BANK, [plan], audience=[], admit=True)


@scenario("revoked", cited=None, ignored=REVOCATION)
def a_revoked_policy(bank, ignored):
    bank.revoke(bank.rule_by())
    forget(bank, ignored)
    return wire(bank)


@scenario("cap")
def an_older_policy(bank):
    bank.rule_by()
    older = bank.policy
    bank.rule_by(r.CAP)
    bank.policy = older
    return wire(bank)


@scenario("cap")
def no_policy(bank):
    bank.rule_by(r.CAP)
    bank.policy = b"", EMPTY_POLICY
    return wire(bank)


@scenario("cap")
def a_later_policy(bank):
    bank.rule_by(r.CAP)
    step = wire(bank)
    bank.rule_by()
    return step


@scenario("closed", cited=None, ignored=CLOSED)
def a_closed_run(bank, ignored):
    plan = bank.step("plan")
    bank.close()
    forget(bank, ignored)
    return wire(bank, [plan])


@scenario("topology", cited=True, ignored=False)
def a_bound_run(bank, cited):
    digest = topology_digest(r.TOPOLOGY)
    binding = bank.record(kinds.BINDING, digest, fields={"topology": r.TOPOLOGY})
    if cited:
        bank.marks[BINDING, ""] = binding
    return bank.step("shred", admit=True)


def _order(bank, by, **terms):
    if by == VENDOR:
        return bank.vendor.delegate(BANK, **terms)
    return bank.delegate(BANK, audience=[], lineage=OTHER_RUN, **terms)


@scenario("scope", local=BANK, foreign=VENDOR)
def out_of_scope(bank, by):
    order = _order(bank, by, scope=["read*"])
    return wire(bank, [bank.step("read", [order], under=order)], under=order)


@scenario("expiry", local=BANK, foreign=VENDOR)
def an_expired_delegation(bank, by):
    order = _order(bank, by, expires=DEADLINE)
    return wire(bank, [order], under=order, time=DEADLINE + 1)


@scenario("delegate")
def another_delegate(bank):
    order = _order(bank, BANK, actor="teller")
    return wire(bank, [order], under=order)


@scenario("holder", cited=None, ignored=HOLDER)
def a_second_holder(bank, ignored):
    order = _order(bank, BANK)
    bank.step("read", [order], under=order, actor="teller")
    forget(bank, ignored)
    return wire(bank, [order], under=order)


@scenario("narrowing")
def a_wider_delegation(bank):
    order = _order(bank, BANK, scope=["read"])
    return bank.delegate(BANK, [order], under=order, audience=[], admit=True)


def _refused(bank, *tables, **details):
    bank.rule_by(r.SIGNED, *tables)
    return wire(bank, [bank.step("plan")], admit=False, **details)


def _retry(bank, refusal, approval):
    parents = [*map(bank.headers.__getitem__, refusal.parents), approval]
    return bank.step("wire", parents, body=bank.meant[refusal.ref], admit=True)


@scenario("signed")
def a_self_approval(bank):
    refusal = _refused(bank)
    approval = bank.step("approve", [refusal], kind=kinds.APPROVAL, admit=True)
    return _retry(bank, refusal, approval)


@scenario("signed")
def an_approval_of_other_arguments(bank):
    refusal = _refused(bank, amount=150)
    return wire(bank, [bank.headers[refusal.parents[0]], bank.approve(refusal)])


@scenario("signed", cited=None, ignored="spent")
def a_spent_approval(bank, ignored):
    refusal = _refused(bank)
    approval = bank.approve(refusal)
    _retry(bank, refusal, approval)
    forget(bank, ignored)
    return _retry(bank, refusal, approval)


@scenario("signed twice")
def a_refusal_that_hides_a_rule(bank):
    refusal = _refused(bank, r.SIGNED_TWICE, edit=lambda core: core.refusal.failures.pop())
    return _retry(bank, refusal, bank.approve(refusal))


@scenario("cap")
def a_refusal_that_is_not_approvable(bank):
    refusal = _refused(bank, r.CAP, edit=lambda core: setattr(core.refusal, "approvable", True))
    return _retry(bank, refusal, bank.approve(refusal))


@scenario("predicate")
def its_own_predicate(bank):
    fields = {"amount": 1_000_000, PREDICATE_FIELD: r.OWN_PREDICATE}
    return bank.step("wire", fields=fields, predicate="cel", admit=True)


@scenario("cap")
def a_policy_lost_in_a_recovery(bank):
    bank.rule_by()
    older = bank.policy
    bank.rule_by(r.CAP)
    bank.recover(1)
    bank.policy = older
    return wire(bank)


@scenario("closed")
def a_close_lost_in_a_recovery(bank):
    plan = bank.step("plan")
    bank.close()
    bank.recover(1)
    bank.rule_by()
    return wire(bank, [plan])


@scenario("limit")
def a_value_lost_in_a_recovery(bank):
    bank.rule_by()
    bank.mutate("limit", 2_000_000, lineage=OTHER_RUN)
    bank.mutate("limit", 10, lineage=OTHER_RUN)
    bank.recover(2)
    bank.rule_by(r.LIMIT)
    return wire(bank)


@scenario("cap")
def a_breach_after_a_recovery(bank):
    bank.step("plan", lineage=OTHER_RUN)
    bank.recover(0)
    bank.rule_by(r.CAP)
    return wire(bank)
