"""Opening a peer's directory: its lock, its store and its place in the federation."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from random import Random

from fednode.admission.engines.languages import Compile, compile_predicate
from fednode.errors import BadFile, FednodeError, NotWithReplicas
from fednode.federation.coordinator import Coordinator
from fednode.federation.environment import World
from fednode.federation.transport import GrpcTransport
from fednode.file_writing import check_can_lock
from fednode.files import CONFIG, StrPath
from fednode.graph.hashing import algorithm_named
from fednode.partition.partition import Partition
from fednode.peer.admin.manifest import check_join
from fednode.peer.admin.manifest_notice import cut_off, give_notice
from fednode.peer.admin.rotation import settle
from fednode.peer.api.service import ApiService
from fednode.peer.copy_detection import notice_copy, notice_keyless_backup
from fednode.peer.directory import PeerDirectory
from fednode.peer.directory_lock import COMMAND, DirectoryLock
from fednode.peer.https.web_access import WebAccess, web_access
from fednode.peer.parallel_calls import ThreadedFanOut
from fednode.peer.storage import database_of, open_store, share_manifest, shared_manifest
from fednode.processes import STORE, Origin, in_children, never_free
from fednode.store.sql.sqlite_host import check_local
from fednode.tlog.signing import SigningKey
from fednode.trust.manifest import PartitionEntry

_log = logging.getLogger(__name__)


class OpenPeer:
    def __init__(self, path: StrPath, purpose: str) -> None:
        check_can_lock()
        self.directory = directory = PeerDirectory.load(path)
        config = directory.config
        if config.replica.name:
            raise NotWithReplicas(
                f"{path} is one replica of {config.prefix}, which cannot act alone",
                remedy="Use a token file, with `fednode.connect` or --token.",
            )
        if purpose != COMMAND:
            # Before the store, for which a standby may wait for months.
            directory.unlock()
        self._joining = threading.Lock()
        # Is called once a manifest is in force, to make the listeners follow it.
        self.on_join: Callable[[], None] = lambda: None
        self._tls_identity = lru_cache(maxsize=1)(directory.tls_identity)
        self._web_access = lru_cache(maxsize=1)(partial(web_access, directory))
        check_local(database_of(directory))
        notice_keyless_backup(directory)
        self.origin = Origin()
        # Freeing SQLite's connection closes it, which can delete the parent's write-ahead log.
        in_children(self, never_free)
        with ExitStack() as stack:
            stack.callback(DirectoryLock(directory.path, purpose).release)
            store = open_store(directory)
            stack.callback(store.close)
            notice_copy(directory, store)
            federation = shared_manifest(directory, store)
            self.directory = settle(directory, federation)
            fan_out = ThreadedFanOut()
            stack.callback(fan_out.close)
            self._transport = transport = GrpcTransport(self.tls_identity)
            stack.callback(transport.close)
            algorithm = algorithm_named(config.hash)
            compile, check = _compilers(directory, stack)
            partition = Partition(
                config.prefix, algorithm, store, federation, _now, os.urandom, compile, check
            )
            try:
                partition.destroy_spent_sums(waits=False)
            except FednodeError as error:
                _log.warning("a sum that an erasure kept is not destroyed yet: %s", error)
            world = World(
                transport, fan_out, _Keys(directory), _now, Random(), config.parent_deadline
            )
            self.coordinator = Coordinator(partition, world, self.join)
            if store.is_shared:
                self.coordinator.sinks["store"] = "; ".join(weaknesses := store.weaknesses())
                for weakness in weaknesses:
                    _log.warning("in the store, %s", weakness)
            self._resources = stack.pop_all()

    def api(self, *, embedded: bool) -> ApiService:
        claim_within = self.directory.config.claim_within
        return ApiService(self.coordinator, self.join, claim_within, self.web_access, embedded)

    @property
    def advertised_api(self) -> str:
        return self.coordinator.partition.entry.api_address

    def web_access(self) -> WebAccess:
        return self._web_access(self.advertised_api)

    def tls_identity(self) -> tuple[bytes, bytes]:
        return self._tls_identity(self.coordinator.partition.entry.certificate)

    def join(self, manifest: bytes) -> None:
        partition, identity = self.coordinator.partition, None
        with self._joining:
            before, certificate = partition.federation, partition.entry.certificate
            federation = check_join(self.directory, manifest)
            if unaware := cut_off(partition.prefix, before, federation):
                # A key that is lost must not stand in the way of its own replacement.
                with suppress(BadFile):
                    identity = self.tls_identity()
            share_manifest(partition.store, federation)
            self.directory.install(federation)
            self.coordinator.join(federation)
            if partition.entry.certificate != certificate:
                self._transport.redial()
            self.directory = settle(self.directory, federation)
        self.on_join()
        if identity is not None:
            notes = federation.notes_after(before.version)
            give_notice(unaware, notes, identity, self.coordinator.world)

    def close(self) -> None:
        if self.origin.is_here:
            with STORE:
                self._resources.close()


class _Keys:
    """Reads each key file once."""

    def __init__(self, directory: PeerDirectory) -> None:
        self._log_signer = lru_cache(maxsize=4)(directory.log_signer)
        self._witness_signer = lru_cache(maxsize=4)(directory.witness_signer)

    def log_signer(self, entry: PartitionEntry) -> SigningKey:
        return self._log_signer(entry)

    def witness_signer(self, entry: PartitionEntry) -> SigningKey:
        return self._witness_signer(entry)


def _compilers(directory: PeerDirectory, stack: ExitStack) -> tuple[Compile, Compile]:
    """One to judge steps with, and one to check a new policy with."""
    config = directory.config
    if not config.evaluator:
        return compile_predicate, compile_predicate
    from fednode.peer.evaluator.client import RemoteEvaluator

    try:
        remote = RemoteEvaluator(directory.path / config.evaluator, config.evaluator_deadline)
    except BadFile as error:
        raise error.at(f"{directory.path / CONFIG}: evaluator") from None
    stack.callback(remote.close)
    return remote.compile, remote.check


def _now() -> int:
    return time.time_ns() // 1000
