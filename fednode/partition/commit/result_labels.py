"""Labels that a running step has put on its result.

The peer keeps them until the outcome, so that they survive the step's process: if that is
killed, the outcome that an operator gives has them too.
"""

from __future__ import annotations

import json

from fednode.errors import AlreadyRecorded, InvalidInput
from fednode.graph import kinds
from fednode.graph.proposal import held_labels
from fednode.graph.refs import Ref
from fednode.partition.auth.caller import Caller
from fednode.partition.commit.constraints import check_runner
from fednode.partition.query import visible
from fednode.store.store import Store
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Transaction
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb


def label_result(store: Store, request: api.LabelResultRequest, caller: Caller) -> None:
    caller.check_kind(kinds.TOOL)

    def keep(transaction: Transaction) -> None:
        step = visible(transaction, Ref.parse(request.step), caller, transaction.frontier.size)
        if step.position < 0 or step.header.core.kind not in kinds.STEPS:
            raise InvalidInput(f"{request.step} is no step of this partition")
        check_runner(transaction, step, caller.actor, caller)
        for outcome in transaction.nodes.about(step.position, kinds.OUTCOME):
            raise AlreadyRecorded(
                f"{request.step} already has an outcome: see {outcome.header.ref}"
            )
        labels = held_labels([*_kept(transaction, step), *request.labels])
        transaction.meta.set(_name(step), json.dumps(labels))

    store.write(keep)


def settle_labels(
    transaction: Transaction, outcome: pb.Core, step: NodeEntry, *, is_stateless: bool
) -> None:
    """The SDK names its labels itself. An operator, or a caller that keeps no state, cannot."""
    kept = _kept(transaction, step) if is_stateless else []
    if set(kept) - set(outcome.labels):
        # They stay, so that a resend of this outcome gets them too.
        outcome.labels[:] = held_labels([*outcome.labels, *kept])
    elif outcome.labels:
        transaction.meta.delete(_name(step))


def _kept(transaction: Transaction, step: NodeEntry) -> list[str]:
    labels: list[str] = json.loads(transaction.meta.get(_name(step)) or "[]")
    return labels


def _name(step: NodeEntry) -> str:
    return f"result labels {step.position}"
