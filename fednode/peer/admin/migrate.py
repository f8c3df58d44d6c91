"""`fednode migrate`: moving a partition to another store.

Invariant: at most one of the two stores can be opened at any moment, and running the same command
again finishes the move from wherever it stopped.
"""

from __future__ import annotations

import json
import re
import secrets
import tomllib
from contextlib import ExitStack, closing

from fednode.errors import BadFile, InvalidInput, NotFound, StoreBusy
from fednode.file_writing import write_file
from fednode.files import CONFIG, read_text
from fednode.partition.fsck.report import FsckReport
from fednode.peer.admin.fsck import check_snapshot, require_sound
from fednode.peer.copy_detection import notice_keyless_backup
from fednode.peer.directory import PeerDirectory
from fednode.peer.directory_lock import COMMAND, DirectoryLock
from fednode.peer.storage import check_shelves_shared, database_of, owner_of
from fednode.store import schema
from fednode.store.schema import MOVED_OUT, MOVING_IN, Meta
from fednode.store.sql.copying import copy_tables
from fednode.store.sql.database import Database, Session
from fednode.store.sql.sqlite_host import check_local
from fednode.store.sql.urls import database_at
from fednode.store.tables.values import APPENDED, flag_shuffled
from fednode.store.transaction import Tables

# The id of the move that filled a store, which stays after the move has ended.
_MOVED_IN = "moved in"
_STORE_LINE = re.compile(r"""^[ \t]*["']?store["']?[ \t]*=.*$""", re.MULTILINE)


def migrate(directory: PeerDirectory, url: str, findings: FsckReport) -> None:
    config, settings = directory.config, _with_store(directory, url)
    with ExitStack() as held:
        notice_keyless_backup(directory)
        held.callback(DirectoryLock(directory.path, COMMAND).release)
        source = held.enter_context(closing(database_of(directory)))
        target = held.enter_context(
            closing(database_at(url, directory.path, config.takeover_after))
        )
        check_local(target)
        if not source.exists():
            raise NotFound(
                f"there is no store in {source.name}",
                remedy="A peer that was never used needs only a new `store` in fednode.toml.",
            )
        old = held.enter_context(closing(source.writer()))
        schema.prepare(old, config.prefix, config.hash)
        was_used = target.exists()
        try:
            new = held.enter_context(closing(target.writer()))
        except StoreBusy as busy:
            raise InvalidInput(f"{busy}, or it is the store that this peer has already") from None
        schema.prepare(new, config.prefix, config.hash)
        move = Meta(old).get(MOVED_OUT)
        if not move:
            schema.check_in_use(Meta(old))
            if target.is_shared:
                check_shelves_shared(directory, Tables(old, owner_of(directory)))
            move = _copy(directory, source, target, new, was_used=was_used)
        elif Meta(new).get(_MOVED_IN) != move or Meta(new).get(MOVED_OUT):
            raise InvalidInput(
                f"the partition has already moved out of {source.name}, to another store",
                remedy="Run `fednode migrate` again with that store's URL.",
            )
        with closing(target.snapshot()) as session:
            tables = Tables(session, owner_of(directory))
            check_snapshot(directory, target, tables, findings, objects=False)
        require_sound(findings, "the copy", "Run `fednode fsck` on the present store.")
        Meta(old).set(MOVED_OUT, move)
        Meta(new).set(MOVING_IN, "")
        write_file(directory.path / CONFIG, settings.encode(), private=True)


def _copy(
    directory: PeerDirectory, source: Database, target: Database, new: Session, *, was_used: bool
) -> str:
    meta, tables, move = Meta(new), Tables(new, owner_of(directory)), secrets.token_hex(16)
    is_spare = meta.get(MOVED_OUT) or meta.get(MOVING_IN)
    if (tables.nodes.size() and not is_spare) or (
        not source.is_shared and source.name == target.name
    ):
        raise InvalidInput(
            f"{target.name} is already in use", remedy="Name an empty database, or a new file."
        )
    with closing(source.snapshot()) as snapshot:
        new.begin()
        copy_tables(snapshot, new)
        if was_used:
            # Its files may still hold what has been erased since.
            flag_shuffled(new, *APPENDED)
        meta.set(MOVING_IN, move)
        meta.set(_MOVED_IN, move)
        new.commit()
    return move


def _with_store(directory: PeerDirectory, url: str) -> str:
    """The settings as they will be, with their comments."""
    path, line = directory.path / CONFIG, f"store = {json.dumps(url, ensure_ascii=False)}"
    before = read_text(path)
    after, found = _STORE_LINE.subn(lambda _: line, before, count=1)
    after = after if found else f"{line}\n{before}"
    try:
        if tomllib.loads(after) == tomllib.loads(before) | {"store": url}:
            return after
    except tomllib.TOMLDecodeError:
        pass
    raise BadFile(f"cannot change `store` in {path}", remedy="Write that setting on one line.")
