"""identity.json: what a peer tells the others so that they can list it. All of it is public."""

from __future__ import annotations

from typing import Literal

import msgspec

from fednode.errors import BadFile, FednodeError
from fednode.files import StrPath, read_json
from fednode.tlog.keys import VerifierKey
from fednode.trust.certificate import pem_to_der
from fednode.trust.manifest import Member, PartitionEntry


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
        identity = read_json(path, cls)
        try:
            identity.entry()
        except FednodeError as error:
            raise BadFile(
                f"{path}: {error}",
                remedy="Correct that value, or get the file again from its peer.",
            ) from None
        return identity

    def to_bytes(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"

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
