"""Turns what an operator asks for into the next version. `rules` then judges it like any other."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from fednode.errors import BadManifest, InvalidInput, Untrusted
from fednode.graph.refs import Ref
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.keys import COSIGNATURE, ED25519, VerifierKey
from fednode.tlog.merkle import EMPTY_ROOT
from fednode.tlog.note import Note
from fednode.tlog.signing import SigningKey, sign_note
from fednode.trust import text
from fednode.trust.chainfile import check_size, join_notes
from fednode.trust.consent import Tally
from fednode.trust.federation import Federation, NextVersion
from fednode.trust.history import History
from fednode.trust.identity import AnyIdentity
from fednode.trust.manifest import (
    MAX_WITNESSES,
    Change,
    Manifest,
    Member,
    OutsideWitness,
    PartitionEntry,
)
from fednode.trust.rules import affected_entries, applied, ending_entries

T = TypeVar("T")
# Gives what heads it can for these partitions.
FindHeads = Callable[[list[str]], Iterable[Checkpoint]]


class Draft(NextVersion):
    """A version as its drafter and its signers handle it."""

    @classmethod
    def of(cls, base: Federation | None, change: Change) -> Draft:
        signed = text.render(change)
        check_size(signed)
        return cls.after(base, Note(signed), text.parse(signed))

    @property
    def manifest(self) -> Manifest:
        return self.history.manifest

    @property
    def tally(self) -> Tally:
        self.consent.verified(self.note)
        return self.consent.tally(self.note)

    def would_accept(self, note_bytes: bytes) -> bool:
        """Whether a head would still count, with no later one behind it, once this is joined."""
        try:
            Federation((), self.history, 0).check_head(note_bytes)
        except Untrusted:
            return False
        return True

    def signed(self, admin: SigningKey) -> Draft:
        if admin.verifier not in self.consent.signers:
            raise BadManifest(f"version {self.change.version} takes no signature from this key")
        return replace(self, note=sign_note(self.note, admin))

    def to_bytes(self) -> bytes:
        return join_notes((*self.base.notes, self.note))


def draft_version(
    base: Federation | None,
    identities: Iterable[AnyIdentity] = (),
    *,
    remove: Collection[str] = (),
    witnesses: Mapping[str, Sequence[str]] | None = None,
    tolerated: Mapping[str, int] | None = None,
    outside_witnesses: Iterable[OutsideWitness] = (),
    handovers: Mapping[str, Ref] | None = None,
    heads: Iterable[Checkpoint] = (),
    unanchored: Collection[str] = (),
    find_heads: FindHeads = lambda _: (),
) -> Draft:
    """`remove` names partitions and outside witnesses. A member leaves with its last partition."""
    history = History() if base is None else base.history
    old = history.manifest
    witnesses, tolerated = witnesses or {}, tolerated or {}
    given, admins = _read_identities(identities)
    _check_names("remove", remove, {*old.partitions, *old.outside_witnesses})
    if both := given.keys() & set(remove):
        raise InvalidInput(f"{min(both)} is both given and removed")
    entries = {p: entry for p, entry in {**old.partitions, **given}.items() if p not in remove}
    _check_names("choose witnesses for", [*witnesses, *tolerated], entries)
    _check_names("call unanchored", unanchored, old.partitions)

    ring, old_ring = _Ring(entries.values()), _Ring(old.partitions.values())
    for prefix, entry in entries.items():
        before = old.partitions.get(prefix)
        if prefix in witnesses:
            chosen = tuple(sorted(witnesses[prefix]))
        elif before is None or (prefix in given and before.witnesses == old_ring.after(before)):
            chosen = ring.after(entry)
        else:
            chosen = tuple(name for name in before.witnesses if name not in remove)
        liars = tolerated.get(prefix, _kept_tolerance(before, len(chosen)))
        entries[prefix] = replace(entry, witnesses=chosen, tolerated=liars)

    owners = {entry.member for entry in entries.values()}
    change = Change(
        old.version + 1,
        history.digest,
        members=_differing(old.members, admins),
        outside_witnesses=_differing(
            old.outside_witnesses, {witness.name: witness for witness in outside_witnesses}
        ),
        partitions=_differing(old.partitions, entries),
        removed_members=tuple(sorted(old.members.keys() - owners)),
        removed_outside_witnesses=tuple(sorted(old.outside_witnesses.keys() & set(remove))),
        removed_partitions=tuple(sorted(old.partitions.keys() & set(remove))),
        handovers=tuple(sorted((handovers or {}).items())),
    )
    _check_keys_count(old, change)
    needed = _needed_heads(old, change, heads, unanchored, find_heads)
    return Draft.of(base, replace(change, heads=needed))


class _Ring:
    """Members in a circle, each watched by the next 32, so that all carry the same load."""

    def __init__(self, entries: Iterable[PartitionEntry]) -> None:
        self._seat: dict[str, str] = {}
        for entry in sorted(entries, key=lambda entry: entry.prefix):
            self._seat.setdefault(entry.member, entry.prefix)
        self._members = sorted(self._seat)

    def after(self, entry: PartitionEntry) -> tuple[str, ...]:
        first, total = bisect_right(self._members, entry.member), len(self._members)
        places = range(first, first + min(total - 1, MAX_WITNESSES))
        return tuple(sorted(self._seat[self._members[place % total]] for place in places))


def _read_identities(
    identities: Iterable[AnyIdentity],
) -> tuple[dict[str, PartitionEntry], dict[str, Member]]:
    entries: dict[str, PartitionEntry] = {}
    members: dict[str, Member] = {}
    for identity in identities:
        if identity.prefix in entries:
            raise InvalidInput(
                f"two identities have the prefix {identity.prefix}",
                remedy="Give each peer's identity.json once.",
            )
        entries[identity.prefix] = identity.entry()
        member = identity.member()
        if members.setdefault(member.name, member) != member:
            raise InvalidInput(
                f"two identities give member {member.name} different admin keys",
                remedy="Make all of one member's peers with the same admin key.",
            )
    return entries, members


def _check_names(action: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise InvalidInput(f"cannot {action} {name!r:.250}: the manifest does not list it")


def _check_keys_count(old: Manifest, change: Change) -> None:
    """Only what this version adds, so that a federation with such a key can still be rid of it."""
    new = applied(old, change)
    for witness in change.outside_witnesses:
        if witness.key != old.witness_key(witness.name):
            _check_cosigns(witness.name, witness.key)
    for entry in change.partitions:
        before = old.partitions.get(entry.prefix)
        held = () if before is None else (before.log_key, before.witness_key)
        for key, wanted in ((entry.log_key, ED25519), (entry.witness_key, COSIGNATURE)):
            if key.type != wanted and key not in held and not entry.replicas:
                raise BadManifest(
                    f"the key {key.name} has type {key.type}, and a peer signs with type {wanted}",
                    remedy="Give the identity.json that the peer wrote.",
                )
        for name in entry.witnesses:
            if (before is None or name not in before.witnesses) and (its := new.witness_key(name)):
                _check_cosigns(name, its)


def _check_cosigns(name: str, key: VerifierKey) -> None:
    if not key.can_cosign:
        raise BadManifest(
            f"the key of {name} has type {key.type} and {len(key.public):,} bytes, "
            "so its cosignatures would never count",
            remedy="Ask its operator for an Ed25519 cosignature key (type 4), or an ML-DSA-44 one "
            "(type 6, of 1,312 bytes, with a name of at most 255).",
        )


def _kept_tolerance(before: PartitionEntry | None, count: int) -> int:
    """A chosen f stays; a default one follows the number of witnesses."""
    if before is None or before.tolerated == default_tolerated(len(before.witnesses)):
        return default_tolerated(count)
    return before.tolerated


def _differing(old: Mapping[str, T], new: Mapping[str, T]) -> tuple[T, ...]:
    return tuple(new[name] for name in sorted(new) if old.get(name) != new[name])


def _needed_heads(
    old: Manifest,
    change: Change,
    offered: Iterable[Checkpoint],
    unanchored: Collection[str],
    find_heads: FindHeads,
) -> tuple[Checkpoint, ...]:
    new = applied(old, change)
    newest = {head.origin: head for head in sorted(offered, key=lambda head: head.size)}
    ending = ending_entries(old, new, affected_entries(old, new))
    lacking = [e.prefix for e in ending if e.origin not in newest and e.prefix not in unanchored]
    if lacking:
        newest = {**{head.origin: head for head in find_heads(lacking)}, **newest}
        lacking = [prefix for prefix in lacking if old.partitions[prefix].origin not in newest]
    if lacking:
        raise BadManifest(
            f"version {change.version} changes the keys or witnesses of {', '.join(lacking)}, "
            "or removes it, so it must record the head of each, and no anchor was given",
            remedy="Add `-C DIR`, naming a member's peer that knows a witnessed anchor of each. "
            "Or have each owner run `fednode anchor create --out FILE`, and add `--head FILE`, "
            "which needs no quorum. For one that never signed a head, add `--unanchored PREFIX`. "
            "To add a member and keep a partition's witnesses as they are, leave out that "
            "partition's identity.",
        )
    return tuple(newest.get(e.origin, Checkpoint(e.origin, 0, EMPTY_ROOT)) for e in ending)


def default_tolerated(witness_count: int) -> int:
    return max(witness_count - 1, 0) // 3
