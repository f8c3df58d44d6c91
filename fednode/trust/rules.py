"""Whether one version may follow another, signatures aside. docs/formats/manifest.md lists all."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import TypeVar

from fednode.errors import BadManifest, LimitExceeded
from fednode.graph.hashing import algorithm_of
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.keys import VerifierKey
from fednode.tlog.merkle import EMPTY_ROOT
from fednode.trust.heads import Term
from fednode.trust.history import History, prefixes_of
from fednode.trust.manifest import (
    MAX_MEMBERS,
    MAX_OUTSIDE_WITNESSES,
    MAX_PARTITIONS,
    MAX_VERSIONS,
    Change,
    Manifest,
    PartitionEntry,
    Replica,
)

T = TypeVar("T")

_OWN_KEYS = "Give every peer its own keys from `fednode init`, and replace a key with a new one."


def advance(history: History, change: Change, text: bytes) -> History:
    old = history.manifest
    if change.version != old.version + 1:
        raise BadManifest(f"version {old.version + 1} must come next")
    if change.version > MAX_VERSIONS:
        raise LimitExceeded(f"a manifest has at most {MAX_VERSIONS:,} versions")
    if change.previous != history.digest:
        raise BadManifest(f"it follows a rival of version {old.version}, not the one held here")
    new = applied(old, change)
    _check_shape(new)
    for entry in change.partitions:
        _check_succession(history, entry)
    affected = affected_entries(old, new)
    for entry in affected:
        _check_witnesses(new, entry)
    _check_handovers(history, change)
    added = [entry.prefix for entry in change.partitions if entry.prefix not in old.partitions]
    turns = {
        prefix: (*history.listings.get(prefix, ()), change.version)
        for prefix in (*added, *change.removed_partitions)
    }
    return replace(
        _with_keys(history, change),
        manifest=new,
        digest=hashlib.sha256(text).digest(),
        last_members={**history.last_members, **{one.name: one for one in change.members}},
        last_entries={**history.last_entries, **{one.prefix: one for one in change.partitions}},
        listings={**history.listings, **turns},
        handovers={**history.handovers, **dict(change.handovers)},
        terms=_next_terms(history, new, affected, change.heads),
    )


def applied(old: Manifest, change: Change) -> Manifest:
    members = {member.name: member for member in change.members}
    partitions = {entry.prefix: entry for entry in change.partitions}
    outside = {witness.name: witness for witness in change.outside_witnesses}
    removed = change.removed_members, change.removed_partitions, change.removed_outside_witnesses
    if not (members or partitions or outside or any(removed)):
        raise BadManifest("it changes nothing", remedy="Name what to add, update or remove.")
    return Manifest(
        change.version,
        _updated("member", old.members, members, removed[0]),
        _updated("partition", old.partitions, partitions, removed[1]),
        _updated("outside witness", old.outside_witnesses, outside, removed[2]),
    )


def affected_entries(old: Manifest, new: Manifest) -> list[PartitionEntry]:
    """The entries that changed, and those with a witness that did."""
    touched = {
        name
        for before, after in (
            (old.partitions, new.partitions),
            (old.outside_witnesses, new.outside_witnesses),
        )
        for name in {*before, *after}
        if before.get(name) is not after.get(name)
    }
    return [
        entry
        for entry in new.partitions.values()
        if entry.prefix in touched or not touched.isdisjoint(entry.witnesses)
    ]


def ending_entries(
    old: Manifest, new: Manifest, affected: Iterable[PartitionEntry]
) -> list[PartitionEntry]:
    """The old entries whose term ends, so that the version must record their heads."""
    ending = [entry for prefix, entry in old.partitions.items() if prefix not in new.partitions]
    for entry in affected:
        before = old.partitions.get(entry.prefix)
        if before is not None and _signers(old, before) != _signers(new, entry):
            ending.append(before)
    return sorted(ending, key=lambda entry: entry.origin)


def ceding_entry(old: Manifest, prefix: str) -> PartitionEntry | None:
    """The partition that loses lineages when `prefix` is added."""
    if prefix in old.partitions:
        return None
    return next((old.partitions[p] for p in prefixes_of(prefix) if p in old.partitions), None)


def _updated(
    what: str, old: Mapping[str, T], stated: Mapping[str, T], removed: Iterable[str]
) -> Mapping[str, T]:
    for name, value in stated.items():
        if old.get(name) == value:
            raise BadManifest(f"it restates {what} {name} without changing it")
    new = {**old, **stated}
    for name in removed:
        if name not in old or name in stated:
            raise BadManifest(f"it removes {what} {name}, which is absent or also updated")
        del new[name]
    return MappingProxyType(new)


def _check_shape(new: Manifest) -> None:
    for what, count, limit in (
        ("members", len(new.members), MAX_MEMBERS),
        ("partitions", len(new.partitions), MAX_PARTITIONS),
        ("outside witnesses", len(new.outside_witnesses), MAX_OUTSIDE_WITNESSES),
    ):
        if count > limit:
            raise LimitExceeded(f"it lists {count:,} {what}; the limit is {limit:,}")
    if not new.partitions:
        raise BadManifest("a federation needs at least one partition")
    owners = {entry.member for entry in new.partitions.values()}
    if strangers := owners - new.members.keys():
        raise BadManifest(f"{min(strangers)} owns a partition but is not a member")
    if idle := new.members.keys() - owners:
        raise BadManifest(f"member {min(idle)} owns no partition")
    if both := new.partitions.keys() & new.outside_witnesses.keys():
        raise BadManifest(f"{min(both)} names both a partition and an outside witness")


def _check_succession(history: History, entry: PartitionEntry) -> None:
    last = history.last_entries.get(entry.prefix)
    if last is not None and (last.replicas or entry.replicas):
        _check_replicas_follow(history, last, entry)
    if last is None:
        allowed = [1]
    elif entry.prefix in history.manifest.partitions:
        allowed = [last.generation, last.generation + 1]
    else:
        allowed = [last.generation + 1]
    if entry.generation not in allowed:
        wanted = " or ".join(map(str, allowed))
        raise BadManifest(f"{entry.prefix} must be at generation {wanted}, not {entry.generation}")
    if last is not None and last.algorithm != entry.algorithm:
        raise BadManifest(
            f"{entry.prefix} uses {last.algorithm}, and a partition's hash never changes",
            remedy="Start a partition with another prefix.",
        )


def _check_replicas_follow(history: History, last: PartitionEntry, entry: PartitionEntry) -> None:
    """A quorum of those that stay must hold the log, and be within reach."""
    if last.replicas and entry.prefix not in history.manifest.partitions:
        raise BadManifest(
            f"{entry.prefix} had replicas and was removed, so it cannot return",
            remedy="Start a partition with another prefix.",
        )
    if len(last.replicas) != len(entry.replicas):
        raise BadManifest(
            f"{entry.prefix} has {len(last.replicas) or 'no'} replicas, which never changes",
            remedy="Start a partition with another prefix.",
        )
    before = {one.name: (one.log_key, one.witness_key, one.engine_key) for one in last.replicas}
    for one in entry.replicas:
        keys = one.log_key, one.witness_key, one.engine_key
        if before.get(one.name, keys) != keys:
            raise BadManifest(f"{one.name} has other keys", remedy="Give a new replica a new name.")
        if one.name not in before and _engine_role(one, entry) in history.fillers:
            raise BadManifest(
                f"{one.name} of {entry.prefix} was retired, and cannot return",
                remedy="Give a new replica a new name, and new keys.",
            )
    if len(set(entry.replicas) - set(last.replicas)) > 1:
        raise BadManifest(
            f"it changes more than one replica of {entry.prefix}",
            remedy="Change one in each version, and let it catch up before the next.",
        )


def _check_witnesses(new: Manifest, entry: PartitionEntry) -> None:
    seats: dict[str, str] = {}
    for name in entry.witnesses:
        if name in new.outside_witnesses:
            # It takes one key's word for a log, so one replica could lead it off the true one.
            if entry.replicas:
                raise BadManifest(
                    f"the outside witness {name} cannot witness {entry.prefix}, which has replicas",
                    remedy="Choose other members' partitions as its witnesses.",
                )
            continue
        if name not in new.partitions:
            raise BadManifest(f"{entry.prefix} is witnessed by {name}, which is not listed")
        member = new.partitions[name].member
        if member == entry.member:
            raise BadManifest(f"{name} cannot witness {entry.prefix}: {member} owns both")
        if seats.setdefault(member, name) != name:
            raise BadManifest(
                f"{seats[member]} and {name} cannot both witness {entry.prefix}: "
                f"{member} owns both, and counts once"
            )


def _check_handovers(history: History, change: Change) -> None:
    cited = dict(change.handovers)
    for entry in change.partitions:
        ceding = ceding_entry(history.manifest, entry.prefix)
        if ceding is None:
            continue
        ref = cited.pop(entry.prefix, None)
        source = None if ref is None else (ref.partition, algorithm_of(ref.id).name)
        if source != (ceding.prefix, ceding.algorithm):
            raise BadManifest(
                f"{entry.prefix} splits off from {ceding.prefix}, "
                "so it must cite a handover node of that partition",
                remedy=f"Commit a handover at {ceding.prefix}, and draft again with its ref.",
            )
        if entry.member != ceding.member:
            raise BadManifest(
                f"{entry.prefix} splits off from {ceding.prefix}, so {ceding.member} must own it",
                remedy=f"Make the new peer with the admin key of {ceding.member}.",
            )
    if cited:
        raise BadManifest(f"it cites a handover for {min(cited)}, which is not being split off")


def _with_keys(history: History, change: Change) -> History:
    roles, fillers, labels = dict(history.roles), dict(history.fillers), dict(history.key_labels)
    for role, key in _stated_keys(change):
        material = key if isinstance(key, bytes) else key.public
        if roles.get(material, role) != role:
            raise BadManifest(f"{role} is, or once was, {roles[material]}", remedy=_OWN_KEYS)
        if material in roles and fillers[role] != material:
            raise BadManifest(f"{role} was retired, and cannot return", remedy=_OWN_KEYS)
        roles[material], fillers[role] = role, material
        # A signature line names its key by these two alone.
        if (
            not isinstance(key, bytes)
            and labels.setdefault((key.name, key.id), material) != material
        ):
            raise BadManifest(f"{role} has another key's name and id", remedy=_OWN_KEYS)
    return replace(history, roles=roles, fillers=fillers, key_labels=labels)


def _stated_keys(change: Change) -> Iterator[tuple[str, VerifierKey | bytes]]:
    for member in change.members:
        yield f"the admin key of {member.name}", member.admin_key
    for witness in change.outside_witnesses:
        yield f"the key of outside witness {witness.name}", witness.key
    for entry in change.partitions:
        for server in entry.servers:
            yield f"the log key of {server.name}", server.log_key
            yield f"the witness key of {server.name}", server.witness_key
            yield f"the certificate of {server.name}", server.certificate
        for replica in entry.replicas:
            yield _engine_role(replica, entry), replica.engine_key


def _engine_role(replica: Replica, entry: PartitionEntry) -> str:
    return f"the engine key of {replica.name} of {entry.prefix}"


def _next_terms(
    history: History, new: Manifest, affected: list[PartitionEntry], heads: Iterable[Checkpoint]
) -> dict[str, tuple[Term, ...]]:
    terms = dict(history.terms)
    recorded = {head.origin: head for head in heads}
    for entry in ending_entries(history.manifest, new, affected):
        if entry.origin not in recorded:
            raise BadManifest(f"it ends a term of {entry.origin} without recording its head")
        *closed, last = terms[entry.origin]
        end = recorded.pop(entry.origin)
        _check_end(end, last)
        terms[entry.origin] = (*closed, replace(last, end=end))
    if recorded:
        raise BadManifest(f"it records a head of {min(recorded)}, whose signers do not change")
    for entry in affected:
        earlier = terms.get(entry.origin, ())
        start = earlier[-1].end if earlier else None
        if not earlier or start is not None:
            terms[entry.origin] = (*earlier, Term(entry, _witness_keys(new, entry), start))
    return terms


def _check_end(end: Checkpoint, term: Term) -> None:
    if end.size == 0 and end.root != EMPTY_ROOT:
        raise BadManifest(f"the head of {end.origin} has size 0 but not the empty root")
    if not term.covers(end):
        raise BadManifest(
            f"the head of {end.origin} does not follow the one that an earlier version records",
            remedy="Draft again with that partition's newest anchor.",
        )


def _signers(manifest: Manifest, entry: PartitionEntry) -> object:
    return entry.log_key, entry.tolerated, _witness_keys(manifest, entry)


def _witness_keys(manifest: Manifest, entry: PartitionEntry) -> Mapping[str, VerifierKey]:
    keys = ((name, manifest.witness_key(name)) for name in entry.witnesses)
    return MappingProxyType({name: key for name, key in keys if key is not None})
