"""Whether a step's effect runs. `decide` says, and `admit` carries that out.

Invariant: an effect that may have happened runs again only if its step is idempotent, or if an
outcome on record says that it took none. docs/design/resuming.md gives the reasons.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from fednode.errors import ApprovalOutdated, FednodeError, InDoubt, KeyConflict, NotApproved
from fednode.graph import kinds
from fednode.graph.node import Node, Refused
from fednode.rpc.api_values import MOST_REPEATED, RefusalState
from fednode.sdk.client.client import Client, Committed, in_run
from fednode.sdk.run import keys
from fednode.sdk.run.comparison import Differs, GivenFields, Likeness, with_fields
from fednode.sdk.run.repeats import Repeats, Reservation
from fednode.v1 import api_pb2 as api

if TYPE_CHECKING:
    from fednode.sdk.client.answers import AnswerSoFar

# The outcomes that leave a step to be attempted again: an operator's word that it took no effect,
# and a step that paused or never began.
UNFINISHED = ("retry", "interrupted")


class Action(Enum):
    RUN = auto()
    RETURN_RESULT = auto()
    # `Refused` for a refusal, and `InDoubt` for a step.
    RAISE = auto()
    # These two commit the step under its next key, and that attempt is decided in its turn.
    RETRY_APPROVED = auto()
    ATTEMPT_AGAIN = auto()


class Decision(NamedTuple):
    action: Action
    # The result to return.
    outcome: Node | None = None


class MayRepeat(NamedTuple):
    """What a framework that makes its own attempts allows of one, besides an unfinished outcome."""

    if_unended: bool = False
    # The statuses of outcomes.
    after: tuple[str, ...] = ()


NEVER, ALWAYS = MayRepeat(), MayRepeat(True, kinds.OUTCOME_STATUSES)
# The statuses that leave a step with no result.
FAILURES = ("failed", "refused")


@dataclass
class StepCall:
    """One call of a step by the program."""

    client: Client
    repeats: Repeats
    reservation: Reservation
    # With the parents, the zone and the key that its place in the run gives it.
    proposal: api.Proposal
    key: str
    given: GivenFields
    # A record with no outcome leaves no doubt, as for a step that has no block to run.
    is_repeatable: bool
    # Its caller will wait for a person, and so asks no question twice.
    is_patient: bool = False

    def keyed(self, key: str) -> Node | None:
        return next(self.client.query(self.proposal.lineage, key=key), None)

    def is_same(self, attempt: Node | api.Proposal) -> bool:
        """An approval of that attempt is an approval of this call."""
        fields = attempt.encoded_fields if isinstance(attempt, Node) else attempt.fields
        return self.given.likeness(fields) is Likeness.SAME


class Attempt(NamedTuple):
    """The attempt at which a call has come to rest."""

    call: StepCall
    committed: Committed
    decision: Decision
    # It is the retry of an earlier attempt, and has that attempt's parents.
    has_earlier_parents: bool
    # Earlier admissions of the step, which this one replaces.
    superseded: tuple[Node, ...]
    # A recorded refusal gave way to it, so the program does not repeat the step as it once did.
    is_past_refusal: bool
    # The refusal is that of an earlier call, and this one has stored nothing under its key.
    is_borrowed: bool = False

    def error(self) -> FednodeError:
        committed = self.committed
        if not committed.is_refusal:
            return in_doubt(committed.node)
        return as_it_stands(self.call.client, committed.refused(), is_new=not committed.replayed)

    def may_get_through(self) -> bool:
        """For a refusal: enough approvals of it would let this same call run."""
        return all(later.kind == kinds.REFUSAL for later in _later_repeats(self.call))


def as_it_stands(client: Client, refused: Refused, *, is_new: bool) -> Refused:
    """A refusal's header never changes, so whether it was denied must be asked."""
    if not refused.refusal.header.core.refusal.approvable:
        return refused
    from fednode.sdk.client import answers

    return answers.with_denial(client, refused, is_new=is_new)


def _standing(client: Client, refusal: str) -> AnswerSoFar:
    from fednode.sdk.client import answers

    return answers.standing_of(client, refusal)


def in_doubt(step: Node) -> InDoubt:
    return InDoubt(
        f"{step.name!r} was admitted as {step.ref} and has no outcome, so it may have taken effect",
        remedy=f"Find out, then run `fednode resolve {step.ref}` with --ok, --failed or --retry.",
    )


