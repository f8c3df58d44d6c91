"""Serving /metrics. The library's server has no timeout, and prints tracebacks past the log."""

from __future__ import annotations

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from socketserver import ThreadingTCPServer
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    MetricsHandler,
)

from fednode.errors import PortBusy
from fednode.trust.addresses import Address

_MOST_SCRAPES = 16
_POLL_SECONDS = 0.1

_log = logging.getLogger(__name__)


@contextmanager
def serving(listen: str, registry: CollectorRegistry) -> Iterator[None]:
    try:
        server = _Server(Address.parse(listen), _Handler.factory(registry))
    except OSError as error:
        raise PortBusy(f"metrics: cannot listen on {listen}: {error.strerror}") from error
    with server:
        threading.Thread(target=server.serve_forever, args=[_POLL_SECONDS], daemon=True).start()
        _log.info("metrics on http://%s/metrics", listen)
        try:
            yield
        finally:
            server.shutdown()


class _Handler(MetricsHandler):
    timeout = 10

    def do_GET(self) -> None:
        if self.path.partition("?")[0] != "/metrics":
            self.send_error(HTTPStatus.NOT_FOUND, "Ask for /metrics")
            return
        try:
            super().do_GET()
        except OSError:
            raise
        except Exception:
            _log.exception("a scrape failed")
            self.send_error(HTTPStatus.INTERNAL_SERVER_ERROR)


class _Server(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, address: Address, handler: type) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        self._seats = threading.Semaphore(_MOST_SCRAPES)
        super().__init__((address.host, address.port), handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._seats.acquire(blocking=False)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._seats.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        _log.debug("a scrape was cut short")
