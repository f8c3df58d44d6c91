"""Commits that are only in the redo file, through crashes, torn writes and failing disks."""

import errno
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from itertools import count
from random import Random

import pytest

import fednode
from fednode.errors import Damaged, StorageFailure, StoreBusy, Unauthenticated
from fednode.partition.auth.caller import THE_OWNER, Caller
from fednode.partition.auth.credentials import id_of
from fednode.peer.directory import init_directory
from fednode.peer.directory_lock import EMBEDDED
from fednode.peer.open import OpenPeer
from fednode.store.sql import redo_file, sqlite_writer
from fednode.store.sql.redo_file import BLOCK_BYTES
from fednode.store.sql.sqlite import Sqlite
from fednode.store.sql.sqlite_session import SqliteSession
from fednode.v1 import api_pb2 as api
from tests.faults.crashes import ONE_BURST, ROOT
from tests.faults.load import Told, proposal
from tests.support.peers import BANK, cli
from tests.support.totals import faults, pay, sums

ADD, EVERY = "INSERT INTO numbers VALUES (?, ?)", "SELECT number FROM numbers ORDER BY rowid"


@pytest.fixture(autouse=True)
def one_burst(monkeypatch):
    monkeypatch.setattr(sqlite_writer, "BURST_COMMITS", 0)
    monkeypatch.setattr(sqlite_writer, "HOLD_SECONDS", 3600)


class Numbers:
    """A database whose next commit goes to the redo file."""

    def __init__(self, folder):
        folder.mkdir()
        self.path, self.redo = folder / "store", folder / "store-redo"
        self.database = Sqlite(self.path)
        self.writer, self.reader = self.database.writer(), self.database.reader()
        # It has no key, so that a record applied twice would show.
        self.writer.run("CREATE TABLE numbers (number INTEGER NOT NULL, filler BLOB)")
        self.add(0)

    def add(self, *numbers, size=10):
        for number in numbers:
            self.writer.begin()
            self.writer.run(ADD, (number, bytes(size)))
            self.writer.commit()

    def crashed(self):
        """The files as a kill would leave them. Another process copies, to spare our locks."""
        copy = self.path.parent.with_name("crashed")
        shutil.rmtree(copy, ignore_errors=True)
        subprocess.run(["cp", "-r", self.path.parent, copy], check=True)
        return copy / "store"

    def close(self):
        self.reader.close()
        self.writer.close()


@pytest.fixture
def numbers(tmp_path):
    with closing(Numbers(tmp_path / "live")) as made:
        yield made


def read(session):
    return [number for (number,) in session.all(EVERY)]


def in_tables(path):
    with closing(SqliteSession(path, mode="ro")) as session:
        return read(session)


def recovered(path):
    """What a reader sees, which a writer must then find too."""
    with closing(Sqlite(path).snapshot()) as session:
        seen = read(session)
    Sqlite(path).writer().close()
    assert in_tables(path) == seen
    assert not path.with_name("store-redo").exists()
    return seen


def test_a_record_that_is_torn_anywhere_costs_only_itself(numbers):
    numbers.add(1, 2)
    before = numbers.redo.read_bytes()
    numbers.add(3, size=BLOCK_BYTES)
    after, start = numbers.redo.read_bytes(), 2 * BLOCK_BYTES
    assert in_tables(numbers.path) == [0]
    assert recovered(numbers.crashed()) == [0, 1, 2, 3]
    torn = [after[: start + cut] + before[start + cut :] for cut in (1, 4, 8, 30)]
    for data in (*torn, after[: start + 5], after[: start + BLOCK_BYTES]):
        path = numbers.crashed()
        path.with_name("store-redo").write_bytes(data)
        assert recovered(path) == [0, 1, 2]


def test_damage_before_the_last_record_is_reported_and_the_file_is_kept(numbers):
    numbers.add(1, 2, 3)
    path = numbers.crashed()
    data = bytearray(numbers.redo.read_bytes())
    data[BLOCK_BYTES + 20] ^= 1
    path.with_name("store-redo").write_bytes(data)
    for opening in (Sqlite(path).snapshot, Sqlite(path).writer):
        with pytest.raises(Damaged, match="is damaged at byte 4,096"):
            opening()
    assert path.with_name("store-redo").read_bytes() == data


def test_records_fit_one_state_of_the_database_only(numbers):
    numbers.add(1, 2, 3)
    old = numbers.redo.read_bytes()
    assert read(numbers.reader) == in_tables(numbers.path) == [0, 1, 2, 3]
    assert recovered(numbers.crashed()) == [0, 1, 2, 3]
    numbers.add(4, 5)
    assert recovered(numbers.crashed()) == [0, 1, 2, 3, 4, 5]
    path = numbers.crashed()
    path.with_name("store-redo").write_bytes(old)
    assert recovered(path) == [0, 1, 2, 3, 4]


