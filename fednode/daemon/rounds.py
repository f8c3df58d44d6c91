"""Background work that a served peer repeats. A round that fails never stops the peer."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import trio

from fednode.federation.coordinator import Coordinator


class InFederation(Protocol):
    @property
    def coordinator(self) -> Coordinator: ...


async def repeat(
    work: Callable[[], None], period: float, peer: InFederation, delay: float = 0, name: str = ""
) -> None:
    """With jitter, so that peers which started together do not stay in step."""
    name = name or work.__name__.replace("_", " ")
    await trio.sleep(delay)
    while True:
        await trio.to_thread.run_sync(attempt, peer, name, work, abandon_on_cancel=True)
        await trio.sleep(period * peer.coordinator.world.rng.uniform(0.8, 1.0))


def attempt(peer: InFederation, name: str, work: Callable[[], None]) -> None:
    # It has been logged, and nothing that another peer sends may end this one.
    with suppress(Exception):
        peer.coordinator.troubles.attempt(name, "", work)
