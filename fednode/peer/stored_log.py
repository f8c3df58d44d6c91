"""A peer's log and anchors, read from its store. It takes no lock, so the peer may be served."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property

from fednode.errors import BadProof, Damaged, NotAnchored, NotFound, Untrusted
from fednode.federation.anchoring.publication import LogReader
from fednode.graph.refs import Ref
from fednode.peer.directory import PeerDirectory
from fednode.peer.storage import snapshot
from fednode.store.transaction import Tables
from fednode.tlog.inclusion import inclusion_proof
from fednode.tlog.note import Note
from fednode.tlog.tlog_proof import TlogProof
from fednode.trust.heads import VerifiedHead


def log_of(reading: Callable[[], AbstractContextManager[Tables]]) -> LogReader:
    """Holds no session while a sink is slow."""

    def size() -> int:
        with reading() as tables:
            return tables.nodes.size()

    def entries(start: int, end: int) -> list[bytes]:
        with reading() as tables:
            return tables.tree.ids(start, end)

    def read(level: int, index: int) -> bytes:
        with reading() as tables:
            return tables.tree.reader()(level, index)

    return LogReader(size, entries, read)


class StoredLog:
    def __init__(self, directory: PeerDirectory, tables: Tables) -> None:
        self._directory = directory
        self._tables = tables
        self.log = log_of(lambda: nullcontext(tables))

    def newest(self) -> VerifiedHead:
        anchors = self._anchors
        if not anchors:
            raise _no_anchor(self._directory)
        return anchors[-1]

    def proof(self, ref: Ref) -> TlogProof:
        """Under the newest anchor that has its quorum."""
        prefix = self._directory.config.prefix
        entry = self._tables.nodes.by_id(ref.id) if ref.partition == prefix else None
        if entry is None:
            raise NotFound(f"the log of {prefix} does not hold {ref}")
        covering = [one for one in self._anchors if one.has_quorum and one.size > entry.position]
        if not covering:
            raise NotAnchored(
                f"no anchor with a quorum covers {ref}",
                remedy="Run this again once the witnesses are in reach.",
            )
        anchor = covering[-1]
        hashes = inclusion_proof(entry.position, anchor.size, self._tables.tree.reader())
        proof = TlogProof(entry.position, tuple(hashes), anchor.vouched_note)
        try:
            proof.check_inclusion(ref.id)
        except BadProof as error:
            raise Damaged(f"the stored log does not match its anchor: {error}") from None
        return proof

    @cached_property
    def _anchors(self) -> list[VerifiedHead]:
        """Of the present generation, oldest first."""
        federation = self._directory.federation()
        entry = federation.entry(self._directory.config.prefix)
        anchors = []
        for note in self._tables.heads.anchors():
            if entry is not None and Note.parse(note).text.startswith(f"{entry.origin}\n".encode()):
                try:
                    anchors.append(federation.check_head(note))
                except Untrusted:
                    continue  # Its key has been retired since.
        return anchors


@contextmanager
def stored_log(directory: PeerDirectory) -> Iterator[StoredLog]:
    with snapshot(directory) as tables:
        if tables is None:
            raise _no_anchor(directory)
        yield StoredLog(directory, tables)


def _no_anchor(directory: PeerDirectory) -> NotAnchored:
    return NotAnchored(
        f"{directory.config.prefix} has no anchor yet", remedy="Run `fednode anchor create`."
    )
