"""One status from those of several replicas: each part of it is what f+1 of them back."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from google.protobuf.message import Message

from fednode.errors import FednodeError, ReplicasAway
from fednode.replication.client.own_words.hearing import Hearing, only
from fednode.replication.client.quorum import Quorum
from fednode.replication.handling import BEHIND, DISAGREES, OK, REBUILDING, UNREACHABLE
from fednode.v1 import api_pb2 as api

M = TypeVar("M", bound=Message)

# What tells one row of a list from the others.
_ROW_NAMES = ("code", "partition", "name")
# Blocks come several times a second, so honest answers differ by a few.
_MOST_BLOCKS_BEHIND = 20
# Once one has answered. A replica may itself be waiting for a silent peer.
_STRAGGLER_SECONDS = 5.0
_NEXT_STEP = "Look at that replica's machine and its log. If it has stopped, start it."
SERVE_EACH = "Run `fednode serve` in each replica's directory. If they run, look at their logs."


def status(quorum: Quorum, request: api.StatusRequest) -> list[api.StatusResponse]:
    """It answers while any replica does, since it is needed most when too few do."""
    hearing = Hearing(quorum, request, partial(only, api.StatusResponse))
    hearing.until(lambda: len(hearing.heard) > quorum.liars or hearing.failed, _STRAGGLER_SECONDS)
    if not hearing.heard:
        raise ReplicasAway(str(hearing.shortfall()), remedy=SERVE_EACH)
    said = {line.name: answer for line, answer in hearing.heard.items()}
    failed = {line.name: error for line, error in hearing.failed.items()}
    names = [line.name for line in quorum.lines]
    listed = {row.name for answer in said.values() for row in answer.replicas}
    if listed != set(names) and quorum.learn_roster():
        return status(quorum, request)
    return [status_from(quorum.partition, names, said, failed, quorum.liars)]


def members(quorum: Quorum, request: api.ListMembersRequest) -> list[api.ListMembersResponse]:
    said = Hearing(quorum, request, partial(only, api.ListMembersResponse)).until_a_quorum()
    agreed = backed(said, quorum.liars)
    agreed.members.sort(key=lambda one: (one.partition != quorum.partition, one.partition))
    agreed.concerns.sort(key=lambda one: not one.is_problem)
    return [agreed]


def status_from(
    partition: str,
    names: Sequence[str],
    said: Mapping[str, api.StatusResponse],
    failed: Mapping[str, FednodeError],
    liars: int,
) -> api.StatusResponse:
    whole = backed(list(said.values()), liars)
    whole.partition = partition
    by_others = {row.name: row for row in whole.replicas}
    rows = [_own_row(name, said.get(name), failed.get(name)) for name in names]
    height = _reached([row.height for row in rows], liars)
    for row in rows:
        if (other := by_others.get(row.name)) and other.state in (DISAGREES, REBUILDING):
            row.state = other.state
        elif row.state == OK and row.height + _MOST_BLOCKS_BEHIND < height:
            row.state = BEHIND
    concerns = [*_of_replicas(rows, liars), *whole.concerns]
    for field in ("replicas", "concerns"):
        whole.ClearField(field)
    whole.replicas.extend(rows)
    whole.concerns.extend(sorted(concerns, key=lambda one: not one.is_problem))
    whole.problems[:] = [one.what for one in concerns if one.is_problem]
    whole.warnings.extend(one.what for one in concerns if one.code == "replica")
    return whole


def backed(said: Sequence[M], liars: int) -> M:
    """A number is one that f+1 have reached. Any other value, or row, is one that f+1 give."""
    whole = type(said[0])()
    for field in whole.DESCRIPTOR.fields:
        values = [getattr(one, field.name) for one in said]
        if field.message_type is not None:
            getattr(whole, field.name).extend(_rows(values, liars))
        elif field.is_repeated:
            given = Counter(item for items in values for item in dict.fromkeys(items))
            getattr(whole, field.name).extend(item for item in given if given[item] > liars)
        elif isinstance(values[0], int):
            if reached := _reached(values, liars):
                setattr(whole, field.name, reached)
        else:
            # Of two that f+1 give, something is more news than nothing.
            counted = Counter(filter(None, values)).most_common(1)
            setattr(whole, field.name, next((one for one, n in counted if n > liars), ""))
    if isinstance(whole, api.Concern) and not whole.what:
        whole.what = f"{whole.code}, which the replicas put in different words"
    if isinstance(whole, api.PeerStatus | api.MemberStatus) and not whole.state:
        whole.state = UNREACHABLE
    if isinstance(whole, api.SinkStatus) and sum(bool(one.problem) for one in said) > liars:  # type: ignore[attr-defined]
        whole.problem = whole.problem or "it fails, in different ways for different replicas"
    return whole


def _rows(lists: Iterable[Iterable[M]], liars: int) -> list[M]:
    alike: dict[Any, list[M]] = defaultdict(list)
    for rows in lists:
        seen = Counter[Any]()
        for row in rows:
            name = tuple(getattr(row, one, "") for one in _ROW_NAMES)
            # No replica backs one row twice.
            alike[name, seen[name]].append(row)
            seen[name] += 1
    return [backed(rows, liars) for rows in alike.values() if len(rows) > liars]


def _reached(numbers: Sequence[int], liars: int) -> int:
    return sorted(numbers)[-1 - liars] if len(numbers) > liars else 0


def _own_row(
    name: str, answer: api.StatusResponse | None, error: FednodeError | None
) -> api.ReplicaStatus:
    if answer is None:
        detail = f"{error or 'it did not answer in time'!s:.200}"
        state = REBUILDING if error and error.cause == REBUILDING else UNREACHABLE
        return api.ReplicaStatus(name=name, state=state, detail=detail)
    own = next((row for row in answer.replicas if row.name == name), api.ReplicaStatus())
    state = own.state if own.state in (DISAGREES, REBUILDING) else OK
    detail = own.detail or "; ".join(answer.problems)
    return api.ReplicaStatus(
        name=name, state=state, height=own.height, size=own.size, detail=detail[:200]
    )


def _of_replicas(rows: Sequence[api.ReplicaStatus], liars: int) -> Iterable[api.Concern]:
    concern = partial(
        api.Concern, next_step=_NEXT_STEP, commands=["fednode health", "fednode serve"]
    )
    ailing, needed = [row for row in rows if row.state != OK], 2 * liars + 1
    if len(rows) - len(ailing) < needed:
        what = (
            f"nothing can be committed: {needed} of the {len(rows)} replicas must agree, "
            f"and only {len(rows) - len(ailing)} can"
        )
        yield concern(code="replicas-away", what=what, is_problem=True)
    for row in ailing:
        is_what = "disagrees with the others" if row.state == DISAGREES else f"is {row.state}"
        yield concern(code="replica", what=f"{row.name} {is_what}")
