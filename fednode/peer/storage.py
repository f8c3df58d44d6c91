"""From a peer's directory to its store."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager

from fednode.errors import InvalidInput, StorageFailure
from fednode.file_writing import write_file
from fednode.files import read_text
from fednode.graph.hashing import algorithm_named
from fednode.peer.admin.manifest import check_join, stands_alone
from fednode.peer.copy_detection import notice_keyless_backup
from fednode.peer.directory import PeerDirectory
from fednode.peer.directory_lock import COMMAND, DirectoryLock
from fednode.store import schema
from fednode.store.blobs.shelves import Shelves
from fednode.store.sql.database import Database
from fednode.store.sql.urls import database_at
from fednode.store.store import Store
from fednode.store.tables.extents import BODIES, PACKS
from fednode.store.transaction import Owner, Tables
from fednode.trust.federation import Federation

_MANIFEST = "manifest"
_STORE_ID_FILE = "store.id"


def database_of(directory: PeerDirectory) -> Database:
    return database_at(directory.config.store, directory.path, directory.config.takeover_after)


def owner_of(directory: PeerDirectory) -> Owner:
    config = directory.config
    shelves = Shelves(directory.path, config.storage.objects, config.storage.cold)
    return Owner(config.prefix, algorithm_named(config.hash), shelves)


def open_store(directory: PeerDirectory) -> Store:
    config, shelves = directory.config, owner_of(directory).shelves
    database, mark = database_of(directory), directory.path / _STORE_ID_FILE
    # A second log under the same keys would be a fork.
    other = StorageFailure(
        f"{database.name} is not the store that this peer has been using",
        remedy=f"Check `store` and FEDNODE_STORE. If that store is lost for good, delete {mark} "
        "and run `fednode recover`.",
    )
    if mark.exists() and not database.exists():
        raise other
    store = Store(database, config.prefix, config.hash, shelves, config.storage.object_threshold)
    try:
        with store.reading() as tables:
            id = tables.meta.get(schema.STORE_ID)
        if not mark.exists():
            write_file(mark, f"{id}\n".encode())
        elif read_text(mark).strip() != id:
            raise other
    except BaseException:
        store.close()
        raise
    return store


def check_shelves_shared(directory: PeerDirectory, tables: Tables) -> None:
    """Each peer of a shared store would otherwise have, and erase, only its own copy."""
    shelves, storage = owner_of(directory).shelves, directory.config.storage
    for top, key in ((BODIES, "objects"), (PACKS, "cold")):
        if shelves.is_local(top) and (getattr(storage, key) or tables.extents.any_under(top)):
            raise InvalidInput(
                f"storage.{key} is relative to this peer's directory, so a standby cannot reach it",
                remedy=f"Move the folder to S3 or a shared mount, and name it in full as `{key}`.",
            )


def check_shelves_reached(directory: PeerDirectory, tables: Tables) -> None:
    """So that a wrong bucket or an empty mount point is not taken for the loss of every object."""
    shelves = owner_of(directory).shelves
    for top in (BODIES, PACKS):
        if tables.extents.any_under(top):
            shelves.check_reached(top, tables.meta)


@contextmanager
def snapshot(directory: PeerDirectory) -> Iterator[Tables | None]:
    """Takes no lock, but to upgrade an older format. None if the store has never been opened.

    Its objects stay until it ends. An erasure or a compaction waits for that, and no commit does.
    """
    config = directory.config
    with closing(database_of(directory)) as database:
        if not database.exists():
            yield None
            return
        with closing(database.snapshot()) as session:
            version = schema.check_format(schema.Meta(session), config.prefix, config.hash)
        if version < schema.FORMAT:
            notice_keyless_backup(directory)
            lock = DirectoryLock(directory.path, COMMAND)
            try:
                open_store(directory).close()
            finally:
                lock.release()
        with closing(database.snapshot()) as session:
            tables = Tables(session, owner_of(directory))
            schema.check_in_use(tables.meta)
            yield tables


def shared_manifest(directory: PeerDirectory, store: Store) -> Federation:
    """A standby's own copy lacks what the active peer has joined since."""
    federation = directory.federation()
    offered = stored_manifest(store)
    if offered is not None and offered.to_bytes() != federation.to_bytes():
        # The first join replaces version 1, so an equal version may still be the later one.
        if offered.version >= federation.version and not stands_alone(offered):
            federation = check_join(directory, offered.to_bytes())
            directory.install(federation)
        else:
            share_manifest(store, federation)
    return federation


def stored_manifest(store: Store) -> Federation | None:
    with store.reading() as tables:
        kept = tables.meta.get(_MANIFEST)
    return Federation.parse(kept.encode()) if kept else None


def share_manifest(store: Store, federation: Federation) -> None:
    store.write(lambda tables: tables.meta.set(_MANIFEST, federation.to_bytes().decode()))
