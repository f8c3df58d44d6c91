"""A second evaluation of a stored decision, with its facts answered from what it cites.

It never says "same" unless `decide` ran to its end. Whether a citation was the newest of
its kind is a question about the log, which the caller answers.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from copy import copy
from decimal import Decimal
from typing import NamedTuple, Protocol

from fednode.admission.case import Case, Folds
from fednode.admission.decide import Ruling, decide, refusal_core
from fednode.admission.missing_inputs import Lack, Needs, Unavailable
from fednode.admission.partial_replay import PartialReplay
from fednode.admission.policy import EMPTY_POLICY, Policy
from fednode.admission.policy_fields import PolicyFields
from fednode.admission.state import (
    POLICY,
    ROLES,
    STATE,
    can_be_cited,
)
from fednode.errors import BadPolicy, BadProof, FednodeError, ObjectsAway, StorageFailure
from fednode.graph import kinds
from fednode.graph.header import Header, under_of
from fednode.graph.kinds import ABSENT
from fednode.graph.limits.meter import check_time
from fednode.graph.refs import Ref
from fednode.v1 import node_pb2 as pb

SAME = "same"
DIFFERS = "differs"
NOT_RECHECKED = "not-rechecked"

# Compiled policies, or why one could not be compiled. Keep one for a series of replays.
PolicyCache = dict[Ref, Policy | Lack]

_BUILTIN = "builtin:"
_NO_PARENT = Lack("a parent is absent", Needs.PARENT)
_NO_CITATION = Lack("a node that it cites is absent", Needs.CITATION)
_CUT_SHORT = "an engine or an input was absent when it was decided"


class Inputs(Protocol):
    """A bundle or a store. None means that it does not hold the thing."""

    def header(self, ref: Ref) -> Header | None: ...

    def body(self, ref: Ref) -> pb.Body | None: ...

    def in_run(self, node: Header, seq: int) -> Header | None:
        """Another node of that one's run."""

    def sum_of(self, node: Header, name: str) -> Decimal | None:
        """The sum of that node's tally."""

    @property
    def folds(self) -> Folds: ...

    def precedes(self, earlier: Ref, later: Ref) -> bool:
        """For two nodes of one partition, both of which it holds."""


class Replay(NamedTuple):
    result: str
    why: str = ""
    # Everything that stood in the way, if it was not made again.
    lacks: Sequence[Lack] = ()
    # It differs, but another engine version made it, so that proves no lie.
    other_engine: bool = False
    # The governed fields that the decision read, and took to have no value.
    unset_state: Sequence[str] = ()
    # It read them all, so it took each one that it does not cite to have no value.
    read_all_state: bool = False


_UNCHANGED = Replay(SAME)


def replay(header: Header, inputs: Inputs, policies: PolicyCache | None = None) -> Replay:
    """For an admitted step or a refusal."""
    check_time()
    try:
        facts = CitedFacts(header, inputs, {} if policies is None else policies)
        outcome = _again(header, facts.case(), facts)
    except (ObjectsAway, StorageFailure):
        # Storage that is out of reach says nothing against the decision.
        raise
    except FednodeError as fault:
        return Replay(DIFFERS, str(fault))
    if facts.unset_state or facts.read_all_state:
        return outcome._replace(unset_state=facts.unset_state, read_all_state=facts.read_all_state)
    return outcome


def _again(header: Header, case: Case, facts: CitedFacts) -> Replay:
    core = header.core
    refused = core.kind == kinds.REFUSAL
    if refused and not _fits_candidate(core, case.parents, case.claim is None):
        return Replay(DIFFERS, "the refusal does not match its own candidate")
    lacks = [_NO_CITATION] if facts.cites_absent else []
    if refused and lacked_input(core):
        # An approval rests on what its refusal says, so then that has to be checked.
        needs = Needs.ENGINE if core.refusal.approvable else Needs.NOTHING
        return _not_rechecked([*lacks, Lack(_CUT_SHORT, needs)])
    try:
        if case.claim is not None:
            raise Unavailable(*_NO_PARENT)
        return _compare(core, decide(case))
    except Unavailable as lacking:
        lacks.append(lacking.lack)
    pieces = PartialReplay(case, refused=refused)
    return _compare_pieces(header, pieces) or _not_rechecked([*lacks, *pieces.lacks])


def _not_rechecked(lacks: Sequence[Lack]) -> Replay:
    return Replay(NOT_RECHECKED, lacks[0].why, list(dict.fromkeys(lacks)))


def lacked_input(core: pb.Core) -> bool:
    """Such a refusal was cut short, so it need not cite everything that admission reads."""
    return any(failure.cause == ABSENT for failure in core.refusal.failures)


