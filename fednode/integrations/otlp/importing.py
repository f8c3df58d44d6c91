"""A file of traces as observed nodes, with one run for each trace.

All of it is checked before any is stored. It is then stored in batches, parents first, so that
whatever a stopped import leaves is the start of the same graph.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

from fednode.errors import FednodeError, InvalidInput, KeyConflict, LimitExceeded
from fednode.graph.names import check_lineage
from fednode.graph.node import Fields, Node
from fednode.graph.proposal import MAX_REQUEST_BYTES, text_of
from fednode.integrations.cage import Imported
from fednode.integrations.otlp.files import TraceFile
from fednode.integrations.otlp.import_summary import ImportSummary
from fednode.integrations.otlp.mapping import late_child, proposals_for
from fednode.integrations.otlp.spans import LogRecord, Span
from fednode.integrations.otlp.stored_spans import StoredRun, StoredSpan
from fednode.partition.trace_flow.data_flow import MappedSpan, with_data_flow
from fednode.partition.waiting_spans import placed
from fednode.sdk.client.client import Client, holds_runs
from fednode.sdk.run import keys
from fednode.v1 import api_pb2 as api

READING, CHECKING, STORING = "Reading", "Checking", "Storing"
# It gets one of those, and how far that is: in bytes, in spans and records, and in nodes.
Progress = Callable[[str, int, int], object]

# A batch holds the writer, for which agents' steps wait.
_BATCH_NODES = 200
_BATCH_BYTES = 2 * 2**20
# Each span gets a copy of its resource, so a small file could be vast once it is mapped.
_COPIED_BYTES, _COPIED_BYTES_A_SPAN = 128 * 2**20, 4096
# Each takes as much memory as a span.
MAX_LATE_RECORDS = 75_000

_NO_SPAN = "log records that name no span"
_NOT_STORED = "log records whose span is neither in the file nor stored"
_STORED = "log records that are already stored"
_EARLIER = "of spans that an earlier mapping stored"
_ERASED = "of runs that have an erasure"


class ImportedTraces(Imported):
    """Also has `summary`."""

    summary: ImportSummary


def import_traces(
    peer: Client, file: TraceFile, lineage: str, actor: str | None, progress: Progress
) -> ImportedTraces:
    check_lineage(text_of("lineage", lineage))
    _check_copies(file)
    plan = _ImportPlan(lineage, actor, ImportSummary(skipped=file.skipped.copy()))
    traces: dict[str, tuple[list[Span], list[LogRecord]]] = defaultdict(lambda: ([], []))
    for span in sorted(file.spans, key=lambda span: (span.start, span.trace, span.id)):
        traces[span.trace][0].append(span)
    for record in file.records:
        if record.trace and record.span:
            traces[record.trace][1].append(record)
        else:
            plan.summary.skipped[_NO_SPAN] += 1
    is_new, done = not holds_runs(peer, lineage), 0
    for trace, (spans, records) in traces.items():
        run = StoredRun(peer, f"{lineage}/{trace}", len(spans) + len(records), is_new=is_new)
        for _ in plan.add_trace(run, spans, records):
            progress(CHECKING, done := done + 1, len(file.spans))
    replayed, nodes = True, plan.stored
    done, total = 0, sum(map(len, plan.batches))
    for batch in plan.batches:
        progress(STORING, done, total)
        try:
            committed = peer.send([*map(api.Proposal.FromString, batch)])
        except KeyConflict as conflict:
            raise KeyConflict(
                f"{lineage} got one of these spans meanwhile: {conflict}",
                remedy="Run the import again.",
            ) from None
        nodes += (
            Node(one.node.header, partial(_fields_of, sent), index=one.node.index)
            for one, sent in zip(committed, batch, strict=True)
        )
        replayed = replayed and all(one.replayed for one in committed)
        done += len(batch)
        plan.summary.new_nodes += sum(not one.replayed for one in committed)
    imported = ImportedTraces(lineage, sorted(set(nodes), key=lambda one: one.index or 0), replayed)
    imported.summary = plan.summary
    return imported


def _fields_of(proposal: bytes) -> Fields:
    return api.Proposal.FromString(proposal).fields


def _check_copies(file: TraceFile) -> None:
    sizes: dict[int, int] = {}
    room = _COPIED_BYTES + _COPIED_BYTES_A_SPAN * (len(file.spans) + len(file.records))
    for context in (one.context for sent in (file.spans, file.records) for one in sent):
        for shared in (context.get("resource"), context.get("scope")):
            if id(shared) not in sizes:
                sizes[id(shared)] = len(str(shared))
            room -= sizes[id(shared)]
    if room < 0:
        raise LimitExceeded(
            "each span gets a copy of its resource and scope, and the copies may take at most "
            f"{_COPIED_BYTES >> 20} MiB and {_COPIED_BYTES_A_SPAN >> 10} KiB a span",
            remedy="Take the large attributes out of the resource, or split the file by trace.",
        )


@dataclass
class _ImportPlan:
    lineage: str
    actor: str | None
    summary: ImportSummary
    # Those of the file that its runs have already.
    stored: list[Node] = field(default_factory=list)
    # Serialised proposals, which take a small part of the memory that messages do.
    batches: list[list[bytes]] = field(default_factory=list)
    _batch_bytes: int = 0

    def add_trace(
        self, run: StoredRun, spans: list[Span], records: list[LogRecord]
    ) -> Iterator[None]:
        """Yields after each span."""
        mapped, late, nodes = [], list(records), len(self.stored)
        for span in spans:
            try:
                pair = proposals_for(span, self.lineage, self.actor)
                if stored := run.span(span.id):
                    late += self._keep(stored, span, pair)
                else:
                    self.summary.records_joined += len(span.records)
            except FednodeError as error:
                raise error.at(f"span {span.id} of trace {span.trace}") from None
            mapped.append(MappedSpan(span.id, span.parent, pair))
            yield
        self.summary.spans += len(spans)
        new = 0
        for proposals in chain(self._new_spans(run, mapped), self._late_children(run, late)):
            self._add_to_batch(proposals)
            new += 1
        if new and run.is_shut:
            raise InvalidInput(
                f"{run.name} is closed or bound, and accepts no observed node",
                remedy="Import under a new lineage.",
            )
        if new or len(self.stored) > nodes:
            self.summary.runs.append(run.name)

    def _keep(self, stored: StoredSpan, span: Span, pair: api.CommitRequest) -> list[LogRecord]:
        """Returns the span's records that the stored one may lack."""
        self.stored += stored.nodes
        if stored.is_exactly(pair):
            self.summary.already_stored += 1
            return []
        if span.records:
            pair = proposals_for(replace(span, records=()), self.lineage, self.actor)
        if part := stored.difference(span, pair):
            raise KeyConflict(
                f"{stored.step.ref} has its id, with other contents: they differ in {part}",
                remedy="Import under a new lineage. Nothing was imported.",
            )
        if stored.is_erased:
            self.summary.erased += 1
        elif stored.is_of_todays_mapping and stored.came_in_other_company(span):
            self.summary.already_stored += 1
        else:
            self.summary.earlier_mapping += 1
        return [replace(record, span=span.id) for record in span.records]

    def _new_spans(self, run: StoredRun, given: list[MappedSpan]) -> Iterator[list[api.Proposal]]:
        ids = {span.id for span in given}
        # The calls that an earlier import read from messages.
        calls: dict[str, StoredSpan] = {}

        def stored_edges(id: str) -> list[str] | None:
            if (stored := run.span(id)) is None:
                return None
            if id not in ids:
                calls[id] = stored
            return run.rests_on(stored)

        kept: dict[str, MappedSpan] = {}
        # For the outcome of each call that is left out, what that would have rested on.
        instead: dict[str, Sequence[str]] = {}
        for span in with_data_flow(
            given, stored_edges, may_copy=lambda id: not _takes_no_child(run, run.span(id))
        ):
            if span.id not in ids:
                if why := _takes_no_child(run, run.span(span.id.partition(":")[0])):
                    self.summary.skipped[f"tool calls in the messages {why}"] += 1
                    instead[keys.span_outcome(span.id)] = span.rests_on
                    continue
                self.summary.calls_from_messages += 1
            if run.span(span.id) is None:
                found = span.parent in kept or bool(span.parent and run.span(span.parent))
                sources = [key for one in span.rests_on for key in instead.get(one, [one])]
                yield placed(
                    span.pair, span.parent, found=found, rests_on=[*dict.fromkeys(sources)]
                )
            kept[span.id] = span
        self.summary.count([*kept.values()])
        for call in calls.values():
            self.summary.count_stored_call(call.step)
            self.stored += call.nodes

    def _late_children(
        self, run: StoredRun, records: list[LogRecord]
    ) -> Iterator[list[api.Proposal]]:
        skipped, used = self.summary.skipped, Counter[str]()
        for record in records:
            if (parent := run.span(record.span)) is None:
                skipped[_NOT_STORED] += 1
            elif why := _takes_no_child(run, parent):
                skipped[f"log records {why}"] += 1
            elif holder := run.claim(record, self._child(record, record.span)):
                skipped[_STORED] += 1
                self.stored += holder.nodes
            else:
                while True:
                    used[record.span] += 1
                    if run.span(id := keys.imported_record(record.span, used[record.span])) is None:
                        break
                self.summary.records_as_children += 1
                if self.summary.records_as_children > MAX_LATE_RECORDS:
                    raise LimitExceeded(
                        f"an import adds at most {MAX_LATE_RECORDS:,} log records to stored spans",
                        remedy="Split the file, or import it with its spans under a new lineage.",
                    )
                yield placed(self._child(record, id), record.span, found=True)

    def _child(self, record: LogRecord, id: str) -> api.CommitRequest:
        try:
            return late_child(record, id, self.lineage, self.actor)
        except FednodeError as error:
            raise error.at(f"a log record of span {record.span}") from None

    def _add_to_batch(self, pair: list[api.Proposal]) -> None:
        """A step and its outcome are stored together."""
        encoded = [one.SerializeToString() for one in pair]
        if (size := sum(map(len, encoded))) >= MAX_REQUEST_BYTES:
            raise LimitExceeded(f"{pair[0].key} takes over {MAX_REQUEST_BYTES >> 20} MiB")
        self._batch_bytes += size
        is_full = not self.batches or len(self.batches[-1]) >= _BATCH_NODES
        if is_full or self._batch_bytes > _BATCH_BYTES:
            self.batches.append([])
            self._batch_bytes = size
        self.batches[-1] += encoded


def _takes_no_child(run: StoredRun, parent: StoredSpan | None) -> str:
    """Why, or nothing. A value that was erased from one span is often in another's messages."""
    if run.has_erasure or (parent is not None and parent.is_erased):
        return _ERASED
    return "" if parent is None or parent.is_of_todays_mapping else _EARLIER
