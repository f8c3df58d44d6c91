"""A version in a few plain lines, for the person who is asked to sign it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields

from fednode.trust.manifest import Change, Manifest, PartitionEntry


def describe(old: Manifest, change: Change) -> Iterator[str]:
    for member in change.members:
        known = member.name in old.members
        yield f"{'replaces the admin key of' if known else 'adds member'} {member.name}"
    for witness in change.outside_witnesses:
        known = witness.name in old.outside_witnesses
        yield f"{'changes' if known else 'adds'} outside witness {witness.name}"
    for entry in change.partitions:
        before = old.partitions.get(entry.prefix)
        what = "adds partition" if before is None else f"changes the {_changed(before, entry)} of"
        yield f"{what} {entry.prefix}: owned by {entry.member}, {_witnessing(entry)}"
        old_replicas = () if before is None else before.replicas
        for one in entry.replicas:
            if one not in old_replicas:
                yield f"runs {entry.prefix} on {one.name}, at {one.peer_address}"
        for name in sorted({one.name for one in old_replicas} - {o.name for o in entry.replicas}):
            yield f"retires {name} of {entry.prefix}"
    yield from (f"removes member {name}" for name in change.removed_members)
    yield from (f"removes outside witness {name}" for name in change.removed_outside_witnesses)
    yield from (f"removes partition {name}" for name in change.removed_partitions)
    yield from (f"splits off {prefix}, citing {ref}" for prefix, ref in change.handovers)
    for head in change.heads:
        yield f"counts the old signers of {head.origin} only up to size {head.size:,}"


def describe_kept(new: Manifest, change: Change) -> Iterator[str]:
    for prefix in sorted(new.partitions.keys() - {entry.prefix for entry in change.partitions}):
        yield f"keeps {prefix}: {_witnessing(new.partitions[prefix])}"


def _changed(before: PartitionEntry, after: PartitionEntry) -> str:
    names = (field.name for field in fields(PartitionEntry))
    changed = (name for name in names if getattr(before, name) != getattr(after, name))
    return ", ".join(changed).replace("_", " ").replace("tolerated", "tolerance")


def _witnessing(entry: PartitionEntry) -> str:
    if not entry.witnesses:
        return "unwitnessed"
    return (
        f"cosigned by {entry.quorum} of {', '.join(entry.witnesses)}; "
        f"lying witnesses tolerated: {entry.tolerated}"
    )
