"""The reads in a statement's plan that could grow with a table.

A read is bounded if it gives every column of an index, or a leading few and both ends of a range
of the next, or if it stops at a limit with nothing to sort first.
"""

import re
from typing import NamedTuple


class Read(NamedTuple):
    plan: str
    # Not even the first column of an index narrows it.
    is_whole: bool


def on_sqlite(session, sql, params):
    lines = [row[3] for row in session.all(f"EXPLAIN QUERY PLAN {sql}", params)]
    sorts = any("TEMP B-TREE" in line for line in lines)
    stops = bool(re.search(r"\bLIMIT\b|SELECT max\(\w+\)", sql)) and not sorts
    return [
        Read(line, not re.search(r"(INDEX \w+|KEY) \(\w+=", line))
        for line in lines
        if line.startswith(("SCAN", "SEARCH")) and not _is_bounded(session, line, sql, stops)
    ]


def _is_bounded(session, line, sql, stops):
    found = re.fullmatch(r"SEARCH (\w+) USING (.+?) \((.+)\)( LEFT-JOIN)?", line)
    if found is None:
        is_subquery = line == "SCAN CONSTANT ROW" or f"AS {line.split()[1]}" in sql.split(") ")
        return is_subquery or (stops and " WHERE " not in sql)
    table, index, tests = found[1], found[2], found[3].split(" AND ")
    if "AUTOMATIC" in index or tests[0].startswith("ANY("):
        return False
    if "PRIMARY KEY" in index:
        ((columns,),) = session.all("SELECT max(pk) FROM pragma_table_info(?)", (table,))
    else:
        ((columns,),) = session.all(
            "SELECT count(*) FROM pragma_index_info(?)", (index.split()[-1],)
        )
    equal = sum(test.endswith("=?") for test in tests)
    return stops or equal >= columns or len(tests) - equal == 2


def on_postgresql(session, sql, params):
    """The tables are small, so the planner is told to take an index wherever there is one."""
    for way in ("seqscan", "bitmapscan", "hashjoin", "mergejoin"):
        session.run(f"SET enable_{way} = off")
    session.run("SET jit = off")
    ((plan,),) = session.all(f"EXPLAIN (FORMAT JSON) {sql}", params)
    return list(_unbounded(session, plan[0]["Plan"], stops=False))


def _unbounded(session, node, stops):
    sort = node["Node Type"]
    stops = sort == "Limit" or (stops and sort not in ("Sort", "Aggregate"))
    if "Relation Name" in node and sort != "ModifyTable":
        given = _columns_given(session, node)
        is_narrow = bool(given) and next((one for one in given if "=" not in one), "<>") == "<>"
        if not (is_narrow or (stops and "Filter" not in node)):
            read = f"{sort} of {node.get('Index Name', node['Relation Name'])}"
            yield Read(f"{read} {node.get('Index Cond', '')}", not (given and "=" in given[0]))
    for child in node.get("Plans", ()):
        yield from _unbounded(session, child, stops and child["Parent Relationship"] == "Outer")


def _columns_given(session, node):
    """For each column of its index, the comparisons that the index makes."""
    columns = session.all(
        "SELECT pg_get_indexdef(indexrelid, n, false) FROM pg_index, "
        "generate_series(1, indnkeyatts) AS n WHERE indexrelid = to_regclass(?) ORDER BY n",
        (node.get("Index Name", "none"),),
    )
    condition = node.get("Index Cond", "")
    return [
        "".join(sorted({*re.findall(rf"\({re.escape(column)} ([=<>])", condition)}))
        for (column,) in columns
    ]
