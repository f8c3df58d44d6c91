"""The limits of manifests, topologies and plans, through the commands that read them."""

import base64
import json
import re
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import pytest

from fednode.errors import InvalidInput
from fednode.structure.contract import parse_contract
from fednode.trust.manifest import Change, Member, OutsideWitness
from fednode.trust.text import render
from tests.limits.capped import cli
from tests.support.peers import BANK
from tests.support.plan_documents import evidence, node, plan
from tests.support.trust import make_federation, make_key, make_party

WORLD = make_federation(BANK)
ENTRY = WORLD.federation.entry(BANK)


def names(count):
    return [f"n{number:05}" for number in range(count)]


def version(**parts):
    """Unsigned: a version's shape is checked before its signatures are."""
    member = Member(WORLD[BANK].admin.verifier)
    return render(Change(1, None, **{"members": (member,), "partitions": (ENTRY,)} | parts))


def entry(name):
    party = make_party(name, admin=WORLD[BANK].admin)
    keys = {"log_key": party.log.verifier, "witness_key": party.witness.verifier}
    return replace(ENTRY, prefix=name, certificate=party.certificate, **keys)


def outsider(name):
    return OutsideWitness(name, make_party(name).witness.verifier)


def with_text(old, new):
    return version().replace(old.encode(), new.encode())


def witnessed(count):
    lines = "".join(f"witnessed-by {name}\n" for name in names(count))
    return with_text("tolerated-liars", lines + "tolerated-liars")


def certified(size):
    return with_text(*(base64.b64encode(one).decode() for one in (ENTRY.certificate, bytes(size))))


def signed(count):
    signature = base64.b64encode(bytes(68)).decode()
    return (
        version() + "".join(["\n", *(f"\u2014 {n} {signature}\n" for n in names(count))]).encode()
    )


def with_url(length):
    start = "https://w.example"
    text = version(outside_witnesses=(replace(outsider("w"), url=start),))
    return text.replace(start.encode(), start.ljust(len("https://") + length, "a").encode())


def host(length):
    return with_text(ENTRY.peer_address, ("a." * length)[: length - 1] + "a:7400")


LIMIT, BAD = "error[limit-exceeded]", "error[bad-manifest]"
# A version of a given size, the limit, and the code and words that refuse more.
MANIFESTS = {
    "members": (
        lambda n: version(members=tuple(Member(make_key(name).verifier) for name in names(n))),
        (1024, LIMIT, "members; the limit is 1,024"),
    ),
    "partitions": (
        lambda n: version(partitions=tuple(map(entry, names(n)))),
        (2048, LIMIT, "partitions; the limit is 2,048"),
    ),
    "outside witnesses": (
        lambda n: version(outside_witnesses=tuple(map(outsider, names(n)))),
        (256, LIMIT, "outside witnesses; the limit is 256"),
    ),
    "witnesses": (witnessed, (32, BAD, "witnesses; the limit is 32")),
    "certificate": (certified, (4096, BAD, "1 to 4,096 bytes")),
    "signatures": (signed, (1024, BAD, "more than 1,024 signatures")),
    "url": (with_url, (1000, BAD, "not an http or https URL")),
    "host": (host, (253, BAD, "is not an address")),
    "number": (lambda n: with_text("version 1", "version " + "1" * n), (19, BAD, "not a number")),
}


def read_manifest(name, size):
    Path("manifest.txt").write_bytes(MANIFESTS[name][0](size))
    cli("verify", "none.fedproof", "--trust", "manifest.txt")


@pytest.mark.parametrize("name", MANIFESTS)
def test_a_manifest(capped, name):
    limit, code, words = MANIFESTS[name][1]
    printed = capped(read_manifest, name, limit + 1)
    assert code in printed and words in printed, printed
    # Nobody has signed it, so it gets as far as some later check.
    assert words not in capped(read_manifest, name, limit)


TIME = "2026-01-01T00:00:00Z"


def step_id(number):
    return f"00000000-0000-4000-8000-{number:012}"


def step(number, name="n00000", parents=()):
    return {
        "stepId": step_id(number),
        "nodeName": name,
        "parentStepIds": parents,
        "timestampUtc": TIME,
        "durationMs": 0,
        "stateHash": "0" * 64,
        "signals": {},
        "metadata": {},
    }


