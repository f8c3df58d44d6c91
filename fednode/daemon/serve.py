"""The task tree that `fednode serve` runs: two listeners, and the rounds between them."""

from __future__ import annotations

import hmac
import logging
import signal
from collections.abc import Callable
from contextlib import ExitStack, closing

import grpc
import trio

from fednode.daemon import publishing, timestamping, witness_service
from fednode.daemon.lock import SERVING
from fednode.daemon.owner_token import owner_secret, write_owner_token
from fednode.daemon.peer import OpenPeer
from fednode.errors import Closed, FednodeError
from fednode.federation.service import PeerService
from fednode.files import StrPath
from fednode.partition.caller import THE_OWNER, Caller
from fednode.rpc import methods, server
from fednode.rpc.api import AuditService
from fednode.rpc.client import TlsIdentity
from fednode.rpc.server import Binding, Listener

_DRAIN_SECONDS = 5.0
# An auditor waits for the next anchor only where anchors come this often.
_LONGEST_AUDIT_WAIT = 15.0

# Is given the prefix and the two addresses.
Announce = Callable[[str, str, str], None]

_log = logging.getLogger(__name__)


def serve(path: StrPath, announce: Announce, anchor_every: float | None = None) -> None:
    """Runs until SIGTERM or SIGINT, then drains and anchors."""
    with closing(OpenPeer(path, SERVING)) as peer:
        try:
            trio.run(run_peer, peer, announce, anchor_every or peer.directory.config.anchor_every)
        except ExceptionGroup as failures:
            if isinstance(failures.exceptions[0], FednodeError):
                raise failures.exceptions[0] from None
            raise


async def run_peer(peer: OpenPeer, announce: Announce, anchor_every: float) -> None:
    config, member = peer.directory.config, peer.member
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals, ExitStack() as stack:
        peers = _listen_to_peers(peer)
        stack.callback(peers.stop, 1.0)
        agents = _listen_to_agents(peer, anchor_every)
        stack.callback(agents.stop, 0.0)
        async with trio.open_nursery() as nursery:
            for outside in (publishing.run, timestamping.run, witness_service.run):
                await nursery.start(outside, peer)
            announce(config.prefix, config.listen, config.api)
            nursery.start_soon(_repeat, member.anchor_round, anchor_every, peer, anchor_every)
            for work in (member.witness_round, member.gossip_round, member.evidence_round):
                nursery.start_soon(_repeat, work, config.gossip_every, peer)
            await anext(signals)
            nursery.cancel_scope.cancel()
        await trio.to_thread.run_sync(agents.stop, _DRAIN_SECONDS)
        await trio.to_thread.run_sync(_last_anchor, peer)


def _listen_to_peers(peer: OpenPeer) -> Listener:
    partition = peer.member.partition
    credentials = server.mutual_tls(TlsIdentity(*peer.tls_identity()), lambda: partition.federation)
    binding = Binding(
        methods.PEER,
        PeerService(peer.member),
        lambda context: server.pinned_peer(context, partition.federation),
    )
    return Listener(peer.directory.config.listen, credentials, [binding])


def _listen_to_agents(peer: OpenPeer, anchor_every: float) -> Listener:
    access = peer.member.partition.access
    secret = owner_secret(peer)

    def identify(context: grpc.ServicerContext) -> Caller:
        shown = server.bearer(context)
        is_owner = hmac.compare_digest(shown.encode(), secret.encode())
        return THE_OWNER if is_owner else access.caller(shown)

    patience = 2.0 + (anchor_every if anchor_every <= _LONGEST_AUDIT_WAIT else 0)
    bindings = [
        Binding(methods.API, peer.api(embedded=False), identify),
        Binding(
            methods.AUDIT,
            AuditService(peer.member, patience),
            lambda context: access.granted(server.bearer(context)),
        ),
    ]
    credentials = server.tls(TlsIdentity(*peer.tls_identity()))
    listener = Listener(peer.directory.config.api, credentials, bindings)
    write_owner_token(peer, secret, listener.port)
    return listener


async def _repeat(
    work: Callable[[], None], period: float, peer: OpenPeer, delay: float = 0
) -> None:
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
