"""A short value turns up anywhere by chance. In its own run, under its own name, it is a copy."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal

from fednode.graph.fields.copies import is_worth_seeking, leaves, utf8
from fednode.graph.fields.keyed_values import Keyed
from fednode.graph.fields.values import decode_value
from fednode.v1 import node_pb2 as pb

_NUMBER = re.compile(rb"-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?")


class ShortValues:
    """With `in_inner_runs`, a run includes those under it."""

    def __init__(self, *, in_inner_runs: bool) -> None:
        self._in_inner_runs = in_inner_runs
        self.by_run: dict[str, dict[str, set[bytes | Decimal]]] = {}
        self._keyed: dict[str, Keyed] = {}

    def add(self, run: str, name: str, value: object) -> None:
        forms = set(_forms(value))
        # A number may be short in another spelling, as 25000.0 is.
        is_number = not isinstance(value, list | dict) and _are_numbers(forms)
        if forms and (is_number or not is_worth_seeking(value)):
            self.by_run.setdefault(run, defaultdict(set))[name] |= forms

    def sources(self, run: str) -> Iterator[str]:
        """The runs whose values are sought in this one."""
        while run:
            if run in self.by_run:
                yield run
            run = run.rpartition("/")[0] if self._in_inner_runs else ""

    def held_by(self, run: str, field: pb.Field) -> bool:
        for source in self.sources(run):
            sought = self.by_run[source]
            if source not in self._keyed:
                self._keyed[source] = Keyed(sought)
            named = [(field.name, decode_value(field))] if field.name in sought else []
            for name, value in (*named, *self._keyed[source].within(field)):
                if not sought[name].isdisjoint(_forms(value)):
                    return True
        return False


def _are_numbers(forms: set[bytes | Decimal]) -> bool:
    return all(isinstance(one, Decimal) for one in forms)


def _forms(value: object) -> Iterator[bytes | Decimal]:
    """A model may write 25000 or "25000.00" for what the tool gets as 25000.0."""
    for leaf in leaves(value):
        if leaf is not None and (text := leaf if isinstance(leaf, bytes) else utf8(str(leaf))):
            # Prose is read with a space for each `+`.
            yield Decimal(text.decode()) if _NUMBER.fullmatch(text) else text.replace(b"+", b" ")
