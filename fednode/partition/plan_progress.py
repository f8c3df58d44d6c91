"""How far a run's plan has got, from the state that the writer stored and the few nodes since."""

from __future__ import annotations

from fednode.admission.builtin.bindings import SUMMARY, seq_in
from fednode.admission.state import BINDING
from fednode.graph.body import field_named
from fednode.graph.fields.values import decode_value
from fednode.partition.auth.caller import Caller
from fednode.partition.commit.bound_runs import recall_from
from fednode.partition.query import held
from fednode.store.store import Store
from fednode.structure.binding import PLAN
from fednode.structure.contract import parse_contract
from fednode.structure.plan.bound import read_summary
from fednode.structure.plan.progress import PlanProgress


def progress_of(store: Store, lineage: str, caller: Caller) -> PlanProgress | None:
    """None unless the run is bound to a plan that has not been erased."""
    caller.check_lineage(lineage)
    with store.reading() as tables:
        binding = tables.nodes.marked(BINDING, lineage)
        plan = None if binding is None else field_named(tables.nodes.body(binding), PLAN)
        if binding is None or plan is None or plan.commitment:
            return None
        recall = recall_from(tables, binding.header.ref)
        progress, seq = PlanProgress(parse_contract(decode_value(plan)), recall), 0
        stored = recall(SUMMARY)
        size = store.size
        # Just after a commit, the state may cover nodes that nobody may read yet.
        if stored and tables.nodes.by_seq(lineage, seq_in(stored)).position < size:
            seq, tracks = seq_in(stored), read_summary(stored.partition(" ")[2])[0]
            progress.restore(tracks, lambda ref: held(tables, ref).header)
        # A run's number is the position of its first node.
        for later in range(seq + 1, tables.nodes.run_length(binding.position)):
            entry = tables.nodes.by_seq(lineage, later)
            if entry.position >= size:
                break
            progress.add(entry.header)
    return progress
