"""What a grant or a disclosure lets out: which nodes, and which of their fields."""

from __future__ import annotations

from dataclasses import dataclass

from fednode.admission.case import PREDICATE_FIELD
from fednode.errors import InvalidInput
from fednode.graph import kinds as all_kinds
from fednode.graph.header import Header
from fednode.graph.names import is_under
from fednode.partition.commit.draft import name_set
from fednode.v1 import api_pb2 as api


@dataclass(frozen=True)
class Only:
    """Narrows nodes by kind, zone and time. An empty set or no bound lets all through."""

    kinds: frozenset[str] = frozenset()
    zones: frozenset[str] = frozenset()
    after: int | None = None
    before: int | None = None

    @classmethod
    def of(cls, given: api.Only) -> Only:
        if unknown := set(given.kinds) - all_kinds.ALL:
            raise InvalidInput(
                f"{min(unknown)!r:.60} is not a kind",
                remedy=f"Use one of: {', '.join(sorted(all_kinds.ALL))}.",
            )
        return cls(
            frozenset(given.kinds),
            frozenset(name_set("a zone", given.zones)),
            given.after if given.HasField("after") else None,
            given.before if given.HasField("before") else None,
        )

    def __bool__(self) -> bool:
        return self != Only()

    def passes(self, header: Header, *, any_kind: bool = False) -> bool:
        """An outcome also counts as the kind of its step."""
        core = header.core
        of_kind = core.kind in self.kinds or core.outcome.step_kind in self.kinds
        return (
            (any_kind or not self.kinds or of_kind)
            and (not self.zones or core.zone in self.zones)
            and (self.after is None or core.time >= self.after)
            and (self.before is None or core.time < self.before)
        )


@dataclass(frozen=True)
class Terms:
    lineage: str
    reveal_all: bool = False
    reveal: frozenset[str] = frozenset()
    withhold: frozenset[str] = frozenset()
    # If given, only this node and its ancestors.
    ref: str = ""
    only: Only = Only()
    # Where the header of a node that a decision rests on may come from: all that whoever gave the
    # terms may read. A grant that names none lets out only what it covers.
    reach: str = ""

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
        return cls(lineage, choice.reveal_all, reveal, withhold, ref, only or Only(), reach)

    def holds(self, header: Header) -> bool:
        return is_under(header.core.lineage, self.lineage)

    def may_list(self, lineage: str) -> bool:
        """A census proof names and counts every run under a lineage, so it needs all of them."""
        return is_under(lineage, self.lineage) and not self.ref and not self.only

    def reveals(self, name: str) -> bool:
        """A step's own predicate is opened like a policy, since it is a rule."""
        return self.reveal_all or name in self.reveal or name == PREDICATE_FIELD
