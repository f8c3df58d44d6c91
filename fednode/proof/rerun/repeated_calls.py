"""Observed steps that describe one call, which a gate would have been asked about once.

Each is still judged. Only a total must not count the call again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.node import (
    Node,
    copied_from_messages,
    data_parents,
    enclosing_span,
    is_from_messages,
)
from fednode.proof.rerun.observed_steps import CallShown, ObservedSteps

UNSURE = "it may be a second span of an earlier call, and its `call_id` or `input` is not shown"


class _Described(NamedTuple):
    node: Node
    # None if it is withheld.
    call: CallShown | None


class RepeatedCalls:
    def __init__(self, parents_first: Iterable[Node], observed: ObservedSteps) -> None:
        # For each step that repeats another, the ref of the first.
        self._first: dict[str, str] = {}
        self._unsure: set[str] = set()
        self._steps: dict[str, _Described] = {}
        self._with_inner: set[str] = set()
        # By run and name, then by id and arguments: calls from messages that no span has met yet.
        self._spanless: dict[tuple[str, str], dict[object, list[Node]]] = defaultdict(dict)
        for node in parents_first:
            if node.observed and node.kind in kinds.STEPS and not observed.is_wrapper(node.header):
                self._add(node, observed.call_of(node.header))

    def call_of(self, header: Header) -> str:
        return self._first.get(ref := str(header.ref), ref)

    def is_unsure(self, header: Header) -> bool:
        return str(header.ref) in self._unsure

    def _add(self, node: Node, call: CallShown | None) -> None:
        self._steps[node.ref] = step = _Described(node, call)
        outer = self._steps.get(enclosing_span(node) or "")
        has_span = outer or copied_from_messages(node.header, node.encoded_fields)
        if is_from_messages(node.header) and not has_span:
            spanless = self._spanless[node.lineage, node.name]
            for key in (call, (call.arguments, *node.parents)) if call else (None,):
                spanless.setdefault(key, []).append(node)
        elif outer and self._is_inner(step, outer):
            self._with_inner.add(outer.node.ref)
            self._first[node.ref] = self.call_of(outer.node.header)
        elif node.kind == kinds.TOOL and (read := self._came_late_for(step)):
            self._with_inner.add(read.ref)
            self._first[node.ref] = read.ref

    def _is_inner(self, step: _Described, outer: _Described) -> bool:
        """A second span inside the same one is another call, such as a retry."""
        if step.node.kind != outer.node.kind or outer.node.ref in self._with_inner:
            return False
        if step.node.kind == kinds.PROMPT:
            return True
        if step.node.name != outer.node.name:
            return False
        if step.call is None or outer.call is None or not any(step.call):
            self._unsure.add(step.node.ref)
            return False
        return step.call.id == outer.call.id if step.call.id else step.call[1:] == outer.call[1:]

    def _came_late_for(self, step: _Described) -> Node | None:
        node, call = step
        spanless, answers = self._spanless.get((node.lineage, node.name), {}), data_parents(node)
        if spanless and (call is None or None in spanless):
            self._unsure.add(node.ref)
        elif call is not None and (answers or call.id):
            found = spanless.get((call.arguments, *answers) if answers else call, [])
            while found:
                read = found.pop()
                if read.ref not in self._with_inner and (read.index or 0) < (node.index or 0):
                    return read
        return None