def outcome_that_stands(step: Node, may_repeat: MayRepeat = NEVER) -> str | None:
    """None if the admitted step is to be attempted again. Raises `InDoubt` if nobody can say."""
    if step.outcome is None:
        if decide_unended(step, is_repeatable=may_repeat.if_unended) is Action.RAISE:
            raise in_doubt(step)
        return None
    is_spent = step.outcome["status"] in (*UNFINISHED, *may_repeat.after)
    return None if is_spent else str(step.outcome["ref"])


def decide_further(last: Node, is_same: Callable[[Node], bool]) -> Action:
    """How a framework's next attempt follows its last, when no outcome stands."""
    waits = last.kind == kinds.REFUSAL and last.record["approvable"]
    return Action.RETRY_APPROVED if waits and is_same(last) else Action.ATTEMPT_AGAIN


def decide_sent(attempt: Committed, *, is_key_shared: bool = False) -> Action:
    """For a new attempt. Under a key that others send too, one on record may be running there."""
    is_anothers = is_key_shared and attempt.replayed
    return Action.RAISE if attempt.is_refusal or is_anothers else Action.RUN


def decide_unended(
    step: Node, *, is_repeatable: bool = False, is_answered: bool = False, is_stopped: bool = False
) -> Action:
    """For a step that was found with no outcome. `RAISE` leaves it in doubt.

    It is answered if its delegate has replied, and stopped if no such step could be admitted now.
    """
    if is_answered:
        return Action.RETURN_RESULT
    may_repeat = step.header.core.idempotent or is_repeatable
    return Action.RUN if may_repeat and not is_stopped else Action.RAISE


def decide(call: StepCall, attempt: Committed, key: str) -> Decision:
    """What the program does about the attempt that has `key`. It only reads."""
    if not attempt.replayed:
        return Decision(decide_sent(attempt))
    node, next_key = attempt.node, keys.next_attempt(attempt.node, key)

    if attempt.is_refusal:
        if not _may_go_past(call, node, next_key):
            return Decision(Action.RAISE)
        if not node.record["approvable"]:
            return Decision(Action.ATTEMPT_AGAIN)
        if call.is_same(node):
            return Decision(Action.RETRY_APPROVED)
        if _has_used_approval(call.client, node):
            return _with_approval_used(call, next_key)
        # Its `self` has changed, so it needs an approval of its own.
        return Decision(Action.ATTEMPT_AGAIN)

    if (step := call.client.get(node)).outcome is not None:
        if (ref := outcome_that_stands(step)) is None:
            return Decision(Action.ATTEMPT_AGAIN)
        return Decision(Action.RETURN_RESULT, call.client.get(ref))
    # It would run again under this admission, whose approval may be for another `self`.
    is_rerun_method = node.header.core.idempotent and call.given.has_receiver
    is_approved_method = is_rerun_method and _refusal_behind(call.client, node)
    if is_approved_method and (not call.is_same(node) or call.keyed(next_key)):
        return Decision(Action.ATTEMPT_AGAIN)
    return Decision(decide_unended(node, is_repeatable=call.is_repeatable))


def _may_go_past(call: StepCall, refusal: Node, next_key: str) -> bool:
    """Not if the program repeated the step and got through: its effect would come twice."""
    is_approvable = refusal.record["approvable"]
    causes = {failure["cause"] for failure in refusal.record["failures"]}
    if not is_approvable and not causes <= {kinds.ABSENT}:
        return False
    if call.keyed(next_key):
        return True
    if not is_approvable:
        return not call.keyed(keys.repeat(call.key, call.reservation.number + 1))
    standing = _standing(call.client, refusal.ref)
    if not standing.has_approval or standing.state in (RefusalState.WAITING, RefusalState.DENIED):
        return False
    return all(later.kind == kinds.REFUSAL for later in _later_repeats(call))


def _with_approval_used(call: StepCall, next_key: str) -> Decision:
    """The refusal stands, unless an earlier run went on from it."""
    return Decision(Action.ATTEMPT_AGAIN if call.keyed(next_key) else Action.RAISE)


