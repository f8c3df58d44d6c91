"""A connection to a served peer through a socket that counts what passes."""

from __future__ import annotations

import select
import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

import fednode
from fednode.rpc.credentials import AccessToken, owner_token_in, read_credential
from fednode.sdk.client.endpoint import Remote


@dataclass
class Traffic:
    sent: int = 0
    received: int = 0


@contextmanager
def counted(directory: Path) -> Iterator[tuple[fednode.Peer, Traffic]]:
    token, traffic = read_credential(owner_token_in(directory, ""), AccessToken), Traffic()
    host, _, port = token.address.rpartition(":")

    def relay(client: socket.socket, *_: object) -> None:
        with socket.create_connection((host, int(port))) as peer, suppress(OSError):
            for one in (client, peer):
                one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (source := select.select([client, peer], [], [])[0][0]).recv(2**16):
                if source is client:
                    traffic.sent += len(data)
                    peer.sendall(data)
                else:
                    traffic.received += len(data)
                    client.sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            address = f"127.0.0.1:{server.server_address[1]}"
            with fednode.Peer(Remote(msgspec.structs.replace(token, address=address))) as peer:
                yield peer, traffic
        finally:
            server.shutdown()
