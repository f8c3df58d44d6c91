"""One open replica: its store, its place in the order, and its part in the federation."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from random import Random

from fednode.errors import BadFile, BadManifest
from fednode.federation.environment import World
from fednode.federation.transport import GrpcTransport
from fednode.files import CONFIG, ENGINE_KEY, read_json
from fednode.graph.hashing import algorithm_named
from fednode.partition.partition import Partition
from fednode.peer.directory import LOG_KEY, WITNESS_KEY, PeerDirectory, read_signing_key
from fednode.peer.directory_lock import SERVING, DirectoryLock
from fednode.peer.https.web_access import WebAccess
from fednode.peer.parallel_calls import ThreadedFanOut
from fednode.peer.storage import database_of, stored_manifest
from fednode.replication.execution import manifests
from fednode.replication.execution.api import ReplicaApi
from fednode.replication.execution.blocks import BlockResult, Blocks
from fednode.replication.execution.executor import Executor
from fednode.replication.execution.expiries import AgreedExpiries
from fednode.replication.execution.own_packets import DROP_SUMS, handlers_for
from fednode.replication.execution.reads import Reads
from fednode.replication.execution.store import HEIGHT, ReplicaStore
from fednode.replication.federating.coordinator import ReplicaCoordinator
from fednode.replication.ordering import engine_files
from fednode.replication.ordering.chain import Chain, ChainState
from fednode.replication.ordering.engine import Engine, EnginePlan, find_program
from fednode.replication.ordering.pool import PacketPool
from fednode.replication.ordering.rosters import Roster, rosters_of
from fednode.replication.ordering.spool import Spool
from fednode.replication.own_requests import OwnRequests
from fednode.replication.rebuilding.snapshots import SNAPSHOT, Snapshots
from fednode.replication.siblings import Siblings
from fednode.store.sql.sqlite_host import check_local
from fednode.tlog.signing import SigningKey
from fednode.trust.federation import Federation
from fednode.trust.manifest import PartitionEntry, Replica
from fednode.v1 import replica_pb2 as wire

PACKETS = "packets"


def open_store(directory: PeerDirectory) -> ReplicaStore:
    check_local(database := database_of(directory))
    return ReplicaStore(database, directory.config.prefix, directory.config.hash, directory.path)


class OpenReplica:
    def __init__(self, directory: PeerDirectory) -> None:
        self.directory = directory
        config = directory.config
        _check_settings(directory)
        self.name, self._home = config.replica.name, directory.path / engine_files.ENGINE
        self._program = find_program(config.replica.program, directory.path)
        self.software = f"fednode {version('fednode')}"
        self.tls_identity = directory.tls_key_pem(), directory.tls_certificate_pem()
        keys = _OwnKeys(directory)
        self._engine_key = read_signing_key(directory.path / ENGINE_KEY)
        self.engine: Engine | None = None
        self.wants_snapshot = False
        self._tending, self._is_stopped = threading.Lock(), False
        with ExitStack() as stack:
            stack.callback(DirectoryLock(directory.path, SERVING).release)
            self.store = store = open_store(directory)
            stack.callback(store.close)
            with store.reading() as tables:
                height = tables.meta.get(HEIGHT)
            federation = _manifest_in_force(directory, store) if height else directory.federation()
            algorithm = algorithm_named(config.hash)
            partition = Partition(
                config.prefix, algorithm, store, federation, store.clock, self._random
            )
            partition.expiries = AgreedExpiries(store, partition.expiries.policy_in)
            if keys.log.verifier not in partition.entry.log_key.members:
                raise BadManifest(
                    f"version {federation.version} of the manifest does not list {self.name}",
                    remedy="A new replica needs `fednode federation join`. A retired one is over.",
                )
            fan_out, transport = ThreadedFanOut(), GrpcTransport(lambda: self.tls_identity)
            stack.callback(fan_out.close)
            stack.callback(transport.close)
            world = World(transport, fan_out, keys, store.clock, Random(), config.parent_deadline)
            self.siblings = siblings = Siblings(self.name, partition, world)
            self.pool = pool = PacketPool(Spool(directory.path / PACKETS))
            self.own = OwnRequests(config.prefix, keys.log, pool, siblings, self._wait_until)
            self.coordinator = ReplicaCoordinator(partition, world, store, self.own)
            install = partial(manifests.join, partition)
            self.api = ReplicaApi(self.coordinator, install, config.claim_within, WebAccess)
            self.reads = Reads(store)
            state_file = self._home / engine_files.CHAIN_STATE
            given = read_json(state_file, ChainState).height if state_file.exists() else 0
            if height and given > int(height) + 1:
                # A store from an older copy needs blocks that the engine would not give again.
                state_file.unlink()
            self.chain = Chain(state_file, pool, self._rosters, siblings.fetch)
            self.chain.is_frozen = lambda: bool(self.coordinator.signer.frozen)
            self.snapshots = Snapshots(self.name, store)
            handlers = {**handlers_for(self.coordinator), SNAPSHOT: self.snapshots.note}
            self.blocks = Blocks(store, self.api, handlers)
            self.executor = Executor(self.blocks, self.chain, pool, siblings.fetch)
            self.executor.listeners += [self._follow_manifest, self.snapshots.open_due]
            stack.callback(self.stop)
            self._resources = stack.pop_all()

    def start_engine(self) -> bool:
        """False while it cannot tell at which heights it voted before its disk was lost."""
        if not (self._home / engine_files.LAST_VOTE).exists():
            entry = self.coordinator.partition.entry
            said = sorted(one.decided for one in self.siblings.answering)
            if len(said) < entry.log_key.needed - 1:
                return False
            # A liar cannot keep it out for long, and an honest one may be a block ahead.
            decided = min(said[-1], said[-1 - entry.lying_replicas] + 1)
            engine_files.forbid_votes_through(self._home, max(decided, self.executor.height) + 1)
            # Any packet will do. An idle partition would stay at a height where this one is mute.
            self.own.send(DROP_SUMS)
        listen, first = self.directory.config.replica.engine, self._rosters()[0]
        plan = EnginePlan(
            self._program, self._home, listen, self._engine_key, first, self._other_replicas
        )
        self.engine = Engine(plan, self.chain)
        self.pool.on_waiting = self.engine.wake
        return True

    def progress(self) -> wire.ProgressResponse:
        log = self.store.durable
        return wire.ProgressResponse(
            height=self.executor.height,
            size=log.size,
            root=log.root(),
            decided=self.chain.state.height,
            is_rebuilding=self.wants_snapshot or not self.executor.has_state,
            software=self.software,
        )

    def root_at(self, size: int) -> bytes:
        """Empty if its log is shorter."""
        return b"" if size > self.store.size else self.coordinator.signer.root_at(size)

    def tend(self) -> None:
        """By what the others last said. Once it has stopped, its files may be its successor's."""
        with self._tending:
            if self._is_stopped:
                return
            if self.engine is None:
                self.start_engine()
            heights = [one.height for one in self.siblings.answering]
            done_by_all = min(heights) if len(heights) == len(self.siblings.others) else 0
            self.pool.spool.trim(self.executor.height, done_by_all)
            self.reads.end_idle()
            self.snapshots.end_overdue()

    def stop(self) -> None:
        """It takes no more blocks, and its store stays open."""
        with self._tending:
            was_stopped, self._is_stopped = self._is_stopped, True
        if self.engine is not None and not was_stopped:
            self.engine.close()
        self.executor.close()

    def close(self) -> None:
        self._resources.close()

    def _other_replicas(self) -> list[Replica]:
        return [one for one in self.coordinator.partition.entry.replicas if one.name != self.name]

    def _rosters(self) -> list[Roster]:
        partition = self.coordinator.partition
        return rosters_of(partition.federation, partition.prefix)

    def _follow_manifest(self, result: BlockResult) -> None:
        if result.federation is not self.coordinator.partition.federation:
            self.directory.install(result.federation)
            self.coordinator.join(result.federation)

    def _random(self, size: int) -> bytes:
        block = self.store.setting.block
        return os.urandom(size) if block is None else block.random(size)

    def _wait_until(self, holds: Callable[[], bool], seconds: float) -> bool:
        return holds() or self.executor.wait_until(holds, seconds)


