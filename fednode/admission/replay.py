"""A second evaluation of a stored decision, with its facts answered from what it cites.

It never says "same" unless `decide` ran to its end. Whether a citation was the newest of
its kind is a question about the log, which the caller answers.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, Protocol

from fednode.admission.authority import authority_failures, declines
from fednode.admission.case import (
    BINDING,
    CLOSED,
    HOLDER,
    REVOCATION,
    SPENT,
    STATE,
    Case,
    Folds,
    Unavailable,
)
from fednode.admission.decide import Ruling, decide, refusal_core
from fednode.admission.engine import ABSENT, Predicate
from fednode.admission.own_predicate import own_predicate
from fednode.admission.policy import EMPTY_POLICY, Policy
from fednode.admission.policy_fields import policy_in
from fednode.admission.zones import zone_failures
from fednode.errors import BadPolicy, FednodeError
from fednode.graph import kinds
from fednode.graph.header import Header, under_of
from fednode.graph.names import delegated_lineage, is_delegated, own_lineage
from fednode.graph.refs import Ref
from fednode.v1 import node_pb2 as pb

SAME = "same"
DIFFERS = "differs"
NOT_RECHECKED = "not-rechecked"

# Compiled policies, or why one could not be compiled. Keep one for a series of replays.
PolicyCache = dict[Ref, Policy | str]

_BUILTIN = "builtin:"


class Inputs(Protocol):
    """A bundle or a store. None means that it does not hold the thing."""

    def header(self, ref: Ref) -> Header | None: ...

    def body(self, ref: Ref) -> pb.Body | None: ...

    def in_run(self, node: Header, seq: int) -> Header | None:
        """Another node of that one's run."""

    @property
    def folds(self) -> Folds: ...

    def precedes(self, earlier: Ref, later: Ref) -> bool:
        """For two nodes of one partition, both of which it holds."""


class Replay(NamedTuple):
    result: str
    why: str = ""
    # It differs, but another engine version made it, so that proves no lie.
    other_engine: bool = False
    # The governed fields that the decision read, and took to have no value.
    unset_state: Sequence[str] = ()
    # It read them all, so it took each one that it does not cite to have no value.
    read_all_state: bool = False


_UNCHANGED = Replay(SAME)


class _FalseCitation(Exception):
    pass


def replay(header: Header, inputs: Inputs, policies: PolicyCache | None = None) -> Replay:
    """For an admitted step or a refusal."""
    found = [inputs.header(ref) for ref in header.parents]
    parents = [parent for parent in found if parent is not None]
    has_parents = len(parents) == len(found)
    refused = header.core.kind == kinds.REFUSAL
    if refused and not _fits_candidate(header.core, parents, has_parents):
        return Replay(DIFFERS, "the refusal does not match its own candidate")
    try:
        facts = _CitedFacts(header, inputs, {} if policies is None else policies)
        case = Case(facts.core, parents, inputs.body(header.ref), facts, folds=inputs.folds)
        try:
            if not has_parents:
                raise Unavailable("a parent is absent")
            if refused and lacked_input(header.core):
                raise Unavailable("an engine or an input was absent when it was decided")
            outcome = _compare(header.core, decide(case))
        except Unavailable as lack:
            outcome = Replay(NOT_RECHECKED, str(lack))
            if not refused:
                outcome = _evident_breach(case, facts, has_parents) or outcome
    except (_FalseCitation, FednodeError) as fault:
        return Replay(DIFFERS, str(fault))
    if facts.unset_state or facts.read_all_state:
        return outcome._replace(unset_state=facts.unset_state, read_all_state=facts.read_all_state)
    return outcome


def lacked_input(core: pb.Core) -> bool:
    """Such a refusal was cut short, so it need not cite everything that admission reads."""
    return any(failure.cause == ABSENT for failure in core.refusal.failures)


