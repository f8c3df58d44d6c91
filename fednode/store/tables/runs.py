"""Ways into a run, and into the runs under a prefix, that do not depend on how long they are."""

from __future__ import annotations

from fednode.graph import kinds
from fednode.graph.names import is_reserved
from fednode.store.sql.database import Row, Session

# By run, the last work that something else has followed. So it is the run's newest work, unless
# the run's newest node is.
LAST_WORK = "last-work"

# Most nodes are of these kinds. Leaving them out of `nodes_by_kind` spares their commits a page.
COMMON_KINDS = (kinds.OUTCOME, kinds.PROMPT, kinds.TOOL)
IS_UNCOMMON = " AND ".join(f"kind <> '{kind}'" for kind in COMMON_KINDS)
IS_REFUSAL = f"AND kind = '{kinds.REFUSAL}' AND {IS_UNCOMMON}"
IS_TRANSITION = f"AND kind = '{kinds.ZONE_TRANSITION}' AND {IS_UNCOMMON}"
IS_WORK = f"kind IN ({', '.join(map(repr, sorted(kinds.WORK)))})"
MARK_LAST_WORK = (
    f"INSERT INTO marks SELECT '{LAST_WORK}', ?, position FROM nodes "
    f"WHERE lineage = ? AND seq = ? AND {IS_WORK} "
    "ON CONFLICT (role, name) DO UPDATE SET position = excluded.position"
)
NUMBERS_UNDER = (
    "SELECT number FROM lineages WHERE name = ? "
    "UNION ALL SELECT number FROM lineages WHERE name > ? AND name < ?"
)


def bounds_under(lineage: str, *, one_run: bool = False) -> tuple[str, str, str]:
    # "0" is the character after "/".
    return lineage, f"{lineage}/", lineage + ("/" if one_run else "0")


def may_follow_work(lineage: str, kind: str) -> bool:
    return kind not in kinds.WORK and not is_reserved(lineage)


class Runs:
    """A run's number is the position of its first node."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def any_under(self, prefix: str) -> bool:
        """Not the run that has the prefix itself as its name."""
        sql = "SELECT 1 FROM lineages WHERE name > ? AND name < ? ORDER BY name LIMIT 1"
        return self._session.one(sql, bounds_under(prefix)[1:]) is not None

    def last_under(self, lineage: str, size: int) -> int:
        """The position of the newest node at or under it, or -1."""
        sql = (
            "SELECT max((SELECT position FROM nodes WHERE lineage = number AND position + 0 < ? "
            f"ORDER BY seq DESC LIMIT 1)) FROM ({NUMBERS_UNDER}) AS runs"
        )
        ((last,),) = self._session.all(sql, (size, *bounds_under(lineage)))
        return -1 if last is None else int(last)

    def ends(self, lineage: str, number: int, size: int) -> set[int]:
        """Its newest node and its newest work, among the log's first `size` entries."""
        newest = self.newest(number, size, 1)
        work: list[Row] = []
        if newest and newest[0][1] not in kinds.WORK:
            sql = "SELECT position FROM marks WHERE role = ? AND name = ?"
            work = self._session.all(sql, (LAST_WORK, lineage))
            if work and work[0][0] >= size:
                work = self.newest(number, size, 1, f"AND {IS_WORK}")
        return {row[0] for row in (*newest, *work)}

    def keyed_between(self, number: int, low: str, high: str) -> list[int]:
        """At least the positions of the keys from `low` to `high`."""
        sql = (
            "SELECT position FROM nodes WHERE lineage = ? AND key IS NOT NULL "
            "AND substr(key, 1, 500) >= ? AND substr(key, 1, 500) <= ?"
        )
        return [row[0] for row in self._session.all(sql, (number, low[:500], high[:500]))]

    def newest(self, number: int, size: int, limit: int, test: str = "") -> list[Row]:
        """The position and the kind of each, newest first."""
        sql = (
            f"SELECT position, kind FROM nodes WHERE lineage = ? AND position + 0 < ? {test} "
            "ORDER BY seq DESC LIMIT ?"
        )
        return self._session.all(sql, (number, size, limit))
