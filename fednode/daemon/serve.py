"""The task tree that `fednode serve` runs: its listeners, and the rounds beside them."""

from __future__ import annotations

import logging
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import trio

from fednode import extras
from fednode.daemon.listeners import Listeners
from fednode.daemon.process_tuning import tune_process
from fednode.daemon.rounds import attempt, repeat
from fednode.daemon.services import publishing, timestamping, web, witness
from fednode.daemon.services.certificate_watch import watch_evaluator
from fednode.daemon.services.otlp import receiver
from fednode.daemon.services.webhooks import service as webhooks
from fednode.daemon.standby import take_over, watch_fence
from fednode.errors import FednodeError
from fednode.federation.background_errors import WRITE_PROBE
from fednode.federation.concerns import warnings_of
from fednode.files import CONFIG, StrPath
from fednode.peer import write_probe
from fednode.peer.directory import PeerDirectory
from fednode.peer.directory_lock import SERVING
from fednode.peer.open import OpenPeer
from fednode.store.blobs.locations import is_in_s3
from fednode.web.console.sign_in.oidc.client import OidcClient

if TYPE_CHECKING:
    from fednode.daemon.services.metrics import Measured, Metrics

# Is given the prefix and the two addresses.
Announce = Callable[[str, str, str], None]

# Each is given the peer, and a `task_status` to say that it has started.
_SERVICES = (
    publishing.run,
    timestamping.run,
    witness.run,
    receiver.run,
    watch_evaluator,
    webhooks.run,
)
_LISTENING = "listening"
_SUMS_SECONDS = 60
_WARNING_CHECK_SECONDS = 5.0
_REMINDER_SECONDS = 86_400.0

_log = logging.getLogger(__name__)


def serve(
    path: StrPath, announce: Announce, anchor_every: float | None = None, *, standby: bool = False
) -> None:
    """Runs until SIGTERM or SIGINT, then drains and anchors."""
    directory = PeerDirectory.load(path)
    receiver.unlock(directory)
    web.check_own_certificate(directory)
    # Now, so that a standby does not learn of a mistake only when it takes over.
    OidcClient.read(directory.config, directory.path)
    tune_process()
    _require_extras(directory)
    with closing(take_over(path) if standby else OpenPeer(path, SERVING)) as peer:
        if because := peer.coordinator.partition.hold.because:
            _log.warning("serving nobody until `fednode confirm` is run: %s", because)
        with unwrapping_errors():
            trio.run(run_peer, peer, announce, anchor_every or peer.directory.config.anchor_every)


@contextmanager
def unwrapping_errors() -> Iterator[None]:
    """A task's own error is what the operator should see, and not the nursery's group."""
    try:
        yield
    except ExceptionGroup as failures:
        if isinstance(failures.exceptions[0], FednodeError):
            raise failures.exceptions[0] from None
        raise


async def run_peer(peer: OpenPeer, announce: Announce, anchor_every: float) -> None:
    config, coordinator = peer.directory.config, peer.coordinator
    with (
        trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals,
        serving_metrics(peer) as metrics,
        closing(Listeners(peer, anchor_every, metrics)) as listeners,
    ):
        # The manifest is joined whether or not a port can be had. The rounds retry.
        peer.on_join = partial(attempt, peer, _LISTENING, listeners.follow)
        listeners.follow()
        async with trio.open_nursery() as nursery:
            await nursery.start(listeners.web.run)
            for service in _SERVICES:
                await nursery.start(service, peer)
            announce(config.prefix, config.listen, config.api)
            nursery.start_soon(
                repeat, coordinator.anchor_round, anchor_every, peer, anchor_every, "anchoring"
            )
            for name, work, period in (
                ("witnessing", coordinator.witness_round, config.gossip_every),
                ("gossip", coordinator.gossip_round, config.gossip_every),
                ("comparing heads", coordinator.evidence_round, config.gossip_every),
                (_LISTENING, listeners.follow, config.gossip_every),
                (WRITE_PROBE, listeners.probe.run, write_probe.PERIOD_SECONDS),
                ("dropping kept sums", coordinator.partition.destroy_spent_sums, _SUMS_SECONDS),
            ):
                nursery.start_soon(repeat, work, period, peer, 0, name)
            nursery.start_soon(watch_fence, peer)
            nursery.start_soon(_log_warnings, peer)
            try:
                await anext(signals)
            finally:
                # Also when fenced, since the web port waits for the requests that it has begun.
                listeners.begin_to_stop()
            nursery.cancel_scope.cancel()
        await trio.to_thread.run_sync(listeners.drain_agents)
        await trio.to_thread.run_sync(_last_anchor, peer)


@contextmanager
def serving_metrics(peer: Measured) -> Iterator[Metrics | None]:
    if not (listen := peer.directory.config.metrics.listen):
        yield None
        return
    from fednode.daemon.services.metrics import Metrics
    from fednode.daemon.services.metrics_http import serving

    metrics = Metrics(peer)
    with serving(listen, metrics.registry):
        yield metrics


async def _log_warnings(peer: OpenPeer) -> None:
    """Each warning is logged when it is new, and then daily."""
    due: dict[str, float] = {}

    def check() -> None:
        nonlocal due
        now = time.monotonic()
        due = {one.what: due.get(one.what, now) for one in warnings_of(peer.coordinator)}
        for warning, when in due.items():
            if when <= now:
                _log.warning("%s", warning)
                due[warning] = now + _REMINDER_SECONDS

    await repeat(check, _WARNING_CHECK_SECONDS, peer, name="checking for warnings")


def _last_anchor(peer: OpenPeer) -> None:
    anchoring = peer.coordinator.anchoring
    try:
        if anchoring.is_behind:
            anchoring.anchor()
        if anchoring.newest is not None:
            anchoring.collect()
    except FednodeError as error:
        _log.warning("stopping with no last anchor: %s", error)


def _require_extras(directory: PeerDirectory) -> None:
    """At the start, and not at the first large body or when a standby takes over."""
    config = directory.config
    needs = (
        ("storage", any(map(is_in_s3, (config.storage.objects, config.storage.cold))), "s3"),
        ("publish", any(map(is_in_s3, config.publish.to)), "s3"),
        ("timestamps", config.timestamps.authority, "timestamps"),
    )
    for table, is_needed, extra in needs:
        if is_needed:
            extras.require(extra, f"{directory.path / CONFIG}: [{table}]")
