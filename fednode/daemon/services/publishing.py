"""Publishing a served peer's anchors. Each sink has its own task, and nothing waits for one."""

from __future__ import annotations

import logging
from contextlib import suppress

import trio

from fednode.errors import FednodeError
from fednode.federation.anchoring.publication import publish
from fednode.peer.open import OpenPeer
from fednode.peer.stored_log import log_of
from fednode.store.blobs.locations import objects_at
from fednode.store.blobs.objects import Objects
from fednode.tlog.note import Note

_POLL_SECONDS = 0.1
_FIRST_RETRY_SECONDS = 0.5
_LAST_RETRY_SECONDS = 60.0
_PARTING_SECONDS = 5.0

_log = logging.getLogger(__name__)


class _Sink:
    def __init__(self, peer: OpenPeer, location: str) -> None:
        self._coordinator = peer.coordinator
        self._base = peer.directory.path
        self._location = location
        self._objects: Objects | None = None
        self._published: Note | None = None
        # A thread of one sink may hang for good, and must not use up those of the peer's rounds.
        self._threads = trio.CapacityLimiter(2)
        self._name = f"publish {location}"
        self._coordinator.sinks[self._name] = ""

    async def follow(self) -> None:
        retry = _FIRST_RETRY_SECONDS
        while True:
            if await self.catch_up():
                retry = _FIRST_RETRY_SECONDS
                await trio.sleep(_POLL_SECONDS)
            else:
                await trio.sleep(retry * self._coordinator.world.rng.uniform(0.8, 1.0))
                retry = min(2 * retry, _LAST_RETRY_SECONDS)

    async def catch_up(self) -> bool:
        anchor = self._coordinator.anchoring.newest
        if anchor is None or anchor.vouched_note == self._published:
            return True
        problem = await trio.to_thread.run_sync(
            self._publish, anchor.vouched_note, abandon_on_cancel=True, limiter=self._threads
        )
        if problem and problem != self._coordinator.sinks[self._name]:
            _log.warning("cannot publish to %s: %s", self._location, problem)
        self._coordinator.sinks[self._name] = problem
        if not problem:
            self._published = anchor.vouched_note
        return not problem

    def _publish(self, note: Note) -> str:
        try:
            self._objects = self._objects or objects_at(self._location, self._base, writing=True)
            publish(note, log_of(self._coordinator.partition.store.reading), self._objects)
        except Exception as error:  # No sink may end the peer.
            self._coordinator.troubles.count("publishing", error)
            if isinstance(error, FednodeError):
                return str(error)
            if self._coordinator.sinks[self._name] != type(error).__name__:
                _log.exception("publishing failed")
            return type(error).__name__
        return ""


async def run(
    peer: OpenPeer, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
) -> None:
    sinks = [_Sink(peer, location) for location in dict.fromkeys(peer.directory.config.publish.to)]
    task_status.started()
    if not sinks:
        return
    try:
        async with trio.open_nursery() as nursery:
            for sink in sinks:
                nursery.start_soon(sink.follow)
    finally:
        with trio.move_on_after(_PARTING_SECONDS, shield=True):
            await _part(peer, sinks)


async def _part(peer: OpenPeer, sinks: list[_Sink]) -> None:
    """Anchors what is committed, and publishes that while the witnesses are asked, and after."""
    anchoring = peer.coordinator.anchoring
    collected = trio.Event()

    async def finish(sink: _Sink) -> None:
        if await sink.catch_up():
            await collected.wait()
            await sink.catch_up()

    with suppress(FednodeError):
        if anchoring.is_behind:
            await trio.to_thread.run_sync(anchoring.anchor, abandon_on_cancel=True)
    async with trio.open_nursery() as nursery:
        for sink in sinks:
            nursery.start_soon(finish, sink)
        with suppress(FednodeError):
            await trio.to_thread.run_sync(anchoring.collect, abandon_on_cancel=True)
        collected.set()
