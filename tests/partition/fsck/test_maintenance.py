"""fsck, backup, migrate, and the store's format version."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from random import Random

import pytest

import fednode
from fednode.daemon.local import LocalFederation
from fednode.errors import Damaged, NewerFormat, StorageFailure
from fednode.partition.fsck.report import FsckReport
from fednode.peer.admin import migrate
from fednode.peer.admin.fsck import fsck
from fednode.peer.directory import PeerDirectory
from fednode.store import schema
from tests.faults.load import THRESHOLD, Told, make_tokens, under_load
from tests.support.peers import BANK, VENDOR, cli, configure
from tests.support.postgres import execute
from tests.support.sites import POLICY

RUN = f"{BANK}/run"


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A stopped bank, with something in every table that fsck reads."""
    with LocalFederation(tmp_path_factory.mktemp("filled"), [BANK, VENDOR]) as peers:
        configure(peers[BANK], object_threshold=THRESHOLD)
        peers.start()
        with fednode.connect(peers[BANK]) as bank, fednode.connect(peers[VENDOR]) as vendor:
            bank.set_policy(POLICY)
            run = bank.run(RUN, actor="agent")
            order = run.delegate("screen", to=VENDOR, fields={"payee": "Acme"})
            job = vendor.accept(order)
            job.call("tool", "lookup", dict)
            run.receive(job.reply(verdict="clear"))
            run.mutate("limit", 5)
            for number in range(62):
                run.call(
                    "tool", "work", dict, {"number": number, "long": "x" * 5000 * (number == 7)}
                )
            bank.erase(order.ref, fields=["payee"])
            bank.create_grant(RUN, out=peers.root / "grant")
            bank.anchor()
            vendor.anchor()
            run.commit("tool", "late", {"number": 99})
    return peers[BANK]


@pytest.fixture
def folder(filled, tmp_path):
    return shutil.copytree(filled, tmp_path / "bank")


def problems(folder):
    return fsck(PeerDirectory.load(folder), FsckReport()).problems


def rows(folder):
    with fednode.open(folder) as peer:
        return [node.to_json() for node in peer.query()]


def sql(folder, statement, *params):
    with closing(sqlite3.connect(folder / "store.sqlite")) as database, database:
        return database.execute(statement, params).fetchall()


def test_facets_are_right_after_a_rollback_and_a_restart_within_a_block(folder):
    def steps(name, count):
        return [fednode.Proposal("tool", f"{BANK}/blocks/{name}", f"{n % 3}") for n in range(count)]

    orphan = fednode.Proposal("tool", f"{BANK}/blocks/lost", "orphan", ["no such key"])
    for session in "ab":
        with fednode.open(folder) as peer:
            for lost in (5, 64, 100):
                peer.commit_many(steps(f"{session}{lost}", 70))
                with pytest.raises(fednode.errors.UnresolvedParent):
                    peer.commit_many([*steps("lost", lost), orphan])
            peer.commit_many(steps(session, 150))
    assert problems(folder) == []


def flipped(value, rng):
    if isinstance(value, int):
        return value ^ 1 << rng.randrange(4)
    data = bytearray(value.encode() if isinstance(value, str) else value)
    data[rng.randrange(len(data))] ^= 1 << rng.randrange(8 if isinstance(value, bytes) else 5)
    return data.decode() if isinstance(value, str) else bytes(data)


@pytest.mark.parametrize(
    ("table", "column"),
    [
        *(("nodes", one) for one in ("header", "short_id", "kind", "zone", "time", "subject")),
        ("nodes", "key"),
        ("nodes", "key_check"),
        *(("foreign_nodes", one) for one in ("header", "body", "inclusion", "position")),
        ("bodies", "body"),
        *(("facets", one) for one in ("facet", "members")),
        ("periods", "latest"),
        ("tree", "hash"),
        ("extents", "length"),
        ("extents", "object"),
        ("anchors", "size"),
        ("watched_logs", "origin"),
        ("lineages", "name"),
        ("census_records", "record"),
        ("census_runs", "frontier"),
        ("marks", "position"),
        ("grants", "position"),
    ],
)
def test_a_flipped_bit_is_found_and_never_served(filled, folder, table, column):
    rng, truth = Random(f"{table}.{column}"), rows(folder)
    assert problems(folder) == []
    values = [row[0] for row in sql(folder, f"SELECT DISTINCT {column} FROM {table}") if row[0]]
    for value in rng.choices(values, k=6):
        shutil.copy(filled / "store.sqlite", folder)
        sql(
            folder,
            f"UPDATE {table} SET {column} = ? WHERE {column} = ?",
            flipped(value, rng),
            value,
        )
        found = problems(folder)
        assert found
        if table in ("nodes", "bodies"):
            (first,), *_ = sql(
                filled, f"SELECT min(position) FROM {table} WHERE {column} = ?", value
            )
            assert found[0].index == first
        if column in ("header", "body", "hash", "key"):
            try:
                served = rows(folder)
            except Damaged:
                continue
            assert served == truth


