"""What is stored of a bound run must be what its nodes give."""

from __future__ import annotations

from contextlib import suppress

from fednode.admission.builtin.bindings import SUMMARY, begun, noting_lack, seq_in
from fednode.admission.missing_inputs import Unavailable
from fednode.graph.refs import Ref
from fednode.partition.commit.bound_runs import sort_for, texts_of
from fednode.partition.fsck.report import require
from fednode.partition.query import held
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Tables
from fednode.v1 import node_pb2 as pb


def check_fold(tables: Tables, binding: NodeEntry) -> None:
    def body(ref: Ref) -> pb.Body:
        return tables.nodes.body(held(tables, ref))

    lineage = binding.header.core.lineage
    # Once the binding is erased, its rules are not resumed either.
    with suppress(Unavailable):
        if stored := tables.notes.starting(sort_for(binding.header.ref)):
            fold = begun(binding.header, body)
            for seq in range(1, seq_in(stored.get(SUMMARY, "")) + 1):
                fold.last = tables.nodes.by_seq(lineage, seq).header
                fold.rules.add(noting_lack(fold, fold.last, body))
            require(texts_of(fold) == stored, f"the stored state of {lineage} is wrong")
