"""A rebuild, from its reason to the new state.

Invariant: a crash at any point leaves the old state or the new. The download has no name, so it
ends with the process, and the transaction that replaces the state also asks for a scrub.
"""

from __future__ import annotations

import logging
import tempfile
from contextlib import ExitStack
from typing import IO, NamedTuple

import trio

from fednode.errors import FednodeError
from fednode.replication.rebuilding.download import Download
from fednode.replication.rebuilding.reasons import why_behind, why_diverged
from fednode.replication.rebuilding.state import replace_state
from fednode.replication.replica import OpenReplica

_LOOK_SECONDS = 0.25
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 10.0
_log = logging.getLogger(__name__)


class Fetched(NamedTuple):
    height: int
    file: IO[bytes]


async def fetch_when_needed(replica: OpenReplica) -> Fetched:
    download, pause = Download(replica.own), _FIRST_PAUSE_SECONDS
    while True:
        try:
            fetched = await trio.to_thread.run_sync(
                _fetch_if_needed, replica, download, abandon_on_cancel=True
            )
        except (FednodeError, OSError) as error:
            _log.warning("%s is not rebuilt yet: %s", replica.name, error)
            await trio.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
            continue
        if fetched:
            return fetched
        pause = _FIRST_PAUSE_SECONDS
        await trio.sleep(_LOOK_SECONDS)


def install(replica: OpenReplica, fetched: Fetched) -> None:
    """The replica must be opened anew afterwards, since its parts remember the old state."""
    with fetched.file as file:
        replica.stop()
        # It has found its packets after all. Going back could undo an erasure.
        if replica.executor.has_state and replica.executor.height >= fetched.height:
            return
        replica.store.in_block(0, lambda work: replace_state(work.transaction, file))
    # Or the engine would give once more every block that it has fetched since its first.
    if covered := [one for one in replica.chain.decided if one.height <= fetched.height]:
        replica.chain.start_from(covered[-1].state)
    _log.warning("%s is rebuilt, as of block %s", replica.name, f"{fetched.height:,}")


def _fetch_if_needed(replica: OpenReplica, download: Download) -> Fetched | None:
    if replica.executor.has_state and (reason := why_diverged(replica)):
        replica.executor.disown_state()
    else:
        reason = why_behind(replica)
    replica.wants_snapshot = bool(reason)
    if not reason:
        return None
    _log.warning("%s asks the others for a snapshot: %s", replica.name, reason)
    with ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile(dir=replica.directory.path))
        height = download.fetch(replica.coordinator.partition.entry.lying_replicas, file)
        on_failure.pop_all()
    return Fetched(height, file)
