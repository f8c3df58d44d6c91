"""What a manifest says. Each value checks itself; `rules` checks how they fit together."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fednode.errors import BadManifest
from fednode.graph.hashing import algorithm_named
from fednode.graph.names import check_partition
from fednode.graph.refs import Ref
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.keys import (
    COSIGNATURE,
    ED25519,
    ED25519_KEY_BYTES,
    KeyQuorum,
    VerifierKey,
    liars_among,
)
from fednode.trust.addresses import check_dialable

# Every member signs version 1, and a note holds 1,024 signatures.
MAX_MEMBERS = 1024
MAX_PARTITIONS = 2048
MAX_OUTSIDE_WITNESSES = 256
MAX_WITNESSES = 32
# Each is 3f+1. With 32 replicated witnesses, all their lines still fit in a note.
REPLICA_COUNTS = range(4, 32, 3)
MAX_VERSIONS = 10_000
MAX_CERTIFICATE_BYTES = 4096
# One version fits in one gRPC message.
MAX_VERSION_BYTES = 4_000_000
MAX_CHAIN_BYTES = 64 * 2**20

_URL = re.compile(r"https?://[!-~]{1,1000}")
_REPLICA_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,62}")
_PRINTABLE = re.compile(r"[!-~]+")


def log_origin(prefix: str, generation: int) -> str:
    return f"{prefix}/_log/{generation}"


def witness_key_name(prefix: str) -> str:
    return f"{prefix}/_witness"


def check_replica_name(name: str) -> None:
    if not _REPLICA_NAME.fullmatch(name):
        raise BadManifest(
            f"{name!r:.80} is no replica's name",
            remedy="Use 1 to 63 lower-case letters, digits, dots and dashes.",
        )


def quorum_of(witness_count: int, tolerated: int) -> int:
    """Any two quorums share more than `tolerated` witnesses, so they share an honest one."""
    return (witness_count + tolerated) // 2 + 1 if witness_count else 0


@dataclass(frozen=True, slots=True)
class Member:
    """A party with one vote. Its name outlives a rotation of its admin key."""

    admin_key: VerifierKey

    def __post_init__(self) -> None:
        check_partition(self.name)
        if self.admin_key.type != ED25519:
            raise BadManifest(f"the admin key of {self.name} is not an Ed25519 note key")

    @property
    def name(self) -> str:
        return self.admin_key.name


@dataclass(frozen=True, slots=True)
class OutsideWitness:
    """Cosigns anchors, but owns no partition and has no vote."""

    name: str
    key: VerifierKey
    url: str | None = None

    def __post_init__(self) -> None:
        check_partition(self.name)
        if not _PRINTABLE.fullmatch(self.key.name):
            raise BadManifest(f"the key of {self.name} has a name that is not printable ASCII")
        _check_key(self.key, f"the key of {self.name}", self.key.name, unlike=ED25519)
        if self.url is not None and not _URL.fullmatch(self.url):
            raise BadManifest(f"{self.url!r:.100} is not an http or https URL")


@dataclass(frozen=True, slots=True)
class Replica:
    name: str
    peer_address: str
    api_address: str
    engine_address: str
    log_key: VerifierKey
    witness_key: VerifierKey
    # Its consensus engine's Ed25519 key.
    engine_key: bytes
    certificate: bytes = field(repr=False)

    def __post_init__(self) -> None:
        check_replica_name(self.name)
        check_dialable(self.engine_address)
        types = self.log_key.type, self.witness_key.type
        if types != (ED25519, COSIGNATURE) or len(self.engine_key) != ED25519_KEY_BYTES:
            raise BadManifest(f"the keys of {self.name} must all be Ed25519 keys")


@dataclass(frozen=True, slots=True)
class PartitionEntry:
    """A replicated one has no address or certificate of its own, and its keys are quorums."""

    prefix: str
    member: str
    algorithm: str
    peer_address: str
    api_address: str
    generation: int
    log_key: VerifierKey
    witness_key: VerifierKey
    certificate: bytes = field(repr=False)
    witnesses: tuple[str, ...] = ()
    tolerated: int = 0
    replicas: tuple[Replica, ...] = ()
    # The one of them that is calling, or is being called.
    replica: str = field(default="", compare=False)

    @classmethod
    def replicated(
        cls, prefix: str, member: str, algorithm: str, replicas: tuple[Replica, ...]
    ) -> PartitionEntry:
        if len(replicas) not in REPLICA_COUNTS:
            raise BadManifest(
                f"{prefix} has {len(replicas)} replicas",
                remedy=f"Use 4, 7, 10 and so on, up to {REPLICA_COUNTS[-1]}.",
            )
        names = [one.name for one in replicas]
        if names != sorted(set(names)):
            raise BadManifest(f"the replicas of {prefix} must be sorted, and each listed once")
        log_key = KeyQuorum.of(one.log_key for one in replicas)
        witness_key = KeyQuorum.of(one.witness_key for one in replicas)
        return cls(prefix, member, algorithm, "", "", 1, log_key, witness_key, b"", (), 0, replicas)

    def __post_init__(self) -> None:
        prefix, count = check_partition(self.prefix), len(self.witnesses)
        check_partition(self.member)
        algorithm_named(self.algorithm)
        for server in self.servers:
            check_dialable(server.peer_address)
            check_dialable(server.api_address)
            if not 0 < len(server.certificate) <= MAX_CERTIFICATE_BYTES:
                raise BadManifest(f"a certificate has 1 to {MAX_CERTIFICATE_BYTES:,} bytes")
        if self.generation < 1:
            raise BadManifest(f"the generations of {prefix} count from 1")
        _check_key(self.log_key, f"the log key of {prefix}", self.origin, unlike=COSIGNATURE)
        _check_key(
            self.witness_key,
            f"the witness key of {prefix}",
            witness_key_name(prefix),
            unlike=ED25519,
        )
        if count > MAX_WITNESSES:
            raise BadManifest(f"{prefix} has {count} witnesses; the limit is {MAX_WITNESSES}")
        if list(self.witnesses) != sorted(set(self.witnesses)):
            raise BadManifest(f"the witnesses of {prefix} must be sorted, and each listed once")
        if not 0 <= self.tolerated < max(count, 1):
            raise BadManifest(
                f"{prefix} cannot tolerate {self.tolerated} liars among {count} witnesses",
                remedy="Tolerate fewer liars than there are witnesses.",
            )

    @property
    def servers(self) -> tuple[PartitionEntry, ...]:
        """Itself, or each replica as if it were the partition's one peer."""
        return tuple(map(self._as_served_by, self.replicas)) or (self,)

    def _as_served_by(self, one: Replica) -> PartitionEntry:
        return replace(
            self,
            peer_address=one.peer_address,
            api_address=one.api_address,
            log_key=one.log_key,
            witness_key=one.witness_key,
            certificate=one.certificate,
            replicas=(),
            replica=one.name,
        )

    @property
    def name(self) -> str:
        return f"{self.replica} of {self.prefix}" if self.replica else self.prefix

    @property
    def lying_replicas(self) -> int:
        """How many may be down or lying."""
        return liars_among(len(self.replicas) or 1)

    @property
    def origin(self) -> str:
        return log_origin(self.prefix, self.generation)

    @property
    def quorum(self) -> int:
        return quorum_of(len(self.witnesses), self.tolerated)


