"""How many steps were refused in each of the latest hours, days or months, and by which rules."""

from __future__ import annotations

from functools import cache

from fednode.errors import Damaged, InvalidInput
from fednode.graph.names import is_under
from fednode.graph.times import DAY, HOUR, MONTH, window_end, window_start
from fednode.graph.user_input import typed_lineage
from fednode.partition.auth.caller import Caller
from fednode.store.store import Store
from fednode.store.tables import refusals
from fednode.v1 import api_pb2 as api

MOST_WINDOWS = 1000


def count_refusals(
    store: Store, request: api.CountRefusalsRequest, caller: Caller, now: int
) -> list[api.CountRefusalsResponse]:
    """Oldest first, with those that have none."""
    window, starts = request.window, _starts(request, now)
    lineage = caller.narrowed(request.lineage and typed_lineage(request.lineage))
    counts = {start: api.CountRefusalsResponse(start=start) for start in starts}
    with store.reading() as tables:

        @cache
        def name_of(digest: str) -> str:
            first = tables.marked(refusals.FIRST_REFUSAL, digest)
            if first is None or digest not in (names := refusals.rules_of(first.header.core)):
                raise Damaged("a count of refusals is for a rule that refused nothing")
            return names[digest]

        is_whole = not lineage or is_under(tables.partition, lineage)
        place, end = tables.partition if is_whole else lineage, window_end(window, starts[-1]) or 0
        for time, rule, total in refusals.counted(tables.session, place, window, starts[0], end):
            count = counts[window_start(window, time)]
            if rule == refusals.ANY_RULE:
                count.refusals += total
            else:
                count.rules[name_of(rule)] += total
    return list(counts.values())


def _starts(request: api.CountRefusalsRequest, now: int) -> list[int]:
    if request.window not in (HOUR, DAY, MONTH):
        raise InvalidInput(
            f"refusals are not counted by {request.window!r:.40}",
            remedy="Count them by hour, day or month.",
        )
    if not 1 <= request.last <= MOST_WINDOWS:
        raise InvalidInput(f"`last` is from 1 to {MOST_WINDOWS:,}, not {request.last:,}")
    starts = [window_start(request.window, now)]
    while len(starts) < request.last and starts[-1] > 0:
        starts.append(window_start(request.window, starts[-1] - 1))
    return starts[::-1]
