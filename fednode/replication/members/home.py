"""The owner's folder: the admin key, the first token, and a copy of the replicas' manifest."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from fednode.errors import InvalidInput, ReplicasAway, RetiredKey
from fednode.file_writing import write_file
from fednode.files import StrPath
from fednode.peer.admin.manifest import (
    Signatory,
    Summary,
    check_extends,
    check_stated,
    listed_in,
    sign_as,
    stands_alone,
)
from fednode.peer.directory import (
    ADMIN_KEY,
    FEDERATION,
    IDENTITY,
    is_home_of_replicas,
    read_signing_key,
)
from fednode.replication.addresses import addresses_of
from fednode.rpc.credentials import OWNER_TOKEN, AccessToken, read_credential
from fednode.sdk.peer import Peer, connect
from fednode.trust.drafting import Draft
from fednode.trust.federation import Federation
from fednode.trust.identity import ReplicaIdentity, ReplicatedIdentity, read_identity
from fednode.trust.manifest import Manifest, PartitionEntry
from fednode.v1 import api_pb2 as api

T = TypeVar("T")

_RETRY_SECONDS = 5.0


class Home:
    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        identity = read_identity(self.path / IDENTITY) if is_home_of_replicas(self.path) else None
        if not isinstance(identity, ReplicatedIdentity):
            raise InvalidInput(
                f"{path} is not the home of a replicated partition",
                remedy="Give -C the directory that `fednode replicas init` made.",
            )
        self.identity, self.prefix = identity, identity.prefix

    def federation(self) -> Federation:
        """The replicas' own if they answer, since gossip brings them versions."""
        with suppress(ReplicasAway), connect(self.path, retry_for=0) as replicas:
            self.install(_manifest_of(replicas))
        return Federation.read(self.path / FEDERATION)

    def sign(
        self, path: StrPath, replace_draft: bool = False, abandon_parents: bool = False
    ) -> Summary:
        def vet(draft: Draft) -> None:
            if not (draft.change.heads or draft.change.handovers):
                return
            try:
                self.ask("check this draft", lambda replicas: replicas.vet(draft.to_bytes()))
            except RetiredKey:
                if not abandon_parents:
                    raise

        return self.sign_on(self.federation(), path, replace_draft, vet)

    def sign_on(
        self,
        installed: Federation,
        path: StrPath,
        replace_draft: bool = False,
        vet: Callable[[Draft], None] = lambda _: None,
    ) -> Summary:
        member, keys = self.identity.member().name, [read_signing_key(self.path / ADMIN_KEY)]
        owner = Signatory(self.path, self.prefix, member, installed, keys, self._check_listing)
        return sign_as(owner, path, replace_draft=replace_draft, vet=vet)

    def join(self, path: StrPath) -> int:
        offered, installed = Federation.read(path), Federation.read(self.path / FEDERATION)
        if stands_alone(installed):
            self._check_listing(offered.current)

        def join(replicas: Peer) -> None:
            replicas.join(path)
            self.install(_manifest_of(replicas))

        self.ask("join a manifest", join)
        check_extends(offered, Federation.read(self.path / FEDERATION))
        return offered.version

    def install(self, federation: Federation) -> None:
        entry = listed_in(federation.current, self.prefix)
        token = read_credential(self.path / OWNER_TOKEN, AccessToken)
        if token.replicas != (replicas := addresses_of(entry)):
            token = replace(token, replicas=replicas, manifest_version=federation.version)
            write_file(self.path / OWNER_TOKEN, token.to_bytes(), private=True)
        if entry.replicas != self._joined().replicas:
            self.announce(tuple(map(ReplicaIdentity.of, entry.replicas)))
        write_file(self.path / FEDERATION, federation.to_bytes())

    def announce(self, replicas: tuple[ReplicaIdentity, ...]) -> None:
        """Those that the owner means to have. It signs no version that lists others."""
        self.identity = replace(self.identity, replicas=replicas)
        write_file(self.path / IDENTITY, self.identity.to_bytes())

    def _check_listing(self, manifest: Manifest) -> None:
        """While a replacement is pending, both the joined replicas and the announced are true."""
        entry, own = listed_in(manifest, self.prefix), self.identity.entry()
        check_stated(
            self.prefix,
            {
                "owner": manifest.members[entry.member] == self.identity.member(),
                "hash": entry.algorithm == own.algorithm,
                "replicas": entry.replicas in (own.replicas, self._joined().replicas),
            },
        )

    def _joined(self) -> PartitionEntry:
        return listed_in(Federation.read(self.path / FEDERATION).current, self.prefix)

    def ask(self, what: str, call: Callable[[Peer], T]) -> T:
        try:
            with connect(self.path, retry_for=_RETRY_SECONDS) as replicas:
                return call(replicas)
        except ReplicasAway as away:
            raise ReplicasAway(
                f"only running replicas can {what}: {away}",
                remedy="Run `fednode serve` in each replica's directory, and try again.",
            ) from None


def _manifest_of(replicas: Peer) -> Federation:
    given = replicas.endpoint.call(api.ReadManifestRequest(), api.ReadManifestResponse)
    return Federation.parse(given.file)
