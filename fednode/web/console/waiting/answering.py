"""Records a visitor's approval or denial, unless the step has moved on since they saw it."""

from __future__ import annotations

from http import HTTPStatus
from typing import NamedTuple

from fednode.errors import AlreadyRecorded, FednodeError, InvalidInput
from fednode.graph import kinds
from fednode.graph.fields.values import PERSON_FIELD
from fednode.graph.node import Refused
from fednode.report.approvals import NOTE_FIELD
from fednode.rpc.api_values import OwnApproval, RefusalState
from fednode.sdk.client import answers
from fednode.sdk.client.client import node_from
from fednode.web.console.waiting.card import MOST_NOTE_CHARS, StepCard
from fednode.web.json_api.failures import status_for

# "withdraw" is a denial by somebody who has seen that the step is approved.
APPROVE, DENY, WITHDRAW = "approve", "deny", "withdraw"


class NotRecorded(NamedTuple):
    why: str
    status: int = HTTPStatus.OK
    # The visitor's own answer is on record already, so there is no note to keep.
    is_repeat: bool = False


def record(card: StepCard, answer: str, note: str, seen: str) -> NotRecorded | None:
    """`seen` is how many approvals the step had when the form was drawn."""
    visit = card.visit
    try:
        if answer not in (APPROVE, DENY, WITHDRAW):
            raise InvalidInput("the form has no answer", remedy="Press Approve or Deny.")
        visit.caller.check_kind(kinds.APPROVAL)
        if len(note) > MOST_NOTE_CHARS:
            raise InvalidInput(
                f"a note has at most {MOST_NOTE_CHARS:,} characters", remedy="Shorten it."
            )
        if obstacle := _obstacle(card, answer, seen):
            return obstacle
        given = {NOTE_FIELD: note, PERSON_FIELD: visit.session.person}
        fields = {name: text for name, text in given.items() if text}
        if answer == APPROVE:
            visit.peer.approve(card.refusal, fields=fields)
        else:
            answers.deny(visit.peer, card.refusal, None, fields)
    except AlreadyRecorded as error:
        since = StepCard(visit, card.refusal, card.room)
        return _obstacle(since, answer, seen) or NotRecorded(f"Nothing was recorded: {error}.")
    except Refused as refused:
        why = f"Your approval was refused by {', '.join(refused.rules)}: {refused.reason}"
        return NotRecorded(why, HTTPStatus.FORBIDDEN)
    except FednodeError as error:
        return NotRecorded(f"That did not work: {error}. {error.remedy}", status_for(error))
    return None


def _obstacle(card: StepCard, answer: str, seen: str) -> NotRecorded | None:
    """Asked first, since an approval that admission refuses stays in the log, with its note."""
    standing, actor = card.standing, card.visit.caller.actor
    if answer == APPROVE:
        # Even if it has expired: a form that is sent again is no new decision.
        unseen = standing.approvals[int(seen[:9]) if seen.isdecimal() else 0 :]
        is_repeat = any(node_from(one).actor == actor for one in unseen)
    else:
        is_repeat = card.denial is not None and card.denial.node.actor == actor
    if is_repeat:
        return NotRecorded("Your answer is on record, and was not repeated.", is_repeat=True)
    if not card.is_open or (standing.state == RefusalState.APPROVED and answer != WITHDRAW):
        return NotRecorded("This was settled before your answer came, so yours was not recorded.")
    if answer != APPROVE or card.takes_approval:
        return None
    if standing.own_approval == OwnApproval.GIVEN:
        return NotRecorded("It already has every approval that you could give.")
    return NotRecorded("You cannot approve this step.", HTTPStatus.FORBIDDEN)
