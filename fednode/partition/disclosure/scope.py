"""What a grant or a disclosure lets out: which nodes, and which of their fields."""

from __future__ import annotations

import re
from dataclasses import dataclass

from fednode.admission.case import PREDICATE_FIELD
from fednode.graph.body import only
from fednode.graph.header import Header
from fednode.graph.names import is_under
from fednode.graph.proposal import name_set
from fednode.proof.bundle_request import Only
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb

IN_STEP = re.compile(r"step:(.+):([^:]+)", re.DOTALL)


@dataclass(frozen=True)
class Terms:
    lineage: str
    reveal_all: bool = False
    reveal: frozenset[str] = frozenset()
    withhold: frozenset[str] = frozenset()
    # If given, only this node and its ancestors.
    ref: str = ""
    only: Only = Only()  # noqa: RUF009 - it is frozen
    # Where the header of a node that a decision rests on may come from: all that whoever gave the
    # terms may read. A grant that names none lets out only what it covers.
    reach: str = ""
    # The totals whose sums are opened. `reveal_all` opens none.
    sums: frozenset[str] = frozenset()
    # A step's name and a field's, from each `step:NAME:FIELD`. It is settled once, since in a grant
    # of version 0.1.0 such a text is only a field's name.
    in_steps: frozenset[tuple[str, str]] = frozenset()

    @classmethod
    def of(
        cls,
        lineage: str,
        choice: api.FieldChoice,
        reach: str,
        ref: str = "",
        only: Only | None = None,
    ) -> Terms:
        reveal, withhold = (
            frozenset(name_set("a field's name", names))
            for names in (choice.reveal, choice.withhold)
        )
        pairs = frozenset((one[1], one[2]) for one in map(IN_STEP.fullmatch, reveal) if one)
        only = only or Only()
        return cls(lineage, choice.reveal_all, reveal, withhold, ref, only, reach, in_steps=pairs)

    def holds(self, header: Header) -> bool:
        return is_under(header.core.lineage, self.lineage)

    def may_list(self, lineage: str) -> bool:
        """A census proof names and counts every run under a lineage, so it needs all of them."""
        return is_under(lineage, self.lineage) and not self.ref and not self.only

    def reveals(self, header: Header, name: str) -> bool:
        """A step's own predicate is opened like a policy, since it is a rule."""
        named = name in self.reveal or (header.core.name, name) in self.in_steps
        return self.reveal_all or named or name == PREDICATE_FIELD

    def revealed(self, header: Header, body: pb.Body) -> pb.Body:
        return only(body, header.ref, lambda name: self.reveals(header, name))
