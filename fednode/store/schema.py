"""The tables, and the version of their format."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable

from fednode.errors import NewerFormat, StorageFailure
from fednode.store.sql.database import Session, SqlTable
from fednode.store.tables.filing import INDEX_GAINS
from fednode.store.upgrade import file_facets, file_stored_replies, index_history

FORMAT = 2

_META = SqlTable("meta", "name {text} PRIMARY KEY, value {text} NOT NULL")
# A new store starts as these, of format 1, and is migrated like any other.
_TABLES = (
    SqlTable("lineages", "number {int} PRIMARY KEY, name {text} NOT NULL UNIQUE"),
    SqlTable(
        "nodes",
        "position {int} PRIMARY KEY, short_id {int} NOT NULL, lineage {int} NOT NULL, "
        "seq {int} NOT NULL, kind {text} NOT NULL, zone {text} NOT NULL, time {int} NOT NULL, "
        "key {text}, key_check {int}, subject {int}, header {blob} NOT NULL",
    ),
    SqlTable(
        "facets",
        "facet {text} NOT NULL, block {int} NOT NULL, PRIMARY KEY (facet, block)",
        without_rowid=True,
    ),
    SqlTable("bodies", "position {int} PRIMARY KEY, body {blob} NOT NULL"),
    SqlTable(
        "extents",
        "position {int} PRIMARY KEY, object {text} NOT NULL, start {int} NOT NULL, "
        "length {int} NOT NULL",
    ),
    SqlTable(
        "discards",
        "object {text} NOT NULL, start {int} NOT NULL, length {int} NOT NULL, "
        "PRIMARY KEY (object, start, length)",
        without_rowid=True,
    ),
    SqlTable(
        "edges",
        "parent {int} NOT NULL, child {int} NOT NULL, PRIMARY KEY (parent, child)",
        without_rowid=True,
    ),
    SqlTable("tree", "place {int} PRIMARY KEY, hash {blob} NOT NULL"),
    SqlTable(
        "marks",
        "role {text} NOT NULL, name {text} NOT NULL, position {int} NOT NULL, "
        "PRIMARY KEY (role, name)",
        without_rowid=True,
    ),
    SqlTable(
        "census_records", "digest {blob} PRIMARY KEY, record {blob} NOT NULL", without_rowid=True
    ),
    SqlTable("census_runs", "lineage {int} PRIMARY KEY, frontier {blob} NOT NULL"),
    SqlTable(
        "anchors",
        "origin {text} NOT NULL, size {int} NOT NULL, note {blob} NOT NULL, "
        "PRIMARY KEY (origin, size)",
    ),
    SqlTable(
        "foreign_nodes",
        "number {int} PRIMARY KEY, id {blob} NOT NULL UNIQUE, origin {text} NOT NULL, "
        "size {int} NOT NULL, position {int} NOT NULL, inclusion {blob} NOT NULL, "
        "header {blob} NOT NULL, body {blob}",
    ),
    SqlTable(
        "foreign_heads",
        "origin {text} NOT NULL, size {int} NOT NULL, note {blob} NOT NULL, anchor {blob}, "
        "consistency {blob}, PRIMARY KEY (origin, size)",
    ),
    SqlTable(
        "watched_logs",
        "origin {text} PRIMARY KEY, seen {blob} NOT NULL, cosigned {blob} NOT NULL, "
        "disputed {blob} NOT NULL",
    ),
    SqlTable("forks", "origin {text} PRIMARY KEY, proof {blob} NOT NULL"),
    SqlTable(
        "tokens",
        "digest {blob} PRIMARY KEY, scope {text} NOT NULL, actor {text} NOT NULL, "
        "lineage {text} NOT NULL, created {int} NOT NULL, revoked {int}",
    ),
    SqlTable(
        "accesses",
        "number {int} PRIMARY KEY, time {int} NOT NULL, grant_position {int} NOT NULL, "
        "client {text} NOT NULL, asked {text} NOT NULL, nodes {int} NOT NULL, "
        "error {text} NOT NULL",
    ),
    SqlTable("grants", "digest {blob} PRIMARY KEY, position {int} NOT NULL"),
    SqlTable(
        "timestamps",
        "origin {text} NOT NULL, size {int} NOT NULL, root {blob} NOT NULL, "
        "token {blob} NOT NULL, PRIMARY KEY (origin, size)",
    ),
    SqlTable(
        "held_spans",
        "lineage {text} NOT NULL, span {text} NOT NULL, parent {text} NOT NULL, "
        "started {int} NOT NULL, received {int} NOT NULL, size {int} NOT NULL, "
        "proposals {blob} NOT NULL, PRIMARY KEY (lineage, span)",
    ),
)
_INDEXES = (
    "CREATE INDEX nodes_by_id ON nodes (short_id)",
    "CREATE UNIQUE INDEX nodes_by_seq ON nodes (lineage, seq)",
    "CREATE INDEX nodes_by_key ON nodes (lineage, substr(key, 1, 500)) WHERE key IS NOT NULL",
    "CREATE INDEX nodes_by_subject ON nodes (subject) WHERE subject IS NOT NULL",
    "CREATE INDEX extents_by_object ON extents (object)",
    "CREATE INDEX foreign_heads_unwitnessed ON foreign_heads (origin, size) WHERE anchor IS NULL",
    "CREATE INDEX held_spans_by_parent ON held_spans (lineage, parent)",
    "CREATE INDEX held_spans_by_age ON held_spans (received, size)",
)
_TABLES_OF_FORMAT_2 = (
    # It takes the place of format 1's.
    SqlTable(
        "facets",
        "facet {int} NOT NULL, block {int} NOT NULL, members {int} NOT NULL, "
        "PRIMARY KEY (facet, block)",
        without_rowid=True,
    ),
    SqlTable(
        "periods",
        "height {int} NOT NULL, block {int} NOT NULL, earliest {int} NOT NULL, "
        "latest {int} NOT NULL, PRIMARY KEY (height, block)",
        without_rowid=True,
    ),
    SqlTable(
        "revisions",
        "revision {int} PRIMARY KEY, node {int} NOT NULL, revised {blob} NOT NULL, "
        "UNIQUE (node, revision)",
    ),
    SqlTable(
        "pieces",
        "number {int} PRIMARY KEY, strand {int} NOT NULL, start {int} NOT NULL, "
        "removed {int} NOT NULL, added {blob} NOT NULL, UNIQUE (strand, number)",
    ),
    SqlTable(
        "shares",
        "node {int} NOT NULL, field {int} NOT NULL, strand {int} NOT NULL, piece {int} NOT NULL, "
        "spared {int} NOT NULL, reach_length {int} NOT NULL, PRIMARY KEY (node, field)",
        without_rowid=True,
    ),
    SqlTable("sums", "position {int} PRIMARY KEY, openings {blob} NOT NULL"),
    SqlTable(
        "kept_sums",
        "number {int} PRIMARY KEY, series {text} NOT NULL, position {int} NOT NULL, "
        "tally {blob} NOT NULL, kept {blob} NOT NULL, UNIQUE (series, number)",
    ),
    SqlTable("counts", "name {text} PRIMARY KEY, total {int} NOT NULL", without_rowid=True),
    SqlTable(
        "replies",
        "answered {blob} NOT NULL, number {int} NOT NULL, PRIMARY KEY (answered, number)",
        without_rowid=True,
    ),
    SqlTable("arrivals", "digest {blob} PRIMARY KEY, era {int} NOT NULL", without_rowid=True),
)
# Format 1 let rows move, so its first erasure copies those tables anew: see values.py.
_TO_FORMAT_2 = (
    INDEX_GAINS,
    "CREATE INDEX shares_by_piece ON shares (strand, piece)",
    "ALTER TABLE tokens ADD COLUMN expires BIGINT",
    "ALTER TABLE tokens ADD COLUMN roles TEXT",
    "INSERT INTO meta SELECT 'unscrubbed bodies', 'shuffled' FROM bodies LIMIT 1",
    "INSERT INTO meta SELECT 'unscrubbed foreign_nodes', 'shuffled' FROM foreign_nodes LIMIT 1",
)
TABLE_NAMES = tuple(dict.fromkeys(one.name for one in (_META, *_TABLES, *_TABLES_OF_FORMAT_2)))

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

    def delete_between(self, low: str, high: str) -> None:
        self._session.run("DELETE FROM meta WHERE name >= ? AND name < ?", (low, high))

    def names(self, prefix: str) -> list[str]:
        sql = "SELECT name FROM meta WHERE name >= ? AND name < ?"
        end = prefix[:-1] + chr(ord(prefix[-1]) + 1)
        return [row[0] for row in self._session.all(sql, (prefix, end))]

    def bump(self, name: str) -> None:
        self.set(name, str(int(self.get(name) or 0) + 1))


def _create(session: Session, tables: Iterable[SqlTable], then: Iterable[str]) -> None:
    for table in tables:
        session.create_table(table)
    for statement in then:
        session.run(statement)


def _to_format_2(session: Session) -> None:
    session.run("DROP TABLE facets")
    _create(session, _TABLES_OF_FORMAT_2, _TO_FORMAT_2)
    partition = (Meta(session).get("owner") or "").rpartition("@")[0]
    index_history(session, partition)
    file_stored_replies(session)
    last = session.one("SELECT position FROM nodes ORDER BY position DESC LIMIT 1")
    size = 0 if last is None else last[0] + 1
    file_facets(session, partition, size)


# By the format that it starts from, each step to the next. All run in one transaction.
MIGRATIONS: dict[int, Callable[[Session], None]] = {1: _to_format_2}


def prepare(session: Session, partition: str, algorithm: str) -> None:
    """Creates the tables, or checks them and brings them to this release's format."""
    session.begin()
    session.create_table(_META, exists_ok=True)
    meta = Meta(session)
    if meta.get("format") is None:
        _create(session, _TABLES, _INDEXES)
        meta.set("format", "1")
        meta.set(STORE_ID, secrets.token_hex(16))
        meta.set("owner", f"{partition}@{algorithm}")
    for version in range(check_format(meta, partition, algorithm), FORMAT):
        MIGRATIONS[version](session)
        meta.set("format", str(version + 1))
    # A killed process may have written entries that it never synced. This write syncs
    # them, before any head can cover them. The count also tells an earlier writer that it is over.
    meta.bump("opened")
    session.commit()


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
