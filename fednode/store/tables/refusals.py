"""Counts of refusals by lineage, time and rule, so that no chart of them reads the log.

Only a refusal writes here. It counts under the partition and under each prefix of its lineage.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from fednode.graph.times import DAY, HOUR, window_start
from fednode.store.sql.database import Session
from fednode.store.tables.filing import prefixes_below, text_digest
from fednode.v1 import node_pb2 as pb

# By a rule's digest, its first refusal. That has the name, which may be too long for an index.
FIRST_REFUSAL = "first-refusal"
# In the place of a rule's digest. A refusal counts once here, however many rules it failed.
ANY_RULE = ""


def rules_of(refusal: pb.Core) -> dict[str, str]:
    """The names of those that it failed, by their digests."""
    return {text_digest(one.rule): one.rule for one in refusal.refusal.failures}


def count_names(refusal: pb.Core) -> Iterator[str]:
    rules = ANY_RULE, *rules_of(refusal)
    places = refusal.partition, *prefixes_below(refusal.partition, refusal.lineage)
    for place, window in product(places, (HOUR, DAY)):
        period = _period(place, window, window_start(window, refusal.time))
        yield from (f"{period} {rule}" for rule in rules)


def counted(
    session: Session, place: str, window: str, since: int, until: int
) -> Iterator[tuple[int, str, int]]:
    """The start of each hour, or else of each day, with a rule's digest and its count."""
    kept = HOUR if window == HOUR else DAY
    sql = "SELECT name, total FROM counts WHERE name >= ? AND name < ?"
    for name, total in session.all(sql, (_period(place, kept, since), _period(place, kept, until))):
        *_, start, rule = name.split(" ")
        yield int(start, 16), rule, total


def _period(place: str, window: str, start: int) -> str:
    return f"refused {text_digest(place)} {window} {start:015x}"
