"""A page of runs, the last to start first.

Each part of a search has an index that leads to runs, and which is quickest is not known. So they
are read in turns, and the one that has got furthest names the runs to check.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from fednode.admission.state import CLOSED
from fednode.errors import InvalidInput
from fednode.graph import kinds
from fednode.graph.names import is_reserved, is_under
from fednode.graph.user_input import typed_lineage
from fednode.graph.validate import MAX_COUNT
from fednode.partition.auth.caller import Caller
from fednode.partition.query import stored_node
from fednode.rpc import api_values
from fednode.store.store import Store
from fednode.store.tables import facets
from fednode.store.tables.backlog import WAITING, only_run
from fednode.store.tables.nodes import Filter, NodeEntry
from fednode.store.tables.run_leads import Leads, RunIndexes, SoughtNode
from fednode.store.tables.runs import IS_REFUSAL
from fednode.store.transaction import Tables
from fednode.v1 import api_pb2 as api

MOST_RUNS = 100
# For one page, in rows read.
MOST_WORK = 400_000
# What a run's own lookups count as.
_RUN_WORK = 300
_FIRST_CHECKS = 8
_KINDS_BY_STATUS = {
    api_values.REFUSED: (kinds.REFUSAL,),
    api_values.CLOSED: (kinds.CLOSE, kinds.REPLY),
}


def list_runs(store: Store, request: api.ListRunsRequest, caller: Caller) -> api.ListRunsResponse:
    if request.status and request.status not in api_values.RUN_STATUSES:
        raise InvalidInput(
            f"{request.status!r:.60} is not the status of a run",
            remedy=f"Use one of: {', '.join(api_values.RUN_STATUSES)}.",
        )
    lineage = caller.narrowed(request.lineage and typed_lineage(request.lineage))
    limit, size = min(request.limit or MOST_RUNS, MOST_RUNS), store.size
    page = api.ListRunsResponse()
    with store.reading() as tables:
        whole = is_under(tables.partition, lineage)
        search = _RunSearch(tables, request, "" if whole else lineage, size)
        for run in search.runs():
            # One more is sought, so that no link leads to an empty page.
            if len(page.runs) == limit:
                page.next = run.first.index + 1
                return page
            page.runs.append(run)
    if search.before:
        page.next = search.before
    return page


@dataclass
class _Lead:
    batches: Leads
    # Every run from this number on that may fit is among the `numbers`.
    floor: int
    numbers: set[int] = field(default_factory=set)

    def read_on(self) -> None:
        if self.floor:
            found, self.floor = next(self.batches)
            self.numbers.update(found)

    def allows(self, number: int) -> bool:
        return number < self.floor or number in self.numbers


class _RunSearch:
    def __init__(
        self, tables: Tables, request: api.ListRunsRequest, lineage: str, size: int
    ) -> None:
        # The runs from this number on are settled.
        self.before = min(request.before, size) if request.HasField("before") else size
        self._tables, self._lineage, self._size = tables, lineage, size
        self._status, self._text = request.status, request.containing.strip().lower()
        self._indexes = RunIndexes(tables.session, size)
        self._failure = SoughtNode(
            [facets.FAILURES], facets.is_failure, Filter(size), facets.MAY_TELL_OF_FAILURE
        )
        period = Filter(
            size,
            since=min(request.since, MAX_COUNT) if request.HasField("since") else None,
            until=min(request.until, MAX_COUNT) if request.HasField("until") else None,
        )
        wanted = replace(period, name=request.name, actor=request.actor)
        self._node = SoughtNode([*wanted.traits.sought_as()], wanted.passes, period)
        self._asks_for_node = wanted != Filter(size)

    def runs(self) -> Iterator[api.ListedRun]:
        """It ends at the bound on work too, with `before` where it has got to."""
        leads = [_Lead(batches, self._size) for batches in self._leads()]
        checks = _FIRST_CHECKS
        while self.before:
            for lead in leads:
                lead.read_on()
            furthest = min(leads, key=lambda lead: lead.floor)
            numbers = [
                number
                for number in furthest.numbers
                if furthest.floor <= number < self.before
                and all(lead.allows(number) for lead in leads)
            ]
            misses = 0
            for number in sorted(numbers, reverse=True):
                if run := self._listed(number):
                    yield run
                self.before, misses = number, misses + (run is None)
                if misses == checks or self._indexes.work >= MOST_WORK:
                    break
            else:
                self.before = min(self.before, furthest.floor)
            if self._indexes.work >= MOST_WORK:
                return
            checks += checks // 2

    def _leads(self) -> Iterator[Leads]:
        indexes, lineage, status = self._indexes, self._lineage, self._status
        yield indexes.every_run(
            lambda: self.before, self._is_named, only_open=status == api_values.OPEN
        )
        if lineage:
            yield indexes.runs_under(lineage)
        if lineage or self._asks_for_node:
            yield from self._holding(self._node)
        if status == api_values.WAITING:
            yield indexes.runs_waiting(lineage)
        elif status == api_values.FAILED:
            yield from self._holding(self._failure)
        elif of_kinds := _KINDS_BY_STATUS.get(status):
            mixes = [mix for one in of_kinds for mix in facets.Traits(one, "", "", "").sought_as()]
            sought = SoughtNode(mixes, lambda core: core.kind in of_kinds, Filter(self._size))
            yield from self._holding(sought)

    def _holding(self, sought: SoughtNode) -> Iterator[Leads]:
        yield self._indexes.runs_holding(sought, self._lineage, self._size)
        if self.before < self._size:
            yield self._indexes.older_runs_holding(sought, self._lineage, self.before)

    def _is_named(self, run: str) -> bool:
        return (
            (not self._lineage or is_under(run, self._lineage))
            and (not is_reserved(run) or is_reserved(self._lineage))
            and self._text in run.lower()
        )

    def _listed(self, number: int) -> api.ListedRun | None:
        """None unless it fits. Leads only narrow the search, and this decides."""
        tables, indexes = self._tables, self._indexes
        if not self._is_named(lineage := indexes.name_of(number)):
            return None
        indexes.work += _RUN_WORK
        end = tables.marked(CLOSED, lineage)
        waiting = tables.backlog.after(
            WAITING, only_run(lineage), -1, api_values.MOST_COUNTED_WAITING
        )
        refused = bool(tables.runs.newest(number, self._size, 1, IS_REFUSAL))
        has = {
            api_values.WAITING: bool(waiting),
            api_values.REFUSED: refused,
            api_values.OPEN: end is None,
            api_values.CLOSED: end is not None,
        }
        if not has.get(self._status, True):
            return None
        latest = tables.nodes.at(tables.runs.newest(number, self._size, 1)[0][0])
        if self._asks_for_node and not indexes.holds(self._node, number, latest):
            return None
        failed = indexes.holds(self._failure, number, latest)
        if self._status == api_values.FAILED and not failed:
            return None
        return api.ListedRun(
            first=_header(tables.nodes.at(number)),
            latest=_header(latest),
            waiting=len(waiting),
            refused=refused,
            failed=failed,
            end=end and _header(end),
        )


def _header(entry: NodeEntry) -> api.StoredNode:
    return stored_node(entry, None)
