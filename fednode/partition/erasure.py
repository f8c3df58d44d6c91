"""Destroying a field's value and salt. Its commitment stays, so every proof still holds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from fednode.admission.annotations import answers
from fednode.errors import InvalidInput, NotFound
from fednode.graph import kinds
from fednode.graph.body import body_commitment, salt_fields, withholding
from fednode.graph.envelope import seal
from fednode.graph.hashing import algorithm_of
from fednode.graph.header import Header
from fednode.graph.names import delegated_lineage, is_reserved
from fednode.graph.refs import Ref
from fednode.graph.shape import VERSION
from fednode.graph.values import JSON
from fednode.partition.caller import Caller
from fednode.partition.events import Events
from fednode.partition.marks import ERASED, WAITING
from fednode.partition.query import visible
from fednode.partition.walks import held
from fednode.store.nodes import Entry, Filter, chunks
from fednode.store.store import Store
from fednode.store.tables import Tables, Transaction
from fednode.v1 import node_pb2 as pb

# Shorter values turn up everywhere by chance.
_SHORTEST_SOUGHT = 6


@dataclass
class Erased:
    # The erasure nodes, one for each node that lost a field.
    records: list[Entry] = field(default_factory=list)
    # Other nodes of the same runs in whose fields an erased value still appears.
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
            entries = list(_members(transaction, Filter(size, lineage=target)))
        known = [eraser.erase(entry, names) for entry in entries]
        if missing := set(names or ()) - set().union(*known):
            raise NotFound(
                f"{target} has no field {min(missing)!r}",
                remedy="Check its name. Nothing was erased.",
            )
        if not entries:
            raise NotFound(f"this peer has no node under {target}")
        return eraser.finish(size)

    erased = store.write(work)
    store.scrub()
    return erased


class _Eraser:
    def __init__(self, transaction: Transaction, events: Events, actor: str) -> None:
        self._transaction = transaction
        self._events = events
        self._actor = actor
        self._result = Erased()
        # By run, each value that is gone, with its field's name and the name of its node.
        self._gone: dict[str, set[tuple[str, str, bytes]]] = {}
        self._sought: set[bytes] = set()

    def erase(self, entry: Entry, names: Sequence[str] | None) -> set[str]:
        """Returns the names of all the node's fields."""
        body = self._transaction.body(entry)
        fields = () if body is None else body.fields
        doomed = [
            one for one in fields if not one.commitment and (names is None or one.name in names)
        ]
        if body is not None and doomed:
            core = entry.header.core
            gone = self._gone.setdefault(run_of(self._transaction, entry.header), set())
            gone.update((core.name, one.name, one.value) for one in doomed)
            self._sought.update(
                one.value.strip(b'"') if one.encoding == JSON else one.value for one in doomed
            )
            self._destroy(entry, body, {one.name for one in doomed})
            for copy in self._copies(entry):
                self.erase(copy, [one.name for one in doomed])
        return {one.name for one in fields}

    def finish(self, size: int) -> Erased:
        """Takes the same values out of the step's refused attempts, and looks for what is left."""
        sought = [value for value in self._sought if len(value) >= _SHORTEST_SOUGHT][:100]
        for lineage, gone in list(self._gone.items()):
            for entry in _members(self._transaction, Filter(size, lineage=lineage, one_run=True)):
                body, core = self._transaction.body(entry), entry.header.core
                fields = [one for one in body.fields if not one.commitment] if body else []
                same = {one.name for one in fields if (core.name, one.name, one.value) in gone}
                if same and core.kind == kinds.REFUSAL:
                    self.erase(entry, sorted(same))
                    fields = [one for one in fields if one.name not in same]
                if any(value in one.value for one in fields for value in sought):
                    self._result.still_held.append(entry.header.ref)
        return self._result

    def _copies(self, entry: Entry) -> Iterator[Entry]:
        """A refusal and its retry share one body. So, in value, do a reply and its outcome."""
        tables, header = self._transaction, entry.header
        size, kind = tables.frontier.size, header.core.kind
        near = [] if entry.position < 0 else [held(tables, ref) for ref in header.parents]
        near += map(tables.nodes.at, tables.nodes.children([entry.position], size))
        for other in near:
            if other.header.core.kind == kinds.APPROVAL:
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


def _members(tables: Tables, wanted: Filter) -> Iterator[Entry]:
    """The nodes of some runs, and the stored messages that address them."""
    for chunk in chunks(tables.nodes.matching(wanted)):
        yield from (
            one for one in tables.nodes.entries(chunk) if not is_reserved(one.header.core.lineage)
        )
    for message in tables.foreign.messages():
        if wanted.passes(pb.Core(lineage=run_of(tables, message.header))):
            yield message
