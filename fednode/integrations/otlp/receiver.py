"""Receiving OTLP over gRPC, as a task of `fednode serve`, where fednode.toml asks for it."""

from __future__ import annotations

import logging

import trio

from fednode.daemon.directory import CONFIG
from fednode.daemon.listeners import DRAIN_SECONDS
from fednode.daemon.peer import OpenPeer
from fednode.daemon.serve import repeat
from fednode.errors import MissingExtra
from fednode.integrations.otlp.holding import Holding
from fednode.rpc import server
from fednode.trust.addresses import Address

_SWEEP_SECONDS = 1.0
_LOOPBACK = ("localhost", "127.0.0.1", "::1")

_log = logging.getLogger(__name__)


async def run(
    peer: OpenPeer, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
) -> None:
    config = peer.directory.config.otlp
    holding = Holding(peer.member, config)
    listener = _listen(peer, holding) if config.listen else None
    try:
        task_status.started()
        # Also with no listener, since spans may be held from when there was one.
        await repeat(holding.release_overdue, min(_SWEEP_SECONDS, config.hold_seconds), peer)
    finally:
        if listener is not None:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(listener.stop, DRAIN_SECONDS)


def _listen(peer: OpenPeer, holding: Holding) -> server.Listener:
    from fednode.integrations.otlp.certificate import CERTIFICATE, identity_for

    config, path = peer.directory.config.otlp, peer.directory.path
    try:
        from fednode.integrations.otlp.service import DESCRIPTOR, TraceService
    except ImportError:
        raise MissingExtra(
            f"{path / CONFIG}: [otlp] needs the extra fednode[otlp], which is not installed",
            remedy="In a clone of fednode, run: pip install '.[otlp]'",
        ) from None
    partition = peer.member.partition
    addresses = map(Address.parse, (config.listen, partition.entry.api_address))
    hosts = [*_LOOPBACK, *config.hosts, *(one.host for one in addresses if not one.is_wildcard)]
    binding = server.Binding(
        DESCRIPTOR,
        TraceService(holding),
        lambda context: partition.access.caller(server.bearer(context)),
    )
    listener = server.Listener(config.listen, server.tls(identity_for(path, hosts)), [binding])
    _log.info("OTLP on https://%s, with the certificate %s", config.listen, path / CERTIFICATE)
    return listener
