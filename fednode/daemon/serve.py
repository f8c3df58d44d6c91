"""The task tree that `fednode serve` runs: two listeners, and the rounds between them."""

from __future__ import annotations

import logging
import signal
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

import trio

from fednode.daemon import publishing, timestamping, witness_service
from fednode.daemon.directory import PeerDirectory
from fednode.daemon.extras import require_extras
from fednode.daemon.listeners import Listeners
from fednode.daemon.lock import SERVING
from fednode.daemon.peer import OpenPeer
from fednode.daemon.standby import take_over, watch_fence
from fednode.errors import Closed, FednodeError
from fednode.federation.status import warnings_of
from fednode.files import StrPath

if TYPE_CHECKING:
    from fednode.daemon.metrics import Metrics

# Is given the prefix and the two addresses.
Announce = Callable[[str, str, str], None]
# A task from a higher layer. It is given the peer, and a `task_status` to say that it has started.
Service = Callable[..., Awaitable[None]]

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
    require_extras(PeerDirectory.load(path))
    with closing(take_over(path) if standby else OpenPeer(path, SERVING)) as peer:
        try:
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
        peer.on_join = partial(_follow, listeners)
        listeners.follow()
        async with trio.open_nursery() as nursery:
            for outside in (publishing.run, timestamping.run, witness_service.run, *services):
                await nursery.start(outside, peer)
            announce(config.prefix, config.listen, config.api)
            nursery.start_soon(repeat, member.anchor_round, anchor_every, peer, anchor_every)
            for work in (member.witness_round, member.gossip_round, member.evidence_round):
                nursery.start_soon(repeat, work, config.gossip_every, peer)
            nursery.start_soon(repeat, listeners.follow, config.gossip_every, peer)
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
    while True:
        # The store says for itself that its database is away.
        with suppress(FednodeError):
            found = await trio.to_thread.run_sync(warnings_of, peer.member, abandon_on_cancel=True)
            now = trio.current_time()
            due = {warning: due.get(warning, now) for warning in found}
            for warning in found:
                if due[warning] <= now:
                    _log.warning("%s", warning)
                    due[warning] = now + _REMINDER_SECONDS
        await trio.sleep(_WARNING_CHECK_SECONDS)


def _follow(listeners: Listeners) -> None:
    """The manifest is joined whether or not a port can be had. The rounds retry, and report."""
    _attempt(listeners.follow)


async def repeat(work: Callable[[], None], period: float, peer: OpenPeer, delay: float = 0) -> None:
    """With jitter, so that peers which started together do not stay in step."""
    last_complaint = ""
    await trio.sleep(delay)
    while True:
        complaint = await trio.to_thread.run_sync(_attempt, work, abandon_on_cancel=True)
        if complaint and complaint != last_complaint:
            _log.warning("%s", complaint)
        last_complaint = complaint
        await trio.sleep(period * peer.member.world.rng.uniform(0.8, 1.0))


def _attempt(work: Callable[[], None]) -> str:
    try:
        work()
    except Closed:
        return ""
    except FednodeError as error:
        return str(error)
    except Exception:  # Nothing that another peer sends may end this one.
        _log.exception("a round failed")
    return ""


def _last_anchor(peer: OpenPeer) -> None:
    anchoring = peer.member.anchoring
    try:
        if anchoring.is_behind:
            anchoring.anchor()
        if anchoring.newest is not None:
            anchoring.collect()
    except FednodeError as error:
        _log.warning("stopping with no last anchor: %s", error)
