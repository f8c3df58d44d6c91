"""Who must sign a version, and who has."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fednode.errors import BadManifest, BadSignature
from fednode.tlog.keys import VerifierKey
from fednode.tlog.note import Note
from fednode.trust.history import History, prefixes_of
from fednode.trust.manifest import Change, Manifest, PartitionEntry


@dataclass(frozen=True, slots=True)
class Consent:
    """Needs every key in `required`, and a strict majority of `voters`."""

    voters: frozenset[VerifierKey]
    required: frozenset[VerifierKey]

    @property
    def signers(self) -> frozenset[VerifierKey]:
        """Every key whose signature it takes."""
        return frozenset(one for key in self.voters | self.required for one in key.members)

    def tally(self, note: Note) -> Tally:
        """Goes by the lines' names and ids. `verified` checks the signatures themselves."""
        claimed = {(line.name, line.key_id) for line in note.lines}
        given = {
            key: sum((one.name, one.id) in claimed for one in key.members)
            for key in self.voters | self.required
        }
        signed = frozenset(key for key in given if given[key] >= key.needed)
        missing = self.required - signed
        majority = len(self.voters) // 2 + 1 if self.voters else 0
        short = max(majority - len(self.voters & (signed | missing)), 0)
        return Tally(signed, missing, short, self.voters - signed - missing, given)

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
        lines = [line for key in sorted(keys, key=str) for line in note.lines_of(key)]
        return Note(note.text).with_lines(lines)


@dataclass(frozen=True, slots=True)
class Tally:
    signed: frozenset[VerifierKey]
    missing: frozenset[VerifierKey]
    # Beyond the missing ones, this many of `undecided` must sign to make a majority.
    votes_short: int
    undecided: frozenset[VerifierKey]
    # How many of each key's members have signed.
    given: Mapping[VerifierKey, int]

    @property
    def complete(self) -> bool:
        return not self.missing and not self.votes_short

    def lacking(self) -> str:
        keys_of = Counter(key.name for key in self.signed | self.missing | self.undecided)

        def name_of(key: VerifierKey) -> str:
            if key.needed > 1:
                left, more = key.needed - self.given[key], "more " if self.given[key] else ""
                return f"{left} {more}replica{'s' * (left > 1)} of {key.name.partition('/_')[0]}"
            # While an admin key rotates, its member signs with two keys.
            return key.name if keys_of[key.name] == 1 else str(key)

        def listed(keys: Iterable[VerifierKey]) -> str:
            names = sorted(map(name_of, keys))
            rest = f" and {len(names) - 20:,} more" if len(names) > 20 else ""
            return ", ".join(names[:20]) + rest

        parts = [listed(self.missing)] if self.missing else []
        if self.votes_short:
            parts.append(f"any {self.votes_short} of {listed(self.undecided)}")
        return ", and ".join(parts)


def consent_for(history: History, change: Change, new: Manifest) -> Consent:
    owners = {member.name for member in change.members}
    formers = [one for entry in change.partitions for one in _former(history, entry.prefix)]
    owners.update(entry.member for entry in (*change.partitions, *formers))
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
    # Or one admin key could put its own machines in the replicas' place.
    required |= {entry.log_key for entry in formers if entry.replicas}
    required |= {entry.log_key for entry in _taken_over(history, change, new)}
    voters = frozenset(member.admin_key for member in history.manifest.members.values())
    return Consent(voters, frozenset(required))


def _taken_over(history: History, change: Change, new: Manifest) -> Iterable[PartitionEntry]:
    """Replicated partitions whose runs pass to a shorter prefix, which could then write them."""
    old = history.manifest
    if not change.removed_partitions and len(new.partitions) == len(old.partitions):
        return
    for prefix, entry in history.last_entries.items():
        if entry.replicas and prefix not in new.partitions:
            before, after = (
                next((path for path in prefixes_of(prefix) if path in one.partitions), None)
                for one in (old, new)
            )
            if after is not None and before in (prefix, None):
                yield entry


def _former(history: History, prefix: str) -> Iterable[PartitionEntry]:
    """Or a majority could remove a partition, add it back and write under its name."""
    for path in prefixes_of(prefix):
        if path in history.last_entries:
            yield history.last_entries[path]
        if path in history.manifest.partitions:
            return
