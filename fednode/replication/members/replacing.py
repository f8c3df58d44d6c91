"""Making a new replica, and drafting the version in which it takes another's place."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from pathlib import Path

from fednode.errors import InvalidInput, NotFound
from fednode.file_writing import write_file
from fednode.files import StrPath
from fednode.peer.admin.manifest import Summary, create_manifest
from fednode.peer.directory import ADMIN_KEY, FEDERATION, IDENTITY
from fednode.replication.layout import addresses_on, new_replica
from fednode.replication.members.home import Home
from fednode.sdk.peer import Peer
from fednode.trust.federation import Federation
from fednode.trust.identity import ReplicaIdentity
from fednode.trust.manifest import check_replica_name, log_origin

REPLICA_IDENTITY = "replica.json"


def prepare_replica(path: StrPath, manifest: StrPath, prefix: str, host: str) -> ReplicaIdentity:
    """It has no store. Once it is listed and served, it gets one from the others."""
    folder, federation = Path(path).absolute(), Federation.read(manifest)
    entry = federation.entry(prefix)
    if entry is None or not entry.replicas:
        raise NotFound(
            f"{manifest} lists no replicated partition {prefix!r:.200}",
            remedy="Give the prefix as the manifest spells it.",
        )
    check_replica_name(folder.name)
    terms = federation.history.terms[log_origin(prefix, 1)]
    if any(one.name == folder.name for term in terms for one in term.entry.replicas):
        raise InvalidInput(
            f"{prefix} has had a replica named {folder.name}",
            remedy="Give the directory, and so the replica, a new name.",
        )
    directory, identity = new_replica(folder, prefix, entry.algorithm, host, *addresses_on([host]))
    (folder / ADMIN_KEY).unlink()
    directory.install(federation)
    write_file(folder / REPLICA_IDENTITY, identity.to_bytes())
    return identity


def draft_replacement(
    home: Home,
    old: str,
    identity: StrPath,
    out: StrPath,
    heads: Iterable[StrPath] = (),
    unanchored: Collection[str] = (),
) -> Summary:
    new = ReplicaIdentity.read(identity)
    present = home.federation().current.partitions[home.prefix].replicas
    staying = [ReplicaIdentity.of(one) for one in present if one.name != old]
    if len(staying) == len(present):
        raise NotFound(
            f"{home.prefix} has no replica {old!r:.80}",
            remedy=f"Name one of {', '.join(one.name for one in present)}.",
        )
    if any(one.name == new.name for one in present):
        raise InvalidInput(
            f"{new.name} is a replica of {home.prefix} already",
            remedy="Make another with `fednode replicas new`.",
        )

    def find_anchors(prefixes: list[str]) -> list[bytes]:
        def find(replicas: Peer) -> list[bytes]:
            # The old keys count only up to it, so it must cover every bundle given so far.
            own = replicas.anchor().note
            return [own, *replicas.find_anchors(prefixes)]

        return home.ask("give the anchors that the version records", find)

    announced = home.identity.replicas
    home.announce((*staying, new))
    try:
        return create_manifest(
            out,
            [home.path / IDENTITY],
            previous=home.path / FEDERATION,
            heads=heads,
            unanchored=unanchored,
            find_anchors=find_anchors,
        )
    except BaseException:
        home.announce(announced)
        raise
