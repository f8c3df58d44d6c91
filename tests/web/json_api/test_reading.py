"""Queries come in bounded pages, which any JSON parser reads."""

import math
from urllib.parse import quote

import msgspec
import pytest

from fednode.web.json_api.reading import PAGE_BYTES
from fednode.web.json_api.responses import JsonRow
from tests.support.peers import VENDOR


def pages(caller, query):
    found, after = [], ""
    while True:
        page = caller.get(f"nodes?{query}{after}").expect(200)
        found.append([row["ref"] for row in page["nodes"]])
        if page["next"] is None:
            return found
        after = f"&after={quote(page['next'])}"


def test_each_filter_agrees_with_python(json_site, agent, lineage):
    first, second, _ = (agent.ran(lineage, name, key=name) for name in ("a", "b c", "\u00e9"))
    at = agent.node(second)["index"]
    for filters, count in [
        ({}, 6),
        ({"kind": "outcome"}, 3),
        ({"name": "b c"}, 2),
        ({"key": "\u00e9"}, 1),
        ({"actor": "null"}, 0),
        ({"zone": "default", "since": "1h"}, 6),
        ({"until": "2020-01-01T00:00:00+01:00"}, 0),
        ({"at": at}, 3),
        ({"ancestors_of": second}, 3),
        ({"descendants_of": first}, 4),
    ]:
        query = "".join(f"&{name}={quote(str(value))}" for name, value in filters.items())
        expected = [node.to_json() for node in json_site.bank.query(lineage, **filters)]
        assert agent.nodes(f"lineage={lineage}{query}") == expected
        assert len(expected) == count, filters
    assert [row["seq"] for row in agent.nodes(f"lineage={lineage}&newest=2")] == [4, 5]
    assert [len(page) for page in pages(agent, f"lineage={lineage}&limit=3")] == [3, 3]
    assert agent.node(quote(first, safe="")) == agent.node(first)


def test_a_page_is_bounded_in_bytes(agent, lineage):
    sizes = [PAGE_BYTES // 3, PAGE_BYTES // 3, PAGE_BYTES + 1, 1]
    refs = [agent.step(lineage, "big", {"text": "x" * size}).expect(201)["ref"] for size in sizes]
    assert pages(agent, f"lineage={lineage}") == [refs[:2], [refs[2]], [refs[3]]]
    assert pages(agent, f"lineage={lineage}&headers_only=true") == [refs]


def test_pages_go_on_past_foreign_ancestors(json_site, agent, vendor, lineage):
    for _ in range(2):
        sent = agent.post("delegations", lineage=lineage, name="ask", to=VENDOR).expect(201)["ref"]
        vendor.post("replies", delegation=sent).expect(201)
        last = agent.post("results", ref=sent).expect(201)["ref"]
    expected = [[node.ref] for node in json_site.bank.query(ancestors_of=last)]
    assert [ref.startswith(VENDOR) for (ref,) in expected] == [True, True, False, False, False]
    assert pages(agent, f"ancestors_of={last}&limit=1") == expected


def test_what_json_cannot_hold_is_marked(json_site, agent, lineage):
    fields = {"raw": b"\xff", "nan": [math.nan], "word": "NaN", "half": "\ud800", "set": {1}}
    with json_site.bank.run(lineage).step("tool", "odd", {"pair": (1, 2)}) as step:
        step.output(fields)
    rows = agent.nodes(f"lineage={lineage}")
    assert rows[1]["fields"] == fields | {"raw": "/w==", "nan": "[NaN]", "set": "{1}"}
    assert rows[1]["encodings"] == {"raw": "base64", "nan": "repr", "set": "repr"}
    assert msgspec.convert(rows, list[JsonRow]) == rows


def test_an_erased_value_does_not_leave(json_site, agent, lineage):
    ref = agent.step(lineage, "read", {"card": 4111.1111, "kept": 1}).expect(201)["ref"]
    json_site.bank.erase(ref, fields=["card"])
    for row in (agent.node(ref), *agent.nodes(f"lineage={lineage}&kind=tool")):
        assert (row["fields"], row["erased"]) == ({"kept": 1}, ["card"])


@pytest.mark.parametrize(
    "query",
    [
        *("linage=a", "lineage=", "key=k", "limit=0", "limit=1001", "limit=1.5", "limit", "at=-1"),
        *("at=" + "9" * 30, "at=999999999", "kind=tools", "name=a&name=b", "name=%ff", "after=1"),
        *("since=soon", "pending=yes", "newest=2", "ancestors_of=x@sha256:00", "headers_only=2"),
        *("pending=null", "at=null", "lineage=bank.example&newest=NULL"),
    ],
)
def test_a_wrong_query_is_never_a_wider_one(agent, query):
    agent.get(f"nodes?{query}").expect(400, "invalid-input")
