"""An envelope depends only on the graph, and does not grow with it."""

import pickle
from dataclasses import dataclass
from graphlib import TopologicalSorter
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fednode.errors import LimitExceeded
from fednode.graph.envelope import envelope_of, seal
from fednode.graph.header import Header
from fednode.v1.node_pb2 import Envelope
from tests.graph.cores import ALGORITHMS, core_of

LABELS = ["from:vendor.example", "pii", "web"]


@dataclass
class Plan:
    parents: list
    partition: str
    kind: str
    zone: str
    labels: list
    clears: list

    @property
    def is_event(self):
        return self.kind != "tool" or bool(self.clears)


@st.composite
def graphs(draw):
    labels = st.sets(st.sampled_from(LABELS), max_size=2).map(sorted)
    return [
        Plan(
            parents=draw(st.lists(st.integers(0, n - 1), unique=True, max_size=3)) if n else [],
            partition=draw(st.sampled_from(list(ALGORITHMS))),
            kind=draw(st.sampled_from(["tool", "tool", "mutation", "delegation"])),
            zone=draw(st.sampled_from(["default", "dmz"])),
            labels=draw(labels),
            clears=draw(st.just([]) | labels),
        )
        for n in range(draw(st.integers(4, 12)))
    ]


def core_for(graph, n, parents):
    return core_of(parents, seq=n, **{k: v for k, v in vars(graph[n]).items() if k != "parents"})


def build(graph, random):
    """In a random topological order, with parents that arrive as bytes and in any order."""
    sorter = TopologicalSorter({n: plan.parents for n, plan in enumerate(graph)})
    sorter.prepare()
    headers, ready = {}, []
    while sorter.is_active():
        ready += sorter.get_ready()
        n = ready.pop(random.randrange(len(ready)))
        parents = [Header.parse(headers[parent].raw) for parent in graph[n].parents]
        headers[n] = seal(core_for(graph, n, parents), random.sample(parents, len(parents)))
        sorter.done(n)
    return headers


def paths_from(graph, n):
    """Every path from a node up to an ancestor, or to itself."""
    yield [n]
    for parent in graph[n].parents:
        for path in paths_from(graph, parent):
            yield [n, *path]


def labels_along(graph, path):
    source = graph[path[-1]]
    owners = {graph[parent].partition for parent in source.parents} - {source.partition}
    added = {*source.labels, *(f"from:{owner}" for owner in owners)}
    on_the_way = [graph[n] for n in path if graph[n].partition == source.partition]
    cleared = {label for plan in on_the_way for label in plan.clears}
    return {f"{source.partition}:{label}" for label in added - cleared}


def history_of(graph, headers, n):
    """Written from docs/formats/node.md. It reads no envelope."""
    plan, digest = graph[n], ALGORITHMS[graph[n].partition].digest
    inherited = sorted({history_of(graph, headers, parent) for parent in plan.parents} - {b""})
    if not plan.is_event and len(inherited) < 2:
        return b"".join(inherited)
    data = b"fednode/v1/history\0" + len(inherited).to_bytes(4, "big")
    data += b"".join(len(item).to_bytes(4, "big") + item for item in inherited)
    event = digest(b"fednode/v1/core\0" + headers[n].core_bytes)
    return digest(data + (b"\1" + event if plan.is_event else b"\0"))


@given(graphs(), st.randoms(use_true_random=True))
def test_envelopes_agree_however_a_graph_is_built_and_equal_a_walk(graph, random):
    headers, again = build(graph, random), build(graph, random)
    for n, header in headers.items():
        assert header.raw == again[n].raw
        envelope, paths = header.envelope, list(paths_from(graph, n))
        ancestry = [graph[path[-1]] for path in paths]
        assert envelope.depth == max(map(len, paths)) - 1
        assert envelope.partitions == sorted({plan.partition for plan in ancestry})
        assert envelope.zones == sorted({f"{plan.partition}:{plan.zone}" for plan in ancestry})
        assert envelope.labels == sorted({x for path in paths for x in labels_along(graph, path)})
        assert envelope.history == history_of(graph, headers, n)
        assert bool(envelope.history) == any(plan.is_event for plan in ancestry)


def quiet_graph(random):
    """Most nodes add nothing to their parents' ancestry, and the rest differ in one way."""

    def seldom(usual, other):
        return other if random.random() < 0.1 else usual

    return [
        Plan(
            parents=random.sample(range(max(n - 3, 0), n), min(n, random.choice([1, 1, 2]))),
            partition=seldom("bank.example", "third.example"),
            kind=seldom("tool", "mutation"),
            zone=seldom("default", random.choice(["dmz", ""])),
            labels=seldom([], [random.choice(LABELS)]),
            clears=seldom([], [random.choice(LABELS)]),
        )
        for n in range(8)
    ]


@pytest.mark.parametrize("seed", range(3))
def test_a_header_joined_from_kept_values_has_the_bytes_that_protobuf_writes(seed):
    random = Random(seed)
    assert sum(check_joined(quiet_graph(random)) for _ in range(150)) > 100


def check_joined(graph):
    """Returns how many nodes share an earlier one's ancestry."""
    kept = []
    for n, plan in enumerate(graph):
        parents = [kept[parent] for parent in plan.parents]
        kept.append(header := seal(core := core_for(graph, n, parents), parents))
        data = core.SerializeToString()
        envelope = envelope_of(core, data, [Header.parse(one.raw) for one in parents])
        for same in (Header.seal(core, data, envelope), pickle.loads(pickle.dumps(header))):
            assert (header.raw, header.ref, header.envelope) == (same.raw, same.ref, same.envelope)
    return len(kept) - len({id(header.ancestry) for header in kept})


@pytest.mark.parametrize("depth", [126, 127, 2**14 - 1, 2**35, 2**63 - 1])
def test_any_depth_is_joined_exactly(depth):
    root = seal(core_of(), [])
    parent = Header(root.raw, root.core, Envelope(depth=depth), root.ref)
    child = Header.parse(seal(core_of([parent]), [parent]).raw)
    assert child.envelope.depth == min(depth + 1, 2**63 - 1)


def test_a_partition_cannot_clear_anothers_label():
    source = seal(core_of(labels=["pii"]), [])
    clears = ["bank.example:pii", "pii"]
    washed = seal(core_of([source], partition="vendor.example", clears=clears), [source])
    assert washed.envelope.labels == ["bank.example:pii", "vendor.example:from:bank.example"]


def test_the_header_at_depth_100_000_is_the_size_of_that_at_depth_10():
    header, sizes = seal(core_of(kind="mutation", labels=["pii"]), []), {}
    for depth in range(1, 100_001):
        kind = "mutation" if depth % 10 == 5 else "tool"
        header = seal(core_of([header], kind=kind, seq=depth), [header])
        sizes[header.envelope.depth] = len(header.raw)
    # The depth and the seq each take two bytes more.
    assert sizes[100_000] - sizes[10] == 4


def test_a_join_of_10_000_events_has_a_small_envelope():
    parents = [seal(core_of(kind="mutation", seq=n), []) for n in range(10_000)]
    join = Header.parse(seal(core_of(parents), parents).raw)
    assert len(join.parents) == 10_000
    assert join.envelope.ByteSize() < 100


def test_an_ancestry_has_a_limit_on_labels():
    full = seal(core_of(labels=[f"{n:04}" for n in range(1024)]), [])
    with pytest.raises(LimitExceeded, match="1,024"):
        seal(core_of([full], labels=["one more"]), [full])
