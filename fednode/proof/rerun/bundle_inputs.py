"""A bundle's proven facts, as the inputs from which its decisions are made again."""

from __future__ import annotations

from decimal import Decimal

from fednode.admission.case import Folds
from fednode.graph.header import Header
from fednode.graph.limits.meter import check_time
from fednode.graph.refs import Ref
from fednode.proof.trusted_core.evidence import ProvenFacts


class BundleInputs:
    """Keep one for a series of replays, which share its index and its work on plans."""

    def __init__(self, evidence: ProvenFacts) -> None:
        self.header, self.body, self.precedes = evidence.header, evidence.body, evidence.precedes
        self.folds: Folds = {}
        # Filled by `check_totals`, before any decision is made again.
        self.sums: dict[Ref, dict[str, Decimal]] = {}
        self._evidence = evidence
        self._by_seq: dict[tuple[str, str, int], Header] = {}

    def in_run(self, node: Header, seq: int) -> Header | None:
        """From a log that holds `node`: across a gap, a run's numbers may have been reused."""
        check_time()
        if not self._by_seq:
            self._by_seq = {
                (log.origin, header.core.lineage, header.core.seq): header
                for log in self._evidence.logs.values()
                for header in log.entries.values()
            }
        of_partition = self._evidence.logs_of[node.ref.partition]
        logs = (log for log in of_partition if node.ref.id in log.index_of)
        return self._by_seq.get((next(logs).origin, node.core.lineage, seq))

    def sum_of(self, node: Header, name: str) -> Decimal | None:
        return self.sums.get(node.ref, {}).get(name)
