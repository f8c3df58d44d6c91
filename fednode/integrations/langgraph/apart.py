"""A node with a narrower `input_schema`, which the labels of its run do not reach."""

from __future__ import annotations

from collections.abc import Iterable

from fednode.graph.node import Node


class Apart:
    """The steps inside it are kept apart too, until one of them gains a label.

    From then on they take their run's labels, since only the peer sees every task and thread.
    """

    def __init__(self, labels: Iterable[str], outer: Apart | None) -> None:
        self._labels = frozenset(labels)
        self._outer = outer
        self.holds = True

    def see(self, node: Node) -> None:
        if not self._labels.issuperset(node.header.envelope.labels):
            self.holds = False
        if self._outer is not None:
            self._outer.see(node)
