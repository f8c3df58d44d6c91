"""The manifest is part of the agreed state, since admission reads it."""

from __future__ import annotations

from fednode.errors import BadManifest
from fednode.partition.partition import Partition
from fednode.peer.admin.manifest import stands_alone
from fednode.peer.storage import share_manifest
from fednode.trust.federation import Federation


def join(partition: Partition, data: bytes, *, may_replace: bool = True) -> None:
    """In a block. Only a token may replace the first manifest, on which nobody else relies."""
    held, offered, prefix = partition.federation, Federation.parse(data), partition.prefix
    if not (may_replace and stands_alone(held)):
        offered = held.extended(offered.notes_after(0))
        if offered.version == held.version:
            return
    if (entry := offered.entry(prefix)) is None:
        raise BadManifest(f"version {offered.version} does not list {prefix}")
    first = offered.history.terms[entry.origin][0].entry
    own = held.history.terms[partition.entry.origin][0].entry
    if (first.replicas, first.member, first.algorithm) != (own.replicas, own.member, own.algorithm):
        raise BadManifest(
            f"the manifest misstates the replicas, the owner or the hash of {prefix}",
            remedy="Ask for a new draft, made from this partition's identity.json.",
        )
    if (
        stands_alone(held)
        and offered.current.members[own.member] != held.current.members[own.member]
    ):
        raise BadManifest(f"the manifest misstates the admin key of {prefix}")
    share_manifest(partition.store, offered)
    partition.join(offered)
