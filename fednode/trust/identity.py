"""identity.json: what a peer tells the others so that they can list it. All of it is public."""

from __future__ import annotations

from typing import Literal, TypeVar

import msgspec

from fednode.errors import BadFile, FednodeError
from fednode.files import StrPath, read_json
from fednode.tlog.keys import VerifierKey
from fednode.trust.certificate import der_to_pem, pem_to_der
from fednode.trust.manifest import Member, PartitionEntry, Replica


class ReplicaIdentity(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    peer_address: str
    api_address: str
    engine_address: str
    log_key: str
    witness_key: str
    engine_key: bytes
    certificate: str

    @classmethod
    def of(cls, one: Replica) -> ReplicaIdentity:
        return cls(
            name=one.name,
            peer_address=one.peer_address,
            api_address=one.api_address,
            engine_address=one.engine_address,
            log_key=str(one.log_key),
            witness_key=str(one.witness_key),
            engine_key=one.engine_key,
            certificate=der_to_pem(one.certificate).decode(),
        )

    @classmethod
    def read(cls, path: StrPath) -> ReplicaIdentity:
        return _read(path, cls)

    def to_bytes(self) -> bytes:
        return _written(self)

    def replica(self) -> Replica:
        try:
            return Replica(
                self.name,
                self.peer_address,
                self.api_address,
                self.engine_address,
                VerifierKey.parse(self.log_key),
                VerifierKey.parse(self.witness_key),
                self.engine_key,
                pem_to_der(self.certificate.encode()),
            )
        except FednodeError as error:
            raise error.at(f"replica {self.name!r:.80}") from None


class ReplicatedIdentity(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format: Literal[2]
    prefix: str
    hash: str
    admin_key: str
    replicas: tuple[ReplicaIdentity, ...]

    def to_bytes(self) -> bytes:
        return _written(self)

    def member(self) -> Member:
        return Member(VerifierKey.parse(self.admin_key))

    def entry(self) -> PartitionEntry:
        replicas = sorted((one.replica() for one in self.replicas), key=lambda one: one.name)
        return PartitionEntry.replicated(self.prefix, self.member().name, self.hash, (*replicas,))


class Identity(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format: Literal[1]
    prefix: str
    hash: str
    peer_address: str
    api_address: str
    generation: int
    admin_key: str
    log_key: str
    witness_key: str
    certificate: str

    @classmethod
    def read(cls, path: StrPath) -> Identity:
        return _read(path, cls)

    def to_bytes(self) -> bytes:
        return _written(self)

    def member(self) -> Member:
        return Member(VerifierKey.parse(self.admin_key))

    def entry(self) -> PartitionEntry:
        """With no witnesses: the manifest's drafter chooses them."""
        return PartitionEntry(
            prefix=self.prefix,
            member=self.member().name,
            algorithm=self.hash,
            peer_address=self.peer_address,
            api_address=self.api_address,
            generation=self.generation,
            log_key=VerifierKey.parse(self.log_key),
            witness_key=VerifierKey.parse(self.witness_key),
            certificate=pem_to_der(self.certificate.encode()),
        )


AnyIdentity = Identity | ReplicatedIdentity
_Shape = TypeVar("_Shape", Identity, ReplicatedIdentity, ReplicaIdentity)


def read_identity(path: StrPath) -> AnyIdentity:
    is_replicated = "replicas" in read_json(path, dict[str, object])
    return _read(path, ReplicatedIdentity) if is_replicated else _read(path, Identity)


def _read(path: StrPath, shape: type[_Shape]) -> _Shape:
    identity = read_json(path, shape)
    try:
        identity.replica() if isinstance(identity, ReplicaIdentity) else identity.entry()
    except FednodeError as error:
        raise BadFile(
            f"{path}: {error}", remedy="Correct that value, or get the file again from its peer."
        ) from None
    return identity


def _written(identity: msgspec.Struct) -> bytes:
    return msgspec.json.format(msgspec.json.encode(identity)) + b"\n"