def test_a_long_burst_reuses_the_file(numbers):
    numbers.add(*range(1, 300))
    assert len(in_tables(numbers.path)) == 258
    assert numbers.redo.stat().st_size == 2**20
    assert recovered(numbers.crashed()) == list(range(300))


def test_only_commits_with_no_read_between_them_are_a_burst(numbers, monkeypatch):
    monkeypatch.setattr(sqlite_writer, "BURST_COMMITS", 4)
    for number in range(1, 9):
        read(numbers.reader)
        numbers.add(number)
        assert in_tables(numbers.path)[-1] == number
    numbers.add(*range(9, 20))
    assert in_tables(numbers.path)[-1] == 11


def test_a_reader_elsewhere_waits_for_an_idle_writer(numbers, monkeypatch):
    monkeypatch.setattr(sqlite_writer, "HOLD_SECONDS", 0.2)
    numbers.add(1, 2)
    with pytest.raises(StoreBusy):
        Sqlite(numbers.path).writer()
    with closing(Sqlite(numbers.path).snapshot()) as session:
        assert read(session) == in_tables(numbers.path) == [0, 1, 2]


def test_a_reader_elsewhere_does_without_a_stuck_writer(numbers, monkeypatch):
    monkeypatch.setattr("fednode.store.sql.sqlite_session._WRITER_PATIENCE_SECONDS", 0)
    numbers.add(1, 2)
    with closing(Sqlite(numbers.path).snapshot()) as session:
        numbers.add(3)
        assert (read(session), in_tables(numbers.path)) == ([0, 1, 2], [0])


@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_reads_rollbacks_and_failures_keeps_what_was_acknowledged(
    numbers, monkeypatch, seed
):
    rng, writer, kept = Random(seed), numbers.writer, [0]
    plain_run, plain_sync = SqliteSession.run, redo_file.sync_data

    def run(session, sql, params=()):
        if session is writer and sql == "COMMIT" and rng.random() < 0.3:
            plain_run(session, "ROLLBACK")
            raise StorageFailure("the disk is full")
        plain_run(session, sql, params)

    def sync(descriptor):
        if rng.random() < 0.05:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        plain_sync(descriptor)

    def maybe_read():
        if rng.random() < 0.05:
            assert read(numbers.reader) == kept

    def transact(number):
        writer.begin()
        maybe_read()
        writer.run_many(ADD, [(number, bytes(rng.choice([10] * 20 + [9000, 200_000])))])
        writer.savepoint("job")
        maybe_read()
        writer.run(ADD, (-1, None))
        if rng.random() < 0.05:
            with pytest.raises(StorageFailure):
                writer.run_many(ADD, [(-2, None), (None, None)])
        maybe_read()
        writer.roll_back_to("job")
        assert read(writer) == [*kept, number]
        if rng.random() < 0.05:
            raise StorageFailure("the job failed")
        writer.commit()

    crashes_in_a_burst = 0
    with monkeypatch.context() as patch:
        patch.setattr(SqliteSession, "run", run)
        patch.setattr(redo_file, "sync_data", sync)
        for number in range(1, 200):
            try:
                transact(number)
            except StorageFailure:
                maybe_read()
                with suppress(StorageFailure):
                    writer.roll_back()
            else:
                kept.append(number)
                if number % 10 == 0:
                    crashes_in_a_burst += in_tables(numbers.path) != kept
                    assert recovered(numbers.crashed()) == kept
            maybe_read()
    assert crashes_in_a_burst
    numbers.close()
    assert in_tables(numbers.path) == kept


@contextmanager
def breaking_in(number, act):
    """Acts at one of the points where Python may run a signal's handler or a finalizer."""
    points, acted = count(), []

    def watch(frame, event, _):
        is_ours = frame.f_code.co_filename.startswith(os.path.dirname(sqlite_writer.__file__))
        if is_ours and event in ("call", "c_return") and next(points) == number:
            acted.append(number)
            act()

    sys.setprofile(watch)
    try:
        yield acted
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("intruder", ["ctrl-c", "a finalizer that reads"])
def test_nothing_that_breaks_in_on_the_same_thread_loses_a_commit(numbers, intruder):
    def act():
        if intruder == "ctrl-c":
            raise KeyboardInterrupt
        with suppress(StorageFailure):
            read(numbers.reader)

    for point in count():
        numbers.writer.run("DELETE FROM numbers")
        numbers.add(0, 1)
        kept = [0, 1]
        try:
            with breaking_in(point, act) as acted:
                numbers.add(2)
                kept.append(2)
                numbers.writer.begin()
                numbers.writer.run(ADD, (3, None))
                assert read(numbers.reader) == kept
                numbers.writer.commit()
        except KeyboardInterrupt:
            numbers.writer.roll_back()
            assert read(numbers.reader) in (kept, [*kept, len(kept)]), point
        else:
            assert read(numbers.reader) == [0, 1, 2, 3], point
        if not acted:
            break
    assert point > 50


