"""What a peer can tell, as it opens, of whether its store is the one that it last wrote."""

from __future__ import annotations

from contextlib import closing

from fednode.file_writing import write_file
from fednode.files import read_text
from fednode.partition.restore import unconfirmed
from fednode.peer.directory import PeerDirectory
from fednode.store.schema import STORE_ID, Meta
from fednode.store.sql.urls import database_at
from fednode.store.store import Store
from fednode.store.transaction import Transaction

# The peer's own settings, which would lead a restored copy back to the live store.
ORIGINAL_CONFIG = "fednode.toml.original"
# Set in every store that a release which marks its backups has opened or copied.
MARKS_BACKUPS = "marks backups"

# The store's id, and the numbers that the file system gave to this copy of the directory.
_PLACE = "store.place"
# The first release opened a backup's store once to fill it, and once to scrub it.
_OPENS_OF_A_BACKUP = "2"


def notice_keyless_backup(directory: PeerDirectory) -> None:
    """Before the lock is taken, since what gives one away is that it has never had one.

    The first release's other backups have ORIGINAL_CONFIG, so this one is given it too.
    """
    if any((directory.path / name).exists() for name in ("lock", _PLACE, ORIGINAL_CONFIG)):
        return
    config = directory.config
    with closing(database_at(config.store, directory.path, config.takeover_after)) as database:
        if database.is_shared or not database.exists():
            return
        with closing(database.snapshot()) as session:
            meta = Meta(session)
            if meta.get(MARKS_BACKUPS) or meta.get("opened") != _OPENS_OF_A_BACKUP:
                return
    note = b"# This backup was made with --no-keys, which leaves out the peer's settings.\n"
    write_file(directory.path / ORIGINAL_CONFIG, note, private=True)


def notice_copy(directory: PeerDirectory, store: Store) -> None:
    """Tells the store what only its directory shows."""
    file = directory.path / _PLACE
    before = read_text(file).split() if file.exists() else []
    with store.reading() as tables:
        is_known = bool(tables.meta.get(MARKS_BACKUPS))
        numbers = (path.stat().st_ino for path in (directory.path, directory.path / "store.id"))
        now = [str(tables.meta.get(STORE_ID)), *map(str, numbers)]
    if is_known and before == now:
        return

    def note(transaction: Transaction) -> None:
        meta = transaction.meta
        is_used = bool(transaction.frontier.size or transaction.secrets.tokens())
        if not is_known and is_used and (directory.path / ORIGINAL_CONFIG).exists():
            unconfirmed.mark_restored(meta, f"it has {ORIGINAL_CONFIG}, as a backup by 0.1.0 does")
        elif before and before[0] != now[0] and not is_used:
            unconfirmed.mark_restored(
                meta, "its store was lost, and it began again with an empty one"
            )
        # A standby's directory is a copy, and its store is not.
        if before and before != now and not store.is_shared and _has_witnesses(directory):
            meta.set(unconfirmed.COPIED, "yes")
        meta.set(MARKS_BACKUPS, "yes")

    store.write(note)
    write_file(file, f"{' '.join(now)}\n".encode())


def _has_witnesses(directory: PeerDirectory) -> bool:
    entry = directory.federation().entry(directory.config.prefix)
    return entry is not None and bool(entry.witnesses)