class _CitedFacts:
    def __init__(self, header: Header, inputs: Inputs, policies: PolicyCache) -> None:
        self.core = header.judged
        self.unset_state: list[str] = []
        self.read_all_state = False
        # Stands in for the cited policy, when only some of its rules can be judged.
        self.narrowed: Policy | None = None
        self._ref = header.ref
        self._header = header
        self._inputs = inputs
        self._policies = policies
        decision = self.core.decision
        self._policy_id = decision.policy
        self._cites = {
            (cite.role, cite.name): self._cited(cite.role, cite.name, cite.id)
            for cite in decision.cites[:]
        }
        self._policy = self._cited(kinds.POLICY, "", self._policy_id) if self._policy_id else None

    def policy(self) -> tuple[bytes, Policy]:
        if self.narrowed is not None:
            return self._policy_id, self.narrowed
        if not self._policy_id:
            return b"", EMPTY_POLICY
        if self._policy is None:
            raise Unavailable("its policy is absent")
        ref = self._policy.ref
        if ref not in self._policies:
            self._policies[ref] = _compile(self._inputs.body(ref))
        compiled = self._policies[ref]
        if isinstance(compiled, str):
            raise Unavailable(compiled)
        return ref.id, compiled

    def lookup(self, role: str, name: str) -> Header | None:
        if (role, name) not in self._cites:
            if role == STATE:
                self.unset_state.append(name)
            return None
        cited = self._cites[role, name]
        if cited is None:
            raise Unavailable(f"the node that it cites as {role!r} is absent")
        return cited

    def state_names(self) -> Iterable[str]:
        self.read_all_state = True
        return [name for role, name in self._cites if role == STATE]

    def run_node(self, seq: int) -> Header:
        found = self._inputs.in_run(self._header, seq)
        if found is None:
            raise Unavailable("an earlier node of its bound run is absent")
        return found

    def siblings(self) -> int:
        return self.core.decision.siblings

    def header(self, ref: Ref) -> Header:
        header = self._inputs.header(ref)
        if header is None:
            raise Unavailable("its delegation, or the refusal behind its approval, is absent")
        return header

    def body(self, ref: Ref) -> pb.Body:
        body = self._inputs.body(ref)
        if body is None:
            raise Unavailable("the fields of a node that it rests on are not open")
        return body

    def _cited(self, role: str, name: str, id: bytes) -> Header | None:
        ref = Ref(self._ref.partition, id)
        cited = self._inputs.header(ref)
        if cited is None:
            return None
        if not _can_play(cited.core, role, name, self.core):
            raise _FalseCitation(f"it cites {ref} as {role!r:.40}, which that node is not")
        if not self._inputs.precedes(ref, self._ref):
            raise _FalseCitation(f"it cites {ref}, which comes later in the log")
        return cited


def _can_play(cited: pb.Core, role: str, name: str, core: pb.Core) -> bool:
    kind = cited.kind
    if role == kinds.POLICY:
        return kind == role and cited.lineage == own_lineage(core.partition, "policy")
    if role == STATE:
        return kind == kinds.MUTATION and cited.mutation.field == name
    if role == REVOCATION:
        return kind == kinds.REVOCATION and cited.parents[0].id == core.decision.policy
    if cited.lineage != core.lineage:
        return False
    if role == BINDING:
        return kind == kinds.BINDING and cited.seq == 0
    if role == CLOSED:
        return kind in (kinds.CLOSE, kinds.REPLY)
    if role == HOLDER:
        return kind in kinds.STEPS and cited.under == core.under
    if role == SPENT:
        return kind in kinds.STEPS and any(link.id.hex() == name for link in cited.parents)
    return False


def _compile(body: pb.Body | None) -> Policy | str:
    if body is None:
        return "its policy's source is not open"
    try:
        return policy_in(body)
    except Unavailable:
        return "its policy's source is not open"
    except BadPolicy:
        return "this release cannot compile its policy, or lacks its engine"


def _fits_candidate(core: pb.Core, parents: Sequence[Header], has_parents: bool) -> bool:
    expected = refusal_core(core.refusal.candidate, core.refusal, parents)
    if not has_parents:
        # Only these two depend on the parents.
        expected.zone = core.zone
        expected.ClearField("under")
        if core.HasField("under"):
            expected.under.CopyFrom(core.under)
    return expected == core


def _compare(core: pb.Core, ruling: Ruling) -> Replay:
    refusal = core.refusal
    recorded = refusal.candidate.decision if core.kind == kinds.REFUSAL else core.decision
    failures = refusal.failures
    if not failures and not ruling.failures and recorded == ruling.decision:
        return _UNCHANGED
    if any(failure.cause == ABSENT for failure in ruling.failures):
        raise Unavailable("this verifier lacks an engine that it needs")
    then, now = _gist(failures), _gist(ruling.failures)
    why = _difference(then, now)
    if _builtins(then) != _builtins(now):
        return Replay(DIFFERS, why)
    decision = ruling.decision
    if recorded.cites != decision.cites or recorded.siblings != decision.siblings:
        why = why or "it does not cite exactly what admission reads"
    if recorded.warnings != decision.warnings:
        why = why or "it records other warnings than its policy gives"
    if refusal.approvable != ruling.approvable:
        why = why or "it misstates whether an approval would have admitted it"
    if why:
        return Replay(DIFFERS, why, other_engine=_by_other_engine(recorded, decision))
    if _engine_names(recorded) == _engine_names(decision):
        return _UNCHANGED
    if _by_other_engine(recorded, decision):
        return Replay(NOT_RECHECKED, "this verifier lacks an engine that it names")
    return Replay(DIFFERS, "it misstates the engines that ran")


