"""Who must sign a version, and who has."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from fednode.errors import BadManifest, BadSignature
from fednode.tlog.keys import VerifierKey
from fednode.tlog.note import Note
from fednode.trust.history import History, prefixes_of
from fednode.trust.manifest import Change, Manifest


@dataclass(frozen=True, slots=True)
class Consent:
    """Needs every key in `required`, and a strict majority of `voters`."""

    voters: frozenset[VerifierKey]
    required: frozenset[VerifierKey]

    def tally(self, note: Note) -> Tally:
        """Goes by the lines' names and ids. `verified` checks the signatures themselves."""
        claimed = {(line.name, line.key_id) for line in note.lines}
        signed = frozenset(k for k in self.voters | self.required if (k.name, k.id) in claimed)
        missing = self.required - signed
        majority = len(self.voters) // 2 + 1 if self.voters else 0
        short = max(majority - len(self.voters & (signed | missing)), 0)
        return Tally(signed, missing, short, self.voters - signed - missing)

    def verified(self, note: Note) -> Note:
        """The note with only the lines that count, each of them checked."""
        # Voters come first, so a stranger's forgery is refused after one signature.
        keys = sorted(self.tally(note).signed, key=lambda key: (key not in self.voters, str(key)))
        for key in keys:
            try:
                note.signed_by(key)
            except BadSignature:
                raise BadManifest(
                    f"the signature of {key.name} does not match the text",
                    remedy="The file was edited after it was signed. Get a fresh copy, or draft "
                    "it again and collect new signatures.",
                ) from None
        lines = (note.line_of(key) for key in sorted(keys, key=str))
        return Note(note.text).with_lines([line for line in lines if line is not None])


@dataclass(frozen=True, slots=True)
class Tally:
    signed: frozenset[VerifierKey]
    missing: frozenset[VerifierKey]
    # Beyond the missing ones, this many of `undecided` must sign to make a majority.
    votes_short: int
    undecided: frozenset[VerifierKey]

    @property
    def complete(self) -> bool:
        return not self.missing and not self.votes_short

    def lacking(self) -> str:
        keys_of = Counter(key.name for key in self.signed | self.missing | self.undecided)

        def listed(keys: Iterable[VerifierKey]) -> str:
            # While an admin key rotates, its member signs with two keys.
            names = sorted(key.name if keys_of[key.name] == 1 else str(key) for key in keys)
            rest = f" and {len(names) - 20:,} more" if len(names) > 20 else ""
            return ", ".join(names[:20]) + rest

        parts = [listed(self.missing)] if self.missing else []
        if self.votes_short:
            parts.append(f"any {self.votes_short} of {listed(self.undecided)}")
        return ", and ".join(parts)


def consent_for(history: History, change: Change, new: Manifest) -> Consent:
    owners = {member.name for member in change.members}
    for entry in change.partitions:
        owners.add(entry.member)
        owners.update(_former_owners(history, entry.prefix))
    # An outside witness has no admin key, so those who rely on it answer for its entry.
    # So do they when a partition takes over the name, and with it the seat, of a removed one.
    seats = {*(one.name for one in change.outside_witnesses), *change.removed_outside_witnesses}
    if seats:
        owners.update(e.member for e in new.partitions.values() if seats & set(e.witnesses))
    required = {
        members[name].admin_key
        for members in (history.last_members, new.members)
        for name in owners
        if name in members
    }
    voters = frozenset(member.admin_key for member in history.manifest.members.values())
    return Consent(voters, frozenset(required))


def _former_owners(history: History, prefix: str) -> Iterable[str]:
    """Or a majority could remove a partition, add it back and write under its name."""
    for path in prefixes_of(prefix):
        if path in history.last_entries:
            yield history.last_entries[path].member
        if path in history.manifest.partitions:
            return
