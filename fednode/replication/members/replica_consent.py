"""Signing and joining in a replica's directory. It has no token, so both only read its store."""

from __future__ import annotations

from fednode.errors import BadManifest, NotWithReplicas, RetiredKey
from fednode.federation.recovery import vet_by_store
from fednode.files import StrPath
from fednode.peer.admin.manifest import (
    Signatory,
    Summary,
    check_extends,
    check_stated,
    listed_in,
    sign_as,
)
from fednode.peer.directory import LOG_KEY, PeerDirectory, read_signing_key
from fednode.peer.storage import snapshot
from fednode.replication.execution.store import HEIGHT
from fednode.trust.certificate import pem_to_der
from fednode.trust.drafting import Draft
from fednode.trust.federation import Federation
from fednode.trust.manifest import Manifest


def sign_as_replica(
    directory: PeerDirectory, path: StrPath, replace_draft: bool, abandon_parents: bool
) -> Summary:
    prefix, name = directory.config.prefix, directory.config.replica.name
    installed, key = directory.federation(), read_signing_key(directory.path / LOG_KEY)
    own = listed_in(installed.current, prefix)

    def check_listing(manifest: Manifest) -> None:
        check_stated(prefix, {"owner": listed_in(manifest, prefix).member == own.member})
        _is_listed(directory, manifest)

    def vet(draft: Draft) -> None:
        with snapshot(directory) as tables:
            if tables is None or tables.meta.get(HEIGHT) is None:
                raise BadManifest(
                    f"{name} has no log yet to check the draft against",
                    remedy="Serve it until it is rebuilt, or have other replicas sign.",
                )
            try:
                vet_by_store(tables, own, draft)
            except RetiredKey:
                if not abandon_parents:
                    raise

    replica = Signatory(directory.path, prefix, own.member, installed, [key], check_listing, name)
    return sign_as(replica, path, replace_draft=replace_draft, vet=vet)


def join_as_replica(directory: PeerDirectory, path: StrPath) -> int:
    """For one with no store yet, which must know whom to ask for it."""
    offered, installed = Federation.read(path), directory.federation()
    name = directory.config.replica.name
    is_news = offered.history.digest != installed.history.digest
    with snapshot(directory) as tables:
        if is_news and tables is not None and tables.meta.get(HEIGHT) is not None:
            raise NotWithReplicas(
                f"{name} joins a manifest only together with the other replicas",
                remedy="Run `fednode federation join` in the owner's directory.",
            )
    if not _is_listed(directory, offered.current):
        raise BadManifest(
            f"version {offered.version} does not list {name}",
            remedy="Join the version that `fednode replicas replace` drafted, once it is signed.",
        )
    if is_news:
        check_extends(offered, installed)
        directory.install(offered)
    return offered.version


def _is_listed(directory: PeerDirectory, manifest: Manifest) -> bool:
    """Raises if it is, but not as it knows itself."""
    name, own = directory.config.replica.name, directory.identity()
    for one in listed_in(manifest, own.prefix).replicas:
        if one.name == name:
            addresses = one.peer_address, one.api_address
            check_stated(
                name,
                {
                    "log key": str(one.log_key) == own.log_key,
                    "witness key": str(one.witness_key) == own.witness_key,
                    "certificate": one.certificate == pem_to_der(own.certificate.encode()),
                    "addresses": addresses == (own.peer_address, own.api_address),
                },
            )
            return True
    return False
