"""The web port, which serves the JSON API, the console and OTLP, if it is given an address."""

from __future__ import annotations

import logging
import socket
import ssl
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import trio

from fednode.daemon.rounds import attempt
from fednode.daemon.services.certificate_watch import watch
from fednode.daemon.services.otlp.holding import Holding
from fednode.daemon.services.single_sign_on import SingleSignOnService
from fednode.errors import BadFile, PortBusy
from fednode.peer.directory import PeerDirectory
from fednode.peer.https.web_access import WebAccess, web_access, web_identity
from fednode.peer.open import OpenPeer
from fednode.rpc.deadlines import SILENCE_SECONDS
from fednode.trust.addresses import Address
from fednode.web.lane_endpoint import ServedApi
from fednode.web.transport import sockets

if TYPE_CHECKING:
    from starlette.types import ASGIApp

_LOADING = "loading the JSON API"
_RETRY_SECONDS = 1.0
_Serve = Callable[[socket.socket], Awaitable[None]]

_log = logging.getLogger(__name__)


def check_own_certificate(directory: PeerDirectory, advertised: str = "") -> None:
    """At the start, so that a standby does not learn of a bad one only when it takes over."""
    if directory.config.web.listen and directory.config.web.has_own_certificate:
        advertised = advertised or directory.identity().api_address
        (tls, _), (url, root) = load_tls(directory, advertised), web_access(directory, advertised)
        # Only a warning, since agents that speak gRPC do not need it.
        if why := sockets.distrust_of(tls, root, urlsplit(url).hostname or ""):
            _log.warning("clients of %s will refuse web.certificate: %s", url, why)


def load_tls(directory: PeerDirectory, advertised: str) -> tuple[ssl.SSLContext, bytes]:
    """Also gives the certificates that it shows."""
    identity = web_identity(directory, advertised)
    try:
        return sockets.tls_context(identity, directory.path), identity.certificate_pem
    except BadFile as error:
        raise error.at(f"{directory.path / directory.config_name}: [web]") from None


class WebPort:
    def __init__(self, peer: OpenPeer, api: ServedApi, grace_seconds: float) -> None:
        self._peer, self._api, self._grace_seconds = peer, api, grace_seconds
        self._listener: socket.socket | None = None
        self._advertised = ""
        self._single_sign_on = SingleSignOnService(peer)

    def follow(self) -> None:
        """It is bound once. Its certificate follows the manifest to a new host."""
        directory, advertised = self._peer.directory, self._peer.advertised_api
        if directory.config.web.listen and advertised != self._advertised:
            self._tls, self._certificate = load_tls(directory, advertised)
            if not self._advertised:
                self._listener = self._listen(Address.parse(directory.config.web.listen))
            self._advertised = advertised

    def for_owner(self) -> WebAccess:
        """This very process, and not whichever one the public address leads to."""
        if self._listener is None:
            return WebAccess()
        access = self._peer.web_access()
        return access._replace(url=self._peer.directory.config.web.local_url or access.url)

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        task_status.started()
        if self._listener is None:
            return
        with self._listener as listener:
            async with trio.open_nursery() as nursery:
                sinks = self._peer.coordinator.sinks
                nursery.start_soon(watch, "the JSON API", lambda: self._certificate, sinks)
                nursery.start_soon(self._single_sign_on.check_provider)
                # Loading the HTTP libraries would slow every start, and many peers get no request.
                await trio.lowlevel.wait_readable(listener)
                serve = await self._loaded()
                await serve(listener)

    async def _loaded(self) -> _Serve:
        """An install that is being replaced may not load, and that must not end the peer."""
        loaded: list[_Serve] = []
        load = partial(attempt, self._peer, _LOADING, lambda: loaded.append(self._load()))
        while True:
            await trio.to_thread.run_sync(load)
            if loaded:
                return loaded[0]
            await trio.sleep(_RETRY_SECONDS)

    def _load(self) -> _Serve:
        from fednode.web.application import WebApplication, malformed
        from fednode.web.transport.connection import HttpService
        from fednode.web.transport.server import serve

        service = HttpService(
            app=WebApplication(self._api, self._load_console, self._load_otlp),
            malformed=malformed,
            tls=lambda: self._tls,
            most_connections=self._peer.directory.config.overload.connections,
            client_seconds=SILENCE_SECONDS,
            grace_seconds=self._grace_seconds,
        )
        return partial(serve, service)

    def _load_console(self) -> ASGIApp:
        from fednode.web.console.application import ConsoleApplication

        config = self._peer.directory.config
        console = ConsoleApplication(
            self._api,
            listen=Address.parse(config.web.listen),
            url=lambda: config.web_url(self._advertised),
            hosts=lambda: config.web_hosts(self._advertised),
            log_size=lambda: self._peer.coordinator.partition.store.growth.size,
        )
        self._single_sign_on.add_to(console)
        return console

    def _load_otlp(self) -> ASGIApp:
        from fednode.daemon.services.otlp.service import services_by_signal
        from fednode.web.otlp import OtlpOverHttp

        holding = Holding(self._peer.coordinator, self._peer.directory.config.otlp)
        return OtlpOverHttp(self._api, services_by_signal(holding))

    def _listen(self, address: Address) -> socket.socket | None:
        try:
            return sockets.listen(address)
        except PortBusy as busy:
            ports = (self._peer.directory.config.api, self._peer.advertised_api)
            if len({Address.parse(one).port for one in ports}) == 1:
                raise busy.at("web.listen") from None
            # It is a copy that was given other ports to run beside its original, but not this one.
            _log.warning("serving no JSON API until web.listen is changed too: %s", busy)
            return None
