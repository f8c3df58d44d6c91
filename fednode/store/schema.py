"""The tables, and the version of their format."""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable

from fednode.errors import NewerFormat, StorageFailure
from fednode.store.sql.database import Session
from fednode.store.tables.secret_steps import NOTED_FROM
from fednode.store.upgrade import file_stored_replies, index_history

FORMAT = 2

_META = "CREATE TABLE IF NOT EXISTS meta (name TEXT PRIMARY KEY, value TEXT NOT NULL)"
# A new store starts as these, of format 1, and is migrated like any other.
_TABLES = """
CREATE TABLE lineages (number INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE);

CREATE TABLE nodes (
    position INTEGER PRIMARY KEY, short_id INTEGER NOT NULL,
    lineage INTEGER NOT NULL, seq INTEGER NOT NULL, kind TEXT NOT NULL, zone TEXT NOT NULL,
    time INTEGER NOT NULL, key TEXT, key_check INTEGER, subject INTEGER, header BLOB NOT NULL
);
CREATE INDEX nodes_by_id ON nodes (short_id);
CREATE UNIQUE INDEX nodes_by_seq ON nodes (lineage, seq);
CREATE INDEX nodes_by_key ON nodes (lineage, substr(key, 1, 500)) WHERE key IS NOT NULL;
CREATE INDEX nodes_by_subject ON nodes (subject) WHERE subject IS NOT NULL;
CREATE TABLE facets (
    facet TEXT NOT NULL, block INTEGER NOT NULL, PRIMARY KEY (facet, block)
) WITHOUT ROWID;

CREATE TABLE bodies (position INTEGER PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE extents (
    position INTEGER PRIMARY KEY, object TEXT NOT NULL, start INTEGER NOT NULL,
    length INTEGER NOT NULL
);
CREATE INDEX extents_by_object ON extents (object);
CREATE TABLE discards (
    object TEXT NOT NULL, start INTEGER NOT NULL, length INTEGER NOT NULL,
    PRIMARY KEY (object, start, length)
) WITHOUT ROWID;

CREATE TABLE edges (
    parent INTEGER NOT NULL, child INTEGER NOT NULL, PRIMARY KEY (parent, child)
) WITHOUT ROWID;
CREATE TABLE tree (place INTEGER PRIMARY KEY, hash BLOB NOT NULL);
CREATE TABLE marks (
    role TEXT NOT NULL, name TEXT NOT NULL, position INTEGER NOT NULL, PRIMARY KEY (role, name)
) WITHOUT ROWID;

CREATE TABLE census_records (digest BLOB PRIMARY KEY, record BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE census_runs (lineage INTEGER PRIMARY KEY, frontier BLOB NOT NULL);
CREATE TABLE anchors (
    origin TEXT NOT NULL, size INTEGER NOT NULL, note BLOB NOT NULL, PRIMARY KEY (origin, size)
);

CREATE TABLE foreign_nodes (
    number INTEGER PRIMARY KEY, id BLOB NOT NULL UNIQUE, origin TEXT NOT NULL,
    size INTEGER NOT NULL, position INTEGER NOT NULL, inclusion BLOB NOT NULL,
    header BLOB NOT NULL, body BLOB
);
CREATE TABLE foreign_heads (
    origin TEXT NOT NULL, size INTEGER NOT NULL, note BLOB NOT NULL, anchor BLOB, consistency BLOB,
    PRIMARY KEY (origin, size)
);
CREATE INDEX foreign_heads_unwitnessed ON foreign_heads (origin, size) WHERE anchor IS NULL;
CREATE TABLE watched_logs (
    origin TEXT PRIMARY KEY, seen BLOB NOT NULL, cosigned BLOB NOT NULL, disputed BLOB NOT NULL
);
CREATE TABLE forks (origin TEXT PRIMARY KEY, proof BLOB NOT NULL);

CREATE TABLE tokens (
    digest BLOB PRIMARY KEY, scope TEXT NOT NULL, actor TEXT NOT NULL, lineage TEXT NOT NULL,
    created INTEGER NOT NULL, revoked INTEGER
);
CREATE TABLE accesses (
    number INTEGER PRIMARY KEY, time INTEGER NOT NULL, grant_position INTEGER NOT NULL,
    client TEXT NOT NULL, asked TEXT NOT NULL, nodes INTEGER NOT NULL, error TEXT NOT NULL
);
CREATE TABLE grants (digest BLOB PRIMARY KEY, position INTEGER NOT NULL);

CREATE TABLE timestamps (
    origin TEXT NOT NULL, size INTEGER NOT NULL, root BLOB NOT NULL, token BLOB NOT NULL,
    PRIMARY KEY (origin, size)
);

CREATE TABLE held_spans (
    lineage TEXT NOT NULL, span TEXT NOT NULL, parent TEXT NOT NULL, started INTEGER NOT NULL,
    received INTEGER NOT NULL, size INTEGER NOT NULL, proposals BLOB NOT NULL,
    PRIMARY KEY (lineage, span)
);
CREATE INDEX held_spans_by_parent ON held_spans (lineage, parent);
CREATE INDEX held_spans_by_age ON held_spans (received, size)
"""
# Format 1 let rows move, so its first erasure copies those tables anew: see values.py.
_TO_FORMAT_2 = """
CREATE TABLE revisions (
    revision INTEGER PRIMARY KEY, node INTEGER NOT NULL, revised BLOB NOT NULL,
    UNIQUE (node, revision)
);
CREATE TABLE counts (name TEXT PRIMARY KEY, total INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE replies (
    answered BLOB NOT NULL, number INTEGER NOT NULL, PRIMARY KEY (answered, number)
) WITHOUT ROWID;
ALTER TABLE tokens ADD COLUMN expires BIGINT;
INSERT INTO meta SELECT 'unscrubbed bodies', 'shuffled' FROM bodies LIMIT 1;
INSERT INTO meta SELECT 'unscrubbed foreign_nodes', 'shuffled' FROM foreign_nodes LIMIT 1
"""
TABLE_NAMES = ("meta", *re.findall(r"CREATE TABLE (\w+)", _TABLES + _TO_FORMAT_2))

