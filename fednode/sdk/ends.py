"""The loose ends of some work: the nodes that it made and that nothing in it follows yet."""

from __future__ import annotations

import threading
from collections.abc import Mapping

from fednode.graph import kinds
from fednode.graph.node import Node


class Ends:
    def __init__(self, start: Mapping[str, list[str]] | None = None) -> None:
        self.lock = threading.RLock()
        self._labels = dict(start or {})
        self._followed: set[str] = set()

    def add(self, node: Node) -> None:
        # Nothing came of a refused step, and an outcome may not cite one.
        if node.kind in (kinds.REFUSAL, kinds.APPROVAL):
            return
        with self.lock:
            for parent in node.parents:
                self._followed.add(parent)
                self._labels.pop(parent, None)
            if node.ref not in self._followed:
                self._labels[node.ref] = list(node.header.envelope.labels)

    def now(self) -> dict[str, list[str]]:
        """Each end's ref, with its labels."""
        with self.lock:
            return dict(self._labels)
