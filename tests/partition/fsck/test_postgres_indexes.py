"""fsck finds damage in the files of PostgreSQL's indexes, as a role that is no superuser."""

import re
import struct
from contextlib import closing
from pathlib import Path
from random import Random

import pytest

import fednode
from fednode.partition.fsck.report import FsckReport
from fednode.peer.admin.fsck import fsck
from fednode.peer.directory import PeerDirectory, init_directory
from fednode.peer.storage import database_of
from fednode.store.schema import TABLE_NAMES
from tests.faults.load import LARGE, THRESHOLD, proposal
from tests.support.peers import BANK, cli, configure
from tests.support.postgres import execute, new_server

PAGE = 8192
INDEXES = """SELECT relname, pg_relation_filepath(oid), (
        SELECT attlen FROM pg_attribute WHERE attrelid = oid AND attnum = 1
    ) FROM pg_class WHERE relkind = 'i' AND relnamespace = current_schema()::regnamespace"""


@pytest.fixture(scope="module")
def server():
    with new_server(autovacuum="off", fsync="off") as server:
        execute(server.url(), "CREATE ROLE peer LOGIN")
        yield server


@pytest.fixture
def url(server):
    url = server.new_store()
    execute(server.url(), f"ALTER SCHEMA {url.rpartition('%3D')[2]} OWNER TO peer")
    return url.replace("postgres@", "peer@")


@pytest.fixture
def folder(url, tmp_path):
    configure(
        init_directory(tmp_path, BANK).path, url, objects="objects", object_threshold=THRESHOLD
    )
    with fednode.open(tmp_path) as peer:
        steps = [proposal(f"step-{number}", 10) for number in range(40)]
        last = peer.commit_many([*steps, proposal("large", LARGE)])[-1]
        peer.commit(fednode.Proposal("tool", f"{BANK}/other", "child", [last.ref], labels=["pii"]))
        peer.anchor()
    return tmp_path


def fill_every_table(url, rows):
    """With rows that only the indexes can make sense of. Half of each nullable column is null."""
    values = {"bigint": "n", "text": "'row ' || n", "bytea": "sha256(n::text::bytea)"}
    columns = """SELECT data_type, is_nullable = 'YES' FROM information_schema.columns
        WHERE table_schema = current_schema() AND table_name = %s ORDER BY ordinal_position"""
    for table in TABLE_NAMES:
        row = ", ".join(
            f"CASE WHEN mod(n, 2) = 0 THEN {values[kind]} END" if nullable else values[kind]
            for kind, nullable in execute(url, columns, (table,))
        )
        execute(
            url, f"INSERT INTO {table} SELECT {row} FROM generate_series(5000, {4999 + rows}) n"
        )


def leaf_entries(data):
    """Where each entry of a B-tree's leaves starts, after PostgreSQL's documented page layout."""
    for page in range(PAGE, len(data), PAGE):
        lower, _, special = struct.unpack_from("=3H", data, page + 12)
        _, right, _, flags = struct.unpack_from("=3IH", data, page + special)
        if flags & 1:
            # A page with a right sibling starts with its upper bound, which is no entry.
            for pointer in range(page + 24 + 4 * bool(right), page + lower, 4):
                yield page + (struct.unpack_from("=I", data, pointer)[0] & 0x7FFF)


def flip_key(data, width, rng):
    # The key follows 8 bytes of header, and a short string has one byte of length.
    start = rng.choice(list(leaf_entries(data))) + 8
    within = rng.randrange(width) if width > 0 else rng.randrange(1, data[start] >> 1)
    data[start + within] ^= 1 << rng.randrange(7)


def flip_row_pointer(data, _width, rng):
    data[rng.choice(list(leaf_entries(data))) + 4] ^= 1


def break_page(data, _width, _rng):
    data[PAGE + 12 : PAGE + 18] = b"\xff" * 6


