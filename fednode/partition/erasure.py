"""Destroying a field's value and salt. Its commitment stays, so every proof still holds."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

from fednode.admission.annotations import answers
from fednode.errors import FednodeError, InvalidInput, NotFound
from fednode.graph import kinds
from fednode.graph.body import body_commitment, salt_fields, withholding
from fednode.graph.envelope import seal
from fednode.graph.hashing import algorithm_of
from fednode.graph.header import Header
from fednode.graph.names import delegated_lineage, is_reserved, is_under
from fednode.graph.refs import Ref
from fednode.graph.shape import VERSION
from fednode.partition.caller import Caller
from fednode.partition.events import Events
from fednode.partition.marks import ERASED, WAITING
from fednode.partition.query import visible
from fednode.partition.walks import held
from fednode.store.held_spans import HeldSpan
from fednode.store.nodes import Entry, Filter, chunks
from fednode.store.schema import UNSCRUBBED
from fednode.store.store import Store
from fednode.store.tables import Tables, Transaction
from fednode.v1 import node_pb2 as pb

# The label of a span that lost a field before it had a node for an erasure to name.
ERASED_WHILE_HELD = "erased-while-held"

# Shorter values turn up everywhere by chance.
_SHORTEST_SOUGHT = 6
# Of each run's values, so many are also sought inside other values. The search holds the writer.
_MOST_SOUGHT_INSIDE = 100
# What the SDK adds to a step's key for a later attempt, and for a repeat after a refusal.
_LATER_ATTEMPT = re.compile("(/retry|/again)+$")
_REPEAT = re.compile("/[0-9]+$")


@dataclass
class Erased:
    # The erasure nodes, one for each node that lost a field.
    records: list[Entry] = field(default_factory=list)
    # Nodes of the same runs, or of their delegates here, in which a value still appears.
    still_held: list[Ref] = field(default_factory=list)


def erase(
    store: Store, events: Events, target: Ref | str, names: Sequence[str] | None, caller: Caller
) -> Erased:
    """`names` is None for every field. Erasing again changes nothing."""

    def work(transaction: Transaction) -> Erased:
        eraser = _Eraser(transaction, events, caller.actor)
        size = transaction.frontier.size
        if isinstance(target, Ref):
            entries = [visible(transaction, target, caller, size)]
            if is_reserved(entries[0].header.core.lineage):
                raise InvalidInput(
                    f"{target} is one of the partition's own events, which stay whole"
                )
        else:
            entries = eraser.members(target, size)
        known = [eraser.erase(entry, names) for entry in entries]
        spans = [] if isinstance(target, Ref) else transaction.held_spans.under(target)
        known += (eraser.erase_held(span, names) for span in spans)
        if not entries and not spans:
            raise NotFound(f"this peer has no node under {target}")
        if missing := set(names or ()) - set().union(*known):
            raise NotFound(
                f"{target} has no field {min(missing)!r}",
                remedy="Check its name. Nothing was erased.",
            )
        return eraser.finish(size)

    with store.rewriting_bodies:
        erased = store.write(work)
        try:
            store.scrub()
        except FednodeError as error:
            raise error.at(
                "the erasure is recorded, but a copy remains until you erase again"
            ) from None
    return erased


class _Eraser:
    def __init__(self, transaction: Transaction, events: Events, actor: str) -> None:
        self._transaction = transaction
        self._events = events
        self._actor = actor
        self._result = Erased()
        # By run, and by its node's name, field and bytes, each value that is gone: the steps' keys.
        self._gone: dict[str, dict[tuple[str, str, bytes], set[str]]] = {}

    def erase(self, entry: Entry, names: Sequence[str] | None) -> set[str]:
        """Returns the names of all the node's fields."""
        body = self._transaction.body(entry)
        fields = () if body is None else body.fields
        doomed = [
            one for one in fields if not one.commitment and (names is None or one.name in names)
        ]
        if body is not None and doomed:
            core = entry.header.core
            gone = self._gone.setdefault(run_of(self._transaction, entry.header), defaultdict(set))
            step = self._step_key(entry)
            for one in doomed:
                gone[core.name, one.name, one.value].add(step)
            self._destroy(entry, body, {one.name for one in doomed})
            for copy in self._copies(entry):
                self.erase(copy, [one.name for one in doomed])
        return {one.name for one in fields}

    def erase_held(self, span: HeldSpan, names: Sequence[str] | None) -> set[str]:
        """As `erase`, for a span that waits for its parent."""
        pair = self._transaction.held_spans.proposals(span)
        fields = [(proposal.name, one) for proposal in pair.proposals for one in proposal.fields]
        for name, one in fields:
            if names is None or one.name in names:
                gone = self._gone.setdefault(span.lineage, defaultdict(set))
                gone.setdefault((name, one.name, one.value), set())
        _strip(self._transaction, span, lambda one: names is None or one.name in names)
        return {one.name for _, one in fields}

    def finish(self, size: int) -> Erased:
        """Takes the same values out of each step's other attempts, and looks for what is left."""
        for lineage in list(self._gone):
            for entry, fields in self._open_in(lineage, size):
                if same := [one.name for one in fields if self._is_repeated(lineage, entry, one)]:
                    self.erase(entry, same)
        found: set[Ref] = set()
        for lineage, gone in self._gone.items():
            found.update(self._holding(lineage, [value for _, _, value in gone], size))
            self._strip_held(lineage, [value for _, _, value in gone])
        self._result.still_held = sorted(found)
        return self._result

    def _strip_held(self, lineage: str, values: Sequence[bytes]) -> None:
        """A held span has no ref to report, so it loses each field in which a value appears."""
        appears = _seeker(values)
        for span in self._transaction.held_spans.under(lineage):
            if span.lineage == lineage:
                _strip(self._transaction, span, appears)

    def _is_repeated(self, lineage: str, entry: Entry, one: pb.Field) -> bool:
        """Another admitted step is its own record, even if it has the same name and value."""
        core = entry.header.core
        steps = self._gone[lineage].get((core.name, one.name, one.value))
        if not steps:
            return False
        key = self._step_key(entry)
        attempt = bool(steps & ({key, _REPEAT.sub("", key)} - {""}))
        return core.kind == kinds.REFUSAL or (attempt and core.kind in kinds.STEPS)

    def _step_key(self, entry: Entry) -> str:
        key = self._transaction.nodes.keys([entry.position]).get(entry.position, "")
        return _LATER_ATTEMPT.sub("", key)

    def _holding(self, lineage: str, values: Sequence[bytes], size: int) -> Iterator[Ref]:
        appears = _seeker(values)
        tables, pending = self._transaction, [lineage] if _sought(values) else []
        while pending:
            for (position, header), fields in self._open_in(pending.pop(), size):
                if any(map(appears, fields)):
                    yield header.ref
                if position >= 0 and header.core.delegation.to == tables.partition:
                    pending.append(delegated_lineage(tables.partition, header.ref.id))

    def _open_in(self, lineage: str, size: int) -> Iterator[tuple[Entry, list[pb.Field]]]:
        run = Filter(size, lineage=lineage, one_run=True)
        for entry in chain(_own_nodes(self._transaction, run), self._messages.get(lineage, ())):
            body = self._transaction.body(entry)
            yield entry, [one for one in body.fields if not one.commitment] if body else []

    @cached_property
    def _messages(self) -> dict[str, list[Entry]]:
        """The other partitions' stored messages, by the run that each addresses."""
        by_run = defaultdict(list)
        for message in self._transaction.foreign.messages():
            by_run[run_of(self._transaction, message.header)].append(message)
        return by_run

    def members(self, lineage: str, size: int) -> list[Entry]:
        messages = (ones for run, ones in self._messages.items() if is_under(run, lineage))
        return list(chain(_own_nodes(self._transaction, Filter(size, lineage=lineage)), *messages))

    def _copies(self, entry: Entry) -> Iterator[Entry]:
        """A refusal and its retry share one body. So, in value, do a reply and its outcome."""
        tables, header = self._transaction, entry.header
        size, kind = tables.frontier.size, header.core.kind
        near = [] if entry.position < 0 else [held(tables, ref) for ref in header.parents]
        near += map(tables.nodes.at, tables.nodes.children([entry.position], size))
        for other in near:
            if other.header.core.kind == kinds.APPROVAL and other.position >= 0:
                beyond = [held(tables, other.header.parents[0])]
                beyond += map(tables.nodes.at, tables.nodes.children([other.position], size))
                yield from (one for one in beyond if one.header.core.body == header.core.body)
            elif (
                kind == kinds.REPLY and _records_reply(tables, other.header, header)
            ) or _records_reply(tables, header, other.header):
                yield other

    def _destroy(self, entry: Entry, body: pb.Body, names: set[str]) -> None:
        transaction, header, events = self._transaction, entry.header, self._events
        left = withholding(body, algorithm_of(header.core.body), lambda name: name not in names)
        transaction.replace_body(entry, left)
        transaction.unmark(WAITING, header.ref.id.hex())
        empty = salt_fields((), events.algorithm, events.random)
        lineage = run_of(transaction, header)
        link = header.ref.link(transaction.partition)
        link.takes.extend(sorted(names))
        core = pb.Core(
            version=VERSION,
            partition=transaction.partition,
            lineage=lineage,
            seq=transaction.next_seq(lineage),
            kind=kinds.ERASURE,
            name=kinds.ERASURE,
            actor=self._actor,
            zone=header.core.zone if entry.position >= 0 else "",
            time=events.clock(),
            parents=[link],
            body=body_commitment(empty, events.algorithm),
        )
        record = transaction.append(seal(core, [header]), empty, [entry])
        transaction.mark(ERASED, "", record)
        self._result.records.append(record)


