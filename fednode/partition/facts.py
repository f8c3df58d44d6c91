"""What admission may look up, answered from the writer's transaction."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fednode.admission.case import (
    CLOSED,
    HOLDER,
    REVOCATION,
    SOURCE_FIELD,
    STATE,
    Unavailable,
)
from fednode.admission.policy import EMPTY_POLICY, Policy, parse_policy
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.graph.values import decode_fields
from fednode.store.nodes import Entry
from fednode.store.tables import Tables, Transaction
from fednode.v1 import node_pb2 as pb

# The mark on the policy that was set last.
CURRENT_POLICY = "policy"


class Policies:
    """Compiles the policy in force once."""

    def __init__(self) -> None:
        self._compiled = (b"", EMPTY_POLICY)

    def current(self, transaction: Transaction) -> tuple[bytes, Policy]:
        entry = transaction.marked(CURRENT_POLICY)
        if entry is None:
            return b"", EMPTY_POLICY
        if self._compiled[0] != entry.header.ref.id:
            self._compiled = (entry.header.ref.id, parse_policy(source_of(transaction, entry)))
        return self._compiled


def source_of(tables: Tables, policy: Entry) -> str:
    return str(decode_fields(tables.nodes.body(policy).fields)[SOURCE_FIELD])


class StoredFacts:
    def __init__(
        self, transaction: Transaction, policies: Policies, lineage: str, parents: Sequence[Entry]
    ) -> None:
        self._transaction = transaction
        self._policies = policies
        self._lineage = lineage
        self._parents = parents

    def policy(self) -> tuple[bytes, Policy]:
        return self._policies.current(self._transaction)

    def lookup(self, role: str, name: str) -> Header | None:
        if role in (CLOSED, HOLDER):
            name = self._lineage
        elif role == REVOCATION:
            name = self.policy()[0].hex()
        entry = self._transaction.marked(role, name)
        return None if entry is None else entry.header

    def state_names(self) -> Iterable[str]:
        return self._transaction.nodes.marks(STATE)

    def siblings(self) -> int:
        count = self._transaction.nodes.count_children
        return max(
            (count(self._step_and_outcome(parent), kinds.DELEGATION) for parent in self._parents),
            default=0,
        )

    def header(self, ref: Ref) -> Header:
        return self._entry(ref).header

    def body(self, ref: Ref) -> pb.Body:
        return self._transaction.nodes.body(self._entry(ref))

    def _entry(self, ref: Ref) -> Entry:
        entry = self._transaction.find(ref)
        if entry is None:
            raise Unavailable(f"{ref} is not in this store")
        return entry

    def _step_and_outcome(self, parent: Entry) -> list[int]:
        """An outcome folds onto its step, so that naming it does not double the bound."""
        if parent.position < 0:
            return [parent.position]
        if parent.header.core.kind == kinds.OUTCOME:
            return [self._entry(parent.header.parents[0]).position, parent.position]
        outcomes = self._transaction.nodes.about(parent.position, kinds.OUTCOME)
        return [parent.position, *(outcome.position for outcome in outcomes)]


class FactsWithoutRules(StoredFacts):
    """The policy keeps its gates and bounds, but asks nothing of a step's values."""

    def policy(self) -> tuple[bytes, Policy]:
        id, policy = super().policy()
        gates = {pair: replace(gate, require=None) for pair, gate in policy.gates.items()}
        return id, replace(policy, rules=(), gates=gates)
