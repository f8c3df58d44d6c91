"""How a served replica ends, once a manifest has put another in its place."""

from __future__ import annotations

from collections.abc import Callable

import trio

from fednode.errors import BadManifest
from fednode.replication.replica import OpenReplica

_LOOK_SECONDS = 0.5
_LAST_VOTES_SECONDS = 20.0


async def end_when_retired(replica: OpenReplica) -> None:
    partition = replica.coordinator.partition
    await _until(lambda: all(one.name != replica.name for one in partition.entry.replicas))
    version = partition.federation.version
    serving = {one.engine_key for one in partition.entry.replicas}
    # The engines count on its vote until the block after the one that lists the new roster.
    with trio.move_on_after(_LAST_VOTES_SECONDS):
        await _until(lambda: set(replica.chain.state.roster) == serving)
        await trio.sleep(_LOOK_SECONDS)
    raise BadManifest(
        f"version {version} of the manifest has retired {replica.name} of {partition.prefix}",
        remedy="Destroy its directory: it holds every field, and no later erasure reaches it.",
    )


async def _until(holds: Callable[[], bool]) -> None:
    while not holds():  # noqa: ASYNC110 (other threads change it)
        await trio.sleep(_LOOK_SECONDS)
