"""`fednode backup`: a whole peer's directory, on SQLite and folders, whatever the peer uses."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from contextlib import closing
from pathlib import Path

from fednode.errors import BadFile, NotFound
from fednode.file_writing import make_folder, sync_directory, write_file
from fednode.files import CONFIG, read_bytes
from fednode.graph.times import format_time
from fednode.partition.fsck.report import FsckReport
from fednode.partition.restore.unconfirmed import UNCONFIRMED, mark_restored
from fednode.peer.admin.fsck import fsck, require_sound
from fednode.peer.config import OTLP_CERTIFICATE, Config
from fednode.peer.copy_detection import MARKS_BACKUPS, ORIGINAL_CONFIG
from fednode.peer.directory import (
    ALL_BUT_PUBLIC,
    FEDERATION,
    GITIGNORE,
    IDENTITY,
    KEYS,
    PeerDirectory,
)
from fednode.peer.storage import (
    check_shelves_reached,
    database_of,
    open_store,
    owner_of,
    snapshot,
)
from fednode.store import schema
from fednode.store.blobs.shelves import Shelves
from fednode.store.sql.copying import copy_tables
from fednode.store.tables.extents import BODIES, PACKS
from fednode.store.transaction import Tables
from fednode.trust.manifest import MAX_CHAIN_BYTES


def back_up(
    directory: PeerDirectory, out: Path, findings: FsckReport, *, keys: bool = True
) -> None:
    """`out` appears only once the copy is durable and has passed fsck."""
    if os.path.lexists(out):
        raise BadFile(f"{out} exists", remedy="Name a new folder. No backup replaces another.")
    make_folder(out.absolute().parent)
    # Not hidden, so that what a kill leaves is seen and deleted.
    scratch = Path(tempfile.mkdtemp(prefix=f"{out.name:.48}.partial-", dir=out.absolute().parent))
    began = format_time(time.time_ns() // 1000)
    try:
        with snapshot(directory) as tables:
            if tables is None:
                raise NotFound(
                    f"{directory.config.prefix} has no store yet",
                    remedy="Run `fednode status` to make it, or check `store` in fednode.toml.",
                )
            check_shelves_reached(directory, tables)
            copy = _copy_files(directory, scratch, keys=keys)
            _copy_store(tables, copy, began)
            # An erasure or a compaction destroys no object for as long as the snapshot lasts.
            objects = tables.extents.objects()
            _copy_objects(objects, owner_of(directory).shelves, owner_of(copy).shelves)
        # The manifest comes last, so that it knows the keys of every head that was copied.
        write_file(scratch / FEDERATION, read_bytes(directory.path / FEDERATION, MAX_CHAIN_BYTES))
        require_sound(fsck(copy, findings), "the backup", "Run `fednode fsck` on the peer.")
        # Opening it finishes any erasure that was under way.
        open_store(copy).close()
        scratch.rename(out)
        sync_directory(out.absolute().parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _copy_files(directory: PeerDirectory, folder: Path, *, keys: bool) -> PeerDirectory:
    live = directory.config
    config = Config(
        prefix=live.prefix, hash=live.hash, listen=live.listen, api=live.api, web=live.web
    )
    write_file(folder / GITIGNORE, ALL_BUT_PUBLIC)
    write_file(folder / CONFIG, config.to_toml().encode(), private=True)
    write_file(folder / IDENTITY, read_bytes(directory.path / IDENTITY))
    if keys:
        write_file(folder / ORIGINAL_CONFIG, read_bytes(directory.path / CONFIG), private=True)
        make_folder(folder / KEYS, 0o700)
        with directory.locked():
            for file in (directory.path / KEYS).iterdir():
                if file.is_file():
                    write_file(folder / KEYS / file.name, read_bytes(file), private=True)
            # Exporters pin it, so a restored peer must not make another.
            if (pinned := directory.path / OTLP_CERTIFICATE).exists():
                write_file(folder / OTLP_CERTIFICATE, read_bytes(pinned))
    return PeerDirectory(folder, config)


def _copy_store(tables: Tables, copy: PeerDirectory, began: str) -> None:
    with closing(database_of(copy).writer()) as session:
        schema.prepare(session, copy.config.prefix, copy.config.hash)
        session.begin()
        copy_tables(tables.session, session)
        meta = schema.Meta(session)
        # A copy of an unconfirmed copy is as old as that one.
        mark_restored(meta, meta.get(UNCONFIRMED) or f"it is a backup from {began}")
        meta.set(MARKS_BACKUPS, "yes")
        # A discarded object was not copied, unless a node still points into it.
        session.run("DELETE FROM discards WHERE object NOT IN (SELECT object FROM extents)")
        for top in (BODIES, PACKS):
            if tables.extents.any_under(top):
                # The marker goes with the objects, so a restored peer knows a wrong place too.
                owner_of(copy).shelves.mark(top, tables.meta.get(schema.STORE_ID))
                meta.set(schema.SHELF + top, "used")
            else:
                session.run("DELETE FROM meta WHERE name = ?", (schema.SHELF + top,))
        session.commit()


def _copy_objects(names: list[str], source: Shelves, target: Shelves) -> None:
    for name in names:
        # One that is missing is for fsck to name.
        target.of(name).put(name, source.of(name).get(name) or b"")