def killed(program, bank):
    """What the program printed."""
    command = [sys.executable, "-c", ONE_BURST + program, bank]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.returncode == -signal.SIGKILL, done.stderr
    return done.stdout.split()


KILLED = """
import os, sys, fednode
from tests.faults.load import proposal
from tests.support.totals import cap, pay
peer = fednode.open(sys.argv[1])
peer.set_policy(cap("totals.paid <= 10"))
for number in range(70):
    print(peer.commit(proposal(str(number), number)).ref, flush=True)
for _ in range(3):
    pay(peer, 3)
os.kill(os.getpid(), 9)
"""


def test_every_command_sees_the_burst_of_a_killed_peer(tmp_path):
    bank = init_directory(tmp_path / "bank", BANK).path
    told, refs = Told(), killed(KILLED, bank)
    told.nodes = {str(at): (ref, {"text": "x" * at}) for at, ref in enumerate(refs)}
    with closing(sqlite3.connect(f"file:{bank}/store.sqlite?mode=ro", uri=True)) as database:
        assert database.execute("SELECT count(*) FROM nodes").fetchone()[0] < 5 < len(refs)
    told.check(bank)
    cli("backup", "--out", tmp_path / "backup", "-C", bank)
    told.check(tmp_path / "backup")
    moved = shutil.copytree(bank, tmp_path / "moved")
    cli("migrate", "--to", "sqlite://new.sqlite", "-C", moved)
    told.check(moved)
    with fednode.open(bank) as peer:
        assert [node.ref for node in peer.query(f"{BANK}/load")] == refs
        assert sums(peer) == {"": 9}
        with pytest.raises(fednode.Refused):
            pay(peer, 3)
    told.check(bank)


MAIL_POLICY = """
[[rule]]
name = "no-pii"
when = 'node.name == "mail"'
require = '!("pii" in labels)'

[[rule]]
name = "four-eyes"
when = 'node.name == "wire"'
require = 'approved'
"""
KILLED_AT_WORK = f"""
import os, sys, fednode
peer = fednode.open(sys.argv[1])
peer.set_policy({MAIL_POLICY!r})
done, running, queue = (peer.run("{BANK}/" + name) for name in ("done", "running", "queue"))
with running.step("tool", "read") as step:
    done.call("tool", "read", lambda: 1, labels=["pii"])
    queued = queue.enqueue("tool", "send")
    try:
        queue.commit("tool", "wire")
    except fednode.Refused:
        step.label("pii")
    print(step.ref, queued.ref, flush=True)
    os.kill(os.getpid(), 9)
"""


def test_labels_and_pending_work_outlive_a_kill_in_a_burst(tmp_path):
    bank = init_directory(tmp_path, BANK).path
    # Or a read on the way would put into the tables what the records are to carry.
    unread = "w.SqliteWriter.settle_or_read = w.SqliteSession.all\n"
    running, queued = killed(unread + KILLED_AT_WORK, bank)
    with closing(SqliteSession(bank / "store.sqlite", mode="ro")) as tables:
        assert tables.all("SELECT kind FROM nodes WHERE kind != 'policy'") == []
    assert faults(bank) == []
    with fednode.open(bank) as peer:
        assert peer.resolve(running, "failed").envelope.labels == [f"{BANK}:pii"]
        for name in ("done", "running"):
            with pytest.raises(fednode.Refused, match="no-pii"):
                peer.run(f"{BANK}/{name}").commit("tool", "mail")
        (waiting,) = peer.query(f"{BANK}/queue", pending="waiting")
        assert waiting.name == "wire"
        assert peer.claim_next().ref == queued
        assert peer.claim_next() is None


def test_an_erased_value_is_in_no_record(tmp_path):
    def holders():
        found = subprocess.run(["grep", "-rl", "x" * 50, tmp_path], capture_output=True, text=True)
        return [os.path.basename(path) for path in found.stdout.split()]

    with fednode.open(init_directory(tmp_path, BANK).path) as peer:
        *_, node = (peer.commit(proposal(str(at), 50 if at == 49 else 1)) for at in range(50))
        assert holders() == ["store.sqlite-redo"]
        peer.erase(node.ref, ["text"])
        assert holders() == []


def test_an_agents_token_ends_no_burst_and_is_still_revoked_at_once(tmp_path):
    with closing(OpenPeer(init_directory(tmp_path, BANK).path, EMBEDDED)) as peer:
        access = peer.coordinator.partition.access
        secret = access.create_token(Caller("agent", "payer"), "operator")
        for at in range(20):
            step = api.Proposal(kind="prompt", lineage=f"{BANK}/run", name=str(at))
            peer.coordinator.commit([step], access.caller(secret))
        assert (tmp_path / "store.sqlite-redo").exists()
        access.revoke_token(id_of(secret), THE_OWNER, "operator", frozen=False)
        with pytest.raises(Unauthenticated, match="was revoked"):
            access.caller(secret)
