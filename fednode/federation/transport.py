"""The federation's transport, over mutual TLS."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from google.protobuf.message import Message

from fednode.errors import Closed
from fednode.federation.environment import M
from fednode.trust.certificate import der_to_pem
from fednode.trust.manifest import PartitionEntry

if TYPE_CHECKING:
    from fednode.rpc.client import Connection


class GrpcTransport:
    def __init__(self, own_key_and_certificate: Callable[[], tuple[bytes, bytes]]) -> None:
        self._identity = own_key_and_certificate
        self._lock = threading.Lock()
        self._connections: dict[tuple[str, bytes], Connection] = {}
        self._closed = False

    def call(self, peer: PartitionEntry, request: Message, reply: type[M], seconds: float) -> M:
        return self._connection(peer).call(request, reply, seconds)

    def http(self, url: str, body: bytes | None, seconds: float) -> tuple[int, bytes]:
        from fednode.rpc.http import request

        return request(url, body, seconds)

    def redial(self) -> None:
        """Later calls show the certificate that is now ours. Those under way finish."""
        with self._lock:
            self._connections = {}

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for connection in self._connections.values():
            connection.close()

    def _connection(self, peer: PartitionEntry) -> Connection:
        # A peer that never calls another should not pay for loading gRPC.
        from fednode.rpc.client import Connection, TlsIdentity

        key = (peer.peer_address, peer.certificate)
        with self._lock:
            if self._closed:
                raise Closed("the peer is closed")
            if key not in self._connections:
                self._connections[key] = Connection(
                    peer.name,
                    peer.peer_address,
                    der_to_pem(peer.certificate),
                    identity=TlsIdentity(*self._identity()),
                )
            return self._connections[key]
