"""Taking the census that ends every anchor.

Every entry is hashed again from storage first, so that a flipped bit is never anchored.
"""

from __future__ import annotations

from fednode.errors import Damaged
from fednode.graph import kinds
from fednode.partition.events import Events
from fednode.proof import census
from fednode.proof.trusted_core.census_proofs import RunSummary
from fednode.store.store import Store
from fednode.store.tables.nodes import chunks
from fednode.store.transaction import Tables, Transaction
from fednode.tlog.frontier import Frontier
from fednode.tlog.merkle import leaf_hash
from fednode.v1 import node_pb2 as pb

LAST_CENSUS = "census"


def take_census(store: Store, events: Events) -> Frontier:
    """Makes a census the last entry, unless it is already, and returns the log up to it."""
    with store.reading() as tables:
        tally = _Tally(tables)
        # Most of the work is done here, where it holds up no commit.
        tally.count_up_to(tables, store.size)

    def append(transaction: Transaction) -> Frontier:
        size = transaction.frontier.size
        tally.count_up_to(transaction, size)
        if tally.log.root() != transaction.frontier.root():
            raise Damaged(f"the stored entries from {tally.start} on are not those committed")
        if tally.last is None or size > tally.start + 1:
            runs = {
                lineage: RunSummary(run.size, run.root()) for lineage, run in tally.runs.items()
            }
            before = census.EMPTY_CENSUS if tally.last is None else tally.last.core.census.root
            root, records = census.update(
                transaction.census.record, before, transaction.partition, runs
            )
            transaction.census.save(records, tally.runs)
            core = pb.Core(kind=kinds.CENSUS, census=pb.Census(root=root, size=size))
            transaction.mark(LAST_CENSUS, "", events.append(transaction, core))
        return transaction.frontier.copy()

    return store.write(append)


class _Tally:
    """The runs that grew since the last census, which itself is counted by the next."""

    def __init__(self, tables: Tables) -> None:
        entry = tables.nodes.marked(LAST_CENSUS)
        self.last = None if entry is None else entry.header
        self.start = 0 if entry is None else entry.position
        self.log = Frontier.read(self.start, tables.tree.reader())
        self.runs: dict[str, Frontier] = {}

    def count_up_to(self, tables: Tables, size: int) -> None:
        for chunk in chunks(range(self.log.size, size)):
            for _, header in tables.nodes.entries(chunk):
                lineage = header.core.lineage
                if lineage not in self.runs:
                    self.runs[lineage] = tables.census.frontier(lineage)
                run = self.runs[lineage]
                if header.core.seq != run.size:
                    raise Damaged(f"{header.ref} is out of place in its run")
                leaf = leaf_hash(header.ref.id)
                run.append(leaf)
                self.log.append(leaf)
