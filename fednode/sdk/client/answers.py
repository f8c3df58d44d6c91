"""A person's answer to a refusal: reading it, saying no, and waiting for it."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

from fednode.errors import (
    AlreadyRecorded,
    CutOff,
    Erased,
    InvalidInput,
    NewerFormat,
    NotFound,
    RunEnded,
    StillWaiting,
)
from fednode.graph import kinds
from fednode.graph.node import Node, RefusalAnswer, Refused
from fednode.graph.proposal import Proposal, text_of
from fednode.rpc.api_values import RefusalState
from fednode.rpc.declarations import PASSING
from fednode.sdk.client.client import Client, in_run, node_from, total_from
from fednode.sdk.client.following import wait_for_growth
from fednode.sdk.concurrency import waiting_in_thread
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb

# The names of denials: a person's, and the one that takes a repeat of that step off the queue.
DENY, DENIED_BEFORE = "deny", "denied-before"
_REPEATS = "repeats"
# A new refusal is compared with so many of its run's latest denials.
MOST_COMPARED = 64

_PAUSE_SECONDS = 0.2


class AnswerSoFar(NamedTuple):
    # A `RefusalState`, unless the peer is newer.
    state: str
    # Somebody has approved it, although that may be too little or too long ago.
    has_approval: bool = False
    denial: Node | None = None
    # While it waits, the policy in force, unless that is the one that refused it.
    new_policy: str = ""


def standing_of(client: Client, refusal: str) -> AnswerSoFar:
    try:
        read = read_standing(client, refusal)
    except NewerFormat:
        # A peer of the first release takes one approval for each refusal, and no denial.
        lineage = client.get(refusal).lineage
        approvals = in_run(client, lineage, children_of=refusal, kind=kinds.APPROVAL)
        return AnswerSoFar(
            RefusalState.APPROVED if approvals else RefusalState.WAITING, bool(approvals)
        )
    return AnswerSoFar(read.state, bool(read.approvals), denial_in(client, read), read.new_policy)


def answers_in(client: Client, lineage: str, kind: str, **request: Any) -> list[Node]:
    try:
        return in_run(client, lineage, kind=kind, **request)
    except InvalidInput:
        # A peer of the first release does not know that kind.
        if kind != kinds.DENIAL:
            raise
        return []


def deny(client: Client, refusal: Node, actor: str | None, fields: dict[str, str] | None) -> Node:
    """Also ends its run's other refusals of that step, whose approvals would let a repeat run."""
    denial = _commit_denial(client, refusal, DENY, fields, actor)
    for other in _others_of_step(client, refusal):
        _repeat_denial(client, other, denial, actor)
    return denial


def decline(client: Client, refusal: Node, note: str | None = None) -> Refused:
    """For a framework's own "no" to one call. It names nobody, so the step's actor denies."""
    # It may have no wait left to end, and a peer of the first release takes no denial.
    with suppress(AlreadyRecorded, NewerFormat):
        read_standing(client, refusal.ref)
        _commit_denial(client, refusal, DENY, with_note(note), refusal.actor)
    refused = with_totals(client, Refused(refusal))
    return refused.with_denial(standing_of(client, refusal.ref).denial)


def with_totals(client: Client, refused: Refused) -> Refused:
    """For a refusal that was read from the log, and so came with no receipt."""
    refusal = refused.refusal
    if refused.totals_read is not None or not refusal.header.judged.decision.tallies:
        return refused
    read = read_standing(client, refusal.ref, explain=True)
    totals = [*map(total_from, read.totals)]
    return Refused(refusal, refused.detail, totals, refused.denial, read.totals_read)


def with_denial(client: Client, refused: Refused, *, is_new: bool) -> Refused:
    """If it has one. A refusal that repeats a denied step gets one now."""
    refusal, refused = refused.refusal, with_totals(client, refused)
    if not is_new:
        standing = standing_of(client, refusal.ref)
        if standing.state != RefusalState.WAITING or standing.has_approval:
            return refused.with_denial(standing.denial)
    if (denial := _earlier_denial(client, refusal)) is not None:
        _repeat_denial(client, refusal, denial, refusal.actor)
    return refused.with_denial(denial)


def seconds_of(what: str, span: float | timedelta) -> float:
    seconds = span.total_seconds() if isinstance(span, timedelta) else span
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds >= 0:
        raise InvalidInput(f"{what} is a number of seconds, 0 or more, not {span!r:.40}")
    return seconds if seconds < 2**63 else math.inf


def wait(
    client: Client, refusal: str, seconds: float, policies: set[str] | None = None
) -> RefusalAnswer:
    """Given the new policies seen so far, it stops at another, and adds that to them."""
    return next(one for one in _looks(client, refusal, seconds, policies) if one is not None)


async def await_answer(
    client: Client, refusal: str, seconds: float, policies: set[str] | None = None
) -> RefusalAnswer:
    look = _looks(client, refusal, seconds, policies).__next__
    while (answer := await waiting_in_thread(look)) is None:
        pass
    return answer


def _commit_denial(
    client: Client, refusal: Node, name: str, fields: dict[str, str] | None, actor: str | None
) -> Node:
    denial = Proposal(kinds.DENIAL, refusal.lineage, name, [refusal], fields, actor=actor)
    return client.commit(denial)