def admit(call: StepCall) -> Attempt:
    """Commits the step, and goes on from attempt to attempt until one is to run, return or raise.

    Raises `Differs` if a key on the way belongs to another step.
    """
    key = keys.repeat(call.key, call.reservation.number)
    sent = _send_approved(call, key)
    standings = {} if sent else _earlier_standings(call)
    if any(one.state == RefusalState.APPROVED for one in standings.values()):
        # The last approval may have come only after that try.
        sent = _send_approved(call, key)
    held = None if sent else _refusal_that_holds(call, key, standings)
    if held and not (sent := _send_under_new_policy(call, held, key)):
        stands = Committed(held, True, ""), Decision(Action.RAISE)
        return Attempt(call, *stands, False, (), False, is_borrowed=True)
    committed, has_earlier_parents = sent or _send_anew(call, key)
    superseded: tuple[Node, ...] = ()
    is_past_refusal = False
    while True:
        node, retry = committed.node, None
        if committed.replayed:
            call.repeats.met.add(node.ref)
        decision = decide(call, committed, key)
        if decision.action is Action.RETRY_APPROVED:
            next_key = keys.next_attempt(node, key)
            as_refused = with_fields(call.proposal, node.encoded_fields)
            try:
                retry = _send(call, _retry_of(as_refused, [node.ref]), next_key)[0], True
            except ApprovalOutdated:
                decision = Decision(Action.ATTEMPT_AGAIN)
            except NotApproved:
                # Only the peer can say so, since another process may be using it right now.
                decision = _with_approval_used(call, next_key)
        elif call.is_patient and committed.replayed and decision.action is Action.RAISE:
            retry = _send_under_new_policy(call, node, keys.next_attempt(node, key))
            decision = Decision(Action.ATTEMPT_AGAIN) if retry else decision
        if decision.action not in (Action.RETRY_APPROVED, Action.ATTEMPT_AGAIN):
            return Attempt(
                call, committed, decision, has_earlier_parents, superseded, is_past_refusal
            )
        if committed.is_refusal:
            is_past_refusal = True
        else:
            superseded = (*superseded, node)
        key = keys.next_attempt(node, key)
        committed, is_retry = retry or _send(call, call.proposal, key)
        has_earlier_parents = has_earlier_parents and is_retry


def remember_refusals(attempt: Attempt) -> None:
    """So that the program's next call of the step can use their approvals."""
    call, has_receiver = attempt.call, attempt.call.given.has_receiver
    repeats, reservation = call.repeats, call.reservation
    if attempt.is_borrowed:
        repeats.release(reservation)
    elif attempt.committed.is_refusal:
        repeats.refused(reservation, call.proposal, attempt.committed.node, has_receiver)
    elif attempt.is_past_refusal and has_receiver and not reservation.proposal.key:
        # The refusals that followed it may have been another object's, whose turn is to come.
        refusals = (node for node in _later_repeats(call) if node.kind == kinds.REFUSAL)
        repeats.passed_by(reservation, call.proposal, refusals)


# Sending an attempt. Each of these also says whether it is the retry of an earlier one.


def _send_approved(call: StepCall, key: str) -> tuple[Committed, bool] | None:
    """As a retry, if this process met a refusal of the step that has since been approved."""
    proposal, earlier = call.proposal, call.reservation.earlier
    if earlier and earlier.unbegun and not earlier.count:
        return _send(call, earlier.unbegun, key)[0], False
    maybe_approved = call.repeats.answered.narrow
    for refused, refusals in maybe_approved([*earlier.retries.values()] if earlier else []):
        if call.is_same(refused):
            with suppress(NotApproved):
                committed, _ = _send(call, _retry_of(refused, refusals), key)
                return committed, refused.parents != proposal.parents
    if same := [one for one in maybe_approved(call.reservation.elsewhere) if call.is_same(one[0])]:
        fields = same[-1][0].fields
        refusals = [ref for one, refs in same if one.fields == fields for ref in refs]
        with suppress(NotApproved):
            return _send(call, _retry_of(with_fields(proposal, fields), refusals), key)[0], True
    return None


def _send_under_new_policy(call: StepCall, last: Node, key: str) -> tuple[Committed, bool] | None:
    """None unless that admits a step that waits. A second refusal would split the approvals."""
    if not last.header.core.refusal.approvable or not _standing(call.client, last.ref).new_policy:
        return None
    if all(later.kind == kinds.REFUSAL for later in _later_repeats(call)):
        again = api.Proposal(repeats=[last.ref], only_if_admitted=True)
        again.MergeFrom(call.proposal)
        with suppress(NotApproved):
            return _send(call, again, key)[0], False
    return None


def _send_anew(call: StepCall, key: str) -> tuple[Committed, bool]:
    committed, is_retry = _send(call, call.proposal, key)
    return committed, is_retry and (call.reservation.earlier is None or call.proposal.run_labels)


