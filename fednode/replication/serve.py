"""What `fednode serve` runs in a replica's directory."""

from __future__ import annotations

import logging
import signal
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import grpc
import trio

from fednode.daemon.process_tuning import tune_process
from fednode.daemon.rounds import repeat
from fednode.daemon.serve import Announce
from fednode.errors import Draining, FednodeError
from fednode.federation.service import PeerService
from fednode.peer.api.evidence import Auditor, AuditService
from fednode.peer.directory import PeerDirectory
from fednode.replication.execution.own_packets import DROP_SUMS
from fednode.replication.replica import OpenReplica
from fednode.replication.service import ReplicaService
from fednode.replication.sibling_service import SiblingService
from fednode.rpc import methods, server
from fednode.rpc.client import TlsIdentity
from fednode.rpc.lanes import Lanes
from fednode.rpc.server import Binding, Listener
from fednode.v1 import replica_pb2 as wire

_SERVICES = wire.DESCRIPTOR.services_by_name
_PROGRESS_SECONDS = 1.0
_CENSUS_SECONDS = 0.2
_SUMS_SECONDS = 60.0
_AUDIT_SECONDS = 15.0

_log = logging.getLogger(__name__)


def serve(directory: PeerDirectory, announce: Announce, anchor_every: float | None = None) -> None:
    """Runs until SIGTERM or SIGINT. The other replicas anchor what it leaves."""
    directory.unlock()
    tune_process()
    with closing(OpenReplica(directory)) as replica:
        try:
            trio.run(_run, replica, announce, anchor_every or directory.config.anchor_every)
        except ExceptionGroup as failures:
            if isinstance(failures.exceptions[0], FednodeError):
                raise failures.exceptions[0] from None
            raise


async def _run(replica: OpenReplica, announce: Announce, anchor_every: float) -> None:
    config, coordinator = replica.directory.config, replica.coordinator
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals, _listening(replica):
        replica.executor.start()
        replica.start_engine()
        announce(config.prefix, config.listen, config.api)
        ask_for_census = partial(coordinator.anchoring.ask_if_due, anchor_every)
        async with trio.open_nursery() as nursery:
            for name, work, period in (
                ("following the replicas", partial(_follow_siblings, replica), _PROGRESS_SECONDS),
                ("asking for a census", ask_for_census, min(anchor_every, _PROGRESS_SECONDS)),
                ("anchoring", coordinator.anchoring.follow_census, _CENSUS_SECONDS),
                ("witnessing", coordinator.witness_round, config.gossip_every),
                ("gossip", coordinator.gossip_round, config.gossip_every),
                ("comparing heads", coordinator.evidence_round, config.gossip_every),
                ("dropping kept sums", partial(_ask_to_drop_sums, replica), _SUMS_SECONDS),
            ):
                nursery.start_soon(repeat, work, period, replica, 0, name)
            await anext(signals)
            nursery.cancel_scope.cancel()


@contextmanager
def _listening(replica: OpenReplica) -> Iterator[None]:
    config, coordinator = replica.directory.config, replica.coordinator
    partition, identity = coordinator.partition, TlsIdentity(*replica.tls_identity)

    def pinned(context: grpc.ServicerContext) -> object:
        return server.pinned_peer(context, partition.federation)

    def auditor(context: grpc.ServicerContext) -> Auditor:
        return Auditor(partition.access.grant(server.bearer(context)), context.peer())

    service = ReplicaService(replica)
    for_peers = [
        Binding(methods.PEER, PeerService(coordinator), pinned),
        Binding(_SERVICES["SiblingService"], SiblingService(replica), pinned),
    ]
    for_clients = [
        Binding(_SERVICES["ReplicaService"], service, lambda c: service.identify(server.bearer(c))),
        Binding(methods.AUDIT, AuditService(coordinator, _AUDIT_SECONDS), auditor),
    ]
    with ExitStack() as stack:
        mutual = server.mutual_tls(lambda: identity, lambda: partition.federation)
        stack.callback(Listener(config.listen, mutual, for_peers).stop, 0.0)
        lanes = Lanes(config.overload.calls, config.overload.request_bytes)
        stack.callback(lanes.close)
        listener = Listener(
            config.api,
            server.tls(identity),
            for_clients,
            most_connections=config.overload.connections,
            lanes=lanes,
            ailment=partial(_ailment, replica),
        )
        stack.callback(listener.stop, 0.0)
        stack.callback(replica.executor.results.release)
        stack.callback(replica.store.growth.end, Draining("the replica is stopping"))
        lanes.start()
        yield


def _ailment(replica: OpenReplica) -> str:
    if not replica.executor.has_state or replica.engine is None:
        return "it is being rebuilt"
    return replica.coordinator.signer.frozen or replica.executor.problem or replica.engine.problem


def _follow_siblings(replica: OpenReplica) -> None:
    siblings = replica.siblings
    siblings.ask_progress()
    if replica.engine is None:
        replica.start_engine()
    heights = [one.height for one in siblings.answering]
    done_by_all = min(heights) if len(heights) == len(siblings.others) else 0
    replica.pool.spool.trim(replica.executor.height, done_by_all)
    replica.reads.end_idle()


def _ask_to_drop_sums(replica: OpenReplica) -> None:
    with replica.store.reading() as tables:
        if tables.sums.all_kept():
            replica.own.send(DROP_SUMS)
