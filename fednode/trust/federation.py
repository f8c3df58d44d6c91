"""A verified chain of manifest versions, and the questions that it answers.

Invariant: a `Federation` holds only versions that passed every rule and carry every signature
that they need. It never changes; `extended` returns another.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from fednode.errors import BadManifest, BadProof, FednodeError, LimitExceeded, Untrusted
from fednode.files import StrPath, read_bytes
from fednode.graph.names import is_under
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.keys import VerifierKey
from fednode.tlog.merkle import verify_extends
from fednode.tlog.note import Note
from fednode.trust import text
from fednode.trust.chainfile import check_size, join_notes, parse_note, split_notes
from fednode.trust.consent import Consent, consent_for
from fednode.trust.heads import VerifiedHead, judge
from fednode.trust.history import History, prefixes_of
from fednode.trust.manifest import MAX_CHAIN_BYTES, Change, Manifest, PartitionEntry
from fednode.trust.rules import advance


class Federation:
    """Made by `parse`, `read`, `extended` or `NextVersion.finished`."""

    def __init__(self, notes: tuple[Note, ...], history: History, size: int) -> None:
        self.notes = notes
        self._size = size
        self.history = history

    @classmethod
    def parse(cls, data: bytes) -> Federation:
        return NextVersion.parse(data).finished()

    @classmethod
    def read(cls, path: StrPath) -> Federation:
        data = read_bytes(path, MAX_CHAIN_BYTES)
        with naming(str(path)):
            return cls.parse(data)

    def to_bytes(self) -> bytes:
        return join_notes(self.notes)

    def notes_after(self, version: int) -> list[bytes]:
        return [note.to_bytes() for note in self.notes[max(version, 0) :]]

    def text_of(self, version: int) -> bytes | None:
        return self.notes[version - 1].text if 1 <= version <= self.version else None

    def extended(self, notes: Iterable[bytes]) -> Federation:
        chain = self
        for data in notes:
            note = parse_note(data)
            change = text.parse(note.text)
            held = chain.text_of(change.version)
            if held is None:
                chain = NextVersion.after(chain, note, change).finished()
            elif held != note.text:
                raise BadManifest(
                    f"version {change.version} is a rival of the one held here",
                    remedy="Keep both files, and ask the members which one they signed.",
                )
        return chain

    @property
    def current(self) -> Manifest:
        return self.history.manifest

    @property
    def version(self) -> int:
        return self.current.version

    def entry(self, prefix: str) -> PartitionEntry | None:
        return self.current.partitions.get(prefix)

    def algorithm_of(self, prefix: str) -> str | None:
        entry = self.history.last_entries.get(prefix)
        return None if entry is None else entry.algorithm

    def owner_of(self, lineage: str) -> PartitionEntry | None:
        return next(filter(None, map(self.entry, prefixes_of(lineage))), None)

    def may_hold(self, partition: str, lineage: str) -> bool:
        """It was that lineage's owner in the newest version that lists it."""
        version = self.history.last_listed(partition)
        if version is None:
            return False
        owners = (path for path in prefixes_of(lineage) if self.history.was_listed(path, version))
        return next(owners, None) == partition

    def partitions_under(self, prefix: str) -> list[str]:
        """Removed ones too: their runs stay part of what lies under the prefix."""
        return sorted(path for path in self.history.last_entries if is_under(path, prefix))

    @property
    def servers(self) -> list[PartitionEntry]:
        return [one for entry in self.current.partitions.values() for one in entry.servers]

    def by_certificate(self, der: bytes) -> PartitionEntry | None:
        return self._certificates.get(der)

    def witness_keys(self, prefix: str) -> Mapping[str, VerifierKey]:
        term = self.history.open_term(prefix)
        return {} if term is None else term.witnesses

    def recorded_heads(self, origin: str) -> list[Checkpoint]:
        """Oldest first. A new witness starts from the last; for an ended log it is final."""
        return [term.end for term in self.history.terms.get(origin, ()) if term.end is not None]

    def log_keys(self, origin: str) -> list[VerifierKey]:
        """Every key that any version lists for that log, oldest first."""
        return list(dict.fromkeys(one.entry.log_key for one in self.history.terms.get(origin, ())))

    def is_retired(self, origin: str, key: VerifierKey) -> bool:
        """For a key of that log. A later generation may have kept it, under another name."""
        entry = self.entry(self.history.terms[origin][0].entry.prefix)
        return entry is None or entry.log_key.public != key.public

    def check_head(
        self, note_bytes: bytes, *, later: VerifiedHead | None = None, proof: Sequence[bytes] = ()
    ) -> VerifiedHead:
        """A head that raises `RetiredKey` alone passes with a `later` one and a proof to it."""
        note = Note.parse(note_bytes)
        head = Checkpoint.parse(note.text)
        terms = self.history.terms.get(head.origin)
        if terms is None:
            raise Untrusted(f"the manifest lists no log {head.origin!a:.250}")
        if later is not None:
            if later.origin != head.origin:
                raise BadProof(f"a head of {later.origin} cannot extend one of {head.origin}")
            verify_extends(head.size, later.size, head.root, later.root, proof)
        return judge(note, head, terms, self.history.open_term(terms[0].entry.prefix), later)

    @cached_property
    def _certificates(self) -> dict[bytes, PartitionEntry]:
        return {
            server.certificate: replace(entry, replica=server.replica) if entry.replicas else entry
            for entry in self.current.partitions.values()
            for server in entry.servers
        }


@dataclass(frozen=True)
class NextVersion:
    """A version that passes every rule, on a verified chain, but may still lack signatures."""

    base: Federation
    change: Change
    history: History
    consent: Consent
    note: Note

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """The file's last version."""
        first, *rest = split_notes(data)
        draft = cls.after(None, first, text.parse(first.text))
        for note in rest:
            draft = cls.after(draft.finished(), note, text.parse(note.text))
        return draft

    @classmethod
    def after(cls, base: Federation | None, note: Note, change: Change) -> Self:
        base = base or Federation((), History(), 0)
        with naming(f"version {change.version}"):
            history = advance(base.history, change, note.text)
        return cls(base, change, history, consent_for(base.history, change, history.manifest), note)

    def finished(self) -> Federation:
        with naming(f"version {self.change.version}"):
            tally = self.consent.tally(self.note)
            if not tally.complete:
                raise BadManifest(
                    f"it lacks the signatures of {tally.lacking()}",
                    remedy="Have each of them run `fednode federation sign` on this file.",
                )
            note = self.consent.verified(self.note)
        encoded = note.to_bytes()
        check_size(encoded)
        size = self.base._size + len(encoded) + 1
        if size > MAX_CHAIN_BYTES:
            raise LimitExceeded(f"a manifest file has at most {MAX_CHAIN_BYTES:,} bytes")
        return Federation((*self.base.notes, note), self.history, size)


@contextmanager
def naming(place: str) -> Iterator[None]:
    try:
        yield
    except FednodeError as error:
        raise error.at(place) from None
