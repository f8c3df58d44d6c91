"""One case for each check of admission that no wider test depends on."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from fednode.admission.builtin import bindings
from fednode.admission.builtin.zones import zones_left
from fednode.admission.case import Case
from fednode.admission.decide import decide
from fednode.admission.engines.base import Reads, Verdict
from fednode.admission.first_parent import addressee, answers, check_erasure, check_subject
from fednode.admission.missing_inputs import Lack, Needs, Unavailable
from fednode.admission.partial_replay import PartialReplay, tables_needed
from fednode.admission.policy import Policy, Rule
from fednode.admission.state import BINDING, CLOSED, REVOCATION
from fednode.errors import InvalidInput
from fednode.graph.envelope import seal
from fednode.graph.kinds import ABSENT, ERROR
from fednode.structure.run_rules import Breach
from fednode.v1 import node_pb2 as pb

YES, NO, GONE = Verdict(True), Verdict(False), Verdict(False, ABSENT)
SOFT, HARD = Breach("soft", "No.", approvable=True), Breach("hard", "No.")
TERMS = {"to": "vendor.example", "scope": ["*"]}
DECLINED = {"status": "refused"}
CLOSED_TABLE = Lack("its table is closed", Needs.POLICY_TEXT, "table")


class Answering:
    """A predicate with one verdict, and perhaps another once the step is approved."""

    engine, reads = "stub/1", Reads(frozenset({"approved"}), frozenset(), frozenset())

    def __init__(self, verdict, once_approved=None):
        self._verdicts = {False: verdict, True: once_approved or verdict}

    def evaluate(self, variables):
        return self._verdicts[variables["approved"]]


def requiring(owner, predicate, when=None, **options):
    owner.policy = b"p" * 32, Policy((Rule("r", when, predicate, "No.", **options),))


def rules(failures):
    return [failure.rule.removeprefix("builtin:") for failure in failures]


def approve(owner, refusal):
    return owner.admit("approval", "ok", refusal, actor="cfo")


def without_parents(case):
    """As a verifier has it when no parent is shown. Only the claim's presence matters here."""
    return replace(case, parents=[], claim=case.parents[0])


@pytest.fixture
def breaches(monkeypatch):
    """What the run's plan holds against every step."""
    found = []
    for module in ("decide", "partial_replay"):
        monkeypatch.setattr(f"fednode.admission.{module}.breaches", lambda case: found)
    return found


@pytest.fixture
def order(bank):
    return bank.admit("delegation", "screen", delegation=TERMS)


def test_a_rule_that_only_warns_refuses_when_its_evaluator_is_absent(bank):
    requiring(bank, Answering(GONE), warn=True)
    ruling = decide(bank.case("tool", "wire"))
    assert [(one.rule, one.cause) for one in ruling.failures] == [("r", ABSENT)]
    assert ruling.decision.warnings == []


def test_a_refusal_says_if_the_evaluator_left_before_it_could_weigh_an_approval(bank):
    requiring(bank, Answering(NO, GONE))
    ruling = decide(bank.case("tool", "wire"))
    assert ([one.cause for one in ruling.failures], ruling.approvable) == ([ABSENT], False)


def test_an_engine_with_no_name_is_not_recorded(bank):
    nameless = Answering(YES)
    nameless.engine = ""
    requiring(bank, nameless)
    assert bank.admit("tool", "wire").core.decision.engines == []


@pytest.mark.parametrize(
    ("found", "approvable"), [([SOFT], True), ([HARD], False), ([HARD, SOFT], False)]
)
def test_a_refusal_waits_only_if_every_breach_can_be_approved(bank, breaches, found, approvable):
    breaches += found
    assert bank.commit("tool", "wire").core.refusal.approvable == approvable


def test_an_approval_answers_only_the_approvable_breach_that_was_refused(bank, breaches):
    breaches.append(SOFT)
    refusal = bank.commit("tool", "wire")
    retry = bank.case("tool", "wire", approve(bank, refusal), body=bank.bodies[refusal.ref])
    for breach, failed in [
        (SOFT, []),
        (SOFT._replace(approvable=False), ["soft"]),
        (SOFT._replace(rule="other"), ["other"]),
    ]:
        breaches[:] = [breach]
        ruling = decide(retry)
        assert (rules(ruling.failures), ruling.approvable) == (failed, False)
        assert rules(PartialReplay(retry, refused=False).failures) == failed