@pytest.mark.parametrize(
    ("statement", "says"),
    [
        ("DELETE FROM nodes WHERE position = 9", "entry 9: the log cannot be read"),
        ("DELETE FROM nodes WHERE position >= 40", "does not give its anchor"),
        ("DELETE FROM edges WHERE child = 9", "lacks an edge"),
        ("INSERT INTO edges VALUES (0, 30)", "the table edges has"),
        ("DELETE FROM extents", "no erasure took it"),
        ("DELETE FROM marks WHERE role = 'state'", "the mark 'state'"),
        (
            "UPDATE anchors SET note = CAST(replace(CAST(note AS TEXT), '=', 'A') AS BLOB)",
            "damaged",
        ),
    ],
)
def test_fsck_names_what_is_missing(folder, statement, says):
    sql(folder, statement)
    assert says in cli("fsck", "-C", folder, expect=1).out


def test_fsck_finds_an_index_that_differs_from_its_table(folder):
    data = (folder / "store.sqlite").read_bytes()
    assert data.count(b"late#1") == 2
    (folder / "store.sqlite").write_bytes(data.replace(b"late#1", b"late#3", 1))
    assert any("nodes_by_key" in problem.message for problem in problems(folder))


def test_a_key_that_was_damaged_into_another_replays_nothing(folder):
    sql(folder, "UPDATE nodes SET key = 'late#3' WHERE key = 'late#1'")
    with fednode.open(folder) as peer, pytest.raises(Damaged, match="does not match its checksum"):
        peer.commit(fednode.Proposal("tool", RUN, "late", key="late#3"))


EMBEDDED = """
import os, shutil, subprocess, sys, fednode
peer, step = fednode.open(sys.argv[1]), fednode.Proposal("tool", "bank.example/late", "work")
peer.commit(step)
# Closing any copy of a file drops all of this process's locks on it.
shutil.copytree(sys.argv[1], sys.argv[1] + "-copy")
subprocess.run([sys.executable, "-m", "fednode", "fsck", "-C", sys.argv[1]], check=True)
peer.commit(step)
os._exit(0)
"""


def test_fsck_beside_a_peer_never_takes_its_write_ahead_log(folder):
    subprocess.run([sys.executable, "-c", EMBEDDED, folder], check=True)
    assert sum(row["lineage"].endswith("/late") for row in rows(folder)) == 2


TERMINATED_BACKUP = """
import os, signal
from fednode.cli.main import main
from fednode.peer.admin import backup

backup.fsck = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
main()
"""


def test_a_backup_that_is_terminated_leaves_nothing(folder, tmp_path):
    out = tmp_path / "backups/monday"
    command = [sys.executable, "-c", TERMINATED_BACKUP, "backup", "--out", out, "-C", folder]
    assert subprocess.run(command, timeout=120).returncode == 143
    assert not list(out.parent.iterdir())


def test_a_backup_under_load_is_a_whole_peer(tmp_path, store_url):
    with LocalFederation(tmp_path, [BANK]) as peers:
        configure(
            peers[BANK], store_url, objects="../shelf", cold="../shelf", object_threshold=THRESHOLD
        )
        tokens = make_tokens(peers[BANK])
        peers.start()
        with under_load(tokens) as told, fednode.connect(peers[BANK]) as bank:
            told.grows(10)
            assert bank.compact("0s")["nodes"] >= 10
            told.grows(10)
            before = Told()
            before.nodes, before.heads = dict(told.nodes), set(told.heads)
            cli("backup", "--out", tmp_path / "backup", "-C", peers[BANK])
        assert (
            "exists" in cli("backup", "--out", tmp_path / "backup", "-C", peers[BANK], expect=2).err
        )
    shutil.rmtree(tmp_path / "shelf")
    shutil.rmtree(peers[BANK])
    before.check(tmp_path / "backup")
    with fednode.open(tmp_path / "backup") as restored:
        assert restored.anchor().size > 20
    assert all(not path.stat().st_mode & 0o77 for path in (tmp_path / "backup").glob("keys/*"))


