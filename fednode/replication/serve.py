"""What `fednode serve` runs in a replica's directory."""

from __future__ import annotations

import signal
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import grpc
import trio

from fednode.daemon.process_tuning import tune_process
from fednode.daemon.rounds import repeat
from fednode.daemon.serve import Announce, serving_metrics, unwrapping_errors
from fednode.errors import Draining
from fednode.peer.api.evidence import Auditor
from fednode.peer.directory import PeerDirectory
from fednode.replication.execution.own_packets import DROP_SUMS
from fednode.replication.federating.audit import ReplicaAuditService
from fednode.replication.federating.service import OtherMembersService
from fednode.replication.members.retirement import end_when_retired
from fednode.replication.rebuilding import rebuild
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


def serve(directory: PeerDirectory, announce: Announce, anchor_every: float | None = None) -> None:
    """Runs until SIGTERM or SIGINT. The other replicas anchor what it leaves."""
    directory.unlock()
    tune_process()
    with unwrapping_errors():
        trio.run(_run, directory, announce, anchor_every or directory.config.anchor_every)


async def _run(directory: PeerDirectory, announce: Announce, anchor_every: float) -> None:
    config, is_announced = directory.config, False
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        while True:
            with closing(OpenReplica(directory)) as replica:
                with _listening(replica):
                    replica.executor.start()
                    replica.start_engine()
                    if not is_announced:
                        announce(config.prefix, config.listen, config.api)
                        is_announced = True
                    fetched = await _work(replica, anchor_every, signals)
                if fetched is None:
                    return
                rebuild.install(replica, fetched)


async def _work(
    replica: OpenReplica, anchor_every: float, signals: AsyncIterator[int]
) -> rebuild.Fetched | None:
    """Until a signal, or until it has a snapshot to be rebuilt from."""
    gossip_every, coordinator = replica.directory.config.gossip_every, replica.coordinator
    ask_for_census = partial(coordinator.anchoring.ask_if_due, anchor_every)
    rounds = [("following the replicas", partial(_follow_siblings, replica), _PROGRESS_SECONDS)]
    with_state = (
        ("asking for a census", ask_for_census, min(anchor_every, _PROGRESS_SECONDS)),
        ("anchoring", coordinator.anchoring.follow_census, _CENSUS_SECONDS),
        ("witnessing", coordinator.witness_round, gossip_every),
        ("gossip", coordinator.gossip_round, gossip_every),
        ("comparing heads", coordinator.evidence_round, gossip_every),
        ("dropping kept sums", partial(_ask_to_drop_sums, replica), _SUMS_SECONDS),
    )
    fetched = None

    async def end_at_signal() -> None:
        await anext(signals)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for name, work, period in (*rounds, *(with_state if replica.executor.has_state else ())):
            nursery.start_soon(repeat, work, period, replica, 0, name)
        nursery.start_soon(end_at_signal)
        nursery.start_soon(end_when_retired, replica)
        fetched = await rebuild.fetch_when_needed(replica)
        nursery.cancel_scope.cancel()
    return fetched


@contextmanager
def _listening(replica: OpenReplica) -> Iterator[None]:
    config, coordinator = replica.directory.config, replica.coordinator
    partition, identity = coordinator.partition, TlsIdentity(*replica.tls_identity)

    def pinned(context: grpc.ServicerContext) -> object:
        return server.pinned_peer(context, partition.federation)

    def auditor(context: grpc.ServicerContext) -> Auditor:
        return Auditor(partition.access.grant(server.bearer(context)), context.peer())

    service = ReplicaService(replica)
    audit = ReplicaAuditService(coordinator, _AUDIT_SECONDS, replica.own, replica.executor.results)
    for_peers = [
        Binding(methods.PEER, OtherMembersService(coordinator), pinned),
        Binding(_SERVICES["SiblingService"], SiblingService(replica), pinned),
    ]
    for_clients = [
        Binding(_SERVICES["ReplicaService"], service, lambda c: service.identify(server.bearer(c))),
        Binding(methods.AUDIT, audit, auditor),
    ]
    with ExitStack() as stack:
        metrics = stack.enter_context(serving_metrics(replica))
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
            observe=metrics.count_call if metrics else None,
        )
        if metrics:
            from fednode.replication.monitoring.metrics import ReplicaGauges

            metrics.registry.register(ReplicaGauges(replica))
            metrics.healthy.set_function(lambda: not listener.ailment())
            replica.api.on_commit, service.observe = metrics.count_receipts, metrics.count_call
        stack.callback(listener.stop, 0.0)
        stack.callback(replica.executor.results.release)
        stack.callback(replica.store.growth.end, Draining("the replica is stopping"))
        lanes.start()
        yield


def _ailment(replica: OpenReplica) -> str:
    if replica.wants_snapshot or not replica.executor.has_state or replica.engine is None:
        return "it is being rebuilt"
    own = replica.coordinator.signer.frozen or replica.executor.problem or replica.engine.problem
    needed = replica.coordinator.partition.entry.log_key.needed
    able = 1 + sum(not one.is_rebuilding for one in replica.siblings.answering)
    if not own and able < needed:
        return f"it reaches no quorum, only {able} of the {needed} replicas that must agree"
    return own


def _follow_siblings(replica: OpenReplica) -> None:
    replica.siblings.ask_progress()
    replica.tend()


def _ask_to_drop_sums(replica: OpenReplica) -> None:
    with replica.store.reading() as tables:
        if tables.sums.all_kept():
            replica.own.send(DROP_SUMS)