def test_an_approval_is_not_itself_approved(bank):
    requiring(bank, Answering(NO, YES))
    refusal = bank.commit("tool", "wire")
    bank.policy = b"q" * 32, Policy((Rule("other", None, Answering(NO, YES), "No."),))
    refused = bank.commit("approval", "ok", refusal, actor="cfo").core.refusal
    assert (rules(refused.failures), refused.approvable) == (["other"], False)


def test_an_approved_mutation_outlives_a_change_of_policy(bank):
    requiring(bank, Answering(NO, YES))
    refusal = bank.commit("mutation", "set", mutation={"field": "f", "policy": bank.policy[0]})
    approval = approve(bank, refusal)
    bank.policy = b"q" * 32, bank.policy[1]
    change = {"field": "f", "policy": bank.policy[0]}
    assert not bank.failed(
        "mutation", "set", approval, mutation=change, body=bank.bodies[refusal.ref]
    )


def test_no_plan_stops_a_bare_no(vendor, order, breaches):
    breaches.append(HARD)
    case = vendor.case("reply", "r", order, under=order, reply=DECLINED)
    assert decide(case).failures == []
    with pytest.raises(Unavailable, match="withheld"):
        decide(replace(case, body=None))


def test_a_closed_rule_is_needed_even_by_the_approval_that_answers_it(bank):
    requiring(bank, Answering(NO, YES))
    refusal = bank.commit("tool", "wire")
    requiring(bank, None, lack=CLOSED_TABLE)
    with pytest.raises(Unavailable, match="table is closed"):
        approve(bank, refusal)


@pytest.mark.parametrize(
    ("when", "needed"), [(YES, ["table"]), (Verdict(False, ERROR), ["table"]), (NO, [])]
)
def test_a_closed_rule_is_needed_unless_it_surely_does_not_apply(bank, when, needed):
    requiring(bank, None, Answering(when), lack=CLOSED_TABLE)
    assert list(tables_needed(bank.case("tool", "wire"), bank.policy[1])) == needed


def test_only_a_delegation_needs_the_table_of_its_zone(bank):
    policy = Policy((Rule("open", None, Answering(YES), ""),), fan_outs={"default": CLOSED_TABLE})
    assert list(tables_needed(bank.case("delegation", "d", delegation=TERMS), policy)) == ["table"]
    assert list(tables_needed(bank.case("tool", "wire"), policy)) == []


def test_a_fan_out_of_none_stops_only_delegations(bank):
    bank.policy = b"p" * 32, Policy(fan_outs={"default": 0})
    assert bank.failed("tool", "wire") == []
    assert bank.failed("delegation", "d", delegation=TERMS) == ["builtin:fan-out"]


def test_an_approval_lies_in_the_zone_of_its_refusal(bank):
    requiring(bank, Answering(NO, YES))
    refusal = bank.commit("tool", "wire")
    assert bank.failed("approval", "ok", refusal, actor="cfo", zone="vault") == ["builtin:zone"]


@pytest.mark.parametrize(("source", "destination"), [("", "vault"), ("vault", "")])
def test_a_transition_needs_a_zone_at_each_end(bank, source, destination):
    bank.set_policy('[[gate]]\nfrom = "*"\nto = "*"')
    move = {"source": source, "destination": destination}
    failed = bank.failed("zone_transition", "move", zone=destination, zone_transition=move)
    assert failed == ["builtin:zone"]


def test_a_join_leaves_no_zone_of_another_partition(bank, vendor):
    foreign = vendor.admit("tool", "screen", zone="theirs")
    sides = [bank.admit("tool", "read", zone=zone) for zone in "ab"]
    between = bank.commit("tool", "join", *sides, foreign)
    move = {"source": "a", "destination": "c"}
    case = bank.case("zone_transition", "move", between, foreign, zone="c", zone_transition=move)
    assert zones_left(case) == ["a", "b"]


def test_a_step_outside_any_delegated_run_cannot_join_two_delegations(bank, vendor, order):
    other = bank.admit("delegation", "other", delegation=TERMS)
    assert vendor.failed("tool", "wire", order, other) == ["builtin:authority"]