class _OwnKeys:
    """The manifest lists each replica's, and no rotation changes them."""

    def __init__(self, directory: PeerDirectory) -> None:
        self.log = read_signing_key(directory.path / LOG_KEY)
        self._witness = read_signing_key(directory.path / WITNESS_KEY)

    def log_signer(self, entry: PartitionEntry) -> SigningKey:
        return self.log

    def witness_signer(self, entry: PartitionEntry) -> SigningKey:
        return self._witness


def _manifest_in_force(directory: PeerDirectory, store: ReplicaStore) -> Federation:
    """The store's. The directory's copy is behind it after a rebuild, or after a crash."""
    copy = directory.federation()
    stored = stored_manifest(store) or copy
    if stored.version >= copy.version and stored.to_bytes() != copy.to_bytes():
        directory.install(stored)
    return stored


def _check_settings(directory: PeerDirectory) -> None:
    config = directory.config
    for setting, is_given, why in (
        ("store", config.store, "each keeps its own, in SQLite"),
        ("[storage]", config.storage.objects or config.storage.cold, "each keeps every field"),
        ("evaluator", config.evaluator, "each judges for itself"),
        ("[web]", config.web.listen or config.oidc.issuer, "that is a gateway's work"),
        ("[otlp]", config.otlp.listen, "no replica may commit"),
        ("[webhooks]", config.webhooks != type(config.webhooks)(), "no one replica is believed"),
        ("[publish]", config.publish.to, "it publishes no tiles"),
        ("[timestamps]", config.timestamps.authority, "it has no anchor timestamped"),
        ("[witness]", config.witness.listen, "no one replica's cosignature counts"),
    ):
        if is_given:
            raise BadFile(
                f"{directory.path / CONFIG}: a replica takes no {setting}, since {why}",
                remedy="Remove that setting.",
            )
