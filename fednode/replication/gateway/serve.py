"""What `fednode gateway serve` runs."""

from __future__ import annotations

import signal
import socket
from collections.abc import Callable
from contextlib import closing
from http import HTTPStatus

import trio
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from fednode.daemon.listeners import DRAIN_SECONDS
from fednode.daemon.process_tuning import tune_process
from fednode.daemon.services.certificate_watch import watch
from fednode.daemon.services.web import check_own_certificate, load_tls
from fednode.replication.gateway.directory import NOT_SERVED, GatewayDirectory
from fednode.replication.gateway.lookout import HEALTHY, Lookout
from fednode.replication.gateway.relay import Relay
from fednode.rpc.deadlines import SILENCE_SECONDS
from fednode.rpc.lanes import Lanes
from fednode.trust.addresses import Address
from fednode.web.application import WebApplication, malformed
from fednode.web.json_api.failures import body_for
from fednode.web.lane_endpoint import ServedApi
from fednode.web.transport import server, sockets
from fednode.web.transport.connection import HttpService

_HEALTH_PATH = "/health"
_LOOK_SECONDS = 5.0


def serve(directory: GatewayDirectory, announce: Callable[[str], None]) -> None:
    """Runs until SIGTERM or SIGINT, then finishes the requests that it has begun."""
    tune_process()
    config = directory.config
    lanes = Lanes(config.overload.calls, config.overload.request_bytes, relays=True)
    with closing(lanes), closing(Relay(directory.token(), lanes.check_not_draining)) as relay:
        gateway = _Gateway(directory, relay, lanes)
        with sockets.listen(Address.parse(config.web.listen)) as listener:
            lanes.start()
            trio.run(gateway.run, listener, announce)


class _Gateway:
    def __init__(self, directory: GatewayDirectory, relay: Relay, lanes: Lanes) -> None:
        self._config = config = directory.config
        self._url = config.web_url(config.web.listen)
        check_own_certificate(directory, config.web.listen)
        self._tls, self._certificate = load_tls(directory, config.web.listen)
        self._lookout = Lookout(relay, directory)
        self._api = ServedApi(config.prefix, relay, relay.identify, lanes, lambda *_: None)
        self._web = WebApplication(self._api, self._load_console, _refusal_of_otlp)

    async def run(self, listener: socket.socket, announce: Callable[[str], None]) -> None:
        service = HttpService(
            app=self._answer,
            malformed=malformed,
            tls=lambda: self._tls,
            most_connections=self._config.overload.connections,
            client_seconds=SILENCE_SECONDS,
            grace_seconds=DRAIN_SECONDS,
        )
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(watch, "the gateway", lambda: self._certificate, {})
                nursery.start_soon(self._keep_looking)
                nursery.start_soon(server.serve, service, listener)
                announce(self._url)
                await anext(signals)
                self._api.lanes.draining.set()
                nursery.cancel_scope.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_for_health = (scope["method"], scope["path"]) == ("GET", _HEALTH_PATH)
        await (self._health() if is_for_health else self._web)(scope, receive, send)

    def _health(self) -> JSONResponse:
        """It takes no token, so it asks nothing of the replicas and names none of them."""
        code = self._lookout.health
        status = HTTPStatus.OK if code == HEALTHY else HTTPStatus.SERVICE_UNAVAILABLE
        return JSONResponse({"code": code}, status, {"Cache-Control": "no-store"})

    async def _keep_looking(self) -> None:
        while True:
            await trio.to_thread.run_sync(self._lookout.look, abandon_on_cancel=True)
            await trio.sleep(_LOOK_SECONDS)

    def _load_console(self) -> ASGIApp:
        from fednode.web.console.application import ConsoleApplication

        listen = self._config.web.listen
        return ConsoleApplication(
            self._api,
            listen=Address.parse(listen),
            url=lambda: self._url,
            hosts=lambda: self._config.web_hosts(listen),
            log_size=self._lookout.log_size,
        )


def _refusal_of_otlp() -> ASGIApp:
    """With a status after which no exporter tries again."""
    return JSONResponse(body_for(NOT_SERVED["otlp"]), HTTPStatus.NOT_FOUND)
