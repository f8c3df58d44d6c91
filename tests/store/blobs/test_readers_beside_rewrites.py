"""Whoever is reading an object when an erasure or a compaction discards it still reads it whole."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from threading import Event
from time import sleep
from types import SimpleNamespace

import pytest

import fednode
from fednode import Proposal
from fednode.errors import StorageFailure
from fednode.graph.refs import Ref
from fednode.partition.fsck.report import FsckReport
from fednode.peer.admin.backup import back_up
from fednode.peer.admin.fsck import fsck
from fednode.peer.directory import PeerDirectory, init_directory
from fednode.peer.storage import snapshot
from fednode.store import scrubbing, store
from fednode.store.blobs.bodies import Bodies
from fednode.store.blobs.folder import FolderObjects
from tests.support.peers import BANK, configure, eventually

RUN = f"{BANK}/run"
DOOMED, KEPT = "doomed-" * 300, "kept-" * 300
REWRITES = ["erase", "erase in a pack", "compact"]


class Bank:
    def __init__(self, peer, root, rewrite):
        self.peer, self.root = peer, root
        self.directory = PeerDirectory.load(root / "bank")
        self.refs = [
            peer.commit(Proposal("tool", RUN, "step", fields={"text": text})).ref
            for text in (DOOMED, KEPT)
        ]
        if rewrite == "erase in a pack":
            peer.compact("0s")
        erase = partial(peer.erase, self.refs[0], ["text"])
        self.rewrite = partial(peer.compact, "0s") if rewrite == "compact" else erase

    def copies(self):
        files = [one for one in (self.root / "shelf").rglob("*") if one.is_file()]
        return sum(DOOMED.encode() in one.read_bytes() for one in files)


@pytest.fixture
def bank(tmp_path, store_url, rewrite):
    path, shelf = init_directory(tmp_path / "bank", BANK).path, str(tmp_path / "shelf")
    configure(path, store_url, objects=shelf, cold=shelf, object_threshold=1024)
    with fednode.open(path) as peer:
        yield Bank(peer, tmp_path, rewrite)


@pytest.fixture
def waiting(monkeypatch):
    """It is set once a scrub waits for a reader."""
    event = Event()
    clock = SimpleNamespace(monotonic=lambda: event.set() or 0, sleep=sleep)
    monkeypatch.setattr(scrubbing, "time", clock)
    return event


@pytest.fixture
def cutting_in(bank, waiting, monkeypatch):
    """Before the block reads its first body, the rewrite goes as far as it can, and one commit."""

    @contextmanager
    def block():
        get, started = FolderObjects.get, []

        def late(objects, name, *part):
            if "store-" not in name:
                monkeypatch.setattr(FolderObjects, "get", get)
                started.append(pool.submit(bank.rewrite))
                eventually(lambda: waiting.is_set() or started[0].done())
                pool.submit(bank.peer.commit, Proposal("tool", f"{BANK}/later", "step")).result(60)
            return get(objects, name, *part)

        waiting.clear()
        monkeypatch.setattr(FolderObjects, "get", late)
        with ThreadPoolExecutor() as pool:
            yield
            started[0].result(60)

    return block


@pytest.mark.parametrize("rewrite", REWRITES)
def test_a_backup_is_whole(bank, cutting_in, rewrite, tmp_path):
    with cutting_in():
        back_up(bank.directory, tmp_path / "backup", FsckReport())
    with snapshot(PeerDirectory.load(tmp_path / "backup")) as copy:
        for ref, text in zip(bank.refs, (DOOMED, KEPT), strict=True):
            assert text.encode() in copy.body(copy.find(Ref.parse(ref))).SerializeToString()
    assert bank.copies() == (rewrite == "compact")


@pytest.mark.parametrize("rewrite", ["erase in a pack"])
def test_fsck_finds_no_fault(bank, cutting_in):
    with cutting_in():
        assert fsck(bank.directory, FsckReport()).problems == []
    assert not bank.copies()


@pytest.mark.parametrize("rewrite", ["erase in a pack", "compact"])
def test_a_query_follows_a_body_that_has_moved(bank, cutting_in):
    with cutting_in():
        nodes = {node.ref: node for node in bank.peer.query(RUN)}
    assert nodes[bank.refs[1]].fields["text"] == KEPT


@pytest.mark.parametrize("rewrite", ["erase in a pack"])
def test_a_pack_outlasts_a_snapshot_from_just_before_it_was_written_anew(
    bank, waiting, monkeypatch
):
    repack, reached, go_on = Bodies._repack, Event(), Event()

    def late(*arguments):
        reached.set()
        assert go_on.wait(60)
        repack(*arguments)

    monkeypatch.setattr(Bodies, "_repack", late)
    with ThreadPoolExecutor() as pool:
        done = pool.submit(bank.rewrite)
        assert reached.wait(60)
        with snapshot(bank.directory) as reader:
            kept = reader.find(Ref.parse(bank.refs[1]))
            waiting.clear()
            go_on.set()
            eventually(lambda: waiting.is_set() or done.done())
            assert KEPT.encode() in reader.body(kept).SerializeToString()
        done.result(60)
    assert not bank.copies()


@pytest.mark.parametrize("rewrite", ["erase in a pack"])
def test_an_object_that_a_reader_kept_goes_with_the_next_erasure(bank, monkeypatch):
    with monkeypatch.context() as impatient, snapshot(bank.directory):
        impatient.setattr(store, "READER_PATIENCE_SECONDS", 0)
        with pytest.raises(StorageFailure, match="a copy remains"):
            bank.rewrite()
    assert bank.copies() == 1
    bank.rewrite()
    assert not bank.copies()
    assert fsck(bank.directory, FsckReport()).problems == []


@pytest.mark.parametrize("rewrite", ["erase"])
def test_an_object_goes_though_its_commit_has_not_been_answered_yet(bank, monkeypatch):
    uploaded = Bodies.uploaded

    @contextmanager
    def erasing_after(*arguments):
        with uploaded(*arguments) as extents:
            yield extents
            bank.peer.erase(RUN, all_fields=True)

    monkeypatch.setattr(Bodies, "uploaded", erasing_after)
    bank.peer.commit(Proposal("tool", RUN, "late", fields={"text": DOOMED}))
    assert not bank.copies()
