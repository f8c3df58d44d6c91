"""Each receiver has its own task and thread, and nothing waits for one."""

from __future__ import annotations

import trio

from fednode.daemon.rounds import repeat
from fednode.daemon.services.webhooks.courier import WORK, Courier
from fednode.daemon.services.webhooks.incidents import Incidents
from fednode.peer.open import OpenPeer

_POLL_SECONDS = 0.25
_WATCH_SECONDS = 1.0


async def run(
    peer: OpenPeer, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
) -> None:
    config, coordinator = peer.directory.config.webhooks, peer.coordinator
    incidents = Incidents(coordinator, config.quorum_after)
    couriers = [Courier(peer, receiver, incidents) for receiver in config.to]
    for courier in couriers:
        courier.begin()
    task_status.started()

    def watch() -> None:
        incidents.watch_quorum(coordinator.world.clock())
        # Otherwise an approval is seen to have expired only at the next commit or listing.
        coordinator.partition.expiries.catch_up(coordinator.world.clock())

    async with trio.open_nursery() as nursery:
        for courier in couriers:
            nursery.start_soon(_follow, peer, courier)
        if couriers:
            await repeat(watch, _WATCH_SECONDS, peer, name=WORK)


async def _follow(peer: OpenPeer, courier: Courier) -> None:
    coordinator = peer.coordinator

    def one_round() -> bool:
        try:
            return courier.round(coordinator.world.clock())
        except Exception as error:  # No receiver may end the peer.
            coordinator.troubles.note(WORK, courier.name, error)
            coordinator.sinks[courier.name] = f"an unexpected {type(error).__name__}"
            return False

    # A thread that hangs must not use up those of the peer's rounds.
    thread = trio.CapacityLimiter(1)
    while True:
        if not await trio.to_thread.run_sync(one_round, abandon_on_cancel=True, limiter=thread):
            await trio.sleep(_POLL_SECONDS)
