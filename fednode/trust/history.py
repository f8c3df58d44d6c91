"""What a chain of versions has established, including what later versions removed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from fednode.graph.names import MAX_PARTITION_CHARS
from fednode.graph.refs import Ref
from fednode.trust.heads import Term
from fednode.trust.manifest import Manifest, Member, PartitionEntry


@dataclass(frozen=True, slots=True)
class History:
    manifest: Manifest = field(default_factory=lambda: Manifest(0, {}, {}, {}))
    digest: bytes | None = None
    last_members: Mapping[str, Member] = field(default_factory=dict)
    last_entries: Mapping[str, PartitionEntry] = field(default_factory=dict)
    # For each prefix, the versions that added and removed it, by turns.
    listings: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    handovers: Mapping[str, Ref] = field(default_factory=dict)
    # By origin, oldest first.
    terms: Mapping[str, tuple[Term, ...]] = field(default_factory=dict)
    # The role that each key or certificate has had, and what fills each role now.
    roles: Mapping[bytes, str] = field(default_factory=dict)
    fillers: Mapping[str, bytes] = field(default_factory=dict)
    key_labels: Mapping[tuple[str, object], bytes] = field(default_factory=dict)

    def was_listed(self, prefix: str, version: int) -> bool:
        return sum(turn <= version for turn in self.listings.get(prefix, ())) % 2 == 1

    def last_listed(self, prefix: str) -> int | None:
        if prefix not in self.listings:
            return None
        turns = self.listings[prefix]
        return self.manifest.version if len(turns) % 2 else turns[-1] - 1

    def open_term(self, prefix: str) -> Term | None:
        entry = self.manifest.partitions.get(prefix)
        return None if entry is None else self.terms[entry.origin][-1]


def prefixes_of(lineage: str) -> Iterator[str]:
    """Whole-segment prefixes that are short enough to be a partition's, longest first."""
    path = lineage[: MAX_PARTITION_CHARS + 1]
    while path:
        yield path
        path = path.rpartition("/")[0]
