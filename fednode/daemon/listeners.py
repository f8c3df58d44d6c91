"""A served peer's ports, which follow its manifest to a new address or certificate."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from fednode.daemon.services.web import WebPort
from fednode.errors import Draining, PortBusy
from fednode.federation.service import PeerService
from fednode.partition.auth.caller import THE_OWNER, Caller
from fednode.peer.api.evidence import Auditor, AuditService
from fednode.peer.open import OpenPeer
from fednode.peer.owner_token import OwnerToken
from fednode.peer.write_probe import WriteProbe
from fednode.rpc import methods, server
from fednode.rpc.client import TlsIdentity
from fednode.rpc.lanes import Lanes
from fednode.rpc.server import Binding, Listener
from fednode.trust.addresses import Address
from fednode.web.lane_endpoint import ServedApi

if TYPE_CHECKING:
    from fednode.daemon.services.metrics import Metrics

DRAIN_SECONDS = 5.0

# An auditor waits for the next anchor only where anchors come this often.
_LONGEST_AUDIT_WAIT = 15.0


class Listeners:
    def __init__(self, peer: OpenPeer, anchor_every: float, metrics: Metrics | None = None) -> None:
        self.probe = WriteProbe(peer)
        self._peer = peer
        self._metrics = metrics
        self._owner = OwnerToken(peer)
        self._patience = 2.0 + (anchor_every if anchor_every <= _LONGEST_AUDIT_WAIT else 0)
        self._lock = threading.Lock()
        self._drained_by: float | None = None
        limits, service = peer.directory.config.overload, peer.api(embedded=False)
        service.on_commit = metrics.count_receipts if metrics else None
        # One set for every port that agents call, so that each limit is the whole peer's.
        lanes = Lanes(limits.calls, limits.request_bytes)
        prefix = peer.directory.config.prefix
        self._api = ServedApi(prefix, service, self._identify, lanes, self._observe)
        self.web = WebPort(peer, self._api, DRAIN_SECONDS)
        self._peers = _Port(self._listen_to_peers)
        self._agents = _Port(self._listen_to_agents)
        lanes.start()

    def follow(self) -> None:
        """Listens where the settings now say. After a failure, a later call tries again."""
        with self._lock:
            if self._drained_by is not None:
                return
            config = self._peer.directory.config
            try:
                self._peers.move_to(config.listen)
            except PortBusy:
                # A peer that is starting gives up. One that is moving still moves its other port.
                if self._agents.address:
                    with suppress(PortBusy):
                        self._follow_agents(config.api)
                raise
            self._follow_agents(config.api)

    def _follow_agents(self, address: str) -> None:
        try:
            self._agents.move_to(address)
            self.web.follow()
        finally:
            self._owner.keep_true(self._agents.address, self.web.for_owner())

    def drain_agents(self) -> None:
        self._agents.drain(max(0.0, self.begin_to_stop() - time.monotonic()))

    def close(self) -> None:
        self.begin_to_stop()
        self.web.close()
        self._agents.stop(0.0)
        self._api.lanes.close()
        self._peers.stop(1.0)

    def begin_to_stop(self) -> float:
        """Takes no new call. Gives the time by which those under way must have finished."""
        with self._lock:
            self._drained_by = deadline = self._drained_by or time.monotonic() + DRAIN_SECONDS
        self._api.lanes.draining.set()
        self._peer.coordinator.partition.store.growth.end(Draining("the peer is stopping"))
        return deadline

    def _identify(self, secret: str) -> Caller:
        access = self._peer.coordinator.partition.access
        return THE_OWNER if self._owner.accepts(secret) else access.caller(secret)

    def _identity(self) -> TlsIdentity:
        return TlsIdentity(*self._peer.tls_identity())

    def _listen_to_peers(self, address: str) -> Listener:
        partition = self._peer.coordinator.partition
        binding = Binding(
            methods.PEER,
            PeerService(self._peer.coordinator),
            lambda context: server.pinned_peer(context, partition.federation),
        )
        credentials = server.mutual_tls(self._identity, lambda: partition.federation)
        return Listener(address, credentials, [binding])

    def _listen_to_agents(self, address: str) -> Listener:
        peer, metrics = self._peer, self._metrics
        access = peer.coordinator.partition.access
        bindings = [
            Binding(
                methods.API,
                self._api.service,
                lambda context: self._identify(server.bearer(context)),
            ),
            Binding(
                methods.AUDIT,
                AuditService(peer.coordinator, self._patience),
                lambda context: Auditor(access.grant(server.bearer(context)), context.peer()),
            ),
        ]
        listener = Listener(
            address,
            server.changing_tls(self._identity),
            bindings,
            most_connections=peer.directory.config.overload.connections,
            lanes=self._api.lanes,
            ailment=self.probe.ailment,
            observe=self._observe,
        )
        if metrics:
            metrics.healthy.set_function(lambda: not listener.ailment())
        return listener

    def _observe(self, method: str, code: str, seconds: float) -> None:
        self.probe.hear(method, code)
        if self._metrics:
            self._metrics.count_call(method, code, seconds)


class _Port:
    def __init__(self, listen: Callable[[str], Listener]) -> None:
        self._listen = listen
        self._listeners: list[Listener] = []
        self.address = ""

    def move_to(self, address: str) -> None:
        """The old address serves on if the new one cannot be had, unless they share a port."""
        if address == self.address:
            return
        old = list(self._listeners)
        if self.address and Address.parse(address).port == Address.parse(self.address).port:
            self.address = ""
            old[-1].retire(DRAIN_SECONDS)
        self._listeners.append(self._listen(address))
        self.address = address
        # The call that brought the manifest may be one of theirs, so nothing waits for them.
        for listener in old:
            listener.retire(DRAIN_SECONDS)

    def drain(self, grace: float) -> None:
        for listener in reversed(self._listeners):
            listener.drain(grace)

    def stop(self, grace: float) -> None:
        for listener in self._listeners:
            listener.stop(grace)
