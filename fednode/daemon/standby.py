"""Waiting to take over a shared store, and stopping once another peer has."""

from __future__ import annotations

import logging
import time

import trio

from fednode.errors import DatabaseAway, InvalidInput, StorageFailure, StoreBusy
from fednode.files import StrPath
from fednode.peer.directory_lock import SERVING
from fednode.peer.open import OpenPeer
from fednode.peer.storage import check_shelves_shared

_CHECK_SECONDS = 1.0
_log = logging.getLogger(__name__)


def take_over(path: StrPath) -> OpenPeer:
    """Returns once this process is the writer. A database that is down is waited for too."""
    last = ""
    while True:
        try:
            peer = OpenPeer(path, SERVING)
        except (StoreBusy, DatabaseAway) as busy:
            if str(busy) != last:
                _log.info("standing by: %s", last := str(busy))
            time.sleep(_CHECK_SECONDS / 10)
            continue
        try:
            _check_shared(peer)
        except BaseException:
            peer.close()
            raise
        return peer


def _check_shared(peer: OpenPeer) -> None:
    store = peer.coordinator.partition.store
    if not store.is_shared:
        raise InvalidInput(
            "a standby needs a store that two peers can reach",
            remedy="Move to PostgreSQL with `fednode migrate`, or leave out --standby.",
        )
    with store.reading() as tables:
        check_shelves_shared(peer.directory, tables)


async def watch_fence(peer: OpenPeer) -> None:
    """Raises `Fenced` once another peer writes, so that this one gives up its addresses."""
    store = peer.coordinator.partition.store
    while store.is_shared:
        await trio.sleep(_CHECK_SECONDS)
        try:
            await trio.to_thread.run_sync(store.confirm_writer, abandon_on_cancel=True)
        except StorageFailure as error:
            peer.coordinator.troubles.note("confirming the writer's lock", "", error)