def test_a_delegation_to_another_partition_gives_no_authority_here(bank, vendor):
    order = bank.admit("delegation", "screen", delegation=TERMS | {"to": "third.example"})
    forged = seal(vendor.case("tool", "wire", order, under=order).core, [order])
    assert vendor.failed("tool", "wire", forged) == ["builtin:delegate"]


def test_a_node_must_fit_its_subject(bank, vendor, order):
    step, other = bank.admit("tool", "wire"), bank.admit("tool", "other")
    done = {"status": "ok", "step_kind": "tool"}
    for parents, kind, details, saying in [
        ([], "dispatch", {}, "first parent"),
        ([step, other], "dispatch", {}, "one parent"),
        ([step], "dispatch", {"under": order, "lineage": step.core.lineage}, "its delegation"),
        ([step], "outcome", {"outcome": done, "observed": True}, "observed exactly"),
    ]:
        with pytest.raises(InvalidInput, match=saying):
            check_subject(bank.case(kind, "wire", *parents, **details).core, parents)


def test_of_another_partition_only_a_message_is_erased(bank, vendor, order):
    check_erasure(vendor.case("erasure", "e", order).core, order, None)
    step = bank.admit("tool", "wire")
    with pytest.raises(InvalidInput, match="only a message"):
        check_erasure(vendor.case("erasure", "e", step).core, step, None)


def test_only_the_delegates_reply_answers_a_delegation(bank, vendor, order, new_partition):
    work = vendor.admit("tool", "lookup", order, under=order)
    stray = vendor.commit("reply", "r", reply=DECLINED)
    reply = vendor.admit("reply", "r", work, reply=DECLINED)
    assert answers(reply, order)
    assert not answers(reply, bank.admit("delegation", "other", delegation=TERMS))
    third = new_partition("third.example").case("reply", "r", order, under=order).core
    forged = SimpleNamespace(
        core=third, under=order.ref, ref=reply.ref._replace(partition=third.partition)
    )
    assert not answers(forged, order)
    loose = SimpleNamespace(core=stray.judged, under=None)
    assert [addressee(one) for one in (reply, work, loose)] == ["bank.example", None, None]


class Counting:
    """A plan that names the nodes that it has been given, and reads the step's fields."""

    def __init__(self, *_):
        self._names = []

    def add(self, node):
        self._names.append(node.header.core.name)

    def breaches(self, step):
        step.names()
        return [Breach(name, "") for name in self._names]


def folded(bank, run, seq, folds, *, withheld=False):
    facts = SimpleNamespace(
        lookup=lambda *_: run[0], run_node=run.__getitem__, body=bank.bodies.__getitem__
    )
    case = Case(pb.Core(seq=seq), [], None if withheld else pb.Body(), facts, folds=folds)
    return [breach.rule for breach in bindings.breaches(case)]


@pytest.fixture
def bound(bank, monkeypatch):
    monkeypatch.setattr(bindings, "rules_for", Counting)
    return [bank.commit(BINDING, "plan"), bank.admit("tool", "a"), bank.admit("tool", "b")]


def test_a_kept_fold_is_dropped_if_it_is_ahead_or_of_another_history(bank, bound):
    folds = {}
    assert folded(bank, bound, 3, folds) == ["plan", "a", "b"]
    assert folded(bank, bound, 2, folds) == ["plan", "a"]
    rolled_back = [bound[0], bank.admit("tool", "c")]
    assert folded(bank, rolled_back, 2, folds) == ["plan", "c"]


def test_only_so_many_folds_are_kept(bank, bound):
    folds = dict.fromkeys(range(bindings._MOST_FOLDS))
    folded(bank, bound, 1, folds)
    assert list(folds) == [*range(1, bindings._MOST_FOLDS), bound[0].ref]


def test_a_plan_gives_no_verdict_on_fields_that_are_withheld(bank, bound):
    with pytest.raises(Unavailable, match="withheld"):
        folded(bank, bound, 1, {}, withheld=True)


def test_partial_replay_judges_the_steps_own_predicate(bank):
    case = bank.case("tool", "wire", predicate="cel", fields={"fednode:predicate": "false"})
    assert rules(PartialReplay(case, refused=False).failures) == ["predicate"]