def _send(call: StepCall, proposal: api.Proposal, key: str) -> tuple[Committed, bool]:
    if (earlier := call.reservation.earlier) and earlier.waiting:
        repeat = api.Proposal(repeats=earlier.waiting)
        repeat.MergeFrom(proposal)
        del repeat.repeats[:-MOST_REPEATED]
        proposal = repeat
    own, proposal.key = proposal.key, key
    try:
        return call.client.send([proposal])[0], False
    except KeyConflict as conflict:
        recorded = call.keyed(key)
        if recorded is None:
            raise
        if met := _send_as_recorded(call, proposal, call.client.get(recorded)):
            return met
        # A peer of the first release does not name the parts.
        how = f"it differs in: {conflict.cause}" if conflict.cause else "it differs"
        raise Differs(recorded, how) from None
    finally:
        proposal.key = own


def _send_as_recorded(
    call: StepCall, proposal: api.Proposal, recorded: Node
) -> tuple[Committed, bool] | None:
    """None unless it is that call. The peer compares all but the fields."""
    # What has not ended could be run on this admission. For a method, `decide` sees to that.
    is_open = recorded.kind != kinds.REFUSAL and recorded.outcome is None
    likeness = call.given.likeness(recorded.encoded_fields)
    if likeness < (Likeness.SAME if is_open and not call.given.has_receiver else Likeness.ALIKE):
        return None
    as_it_was = with_fields(proposal, recorded.encoded_fields)
    with suppress(KeyConflict, NotApproved):
        return call.client.send([as_it_was])[0], False
    # A program that resumes skips a failed step, and never meets the refusal inside it.
    if refusal := _refusal_behind(call.client, recorded):
        as_it_was.retry_of[:] = [refusal]
        with suppress(KeyConflict, NotApproved):
            return call.client.send([as_it_was])[0], True
    return None


def _retry_of(proposal: api.Proposal, refusals: list[str]) -> api.Proposal:
    retry = api.Proposal(retry_of=refusals)
    retry.MergeFrom(proposal)
    return retry


# Reading the record.


def _earlier_standings(call: StepCall) -> dict[str, AnswerSoFar]:
    """Of the step's earlier refusals that may have an answer, or that the caller would wait for."""
    earlier = call.reservation.earlier
    # Not those under other keys, which a second run may never meet.
    retries = [*earlier.retries.values()] if earlier else []
    narrowed = call.repeats.answered.narrow(retries)
    asked = [ref for one, refs in narrowed if call.is_same(one) for ref in refs]
    if call.is_patient:
        asked += [next(reversed(one.refusals)) for one in retries if call.is_same(one.proposal)]
    return {ref: _standing(call.client, ref) for ref in dict.fromkeys(asked)}


def _refusal_that_holds(call: StepCall, key: str, standings: dict[str, AnswerSoFar]) -> Node | None:
    """An earlier call's, if a new refusal would ask again after a no, or split the approvals."""
    # An approved one has just been retried in vain, as when the run has gained a label.
    waiting = {ref: one for ref, one in standings.items() if one.state == RefusalState.WAITING}
    held = [ref for ref, one in standings.items() if one.denial is not None]
    held += [ref for ref, one in waiting.items() if one.has_approval]
    held += reversed(waiting) if call.is_patient else ()
    # A second run must meet whatever the first one stored.
    return call.client.get(held[0]) if held and not call.keyed(key) else None


def _later_repeats(call: StepCall) -> Iterator[Node]:
    """The recorded attempts of the program's later calls of the step."""
    number = call.reservation.number + 1
    while node := call.keyed(key := keys.repeat(call.key, number)):
        while node is not None:
            yield node
            node = call.keyed(key := keys.next_attempt(node, key))
        number += 1


def _has_used_approval(client: Client, refusal: Node) -> bool:
    answers = (one for one in _children(client, refusal) if one.parents[0] == refusal.ref)
    return any(_children(client, one, refusal.header.judged.kind) for one in answers)


def _refusal_behind(client: Client, attempt: Node) -> str | None:
    """The refusal that it is the retry of, if any."""
    for ref in reversed(attempt.parents):
        if ref.startswith(f"{client.partition}@"):
            parent = client.get(ref)
            if parent.kind == kinds.APPROVAL:
                return parent.parents[0]
    return None


def _children(client: Client, parent: Node, kind: str = "") -> list[Node]:
    return in_run(client, parent.lineage, children_of=parent.ref, kind=kind)