def run(steps, nodes=None, edges=None):
    bundle = {"bundleId": step_id(0), "threadId": "a", "startedAt": TIME, "completedAt": TIME}
    declared = nodes and {"nodes": nodes, "parentEdges": edges or {}, "terminalNode": nodes[0]}
    return {"bundle": bundle | {"steps": steps, "terminalPath": "happy_path"}, "topology": declared}


def with_edges(count):
    nodes, (full, rest) = names(1000), divmod(count, 500)
    edges = dict.fromkeys(nodes[1 : full + 1], nodes[500:]) | {nodes[499]: nodes[500 : 500 + rest]}
    return run([step(0)], nodes, edges)


def far_reaching(searches):
    """Each step's search follows the same 50,000 edges, through nodes that have no step."""
    nodes = names(1000)
    hub, middle, roots = nodes[200], nodes[201:301], nodes[500:999]
    edges = {hub: middle[:-1] + roots[:499], **dict.fromkeys(middle[:-1], roots)}
    edges |= dict.fromkeys(nodes[:searches], (hub,))
    return run([step(n, nodes[n]) for n in range(searches)], nodes, edges)


# A document of a given size, the limit, the exit code at it (None if slow), and the words past it.
TOPOLOGIES = {
    "steps": (lambda n: run([0] * n), 200_000, 1, "200,000 steps"),
    "links": (lambda n: run([step(0, parents=[0] * n)]), 1_000_000, 1, "1,000,000 parent links"),
    "nodes": (lambda n: run([step(0)], names(n)), 10_000, 0, "10,000 nodes"),
    "edges": (with_edges, 100_000, 0, "100,000 edges"),
    "edges followed": (far_reaching, 100, None, "5,000,000 edges"),
}


def check_topology(name, size):
    Path("run.json").write_text(json.dumps(TOPOLOGIES[name][0](size)))
    with open("listed", "w") as listed, redirect_stdout(listed):
        cli("topology", "check", "run.json", "--json")


@pytest.mark.parametrize("name", TOPOLOGIES)
def test_a_topology(capped, name):
    _, limit, code, words = TOPOLOGIES[name]
    printed = capped(check_topology, name, limit + 1) + (capped.folder / "listed").read_text()
    assert "limit-exceeded" in printed and words in printed
    if code is None:
        return
    capped(check_topology, name, limit, code=code)
    # An invalid one has a fault in each of its items, and only the first are listed.
    assert len(json.loads((capped.folder / "listed").read_text())["errors"]) == 1000 * code


def one_node(**more):
    return plan(node("a", **more))


def budget(key):
    return lambda n: plan(node("a"), budget={key: n})


def backed(*anchors):
    return plan(node("a"), anchors=anchors)


# By the place that the error names.
PLANS = {
    "graph_id": (lambda n: plan(node("a"), graph_id="a" * n), 128),
    "goal": (lambda n: plan(node("a"), goal="a" * n), 2048),
    "external_inputs": (lambda n: plan(node("a"), external_inputs=names(n)), 64),
    "nodes": (lambda n: plan(*map(node, names(n)), anchors=[]), 64),
    "anchors": (lambda n: backed(*(evidence("test", "a", id=one) for one in names(n))), 64),
    "budget.max_nodes": (budget("max_nodes"), 64),
    "budget.max_parallel": (budget("max_parallel"), 16),
    "budget.max_depth": (budget("max_depth"), 32),
    "budget.max_total_iterations": (budget("max_total_iterations"), 256),
    "nodes[0].id": (lambda n: plan(node("a" * n)), 64),
    "nodes[0].label": (lambda n: one_node(label="a" * n), 128),
    "nodes[0].reads[0]": (lambda n: one_node(reads=["a" * n]), 128),
    "nodes[0].max_iterations": (lambda n: one_node(max_iterations=n), 32),
    "anchors[0].id": (lambda n: backed(evidence("test", "a", id="a" * n)), 64),
    "anchors[0].description": (lambda n: backed(evidence("test", "a", description="a" * n)), 256),
}


def check_plans():
    for place, (make, limit) in PLANS.items():
        parse_contract(json.loads(json.dumps(make(limit))))
        for size in limit + 1, limit * 100:
            with pytest.raises(InvalidInput, match=rf"^\$\.{re.escape(place)}: .*to {limit:,}\b"):
                parse_contract(json.loads(json.dumps(make(size))))


def test_a_plan(capped):
    capped(check_plans, code=0)
