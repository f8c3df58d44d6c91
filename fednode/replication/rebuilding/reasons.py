"""Whether a replica must be rebuilt. No f of the others can make it think so."""

from __future__ import annotations

import time
from collections import Counter

from fednode.errors import Damaged
from fednode.replication.replica import OpenReplica

# A packet may only be slow to arrive.
_LACKING_SECONDS = 2.0


def why_behind(replica: OpenReplica) -> str:
    """Why no block can bring its store up to date, or nothing."""
    executor, liars = replica.executor, replica.coordinator.partition.entry.lying_replicas
    if not executor.has_state:
        return "its store does not have the partition's state"
    since, height = executor.lacks_since, executor.height
    ahead = sum(one.height > height for one in replica.siblings.answering)
    if since and time.monotonic() - since > _LACKING_SECONDS and ahead > liars:
        return f"the others no longer have the packets that follow block {height:,}"
    return ""


def why_diverged(replica: OpenReplica) -> str:
    """Why its log is not the partition's, or nothing."""
    coordinator = replica.coordinator
    if coordinator.signer.divergence:
        return coordinator.signer.divergence
    said = Counter(
        head
        for one in replica.siblings.answering
        for head in {(one.size, one.root), (one.asked_size, one.asked_root)}
    )
    believed = [
        head for head, count in said.items() if count > coordinator.partition.entry.lying_replicas
    ]
    if (anchor := coordinator.anchoring.newest) is not None:
        believed.append((anchor.size, anchor.root))
    try:
        for size, root in believed:
            if size and replica.root_at(size) not in (b"", root):
                return f"the others have another log of {size:,} entries"
    except Damaged as error:
        return str(error)
    return ""
