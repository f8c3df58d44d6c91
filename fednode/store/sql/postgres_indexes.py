"""Checking PostgreSQL's indexes against their tables in plain SQL.

amcheck cannot do it for a peer's ordinary role: only a superuser may install that extension, and
its functions stay closed even to a table's owner until a superuser grants them.

A query cannot name its index. So each is written to leave the planner one good choice, and its
plan is read first: an index that the plan does not use is reported, never passed.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fednode.errors import DatabaseAway, StorageFailure
from fednode.store.schema import TABLE_NAMES
from fednode.store.sql.database import Session

# No query reads an invalid index, such as one that REINDEX CONCURRENTLY is still building.
_INDEXES = """SELECT relname::text, format('%%s.%%I', relnamespace::regnamespace, relname),
    indrelid::regclass::text,
    ARRAY(SELECT pg_get_indexdef(indexrelid, n, false) FROM generate_series(1, indnkeyatts) n),
    pg_get_expr(indpred, indrelid)
    FROM pg_index JOIN pg_class ON oid = indexrelid
    WHERE indisvalid AND indrelid IN (SELECT to_regclass(unnest(string_to_array(?, ' '))))
    ORDER BY 1"""
_PLANNER = {
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_sort": "off",
    "enable_incremental_sort": "off",
    "enable_indexscan": "on",
    "enable_indexonlyscan": "on",
    "enable_hashagg": "on",
    # So that an index does not lose to another for being bloated.
    "random_page_cost": "0",
    "seq_page_cost": "0",
    "max_parallel_workers_per_gather": "0",
    # The penalty on the one sequential scan would have every query compiled.
    "jit": "off",
}
# Of a set of rows, in any order.
_DIGEST = "sum(hashtidextended(place, 0))"


@dataclass(frozen=True)
class _Index:
    name: str
    qualified_name: str
    table: str
    keys: list[str]
    predicate: str | None


def index_faults(snapshot: Session) -> list[str]:
    """Leaves the snapshot usable and its settings as they were, whatever it finds."""
    faults = []
    for row in snapshot.all(_INDEXES, (" ".join(TABLE_NAMES),)):
        index = _Index(*row)
        snapshot.savepoint("index_check")
        try:
            fault = _fault(snapshot, index)
        except DatabaseAway:
            raise
        except StorageFailure as error:
            fault = f"or its table cannot be read ({error}). {_remedy(index)}"
        snapshot.roll_back_to("index_check")
        snapshot.release("index_check")
        if fault:
            faults.append(f"the index {index.name} {fault}")
    return faults


def _fault(snapshot: Session, index: _Index) -> str | None:
    settings = (f"set_config('{name}', '{value}', true)" for name, value in _PLANNER.items())
    snapshot.run(f"SELECT {', '.join(settings)}")
    query = _comparison(index)
    plan = snapshot.all(f"EXPLAIN (FORMAT JSON) {query}")[0][0][0]["Plan"]
    if sorted(_reads(plan)) != [("heap", ""), ("lookup", index.name), ("whole", index.name)]:
        return (
            "cannot be checked, since PostgreSQL will not read it for a lookup and in order. "
            "Drop any index that fednode did not make"
        )
    ((rows, wrong, entries),) = snapshot.all(query)
    if wrong:
        return f"gives the wrong rows of {index.table} for {wrong:,} of its keys. {_remedy(index)}"
    if entries != rows:
        return f"has {entries:,} entries for {rows:,} rows of {index.table}. {_remedy(index)}"
    return None


def _remedy(index: _Index) -> str:
    return f"Run `REINDEX INDEX {index.qualified_name}`, then fsck again"


def _comparison(index: _Index) -> str:
    """Counts the heap's rows, the keys whose lookup gives other rows, and the index's entries.

    Each distinct key is looked up once, so that many rows with one key cost no more than others.
    OFFSET 0 keeps the planner from merging a subquery with what surrounds it.
    """
    keys = [f"({key})" for key in index.keys]
    names = [f"key_{number}" for number in range(len(keys))]
    covered = index.predicate or "true"
    # A full index with the same keys would serve too. This costly test is implied by the
    # predicate, so only the partial index is spared it. It is never reached.
    only_here = f"{covered} AND ({covered} OR to_tsvector('simple', ctid::text) IS NULL)"
    # With = on the last key, the order would be moot, and any index on the first might be taken.
    matches = [f"{key} = heap.{name}" for key, name in zip(keys[:-1], names, strict=False)]
    matches.append(f"{keys[-1]} BETWEEN heap.{names[-1]} AND heap.{names[-1]}")
    return f"""SELECT coalesce(sum(held), 0)::bigint,
        count(*) FILTER (WHERE ROW({", ".join(names)}) IS NOT NULL AND digest IS DISTINCT FROM (
            SELECT {_DIGEST} FROM (
                SELECT ctid AS place FROM {index.table} AS lookup
                WHERE {only_here} AND {" AND ".join(matches)} ORDER BY {keys[-1]} OFFSET 0
            ) AS found
        )),
        (SELECT count(*) FROM (
            SELECT FROM {index.table} AS whole
            WHERE {only_here} ORDER BY {", ".join(keys)} OFFSET 0
        ) AS entries)
    FROM (
        SELECT {", ".join(names)}, count(*) AS held, {_DIGEST} AS digest FROM (
            SELECT ctid, {covered}, {", ".join(keys)} FROM {index.table} AS heap OFFSET 0
        ) AS stored (place, covered, {", ".join(names)})
        WHERE covered GROUP BY {", ".join(names)}
    ) AS heap"""


def _reads(plan: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each read of a table: its alias, and the index that it goes through, if any."""
    if "Relation Name" in plan:
        # PostgreSQL numbers an alias that occurs twice.
        alias = plan["Alias"].partition("_")[0]
        if plan["Node Type"] == "Seq Scan":
            yield alias, ""
        elif alias != "lookup" or "Index Cond" in plan:
            yield alias, plan.get("Index Name", plan["Node Type"])
    for child in plan.get("Plans", ()):
        yield from _reads(child)