def damage(server, url, how, only=None):
    """Returns the names of the indexes that it changed."""
    indexes = [row for row in execute(url, INDEXES) if only is None or row[0] in only]
    server.stop()
    for name, file, width in indexes:
        path = Path(server.folder, file)
        how(data := bytearray(path.read_bytes()), width, Random(name))
        path.write_bytes(data)
    server.start(autovacuum="off", fsync="off")
    return {name for name, _, _ in indexes}


def faults(folder):
    database = database_of(PeerDirectory.load(folder))
    with closing(database), closing(database.snapshot()) as session:
        return database.faults(session)


def apply_remedies(url, text):
    """Returns the names of the indexes that they rebuilt."""
    remedies = dict(re.findall(r"the index (\w+) .*?`(REINDEX .*?)`", text))
    for statement in remedies.values():
        execute(url, statement)
    return set(remedies)


@pytest.mark.parametrize("how", [flip_key, flip_row_pointer, break_page])
def test_damage_is_found_in_every_index(server, url, folder, how):
    # Rebuilt, so that no entry is of a dead row. The larger indexes have several levels.
    fill_every_table(url, 1000)
    execute(url, f"VACUUM FULL {', '.join(TABLE_NAMES)}")
    execute(url, f"VACUUM ANALYZE {', '.join(TABLE_NAMES)}")
    assert faults(folder) == []
    damaged = damage(server, url, how)
    assert {"nodes_by_key", "foreign_heads_unwitnessed", "foreign_heads_pkey"} < damaged
    assert apply_remedies(url, cli("fsck", "-C", folder, expect=1).out) == damaged
    assert faults(folder) == []


@pytest.mark.parametrize("index", ["nodes_by_key", "nodes_pkey"])
def test_fsck_names_the_one_bad_index_and_is_clean_after_its_remedy(server, url, folder, index):
    damage(server, url, flip_key, [index])
    assert apply_remedies(url, cli("fsck", "-C", folder, expect=1).out) == {index}
    assert fsck(PeerDirectory.load(folder), FsckReport()).problems == []


def test_an_index_is_not_passed_on_the_word_of_a_sound_one_with_the_same_keys(server, url, folder):
    fill_every_table(url, 10)
    # Bloated, so that the primary key would be the cheaper way to its rows.
    execute(url, "INSERT INTO foreign_heads SELECT 'x', generate_series(1, 5000), ''")
    execute(url, "DELETE FROM foreign_heads WHERE origin = 'x'; REINDEX INDEX foreign_heads_pkey")
    execute(url, "VACUUM ANALYZE foreign_heads")
    assert faults(folder) == []
    execute(url, "CREATE INDEX twin ON nodes (short_id)")
    (fault,) = faults(folder)
    assert "cannot be checked" in fault


def test_an_entry_of_a_row_that_is_gone_is_found(server, url, folder):
    fill_every_table(url, 10)
    (file,) = (row[1] for row in execute(url, INDEXES) if row[0] == "edges_pkey")
    execute(server.url(), "CHECKPOINT")
    before = Path(server.folder, file).read_bytes()
    execute(url, "DELETE FROM edges WHERE parent = 5003")
    execute(url, "VACUUM (INDEX_CLEANUP ON) edges")

    def lose_the_write(data, _width, _rng):
        data[:] = before

    damage(server, url, lose_the_write, ["edges_pkey"])
    (fault,) = faults(folder)
    assert re.match(r"the index edges_pkey has \d+ entries for \d+ rows", fault)


def test_commits_during_the_check_raise_no_alarm(url, folder):
    directory = PeerDirectory.load(folder)
    with fednode.open(folder) as peer, closing(database_of(directory)) as database:

        class Interleaved:
            """The peer commits and anchors before each of the check's queries."""

            def __init__(self, session):
                self._session = session

            def __getattr__(self, name):
                return getattr(self._session, name)

            def all(self, *query):
                peer.commit(fednode.Proposal("tool", f"{BANK}/load", "meanwhile"))
                peer.anchor()
                return self._session.all(*query)

        with closing(database.snapshot()) as session:
            assert database.faults(Interleaved(session)) == []
        assert peer.status()["size"] > 150