class CitedFacts:
    def __init__(self, header: Header, inputs: Inputs, policies: PolicyCache) -> None:
        self.core = header.judged
        self.unset_state: list[str] = []
        self.read_all_state = False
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
        self._policy = self._cited(POLICY, "", self._policy_id) if self._policy_id else None
        self.cites_absent = None in self._cites.values()

    def case(self) -> Case:
        header, inputs = self._header, self._inputs
        found = [inputs.header(ref) for ref in header.parents]
        parents = [parent for parent in found if parent is not None]
        claim = None if len(parents) == len(found) else header
        return Case(
            self.core, parents, inputs.body(self._ref), self, folds=inputs.folds, claim=claim
        )

    def policy(self) -> tuple[bytes, Policy]:
        if not self._policy_id:
            return b"", EMPTY_POLICY
        if self._policy is None:
            raise Unavailable("its policy is absent", Needs.POLICY_TEXT)
        ref = self._policy.ref
        if ref not in self._policies:
            self._policies[ref] = _compile(self._inputs.body(ref))
        compiled = self._policies[ref]
        if isinstance(compiled, Lack):
            raise Unavailable(*compiled)
        return ref.id, compiled

    def lookup(self, role: str, name: str) -> Header | None:
        if (role, name) not in self._cites:
            if role == STATE:
                self.unset_state.append(name)
            return None
        cited = self._cites[role, name]
        if cited is None:
            raise Unavailable(*_NO_CITATION)
        return cited

    def state_names(self) -> Iterable[str]:
        self.read_all_state = True
        return [name for role, name in self._cites if role == STATE]

    def run_node(self, seq: int) -> Header:
        found = self._inputs.in_run(self._header, seq)
        if found is None:
            raise Unavailable("an earlier node of its bound run is absent", Needs.RUN)
        return found

    def siblings(self) -> int:
        return self.core.decision.siblings

    def tally(self, core: pb.Core, name: str) -> pb.Tally:
        for recorded in core.decision.tallies:
            if recorded.total.name == name:
                return copy(recorded)
        raise BadProof(f"it cites no sum of the total {name!r:.100}")

    def sum(self, core: pb.Core, name: str, amount: Callable[[], Decimal]) -> Decimal:
        self.tally(core, name)
        if (sum := self._inputs.sum_of(self._header, name)) is None:
            raise Unavailable(f"the sum of the total {name!r} is not open")
        return sum

    def header(self, ref: Ref) -> Header:
        header = self._inputs.header(ref)
        if header is None:
            if ref == under_of(self.core):
                raise Unavailable("the delegation that it acts under is absent", Needs.CITATION)
            raise Unavailable("a parent's own parent is absent", Needs.PARENT)
        return header

    def body(self, ref: Ref) -> pb.Body:
        body = self._inputs.body(ref)
        if body is None:
            raise Unavailable("the fields of a node that it depends on are not open")
        return body

    def _cited(self, role: str, name: str, id: bytes) -> Header | None:
        ref = Ref(self._ref.partition, id)
        cited = self._inputs.header(ref)
        if cited is None:
            if role not in ROLES:
                raise BadProof(f"it cites a node as {role!r:.40}, which is no role")
            return None
        if not can_be_cited(cited.core, role, name, self.core):
            raise BadProof(f"it cites {ref} as {role!r:.40}, which that node is not")
        if not self._inputs.precedes(ref, self._ref):
            raise BadProof(f"it cites {ref}, which comes later in the log")
        return cited


def _compile(body: pb.Body | None) -> Policy | Lack:
    try:
        return PolicyFields(body).as_far_as_it_runs()
    except Unavailable as lacking:
        return lacking.lack
    except BadPolicy as error:
        return Lack(f"its policy cannot be compiled here: {error}", Needs.ENGINE)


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
        raise Unavailable(f"a rule cannot be run here: {ruling.detail}", Needs.ENGINE)
    then, now = _gist(failures), _gist(ruling.failures)
    why = _difference(then, now)
    if _builtins(then) != _builtins(now):
        return Replay(DIFFERS, why)
    decision = ruling.decision
    if recorded.cites != decision.cites or recorded.siblings != decision.siblings:
        why = why or "it does not cite exactly what admission reads"
    if recorded.tallies != decision.tallies:
        why = why or "it does not count toward exactly the totals that are for it"
    if recorded.warnings != decision.warnings:
        why = why or "it records other warnings than its policy gives"
    if refusal.approvable != ruling.approvable:
        why = why or "it misstates whether an approval would have admitted it"
    if why:
        return Replay(DIFFERS, why, other_engine=_by_other_engine(recorded, decision.engines))
    if _engine_names(recorded) == _engine_names(decision):
        return _UNCHANGED
    if _by_other_engine(recorded, decision.engines):
        return _not_rechecked([Lack("it names an engine that is not installed", Needs.ENGINE)])
    return Replay(DIFFERS, "it misstates the engines that ran")


def _compare_pieces(header: Header, pieces: PartialReplay) -> Replay | None:
    """What the rules that could be judged say against the record."""
    recorded = header.judged.decision
    then, now = _gist(header.core.refusal.failures), _gist(pieces.failures)
    # The record stands for each rule that could not be judged.
    judged = pieces.passed | pieces.warned | {rule for rule, _, _ in now}
    now += (one for one in then if one[0] not in judged)
    warnings = set(recorded.warnings)
    if set(then) != set(now):
        why = _difference(then, now)
    elif pieces.warned - warnings or pieces.passed & warnings:
        why = "it records other warnings than its policy gives"
    else:
        return None
    by_engine = _builtins(then) == _builtins(now)
    return Replay(
        DIFFERS, why, other_engine=by_engine and _by_other_engine(recorded, pieces.judge.engines)
    )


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


def _by_other_engine(recorded: pb.Decision, ours: Collection[str]) -> bool:
    """It names one that did not run here, or one that ran here also in another version."""
    theirs, names = set(recorded.engines), _engine_names(recorded)
    variants = (one for one in ours if one not in theirs and one.partition("/")[0] in names)
    return bool(ours) and (not theirs <= set(ours) or any(variants))