def with_note(note: str | None) -> dict[str, str] | None:
    return None if note is None else {"note": text_of("a note", note)}


def _repeat_denial(client: Client, refusal: Node, denial: Node, actor: str | None) -> None:
    with suppress(AlreadyRecorded):
        _commit_denial(client, refusal, DENIED_BEFORE, {_REPEATS: denial.ref}, actor)


def _looks(
    client: Client, refusal: str, seconds: float, policies: set[str] | None
) -> Iterator[RefusalAnswer | None]:
    """None after each short wait, so that the caller can stop. It outlasts the peer's absence."""
    deadline, read, lineage = time.monotonic() + seconds, None, ""
    while True:
        left = deadline - time.monotonic()
        try:
            if read is not None:
                lineage = lineage or client.get(refusal).lineage
                wait_for_growth(client.endpoint, read.size, left, lineage=lineage)
            # Even with no news in its run, since a new policy may ask for less.
            read = read_standing(client, refusal)
            if read.state != RefusalState.WAITING:
                yield _answer(client, refusal, read)
        except (*PASSING, CutOff):
            if left <= 0 and read is None:
                raise
            read = None
            time.sleep(max(0.0, min(left, _PAUSE_SECONDS)))
        if read is not None and policies is not None and read.new_policy not in {"", *policies}:
            policies.add(read.new_policy)
            raise StillWaiting(f"{refusal} still waits, under a new policy")
        if read is not None and time.monotonic() >= deadline:
            has = f", and has {read.given} of {read.needed} approvals" if read.given else ""
            raise StillWaiting(f"{refusal} still waits after {seconds:g} seconds{has}")
        yield None


def _answer(client: Client, refusal: str, read: api.ReadStandingResponse) -> RefusalAnswer:
    match read.state:
        case RefusalState.APPROVED | RefusalState.USED:
            return RefusalAnswer(True, tuple(read.approvers))
        case RefusalState.DENIED:
            denied = Refused(client.get(refusal), denial=denial_in(client, read))
            return RefusalAnswer(False, denied_by=denied.denied_by, note=denied.note)
        case RefusalState.CLOSED:
            raise RunEnded(f"the run of {refusal} has ended, so no answer will come")
        case RefusalState.ERASED:
            raise Erased(f"a field of {refusal} was erased, so no approval can admit it")
    raise InvalidInput(
        f"no approval could admit {refusal}, so no answer will come",
        remedy="Wait only for a refusal that is `approvable`.",
    )


def read_standing(
    client: Client, refusal: str, *, explain: bool = False
) -> api.ReadStandingResponse:
    request = api.ReadStandingRequest(refusal=refusal, explain=explain)
    return client.endpoint.call(request, api.ReadStandingResponse)


def denial_in(client: Client, read: api.ReadStandingResponse) -> Node | None:
    if read.state != RefusalState.DENIED:
        return None
    return _original(client, node_from(read.ended_by))


def _original(client: Client, denial: Node) -> Node:
    """The person's own, whose note is in no other node and so can be erased.

    An agent may have written the pointer, so it counts only if both deny the same step.
    """
    if denial.name == DENIED_BEFORE and isinstance(ref := denial.fields.get(_REPEATS), str):
        with suppress(InvalidInput, NotFound):
            first = client.get(ref)
            if (first.kind, first.lineage) == (kinds.DENIAL, denial.lineage):
                steps = [_step_of(client.get(one.parents[0])) for one in (first, denial)]
                return first if steps[0] == steps[1] else denial
    return denial


def _earlier_denial(client: Client, refusal: Node) -> Node | None:
    """Of the same step with the same values, earlier in its run."""
    denials = answers_in(client, refusal.lineage, kinds.DENIAL, at=refusal.index)
    for denial in reversed(denials[-MOST_COMPARED:]):
        if _step_of(client.get(denial.parents[0])) == _step_of(refusal):
            return _original(client, client.get(denial))
    return None


def _others_of_step(client: Client, refusal: Node) -> list[Node]:
    """That an approval could admit. One query reads them all, and few are parsed."""
    alike: dict[str, Any] = {"kind": kinds.REFUSAL, "name": refusal.name, "actor": refusal.actor}
    request = api.QueryRequest(lineage=refusal.lineage, one_run=True, **alike)
    pages = client.endpoint.stream(request, api.QueryResponse)
    values, step = _values_in(refusal.encoded_fields), _step_of(refusal)
    found = (one for page in pages for one in page.nodes if _values_in(one.fields) == values)
    return [
        other
        for other in map(node_from, found)
        if other.ref != refusal.ref and other.record["approvable"] and _step_of(other) == step
    ]


def _values_in(fields: Iterable[pb.Field]) -> dict[str, object]:
    return {one.name: (one.encoding, one.value, one.commitment) for one in fields}


def _step_of(refusal: Node) -> tuple[object, ...]:
    record = refusal.record
    # A delegation's expiry may count from the time of each attempt.
    terms = record["record"] | {"expires": None}
    return record["kind"], refusal.name, refusal.actor, terms, _values_in(refusal.encoded_fields)
