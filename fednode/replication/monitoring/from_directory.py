"""Status in a replica's directory, which has no token. It asks as that replica would."""

from __future__ import annotations

from contextlib import closing
from functools import partial

from fednode.errors import FednodeError, Unreachable
from fednode.federation.transport import GrpcTransport
from fednode.peer.admin.manifest import listed_in
from fednode.peer.directory import PeerDirectory
from fednode.peer.parallel_calls import ThreadedFanOut
from fednode.replication.client.own_words.status import SERVE_EACH, status_from
from fednode.trust.manifest import PartitionEntry
from fednode.v1 import api_pb2 as api
from fednode.v1 import replica_pb2 as wire

_SECONDS = 10.0


def status_in(directory: PeerDirectory) -> api.StatusResponse:
    entry = listed_in(directory.federation().current, directory.config.prefix)
    identity = directory.tls_key_pem(), directory.tls_certificate_pem()
    said: dict[str, api.StatusResponse] = {}
    failed: dict[str, FednodeError] = {}

    def ask(server: PartitionEntry) -> None:
        request = wire.ProgressRequest(with_status=True)
        try:
            progress = transport.call(server, request, wire.ProgressResponse, _SECONDS)
            said[server.replica] = progress.status
        except FednodeError as error:
            failed[server.replica] = error

    with closing(GrpcTransport(lambda: identity)) as transport, closing(ThreadedFanOut()) as fan:
        fan([partial(ask, server) for server in entry.servers], None)
    if not said:
        raise Unreachable(
            f"no replica of {entry.prefix} answers: {failed.get(directory.config.replica.name)}",
            remedy=SERVE_EACH,
        )
    names = [one.name for one in entry.replicas]
    return status_from(entry.prefix, names, said, failed, entry.lying_replicas)