def test_a_damaged_store_leaves_no_backup(folder, tmp_path):
    shutil.rmtree(next(folder.glob("objects/bodies/??")))
    assert (
        "does not pass fsck" in cli("backup", "--out", tmp_path / "b", "-C", folder, expect=2).err
    )
    assert list(tmp_path.iterdir()) == [folder]


def test_migrating_there_and_back_keeps_the_root(folder, postgres, tmp_path):
    truth, root = rows(folder), cli("fsck", "--json", "-C", folder).json["root"]
    assert "standby cannot reach" in cli("migrate", "--to", postgres, "-C", folder, expect=2).err
    settings = folder / "fednode.toml"
    settings.write_text(f'{settings.read_text()}objects = "{folder}/objects"\n')
    stale = (folder / "fednode.toml").read_text()
    assert cli("migrate", "--to", postgres, "--json", "-C", folder).json["root"] == root
    assert (rows(folder), execute(postgres, "SELECT count(*) FROM nodes")) == (
        truth,
        [(len(truth),)],
    )
    assert "has already" in cli("migrate", "--to", postgres, "-C", folder, expect=2).err
    old = shutil.copytree(folder, tmp_path / "old")
    (old / "fednode.toml").write_text(stale)
    with pytest.raises(StorageFailure, match="has moved out"):
        fednode.open(old)
    assert cli("migrate", "--to", "sqlite://", "--json", "-C", folder).json["root"] == root
    assert rows(folder) == truth


@pytest.mark.parametrize("stop", ["check_snapshot", "moved out", "write_file"])
def test_a_migration_that_was_cut_short_is_finished_by_the_next(folder, monkeypatch, stop):
    truth, real = rows(folder), schema.Meta.set

    def die(*arguments, **_):
        if stop != "moved out" or arguments[1:] == (schema.MOVING_IN, ""):
            raise KeyboardInterrupt
        real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*((schema.Meta, "set") if stop == "moved out" else (migrate, stop)), die)
        migrate.migrate(PeerDirectory.load(folder), "sqlite://new.sqlite", FsckReport())
    if stop != "check_snapshot":
        assert (
            "another store" in cli("migrate", "--to", "sqlite://third", "-C", folder, expect=2).err
        )
    migrate.migrate(PeerDirectory.load(folder), "sqlite://new.sqlite", FsckReport())
    assert (rows(folder), PeerDirectory.load(folder).config.store) == (truth, "sqlite://new.sqlite")


def test_a_store_that_is_in_use_is_not_overwritten(folder):
    shutil.copy(folder / "store.sqlite", folder / "other.sqlite")
    for url in ("sqlite://other.sqlite", "sqlite://./store.sqlite"):
        assert "already in use" in cli("migrate", "--to", url, "-C", folder, expect=2).err
    assert problems(folder) == []


def test_an_older_format_migrates_whole_or_not_at_all(tmp_path, store_url, monkeypatch):
    def add_table(session):
        session.run("CREATE TABLE added (number INTEGER PRIMARY KEY)")

    with LocalFederation(tmp_path, [BANK]) as peers:
        configure(folder := peers[BANK], store_url)
    with fednode.open(folder) as peer:
        node = peer.commit(fednode.Proposal("tool", RUN, "old"))
    with monkeypatch.context() as later:
        later.setattr(schema, "FORMAT", 4)
        later.setattr(
            schema, "MIGRATIONS", {2: add_table, 3: lambda session: session.run("BROKEN")}
        )
        with pytest.raises(StorageFailure):
            fednode.open(folder)
        schema.MIGRATIONS[3] = lambda session: session.run("INSERT INTO added VALUES (1)")
        assert [row["ref"] for row in rows(folder)] == [node.ref]
    for use in (fednode.open, problems):
        with pytest.raises(NewerFormat, match="has format 4"):
            use(folder)
