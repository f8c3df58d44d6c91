"""Finds what was altered in a section whose inclusion proof has failed.

One proof covers all of a section's entries, so it cannot say which is wrong. This tries repairs.
Invariant: an entry is blamed only if its repair alone makes the proof hold. All else is a hint.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, takewhile

from fednode.errors import FednodeError
from fednode.graph import hashing
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.proof.trusted_core.sections import FailedSection
from fednode.tlog.merkle import HASH_BYTES, cut, leaf_hash, node_hash, root_of
from fednode.v1 import bundle_pb2 as pb

# Work is counted in short hashes, not in seconds, so that every machine gives the same finding.
_SEARCH_WORK = 900_000
_READING_WORK = 200_000
_WORK_OF_A_RECORD = 40
_BYTES_PER_HASH = 256
_MOST_SUSPECTS = 4
_TEXT = range(0x20, 0x7F)

_Range = tuple[int, int]
_Change = Callable[[int], Iterable[int]]


def locate(
    section: FailedSection, earlier: Iterable[Header], later: Iterable[pb.Record]
) -> tuple[str, Ref | None] | None:
    """What is wrong, with the node's true ref if certain. None if the proof has another shape."""
    tree = _Tree(section)
    if not tree.fits:
        return None
    log = f"{section.checkpoint.origin!a:.240}"
    if _nearly_equal(tree.root, section.checkpoint.root):
        return f"the root in the head of {log} was changed, and its entries were not", None
    clues = _Clues(section, earlier, later)
    suspects = clues.suspects()
    search = _Search(section, tree)
    found = search.by_name(suspects, clues.dangling) or search.by_change(suspects, _flips)
    if not found and search.finds_flip_in_proof():
        return f"a hash in the inclusion proof of {log} was changed, and no entry was", None
    found = found or search.by_change(suspects, _letters) or search.by_change(suspects, _others)
    if found:
        index, id = found
        message = f"the header of {section.name(index)} is not the one in the log {log}"
        return message, Ref(section.partition, id)
    return f"the entries are not in the log {log}: {_hint(section, suspects)}", None


def _hint(section: FailedSection, suspects: Sequence[int]) -> str:
    others = "the proof itself, its head or an entry's index"
    if not 0 < len(suspects) <= _MOST_SUSPECTS:
        return f"what changed may be one of their headers, or {others}"
    return f"what changed may be {', '.join(map(section.name, suspects))}, or {others}"


def _nearly_equal(one: bytes, other: bytes) -> bool:
    """No change to what is hashed leaves most of a hash as it was."""
    return sum(a == b for a, b in zip(one, other, strict=True)) >= HASH_BYTES * 3 // 4


def _flips(byte: int) -> Iterable[int]:
    return (byte ^ 1 << bit for bit in range(8))


def _letters(byte: int) -> Iterable[int]:
    """Before the other bytes, since a person who edits a file changes text."""
    return _TEXT if byte in _TEXT else ()


def _others(byte: int) -> Iterable[int]:
    return (value for value in range(256) if not (byte in _TEXT and value in _TEXT))


class _Tree:
    """The tree as the section gives it, kept so that trying a repair costs only one path."""

    def __init__(self, section: FailedSection) -> None:
        self._size, self._leaves = section.checkpoint.size, section.leaves
        self._indexes = sorted(section.leaves)
        self._unused = iter(section.proof)
        self.hashes: dict[_Range, bytes] = {}
        self.gaps: list[_Range] = []
        self.root = self._build(0, self._size, 0, len(self._indexes))
        self.fits = (
            bool(self._indexes)
            and self._indexes[0] >= 0
            and len(self.gaps) == len(section.proof)
            and all(len(one) == HASH_BYTES for one in section.proof)
        )

    def _build(self, lo: int, hi: int, first: int, end: int) -> bytes:
        if first == end:
            self.gaps.append((lo, hi))
            found = next(self._unused, b"")
        elif hi - lo <= 1:
            found = self._leaves[self._indexes[first]]
        else:
            middle = cut(lo, hi)
            split = bisect_left(self._indexes, middle, first, end)
            left = self._build(lo, middle, first, split)
            found = node_hash(left, self._build(middle, hi, split, end))
        self.hashes[lo, hi] = found
        return found

    def path(self, part: _Range) -> list[tuple[bool, bytes]]:
        """Each sibling from `part` upwards, and whether it is on the left."""
        siblings, (lo, hi) = [], (0, self._size)
        while (lo, hi) != part:
            middle = cut(lo, hi)
            if part[0] < middle:
                siblings.append((False, self.hashes[middle, hi]))
                hi = middle
            else:
                siblings.append((True, self.hashes[lo, middle]))
                lo = middle
        return siblings[::-1]