@dataclass(frozen=True, slots=True)
class Change:
    """One version as it is signed: only what differs from the version before it."""

    version: int
    previous: bytes | None
    members: tuple[Member, ...] = ()
    outside_witnesses: tuple[OutsideWitness, ...] = ()
    partitions: tuple[PartitionEntry, ...] = ()
    removed_members: tuple[str, ...] = ()
    removed_outside_witnesses: tuple[str, ...] = ()
    removed_partitions: tuple[str, ...] = ()
    handovers: tuple[tuple[str, Ref], ...] = ()
    heads: tuple[Checkpoint, ...] = ()


@dataclass(frozen=True, slots=True)
class Manifest:
    """The whole federation at one version."""

    version: int
    members: Mapping[str, Member]
    partitions: Mapping[str, PartitionEntry]
    outside_witnesses: Mapping[str, OutsideWitness]

    def witness_key(self, name: str) -> VerifierKey | None:
        if name in self.partitions:
            return self.partitions[name].witness_key
        return self.outside_witnesses[name].key if name in self.outside_witnesses else None


def _check_key(key: VerifierKey, what: str, name: str, *, unlike: int) -> None:
    """A signed version may hold a key of an unknown type, though `drafting` never adds one."""
    if key.name != name:
        raise BadManifest(f"{what} must be named {name}, not {key.name!r:.100}")
    if key.type == unlike:
        raise BadManifest(f"{what} has type {unlike}, which signs other things")