def _gist(failures: Iterable[pb.Failure]) -> list[tuple[str, str, str]]:
    """Only a policy's own reasons are compared: a later release may reword the others."""
    return [
        (f.rule, f.cause, "" if f.cause or f.rule.startswith(_BUILTIN) else f.reason)
        for f in failures
    ]


def _builtins(gist: Sequence[tuple[str, str, str]]) -> list[str]:
    return [rule for rule, _, _ in gist if rule.startswith(_BUILTIN)]


def _difference(then: Sequence[tuple[str, str, str]], now: Sequence[tuple[str, str, str]]) -> str:
    if then == now:
        return ""
    was, should = (
        f"refused by {', '.join(repr(rule) for rule, _, _ in gist):.400}" if gist else "admitted"
        for gist in (then, now)
    )
    if was == should:
        return "it gives other reasons than its policy does"
    return f"it was {was}, and should have been {should}"


def _engine_names(decision: pb.Decision) -> set[str]:
    return {engine.partition("/")[0] for engine in decision.engines}


def _by_other_engine(recorded: pb.Decision, ours: pb.Decision) -> bool:
    return bool(ours.engines) and not set(recorded.engines) <= set(ours.engines)


def _evident_breach(case: Case, facts: _CitedFacts, has_parents: bool) -> Replay | None:
    """Withholding one input must not hide that an admitted step broke another rule."""
    if has_parents:
        with suppress(Unavailable):
            return _breach_of_readable_rules(case, facts)
    with suppress(Unavailable):
        for failure in _structural_failures(case, has_parents):
            return Replay(DIFFERS, _difference([], _gist([failure])))
    return None


def _breach_of_readable_rules(case: Case, facts: _CitedFacts) -> Replay | None:
    _, policy = facts.policy()
    rules = [rule for rule in policy.rules if _is_readable(case, rule.when, rule.require)]
    facts.narrowed = replace(policy, rules=tuple(rules))
    ruling = decide(case, without_own=not _own_is_readable(case))
    failed = _gist(failure for failure in ruling.failures if failure.cause != ABSENT)
    if not failed:
        return None
    other_engine = not _builtins(failed) and _by_other_engine(case.core.decision, ruling.decision)
    return Replay(DIFFERS, _difference([], failed), other_engine)


def _structural_failures(case: Case, has_parents: bool) -> Iterator[pb.Failure]:
    core = case.core
    roles = {cite.role for cite in core.decision.cites}
    if CLOSED in roles:
        yield pb.Failure(rule=f"{_BUILTIN}closed")
    if REVOCATION in roles and not declines(core):
        yield pb.Failure(rule=f"{_BUILTIN}policy")
    if has_parents:
        yield from zone_failures(case)
        yield from authority_failures(case)
    elif (under := under_of(core)) is None:
        if core.kind == kinds.REPLY or is_delegated(core.lineage, core.partition):
            yield pb.Failure(rule=f"{_BUILTIN}authority")
    elif core.lineage != delegated_lineage(core.partition, under.id):
        yield pb.Failure(rule=f"{_BUILTIN}authority")
    else:
        # The terms bind the step however it descends from the delegation.
        delegation = case.facts.header(under)
        yield from authority_failures(Case(core, [delegation], case.body, case.facts))


def _own_is_readable(case: Case) -> bool:
    try:
        return _is_readable(case, own_predicate(case))
    except Unavailable:
        return False


def _is_readable(case: Case, *predicates: Predicate | None) -> bool:
    for reads in (predicate.reads for predicate in predicates if predicate is not None):
        if "state" in reads.variables:
            return False
        if "fields" in reads.variables and (
            case.body is None
            or any(
                field.commitment and (reads.fields is None or field.name in reads.fields)
                for field in case.body.fields
            )
        ):
            return False
    return True