# Set while erased or moved bytes may still lie in the files.
UNSCRUBBED = "unscrubbed"
# Random, and the same in every copy of the store.
STORE_ID = "id"
# With a location's top folder: set once anything has been put there.
SHELF = "shelf "
# With another log's origin: when it was first seen at its last few sizes.
SIGHTINGS = "sightings "
# With this log's origin, a size and its census's time: that anchor, as it first had a quorum.
DATED_ANCHOR = "anchor "
# Set in a store that `migrate` has left, and in one that it has yet to finish, to the same id.
MOVED_OUT = "moved out"
MOVING_IN = "moving in"


class Meta:
    def __init__(self, session: Session) -> None:
        self._session = session

    def get(self, name: str) -> str | None:
        row = self._session.one("SELECT value FROM meta WHERE name = ?", (name,))
        return None if row is None else str(row[0])

    def set(self, name: str, value: str) -> None:
        self._session.run(
            "INSERT INTO meta VALUES (?, ?) "
            "ON CONFLICT (name) DO UPDATE SET value = excluded.value",
            (name, value),
        )

    def delete(self, name: str) -> None:
        self._session.run("DELETE FROM meta WHERE name = ?", (name,))

    def names(self, prefix: str) -> list[str]:
        sql = "SELECT name FROM meta WHERE name >= ? AND name < ?"
        end = prefix[:-1] + chr(ord(prefix[-1]) + 1)
        return [row[0] for row in self._session.all(sql, (prefix, end))]

    def bump(self, name: str) -> None:
        self.set(name, str(int(self.get(name) or 0) + 1))


def _run_all(statements: str, session: Session) -> None:
    for statement in statements.split(";"):
        session.run(statement)


def _to_format_2(session: Session) -> None:
    _run_all(_TO_FORMAT_2, session)
    index_history(session, (Meta(session).get("owner") or "").rpartition("@")[0])
    file_stored_replies(session)
    last = session.one("SELECT position FROM nodes ORDER BY position DESC LIMIT 1")
    Meta(session).set(NOTED_FROM, str(0 if last is None else last[0] + 1))


# By the format that it starts from, each step to the next. All run in one transaction.
MIGRATIONS: dict[int, Callable[[Session], None]] = {1: _to_format_2}


def prepare(session: Session, partition: str, algorithm: str) -> None:
    """Creates the tables, or checks them and brings them to this release's format."""
    session.run("BEGIN")
    session.run(_META)
    meta = Meta(session)
    if meta.get("format") is None:
        _run_all(_TABLES, session)
        meta.set("format", "1")
        meta.set(STORE_ID, secrets.token_hex(16))
        meta.set("owner", f"{partition}@{algorithm}")
    for version in range(check_format(meta, partition, algorithm), FORMAT):
        MIGRATIONS[version](session)
        meta.set("format", str(version + 1))
    # A killed process may have written entries that it never synced. This write syncs
    # them, before any head can cover them. The count also tells an earlier writer that it is over.
    meta.bump("opened")
    session.run("COMMIT")


def check_format(meta: Meta, partition: str, algorithm: str) -> int:
    stored = meta.get("format") or ""
    if not stored.isdecimal() or not 1 <= int(stored) <= FORMAT:
        raise NewerFormat(f"the store has format {stored:.20}; this release reads up to {FORMAT}")
    if (owner := meta.get("owner")) != f"{partition}@{algorithm}":
        raise StorageFailure(
            f"the store belongs to {owner}, not to {partition}@{algorithm}",
            remedy="Restore the prefix, hash and store that fednode.toml had.",
        )
    return int(stored)


def check_in_use(meta: Meta) -> None:
    """Two live copies of one log would fork it."""
    if meta.get(MOVED_OUT) or meta.get(MOVING_IN):
        how = "has moved out of" if meta.get(MOVED_OUT) else "is moving into"
        raise StorageFailure(
            f"the partition {how} this store",
            remedy="Name the new store in fednode.toml, or run the same `fednode migrate` again.",
        )