class _Clues:
    """What the rest of the bundle says of a section's entries. None of it is verified."""

    def __init__(
        self, section: FailedSection, earlier: Iterable[Header], later: Iterable[pb.Record]
    ) -> None:
        self._section = section
        self._work = _READING_WORK
        self._own = {at: one for at, one in section.headers.items() if isinstance(one, Header)}
        self._runs: dict[str, pb.CensusRun] = {}
        # Each id of this partition that a header names, and an index that it lies below.
        self._named: dict[bytes, int] = {}
        for index, header in self._own.items():
            self._note(header, index)
        others = chain(self._read_on(later), earlier)
        for header in takewhile(lambda one: self._spend(len(one.raw)), others):
            self._note(header, section.checkpoint.size)
        held = {header.ref.id for header in self._own.values()}
        self.dangling = {id: below for id, below in self._named.items() if id not in held}

    def suspects(self) -> list[int]:
        """The entries that nothing vouches for. First come those of a run whose root is wrong."""
        leaves, shown = self._section.leaves, dict[str, list[int]]()
        for index, header in self._own.items():
            shown.setdefault(header.core.lineage, []).append(index)
        sound = {index for index, header in self._own.items() if header.ref.id in self._named}
        likely: set[int] = set()
        for lineage, indexes in shown.items():
            if (run := self._runs.get(lineage)) and run.count == len(indexes):
                is_sound = root_of([leaves[index] for index in indexes]) == run.root
                (sound if is_sound else likely).update(indexes)
        return sorted(leaves.keys() - sound, key=lambda index: (index not in likely, index))

    def _spend(self, size: int) -> bool:
        self._work -= _WORK_OF_A_RECORD + size // 16
        return self._work > 0

    def _read_on(self, records: Iterable[pb.Record]) -> Iterator[Header]:
        is_own = True
        with suppress(FednodeError):
            for record in records:
                is_own = is_own and not record.HasField("head")
                if is_own:
                    self._runs.update((run.lineage, run) for run in record.census.runs)
                if record.HasField("entry"):
                    yield Header.parse(record.entry.header)
                elif not self._spend(0):
                    return

    def _note(self, header: Header, below: int) -> None:
        partition, core = self._section.partition, header.judged
        links = [*header.core.parents[:], core.under]
        ids = [link.id for link in links if (link.partition or core.partition) == partition]
        if core.partition == partition:
            decision = core.decision
            ids += (decision.policy, core.mutation.prior, *(one.id for one in decision.cites[:]))
        for id in ids:
            if len(id) == self._section.algorithm.size:
                self._named.setdefault(id, below)


class _Search:
    """Each method gives up once the work is spent. A find is an entry's index and its true id."""

    def __init__(self, section: FailedSection, tree: _Tree) -> None:
        self._section, self._tree = section, tree
        self._work = _SEARCH_WORK

    def by_name(
        self, suspects: Sequence[int], dangling: Mapping[bytes, int]
    ) -> tuple[int, bytes] | None:
        """Nearest first, since a node mostly lies just below the one that names it."""
        indexes = sorted(suspects)
        pending = [(id, bisect_left(indexes, below)) for id, below in dangling.items()]
        # A selection names many absent nodes, which must not use up all the work.
        reserve = self._work // 3
        while pending := [(id, at - 1) for id, at in pending if at]:
            for id, at in pending:
                path = self._tree.path((indexes[at], indexes[at] + 1))
                self._work -= len(path)
                if self._mends(leaf_hash(id), path):
                    return indexes[at], id
                if self._work < reserve:
                    return None
        return None

    def by_change(self, suspects: Sequence[int], change: _Change) -> tuple[int, bytes] | None:
        digest = self._section.algorithm.digest
        for index in suspects:
            header = self._section.headers[index]
            raw = header.raw if isinstance(header, Header) else header
            path = self._tree.path((index, index + 1))
            for changed in self._changes(raw, change):
                id = digest(hashing.NODE + changed)
                if self._mends(leaf_hash(id), path):
                    return index, id
            if self._work <= 0:
                break
        return None

    def finds_flip_in_proof(self) -> bool:
        for gap in takewhile(lambda _: self._work > 0, self._tree.gaps):
            path = self._tree.path(gap)
            if any(self._mends(one, path) for one in self._changes(self._tree.hashes[gap], _flips)):
                return True
        return False

    def _changes(self, data: bytes, change: _Change) -> Iterator[bytes]:
        cost = 2 + len(data) // _BYTES_PER_HASH
        for at, byte in enumerate(data):
            self._work -= 1
            for value in change(byte):
                self._work -= cost
                if self._work <= 0:
                    return
                yield b"%b%c%b" % (data[:at], value, data[at + 1 :])
            if self._work <= 0:
                return

    def _mends(self, reached: bytes, path: Sequence[tuple[bool, bytes]]) -> bool:
        self._work -= 1 + len(path)
        for is_left, sibling in path:
            reached = node_hash(sibling, reached) if is_left else node_hash(reached, sibling)
        return reached == self._section.checkpoint.root
