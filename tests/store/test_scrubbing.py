"""An erasure leaves its value in no file. It may wait for readers, and commits do not."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import count, pairwise
from pathlib import Path
from random import Random
from time import sleep
from types import SimpleNamespace

import pytest

import fednode
from fednode import Proposal
from fednode.errors import KeyConflict, StorageFailure
from fednode.partition.erasure import destroying
from fednode.peer.directory import PeerDirectory, init_directory
from fednode.peer.storage import database_of, snapshot
from fednode.store import scrubbing, store
from fednode.store.writer import Writer
from tests.support.peers import BANK, cli, configure, eventually
from tests.support.postgres import execute

RUN = f"{BANK}/run"
# Each test has numbers of its own, since the PostgreSQL server is shared.
_numbers = count()


@pytest.fixture
def folder(tmp_path, store_url):
    path = init_directory(tmp_path / "bank", BANK).path
    configure(path, store_url, cold=str(tmp_path / "cold"))
    return path


@pytest.fixture
def in_files(folder, store_url):
    return lambda: marks_in(*data_files(folder, store_url))


def data_files(folder, url=""):
    if not url:
        return folder.glob("store.sqlite*")
    execute(url, "CHECKPOINT")
    ((data,),) = execute(url, "SHOW data_directory")
    # The catalogue's own tables have low numbers, and no values.
    return (one for one in Path(data, "base").glob("*/*") if re.match(r"\d{5}", one.name))


def marks_in(*files):
    found = set()
    for file in files:
        with suppress(FileNotFoundError):
            found.update(one.decode() for one in re.findall(rb"<\d{7}>", file.read_bytes()))
    return found


def fill(peer, rng, size, lineage=RUN, repeats=(1, 1, 2, 9, 30, 100, 1200)):
    """Gives each field's mark, by its node's ref and its name."""
    fields = [{name: f"<{next(_numbers):07}>" for name in "ab"} for _ in range(size)]
    nodes = peer.commit_many(
        Proposal("tool", lineage, "work", fields={k: v * rng.choice(repeats) for k, v in f.items()})
        for f in fields
    )
    return {(node.ref, k): v for node, f in zip(nodes, fields, strict=True) for k, v in f.items()}


@pytest.mark.parametrize("seed", range(2))
def test_no_row_leaves_a_copy_behind_whatever_was_done_before(tmp_path, seed):
    rng, folder = Random(seed), init_directory(tmp_path / "bank", BANK).path
    live, gone = {}, set()
    for turn in range(6):
        with fednode.open(folder) as peer:
            runs = {}
            for number in range(60):
                lineage = f"{RUN}/{rng.randrange(3)}/{turn}"
                live |= (marks := fill(peer, rng, 1 + number % 4, lineage))
                runs.setdefault(lineage, []).extend(marks)
            if turn == 2:
                peer.compact("0s")
            for lineage, name in rng.sample([(one, name) for one in runs for name in "ab"], 4):
                peer.erase(lineage, [name])
                gone.update(live.pop(place) for place in runs[lineage] if place[1] == name)
                assert not gone & marks_in(*data_files(folder), *folder.glob("cold/*/*"))
            stored = {(n.ref, k): v[:9] for n in peer.query(RUN) for k, v in n.fields.items()}
            assert stored == live
    assert set(live.values()) & marks_in(*data_files(folder))
    cli("fsck", "-C", folder)


def test_an_erasure_changes_as_few_pages_in_a_large_store(tmp_path):
    def pages_changed(size):
        folder = init_directory(tmp_path / str(size), BANK).path
        with fednode.open(folder) as peer:
            (ref, name), *_ = fill(peer, Random(0), 5)
            fill(peer, Random(0), size, f"{BANK}/other", repeats=[30])
        before = (folder / "store.sqlite").read_bytes()
        with fednode.open(folder) as peer:
            peer.erase(ref, [name])
        after = (folder / "store.sqlite").read_bytes()
        return sum(
            before[at:end] != after[at:end] for at, end in pairwise(range(0, len(after), 8192))
        )

    assert pages_changed(2000) <= 1.5 * pages_changed(200) < 40


@pytest.fixture
def pauses(monkeypatch):
    """It grows whenever a scrub waits outside the writer."""
    made = []
    monkeypatch.setattr(
        scrubbing, "time", SimpleNamespace(monotonic=lambda: made.append(1) or 0, sleep=sleep)
    )
    return made


@pytest.mark.parametrize("work", ["erase", "compact"])
def test_commits_go_on_while_a_scrub_waits_for_a_reader(folder, in_files, pauses, work):
    with fednode.open(folder) as peer, ThreadPoolExecutor() as pool:
        marks = fill(peer, Random(0), 20, repeats=[1])
        with snapshot(PeerDirectory.load(folder)) as reader:
            if work == "erase":
                done = pool.submit(peer.erase, RUN, all_fields=True)
            else:
                done = pool.submit(peer.compact, "0s")
            eventually(lambda: pauses or done.done())
            later = fill(peer, Random(1), 20, f"{BANK}/later", repeats=[1])
            assert not done.done()
            first = next(one for one in reader.nodes.entries(range(9)) if one.header.core.seq == 0)
            assert all(field.value for field in reader.nodes.body(first).fields)
        done.result(60)
        assert in_files() & {*marks.values(), *later.values()} == set(later.values())
    cli("fsck", "-C", folder)


@pytest.mark.parametrize("is_left_over", [False, True])
def test_no_commit_waits_for_a_vacuum_of_the_copy(tmp_path, postgres, pauses, is_left_over):
    folder = init_directory(tmp_path / "bank", BANK).path
    configure(folder, postgres)
    with (
        fednode.open(folder) as peer,
        ThreadPoolExecutor() as pool,
        pytest.importorskip("psycopg").connect(postgres) as vacuum,
    ):
        marks = set(fill(peer, Random(0), 3, repeats=[1]).values())
        lock = "LOCK TABLE bodies_new IN SHARE UPDATE EXCLUSIVE MODE"
        with snapshot(PeerDirectory.load(folder)):
            if is_left_over:
                execute(postgres, "CREATE TABLE bodies_new AS SELECT * FROM bodies")
                vacuum.execute(lock)
            done = pool.submit(peer.erase, RUN, all_fields=True)
            eventually(lambda: pauses or done.done())
            vacuum.execute(lock)
        pauses.clear()
        eventually(lambda: len(pauses) > 9 or done.done())
        fill(peer, Random(1), 1, f"{BANK}/later")
        assert not done.done()
        vacuum.rollback()
        done.result(60)
        assert not marks & marks_in(*data_files(folder, postgres))


def test_a_request_that_failed_leaves_no_copy_in_another_table(folder, in_files):
    with fednode.open(folder) as peer:
        ((ref, _), _), (_, mark) = fill(peer, Random(0), 1, repeats=[1]).items()
        peer.erase(ref, ["a"])
        clash = [
            Proposal("tool", f"{BANK}/other", name, key="same", fields={"b": mark}) for name in "xy"
        ]
        with pytest.raises(KeyConflict):
            peer.commit_many(clash)
        peer.erase(ref, ["b"])
        assert mark not in in_files()


def test_a_store_that_is_moved_back_into_keeps_nothing_erased_meanwhile(
    folder, in_files, store_url
):
    with fednode.open(folder) as peer:
        marks = set(fill(peer, Random(0), 3, repeats=[1]).values())
    with (
        closing(database_of(PeerDirectory.load(folder))) as database,
        closing(database.writer()) as session,
    ):
        # As a compaction that was killed leaves it.
        session.run("CREATE TABLE bodies_old AS SELECT * FROM bodies")
    cli("migrate", "--to", "sqlite://interim.sqlite", "-C", folder)
    with fednode.open(folder) as peer:
        peer.erase(RUN, all_fields=True)
    cli("migrate", "--to", store_url or "sqlite://", "-C", folder)
    with fednode.open(folder):
        assert not marks & in_files()


def test_an_erasure_that_gave_up_waiting_says_so_and_is_finished_later(
    folder, in_files, monkeypatch
):
    monkeypatch.setattr(store, "READER_PATIENCE_SECONDS", 0)
    with fednode.open(folder) as peer:
        marks = set(fill(peer, Random(0), 3, repeats=[1]).values())
        with (
            snapshot(PeerDirectory.load(folder)),
            pytest.raises(StorageFailure, match="a copy remains"),
        ):
            peer.erase(RUN, all_fields=True)
        assert cli("fsck", "--json", "-C", folder).json["unfinished"]
        monkeypatch.undo()
        peer.erase(RUN, all_fields=True)
        assert not marks & in_files()
    assert not cli("fsck", "--json", "-C", folder).json["unfinished"]


def test_work_that_stops_at_any_turn_is_finished_by_doing_it_again(folder, in_files, monkeypatch):
    monkeypatch.setattr(scrubbing, "_TURN_ROWS", 40)
    monkeypatch.setattr(destroying, "_TURN_NODES", 1)
    submit, left = Writer.submit, [-1]

    def failing(writer, work):
        if not left[0]:
            raise StorageFailure("the disk is full")
        left[0] -= 1
        return submit(writer, work)

    monkeypatch.setattr(Writer, "submit", failing)
    with fednode.open(folder) as peer:
        kept = fill(peer, Random(0), 3, f"{BANK}/kept", repeats=[1])
        is_cut_short, turns = True, count()
        while is_cut_short:
            lineage = f"{RUN}-{(turn := next(turns))}"
            marks = fill(peer, Random(turn), 1, lineage, repeats=[1])
            copy = {"text": f"as in {min(marks.values())}"}
            peer.commit(Proposal("tool", f"{BANK}/copies", "note", fields=copy))
            left[0], is_cut_short = turn, False
            try:
                peer.erase(lineage, all_fields=True, with_copies=True)
                peer.compact("0s")
            except StorageFailure:
                is_cut_short = True
            left[0] = -1
            assert peer.erase(lineage, all_fields=True, with_copies=True).complete
            assert not set(marks.values()) & in_files()
            is_cut_short &= turn < 24
        assert {(ref, name): peer.get(ref).fields[name] for ref, name in kept} == kept
    cli("fsck", "-C", folder)


def test_a_copy_from_postgresql_is_written_in_order(tmp_path, postgres):
    folder = init_directory(tmp_path / "bank", BANK).path
    configure(folder, postgres)
    with fednode.open(folder) as peer:
        marks = fill(peer, Random(0), 600, repeats=(1, 2, 9, 30))
    execute(postgres, "UPDATE bodies SET body = body WHERE position % 3 = 0")
    cli("backup", "--out", tmp_path / "copy", "-C", folder)
    text = (tmp_path / "copy/store.sqlite").read_bytes()
    assert {text.count(f'"{mark}'.encode()) for mark in list(marks.values())[::3]} == {1}


def test_the_first_erasure_in_a_first_release_store_copies_its_tables_anew(tmp_path):
    folder = Path(shutil.copytree(Path(__file__).parents[1] / "released/1/peer", tmp_path / "old"))
    for path in (folder / "fednode.toml", *(folder / "keys").iterdir()):
        path.chmod(0o600)
    (folder / "keys").chmod(0o700)
    cli("fsck", "-C", folder)

    def first_page_of_bodies():
        with (
            closing(database_of(PeerDirectory.load(folder))) as database,
            closing(database.reader()) as session,
        ):
            return session.one("SELECT rootpage FROM sqlite_schema WHERE name = 'bodies'")

    pages = [first_page_of_bodies()]
    for _ in range(2):
        with fednode.open(folder) as peer:
            (ref, name), *_ = fill(peer, Random(0), 1, repeats=[1])
            peer.erase(ref, [name])
        pages.append(first_page_of_bodies())
    assert pages[0] != pages[1] == pages[2]
    cli("fsck", "-C", folder)
