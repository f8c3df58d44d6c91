"""The partition's own events, which live in its reserved lineages."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from fednode.graph.body import salt_fields
from fednode.graph.commitments import body_commitment
from fednode.graph.envelope import seal
from fednode.graph.fields.values import check_body_size, encode_fields
from fednode.graph.hashing import Algorithm
from fednode.graph.names import DEFAULT_ZONE, own_lineage
from fednode.graph.validate import version_for
from fednode.partition.commit.indexing import leave_marks
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Transaction
from fednode.v1 import node_pb2 as pb


@dataclass(frozen=True)
class Events:
    algorithm: Algorithm
    clock: Callable[[], int]
    random: Callable[[int], bytes]

    def append(
        self,
        transaction: Transaction,
        core: pb.Core,
        values: Mapping[str, object] | None = None,
        about: NodeEntry | None = None,
        key: str = "",
    ) -> NodeEntry:
        """`core` gives the kind, and any lineage, actor, name and typed record."""
        fields = encode_fields(values or {})
        check_body_size(fields)
        body = salt_fields(fields, self.algorithm, self.random)
        parents: Sequence[NodeEntry] = () if about is None else (about,)
        core.version = version_for(core)
        core.partition = transaction.partition
        core.lineage = core.lineage or own_lineage(core.partition, core.kind)
        if about is not None:
            core.lineage = about.header.core.lineage
            core.parents.add(id=about.header.ref.id)
        core.seq = transaction.next_seq(core.lineage)
        core.name = core.name or core.kind
        core.zone = DEFAULT_ZONE
        core.time = self.clock()
        core.body = body_commitment(body, self.algorithm)
        header = seal(core, [parent.header for parent in parents])
        entry = transaction.append(header, body, parents, key)
        leave_marks(transaction, entry, parents)
        return entry