def test_partial_replay_judges_a_mutation_and_an_approval(bank):
    change = bank.case("mutation", "set", mutation={"field": "f"})
    assert rules(PartialReplay(change, refused=False).failures) == ["policy"]
    requiring(bank, Answering(NO, YES))
    own = bank.case("approval", "ok", bank.commit("tool", "wire"))
    assert rules(PartialReplay(own, refused=False).failures) == ["approval"]
    pieces = PartialReplay(without_parents(own), refused=False)
    assert (pieces.failures, pieces.lacks) == ([], [])


def test_partial_replay_holds_an_approval_to_the_rules_that_it_does_not_answer(bank):
    requiring(bank, Answering(NO, YES))
    approval = bank.case("approval", "ok", bank.commit("tool", "wire"), actor="cfo")
    bank.policy = b"q" * 32, Policy((Rule("other", None, Answering(NO), "No."),))
    assert rules(PartialReplay(approval, refused=False).failures) == ["other"]


def test_partial_replay_gives_an_approval_no_benefit_of_an_absent_approval(bank):
    own = {"predicate": "cel", "fields": {"fednode:predicate": "approved"}}
    case = without_parents(bank.case("approval", "ok", bank.admit("tool", "a"), **own))
    assert rules(PartialReplay(case, refused=False).failures) == ["predicate"]


def test_partial_replay_finds_a_jump_between_zones(bank):
    bank.set_policy('[[gate]]\nfrom = "*"\nto = "*"')
    shown, hidden = bank.admit("tool", "a"), bank.admit("tool", "b")
    step = bank.case("tool", "wire", shown, hidden, zone="vault")
    move = {"source": "lobby", "destination": "vault"}
    moved = bank.case("zone_transition", "move", shown, zone="vault", zone_transition=move)
    for case in (replace(step, parents=[shown], claim=shown), moved):
        assert rules(PartialReplay(case, refused=False).failures) == ["zone"]


@pytest.mark.parametrize(
    ("verdicts", "warn", "refused", "lacks"),
    [
        ((NO, YES), False, False, [Needs.APPROVAL]),
        ((YES, NO), False, False, []),
        ((NO, YES), True, False, []),
        ((NO, YES), False, True, []),
    ],
)
def test_an_absent_approval_is_owed_only_if_it_was_needed(bank, verdicts, warn, refused, lacks):
    case = without_parents(bank.case("tool", "wire", bank.admit("tool", "a")))
    requiring(bank, Answering(*verdicts), warn=warn)
    pieces = PartialReplay(case, refused=refused)
    assert ([lack.needs for lack in pieces.lacks], pieces.failures) == (lacks, [])


def test_partial_replay_tells_a_warning_from_a_failure(bank):
    requiring(bank, Answering(NO), warn=True)
    pieces = PartialReplay(bank.case("tool", "wire"), refused=False)
    assert (pieces.warned, pieces.failures) == ({"r"}, [])


def test_an_absent_parent_may_have_approved_only_an_approvable_breach(bank, breaches):
    case = bank.case("tool", "wire", bank.admit("tool", "a"))
    breaches += [SOFT, HARD]
    assert rules(PartialReplay(case, refused=False).failures) == ["soft", "hard"]
    assert PartialReplay(case, refused=True).failures == []
    pieces = PartialReplay(without_parents(case), refused=False)
    assert (rules(pieces.failures), pieces.lacks[0].needs) == (["hard"], Needs.APPROVAL)


@pytest.mark.parametrize(
    ("role", "fields", "failed"),
    [(REVOCATION, {}, []), (REVOCATION, {"leak": 1}, ["policy"]), (CLOSED, {}, ["closed"])],
)
def test_only_a_bare_no_may_cite_a_revocation(vendor, order, role, fields, failed):
    case = vendor.case("reply", "r", order, under=order, reply=DECLINED, fields=fields)
    case.core.decision.cites.add(role=role)
    assert rules(PartialReplay(case, refused=False).failures) == failed


def test_work_in_the_wrong_run_is_found_without_its_delegation(vendor, order):
    case = vendor.case("tool", "wire", order, under=order, lineage="vendor.example/elsewhere")
    del vendor.headers[order.ref]
    assert rules(PartialReplay(without_parents(case), refused=False).failures) == ["authority"]
