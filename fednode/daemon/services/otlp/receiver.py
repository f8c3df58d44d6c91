"""Receiving OTLP over gRPC, as a task of `fednode serve`, where fednode.toml asks for it."""

from __future__ import annotations

import logging

import trio

from fednode.daemon.listeners import DRAIN_SECONDS
from fednode.daemon.rounds import repeat
from fednode.daemon.services.certificate_watch import watch
from fednode.daemon.services.otlp.holding import Holding
from fednode.peer.config import LOOPBACK_HOSTS, OTLP_CERTIFICATE, OTLP_KEY
from fednode.peer.directory import PeerDirectory
from fednode.peer.https.host_certificate import OTLP
from fednode.peer.keys import KeyFile
from fednode.peer.open import OpenPeer
from fednode.rpc import server
from fednode.rpc.methods import ExportService
from fednode.trust.addresses import Address

_SWEEP_SECONDS = 1.0

_log = logging.getLogger(__name__)


def unlock(directory: PeerDirectory) -> None:
    """At the start, so that a standby does not learn of a bad key only when it takes over."""
    if not directory.config.otlp.listen or OTLP.stored_key(directory) is None:
        return
    path = directory.path / OTLP_KEY
    others_are_encrypted = any(file.is_encrypted for file in directory.key_files())
    if others_are_encrypted and not KeyFile.read(path).is_encrypted:
        _log.warning("%s is not encrypted, unlike the other keys: run `fednode key encrypt`", path)


async def run(
    peer: OpenPeer, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
) -> None:
    config = peer.directory.config.otlp
    holding = Holding(peer.coordinator, config)
    listener, certificate = _listen(peer, holding) if config.listen else (None, b"")
    try:
        async with trio.open_nursery() as nursery:
            if listener is not None:
                sinks = peer.coordinator.sinks
                await nursery.start(watch, "the OTLP receiver", lambda: certificate, sinks)
            task_status.started()
            # Also with no listener, since spans may be held from when there was one.
            await repeat(holding.release_overdue, min(_SWEEP_SECONDS, config.hold_seconds), peer)
    finally:
        if listener is not None:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(listener.stop, DRAIN_SECONDS)


def _listen(peer: OpenPeer, holding: Holding) -> tuple[server.Listener, bytes]:
    """Also returns the certificate that it shows."""
    # OTLP's messages would slow every start.
    from fednode.daemon.services.otlp.service import services_by_signal

    config, path = peer.directory.config.otlp, peer.directory.path
    partition = peer.coordinator.partition
    addresses = map(Address.parse, (config.listen, partition.entry.api_address))
    hosts = [*LOOPBACK_HOSTS, *config.hosts]
    hosts += (one.host for one in addresses if not one.is_wildcard)
    bindings = [_binding(service) for service in services_by_signal(holding).values()]
    identity = OTLP.identity(peer.directory, hosts)
    listener = server.Listener(config.listen, server.tls(identity), bindings)
    _log.info("OTLP on https://%s, with the certificate %s", config.listen, path / OTLP_CERTIFICATE)
    return listener, identity.certificate_pem


def _binding(service: ExportService) -> server.Binding:
    return server.Binding(
        service.descriptor, service, lambda context: service.identify(server.bearer(context))
    )