def _sought(values: Sequence[bytes]) -> list[bytes]:
    return [text for value in values if len(text := value.strip(b'"')) >= _SHORTEST_SOUGHT]


def _seeker(values: Sequence[bytes]) -> Callable[[pb.Field], bool]:
    texts = _sought(values)
    whole, inside = set(texts), list(dict.fromkeys(texts))[:_MOST_SOUGHT_INSIDE]
    return lambda one: one.value.strip(b'"') in whole or any(text in one.value for text in inside)


def _strip(transaction: Transaction, span: HeldSpan, is_doomed: Callable[[pb.Field], bool]) -> None:
    """Takes fields out of a span that waits for its parent."""
    pair = transaction.held_spans.proposals(span)
    size = pair.ByteSize()
    for proposal in pair.proposals:
        for index in reversed(range(len(proposal.fields))):
            if is_doomed(proposal.fields[index]):
                del proposal.fields[index]
    if pair.ByteSize() < size:
        pair.proposals[0].labels[:] = sorted({*pair.proposals[0].labels, ERASED_WHILE_HELD})
        transaction.held_spans.put(span, pair)
        transaction.meta.set(UNSCRUBBED, "yes")


def run_of(tables: Tables, header: Header) -> str:
    """A node's own run or, for another partition's message, the run here that it addresses."""
    if header.ref.partition == tables.partition:
        return header.core.lineage
    delegation = (
        tables.find(header.under) if header.core.kind == kinds.REPLY and header.under else None
    )
    if delegation is not None and delegation.position >= 0:
        return delegation.header.core.lineage
    return delegated_lineage(tables.partition, header.ref.id)


def _records_reply(tables: Tables, outcome: Header, reply: Header) -> bool:
    is_outcome = (
        outcome.core.outcome.step_kind == kinds.DELEGATION
        and outcome.ref.partition == tables.partition
    )
    return is_outcome and answers(reply, held(tables, outcome.parents[0]).header)


def _own_nodes(tables: Tables, wanted: Filter) -> Iterator[Entry]:
    for chunk in chunks(tables.nodes.matching(wanted)):
        yield from (
            one for one in tables.nodes.entries(chunk) if not is_reserved(one.header.core.lineage)
        )
