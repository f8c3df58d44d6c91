"""What a bundle is asked to show. An auditor and an owner read the request in the same way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fednode.errors import InvalidInput, LimitExceeded
from fednode.graph import kinds as all_kinds
from fednode.graph.header import Header
from fednode.graph.proposal import name_set, text_of
from fednode.graph.refs import Ref
from fednode.proof.asked import parse_target
from fednode.proof.trusted_core.periods import Bounds
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.note import Note
from fednode.v1 import api_pb2 as api

MAX_TARGETS = 100_000
MAX_ANCHORS_TO_EXTEND = 100

# What is shown of the targets: their nodes, the names of their runs, or their governance events.
NODES, RUNS, GOVERNANCE = "", "runs", "governance"
# The same events without the targets, for a history that another partition's node continues.
HISTORY = "history"

Target = Ref | str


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
class Ask:
    targets: Sequence[Target]
    show: str = NODES
    only: Only = Only()
    since: Sequence[int] = ()
    # For a list of runs, the period that it is to cover.
    period: Bounds = Bounds()  # noqa: RUF009 - it is frozen

    @classmethod
    def of(cls, given: api.Ask) -> Ask:
        targets = parse_targets(given.targets)
        takes: dict[str, type | None] = {NODES: None, RUNS: str, GOVERNANCE: Ref, HISTORY: Ref}
        if given.show not in takes:
            raise InvalidInput(f"{given.show!r:.40} is not something that a bundle can show")
        only, sort = Only.of(given.only), takes[given.show]
        period = Bounds()
        if given.show == RUNS:
            period, only = Bounds(only.after, only.before), replace(only, after=None, before=None)
        if sort is not None and (only or not all(isinstance(one, sort) for one in targets)):
            raise InvalidInput(
                f"a bundle of {given.show} takes only {'lineages' if sort is str else 'refs'}, "
                f"and no filter by {'kind or zone' if sort is str else 'kind, zone or time'}"
            )
        if len(given.since) > MAX_ANCHORS_TO_EXTEND:
            raise LimitExceeded(f"a bundle extends at most {MAX_ANCHORS_TO_EXTEND} older anchors")
        return cls(targets, given.show, only, tuple(given.since), period)


def parse_targets(targets: Sequence[str]) -> list[Target]:
    if not targets:
        raise InvalidInput("no ref or lineage was named")
    if len(targets) > MAX_TARGETS:
        raise LimitExceeded(f"one request names at most {MAX_TARGETS:,} refs and lineages")
    return list(dict.fromkeys(map(parse_target, targets)))


def ask_for(targets: Sequence[str], show: str, only: api.Only, since: Sequence[int]) -> api.Ask:
    shown = text_of("show", show)
    if shown not in ("nodes", NODES, RUNS, GOVERNANCE):
        raise InvalidInput(f"`show` is nodes, {RUNS} or {GOVERNANCE}, not {shown!r:.40}")
    return api.Ask(
        targets=targets, show=NODES if shown == "nodes" else shown, only=only, since=since
    )


def sizes_of(anchors: Sequence[bytes], partition: str) -> list[int]:
    """The sizes of those anchors that are this partition's."""
    heads = (Checkpoint.parse(Note.parse(note).text) for note in anchors)
    return [head.size for head in heads if head.origin.startswith(f"{partition}/_log/")]
