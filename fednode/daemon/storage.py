"""From a peer's directory to its store."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager

from fednode.daemon.directory import PeerDirectory
from fednode.daemon.membership import check_join, stands_alone
from fednode.errors import StorageFailure
from fednode.graph.hashing import algorithm_named
from fednode.store import schema
from fednode.store.database import Database
from fednode.store.shelves import Shelves
from fednode.store.store import Store
from fednode.store.tables import Owner, Tables
from fednode.store.urls import database_at
from fednode.trust.federation import Federation

_MANIFEST = "manifest"


def database_of(directory: PeerDirectory) -> Database:
    return database_at(directory.config.store, directory.path, directory.config.takeover_after)


def owner_of(directory: PeerDirectory) -> Owner:
    config = directory.config
    shelves = Shelves(directory.path, config.storage.objects, config.storage.cold)
    return Owner(config.prefix, algorithm_named(config.hash), shelves)


def open_store(directory: PeerDirectory) -> Store:
    config, shelves = directory.config, owner_of(directory).shelves
    threshold = config.storage.object_threshold
    return Store(database_of(directory), config.prefix, config.hash, shelves, threshold)


@contextmanager
def snapshot(directory: PeerDirectory) -> Iterator[Tables | None]:
    """Takes no lock, so the peer may be served. None if it has never been opened."""
    config = directory.config
    with closing(database_of(directory)) as database:
        if not database.exists():
            yield None
            return
        with closing(database.snapshot()) as session:
            tables = Tables(session, owner_of(directory))
            if schema.check_format(tables.meta, config.prefix, config.hash) < schema.FORMAT:
                raise StorageFailure(
                    "the store has an older format", remedy="Run `fednode status` to upgrade it."
                )
            schema.check_in_use(tables.meta)
            yield tables


def shared_manifest(directory: PeerDirectory, store: Store) -> Federation:
    """A standby's own copy lacks what the active peer has joined since."""
    federation = directory.federation()
    with store.reading() as tables:
        kept = (tables.meta.get(_MANIFEST) or "").encode()
    if kept and kept != federation.to_bytes():
        offered = Federation.parse(kept)
        # The first join replaces version 1, so an equal version may still be the later one.
        if offered.version >= federation.version and not stands_alone(offered):
            federation = check_join(directory, kept)
            directory.install(federation)
        else:
            share_manifest(store, federation)
    return federation


def share_manifest(store: Store, federation: Federation) -> None:
    store.write(lambda tables: tables.meta.set(_MANIFEST, federation.to_bytes().decode()))
