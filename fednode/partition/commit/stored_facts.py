"""What admission may look up, answered from the writer's transaction."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

from fednode.admission.case import Folds
from fednode.admission.engines.base import Reads, Verdict
from fednode.admission.engines.languages import Compile
from fednode.admission.missing_inputs import Unavailable
from fednode.admission.policy import EMPTY_POLICY, Policy, Rule
from fednode.admission.policy_fields import PolicyFields
from fednode.admission.state import POLICY, STATE, slot_cited
from fednode.errors import BadPolicy
from fednode.graph.header import Header
from fednode.graph.kinds import ABSENT
from fednode.graph.refs import Ref
from fednode.graph.tallies import plus
from fednode.partition.commit.indexing import step_of
from fednode.partition.commit.running_totals import standing
from fednode.partition.restore.lost_history import is_suspended, last_policy_set
from fednode.store.tables.counts import delegations_from
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Tables, Transaction
from fednode.v1 import node_pb2 as pb

_LOST = "This peer can no longer compile the policy in force."


class Policies:
    """Compiles the policy in force once, and keeps the state of bound runs between steps."""

    def __init__(self, compile: Compile) -> None:
        self.compile = compile
        self.folds: Folds = {}
        self._compiled = (b"", EMPTY_POLICY)

    def current(self, transaction: Transaction) -> tuple[bytes, Policy]:
        return self._of(transaction, transaction.marked(POLICY))

    def for_approvals(self, tables: Tables) -> Policy:
        """For any thread. A restore's stand-in has no terms, so any one approval would meet it."""
        entry = last_policy_set(tables) if is_suspended(tables) else tables.marked(POLICY)
        return self._of(tables, entry)[1]

    def _of(self, tables: Tables, entry: NodeEntry | None) -> tuple[bytes, Policy]:
        if entry is None:
            return b"", EMPTY_POLICY
        id, compiled = entry.header.ref.id, self._compiled
        try:
            if compiled[0] != id:
                fields = PolicyFields(tables.nodes.body(entry))
                self._compiled = compiled = (id, fields.compiled(self.compile))
        except BadPolicy as error:
            # It compiled when it was set, so its engine has gone since.
            return id, Policy(rules=(Rule("builtin:policy", None, _Absent(str(error)), _LOST),))
        return compiled


@dataclass(frozen=True)
class _Absent:
    detail: str
    engine = ""
    reads = Reads(frozenset(), frozenset(), frozenset())

    def evaluate(self, variables: Mapping[str, object]) -> Verdict:
        return Verdict(False, ABSENT, self.detail)


@dataclass(slots=True)
class StoredFacts:
    _transaction: Transaction
    _policy: tuple[bytes, Policy]
    _lineage: str
    _parents: Sequence[NodeEntry]

    def policy(self) -> tuple[bytes, Policy]:
        return self._policy

    def lookup(self, role: str, name: str) -> Header | None:
        entry = self._transaction.marked(*slot_cited(role, name, self._lineage, self._policy[0]))
        return None if entry is None else entry.header

    def state_names(self) -> Iterable[str]:
        return self._transaction.nodes.marks(STATE)

    def run_node(self, seq: int) -> Header:
        return self._transaction.nodes.by_seq(self._lineage, seq).header

    def siblings(self) -> int:
        transaction = self._transaction
        steps = (step_of(transaction, parent) for parent in self._parents)
        return max((transaction.total(delegations_from(step)) for step in steps), default=0)

    def tally(self, core: pb.Core, name: str) -> pb.Tally:
        return standing(self._transaction, core, name)[0]

    def sum(self, core: pb.Core, name: str, amount: Callable[[], Decimal]) -> Decimal:
        return plus(standing(self._transaction, core, name)[1], amount())

    def header(self, ref: Ref) -> Header:
        return self._entry(ref).header

    def body(self, ref: Ref) -> pb.Body:
        return self._transaction.nodes.body(self._entry(ref))

    def _entry(self, ref: Ref) -> NodeEntry:
        entry = self._transaction.find(ref)
        if entry is None:
            raise Unavailable(f"{ref} is not in this store")
        return entry


def without_rules(policy: Policy) -> Policy:
    """It keeps its gates and bounds, but asks nothing of a step's values."""
    gates = {pair: replace(gate, require=None) for pair, gate in policy.gates.items()}
    return replace(policy, rules=(), gates=gates, totals={}, labels=())
