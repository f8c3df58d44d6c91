"""Stores the state of bound runs, so that a step reads only the last few nodes of its own.

It is written with a node, and so shares the log's fate in a rollback or a restore. It holds names
and refs that are in the run's headers, and no value of a field.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial

from fednode.admission.builtin.bindings import SUMMARY, caught_up, seq_in
from fednode.admission.case import Case, Facts, Fold, Folds
from fednode.admission.missing_inputs import Unavailable
from fednode.graph import kinds
from fednode.graph.refs import Ref
from fednode.store.tables.notes import OF_BOUND_RUN
from fednode.store.transaction import Tables, Transaction
from fednode.structure.run_rules import Recall
from fednode.v1 import node_pb2 as pb

# So a short run stores nothing.
NODES_BETWEEN = 16
# No binding judges these, and any number of them may follow a step.
UNJUDGED = (kinds.APPROVAL, kinds.DENIAL, kinds.VERIFICATION, kinds.DIVERGENCE)


def sort_for(binding: Ref) -> str:
    return f"{OF_BOUND_RUN}{binding.id[:16].hex()} "


def recall_from(tables: Tables, binding: Ref) -> Recall:
    sort = sort_for(binding)
    return lambda name: tables.notes.get(sort, [name]).get(name)


def keep(transaction: Transaction, fold: Fold) -> None:
    if fold.last.core.seq - seq_in(fold.stored or "0") >= NODES_BETWEEN:
        transaction.notes.put(sort_for(fold.binding), texts_of(fold))


def keep_up(transaction: Transaction, core: pb.Core, facts: Facts, folds: Folds) -> None:
    """So that the stored state stays near the run's end while no step comes."""
    case = Case(core, (), None, facts, folds=folds, recall=partial(recall_from, transaction))
    with suppress(Unavailable):
        if (fold := caught_up(case)) is not None:
            keep(transaction, fold)


def texts_of(fold: Fold) -> dict[str, str]:
    # Set first. If the texts are then not stored, the fold differs from the store and is dropped.
    fold.stored = f"{fold.last.core.seq} {fold.rules.summary()}"
    return {SUMMARY: fold.stored, **fold.rules.by_node.hand_over()}
