"""The fork proofs that this peer holds. One convicts a log for good."""

from __future__ import annotations

import logging
import threading

from fednode.errors import RetiredKey
from fednode.federation.rumours import Rumours
from fednode.partition.partition import Partition
from fednode.proof.forks import Fork, check_fork
from fednode.v1 import bundle_pb2 as bundle
from fednode.v1 import peer_pb2 as rpc

_log = logging.getLogger(__name__)


class Forks:
    def __init__(self, partition: Partition, rumours: Rumours) -> None:
        self._partition = partition
        self._rumours = rumours
        self._lock = threading.Lock()
        self._proofs: dict[str, bytes] = {}
        with partition.store.reading() as tables:
            for origin, proof in tables.heads.forks().items():
                self._publish(origin, proof)

    def of(self, origin: str) -> bytes:
        return self._proofs.get(origin, b"")

    def add(self, proof: bundle.Fork) -> Fork:
        """Raises unless it holds. Of several for one log, every peer keeps the same one."""
        federation = self._partition.federation
        fork = check_fork(proof, federation)
        origin = fork.larger.origin
        # The thief of a replaced key can make such a proof at will, so it must stop no log.
        if fork.key != federation.log_keys(origin)[-1] and not fork.is_vouched:
            raise RetiredKey(f"the key that forked {origin} has been replaced")
        kept = fork.proof.SerializeToString()
        with self._lock:
            held = self.of(origin)
            if not held or kept < held:
                self._partition.store.write(lambda tables: tables.heads.put_fork(origin, kept))
                self._publish(origin, kept)
        if not held:
            _log.error("%s", fork)
        return fork

    def _publish(self, origin: str, proof: bytes) -> None:
        self._proofs[origin] = proof
        self._rumours.put(f"fork {origin}", rpc.Rumour(fork=bundle.Fork.FromString(proof)))
