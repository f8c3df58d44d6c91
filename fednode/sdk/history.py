"""What a run's lineage already held, against which a second run of the program is compared."""

from __future__ import annotations

import re
from collections import defaultdict
from contextlib import suppress

from fednode.errors import KeyConflict
from fednode.graph import kinds
from fednode.graph.node import Diverged, Node
from fednode.partition.proposal import Proposal
from fednode.sdk.client import Client, node_from
from fednode.sdk.keys import key_about
from fednode.v1 import api_pb2 as api

_COUNTED_KEY = re.compile(r".*#[0-9]+", re.DOTALL)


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
        for node in self._nodes:
            if node.header.judged.kind in kinds.STEPS and _COUNTED_KEY.fullmatch(node.key or ""):
                self._counted[frozenset(node.parents)].append(node)

    def ends(self) -> list[str]:
        """Where new work joins on: the last step, and any loose end with a label that it lacks."""
        done = kinds.STEPS - {kinds.APPROVAL} | {kinds.OUTCOME}
        work = [node for node in self._nodes if node.kind in done]
        if not work:
            return []
        labels = set(work[-1].envelope.labels)
        used = {parent for node in work for parent in node.parents}
        loose = [n.ref for n in work if n.ref not in used and set(n.envelope.labels) - labels]
        return [work[-1].ref, *loose]

    def next_after(self, parents: list[str], met: set[str]) -> Node | None:
        following = self._counted.get(frozenset(parents), ())
        return next((node for node in following if node.ref not in met), None)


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
