"""What a run's lineage already held, against which a second run of the program is compared."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from fednode.errors import KeyConflict
from fednode.graph import kinds
from fednode.graph.node import Diverged, Node
from fednode.partition.proposal import Proposal
from fednode.sdk.client import Client, node_from
from fednode.sdk.keys import key_about
from fednode.v1 import api_pb2 as api

_COUNTED_KEY = re.compile(r".*#[0-9]+", re.DOTALL)
_WORK = kinds.STEPS - {kinds.APPROVAL} | {kinds.OUTCOME}
_MOST_COMPARED = 16


class Differs(Exception):
    def __init__(self, recorded: Node, how: str) -> None:
        super().__init__(how)
        self.recorded = recorded


class History:
    def __init__(self, client: Client, lineage: str) -> None:
        request = api.QueryRequest(lineage=lineage, one_run=True, headers_only=True)
        pages = client.endpoint.stream(request, api.QueryResponse)
        self._nodes = [node_from(node) for page in pages for node in page.nodes]
        self.by_key = {node.key: node for node in self._nodes}
        # Steps with keys of their own are left out: they may run in any order.
        self._counted: dict[frozenset[str], list[Node]] = defaultdict(list)
        labelled = {node.ref for node in self._nodes if node.header.envelope.labels}
        for node in self._nodes:
            if node.header.judged.kind in kinds.STEPS and _COUNTED_KEY.fullmatch(node.key or ""):
                for given in _as_proposed(node, labelled):
                    self._counted[given].append(node)
        work = [node.ref for node in self._nodes if node.kind in _WORK]
        # Where new work joins on.
        self.last = work[-1:]

    def next_after(self, parents: list[str], met: set[str]) -> Node | None:
        following = self._counted.get(frozenset(parents), ())
        return next((node for node in following if node.ref not in met), None)


def _as_proposed(node: Node, labelled: set[str]) -> Iterator[frozenset[str]]:
    """Its parents, and those without the last few, which the peer may have added for labels."""
    parents = node.parents
    yield frozenset(parents)
    while len(parents) > 1 and parents.pop() in labelled:
        if len(parents) <= _MOST_COMPARED:
            yield frozenset(parents)


def record_divergence(client: Client, differs: Differs, name: str, actor: str | None) -> Diverged:
    """Once for each recorded step and each name that differs from it, however often it is run."""
    recorded = differs.recorded
    key = key_about(recorded, f"{kinds.DIVERGENCE}/{name}")
    how = {"how": str(differs)}
    with suppress(KeyConflict):
        client.commit(
            Proposal(kinds.DIVERGENCE, recorded.lineage, name, [recorded], how, key, actor)
        )
    return Diverged(next(client.query(recorded.lineage, key=key)), recorded, str(differs))
