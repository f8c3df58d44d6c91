"""The task tree that `fednode serve` runs: two listeners, and the rounds between them."""

from __future__ import annotations

import logging
import signal
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

import trio

from fednode.daemon import publishing, timestamping, witness_service, write_probe
from fednode.daemon.directory import PeerDirectory
from fednode.daemon.extras import require_extras
from fednode.daemon.listeners import Listeners
from fednode.daemon.lock import SERVING
from fednode.daemon.peer import OpenPeer
from fednode.daemon.standby import take_over, watch_fence
from fednode.daemon.tuning import tune_process
from fednode.errors import FednodeError
from fednode.federation.status import warnings_of
from fednode.federation.troubles import WRITE_PROBE
from fednode.files import StrPath

if TYPE_CHECKING:
    from fednode.daemon.metrics import Metrics

# Is given the prefix and the two addresses.
Announce = Callable[[str, str, str], None]
# A task from a higher layer. It is given the peer, and a `task_status` to say that it has started.
Service = Callable[..., Awaitable[None]]

_LISTENING = "listening"
_WARNING_CHECK_SECONDS = 5.0
_REMINDER_SECONDS = 86_400.0

_log = logging.getLogger(__name__)


def serve(
    path: StrPath,
    announce: Announce,
    anchor_every: float | None = None,
    services: Sequence[Service] = (),
    *,
    standby: bool = False,
) -> None:
    """Runs until SIGTERM or SIGINT, then drains and anchors."""
    tune_process()
    require_extras(PeerDirectory.load(path))
    with closing(take_over(path) if standby else OpenPeer(path, SERVING)) as peer:
        try:
            if because := peer.member.partition.hold.because:
                _log.warning("serving nobody until `fednode confirm` is run: %s", because)
            period = anchor_every or peer.directory.config.anchor_every
            trio.run(run_peer, peer, announce, period, services)
        except ExceptionGroup as failures:
            if isinstance(failures.exceptions[0], FednodeError):
                raise failures.exceptions[0] from None
            raise


async def run_peer(
    peer: OpenPeer, announce: Announce, anchor_every: float, services: Sequence[Service] = ()
) -> None:
    config, member = peer.directory.config, peer.member
    with (
        trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals,
        _metrics(peer) as metrics,
        closing(Listeners(peer, anchor_every, metrics)) as listeners,
    ):
        # The manifest is joined whether or not a port can be had. The rounds retry.
        peer.on_join = partial(_attempt, peer, _LISTENING, listeners.follow)
        listeners.follow()
        async with trio.open_nursery() as nursery:
            for outside in (publishing.run, timestamping.run, witness_service.run, *services):
                await nursery.start(outside, peer)
            announce(config.prefix, config.listen, config.api)
            nursery.start_soon(
                repeat, member.anchor_round, anchor_every, peer, anchor_every, "anchoring"
            )
            for name, work, period in (
                ("witnessing", member.witness_round, config.gossip_every),
                ("gossip", member.gossip_round, config.gossip_every),
                ("comparing heads", member.evidence_round, config.gossip_every),
                (_LISTENING, listeners.follow, config.gossip_every),
                (WRITE_PROBE, listeners.probe.run, write_probe.PERIOD_SECONDS),
            ):
                nursery.start_soon(repeat, work, period, peer, 0, name)
            nursery.start_soon(watch_fence, peer)
            nursery.start_soon(_log_warnings, peer)
            await anext(signals)
            nursery.cancel_scope.cancel()
        await trio.to_thread.run_sync(listeners.drain_agents)
        await trio.to_thread.run_sync(_last_anchor, peer)


@contextmanager
def _metrics(peer: OpenPeer) -> Iterator[Metrics | None]:
    if not (listen := peer.directory.config.metrics.listen):
        yield None
        return
    from fednode.daemon.metrics import Metrics
    from fednode.daemon.metrics_server import serving

    metrics = Metrics(peer)
    with serving(listen, metrics.registry):
        yield metrics


async def _log_warnings(peer: OpenPeer) -> None:
    """Each warning is logged when it is new, and then daily."""
    due: dict[str, float] = {}

    def check() -> None:
        nonlocal due
        now = time.monotonic()
        due = {warning: due.get(warning, now) for warning in warnings_of(peer.member)}
        for warning, when in due.items():
            if when <= now:
                _log.warning("%s", warning)
                due[warning] = now + _REMINDER_SECONDS

    await repeat(check, _WARNING_CHECK_SECONDS, peer, name="checking for warnings")


async def repeat(
    work: Callable[[], None], period: float, peer: OpenPeer, delay: float = 0, name: str = ""
) -> None:
    """With jitter, so that peers which started together do not stay in step."""
    name = name or work.__name__.replace("_", " ")
    await trio.sleep(delay)
    while True:
        await trio.to_thread.run_sync(_attempt, peer, name, work, abandon_on_cancel=True)
        await trio.sleep(period * peer.member.world.rng.uniform(0.8, 1.0))


def _attempt(peer: OpenPeer, name: str, work: Callable[[], None]) -> None:
    # It has been logged, and nothing that another peer sends may end this one.
    with suppress(Exception):
        peer.member.troubles.attempt(name, "", work)


def _last_anchor(peer: OpenPeer) -> None:
    anchoring = peer.member.anchoring
    try:
        if anchoring.is_behind:
            anchoring.anchor()
        if anchoring.newest is not None:
            anchoring.collect()
    except FednodeError as error:
        _log.warning("stopping with no last anchor: %s", error)
