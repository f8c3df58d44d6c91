"""Spans that wait for a parent are written anew in short turns, while they come and go."""

from contextlib import closing, suppress
from itertools import count, pairwise
from random import Random

import pytest

from fednode.errors import StorageFailure
from fednode.peer.directory import init_directory
from fednode.peer.directory_lock import COMMAND
from fednode.peer.open import OpenPeer
from fednode.store import scrubbing
from fednode.store.schema import UNSCRUBBED
from fednode.store.tables.spans import HeldSpan
from fednode.store.writer import Writer
from fednode.v1 import api_pb2 as api
from tests.store.test_scrubbing import _numbers, data_files, marks_in
from tests.support.peers import BANK, cli, configure


class Spans:
    """The store's held spans, beside what they should be."""

    def __init__(self, store):
        self.store, self.rng, self.expected = store, Random(0), {}

    def put(self, tables, key=None):
        key = key or (f"{BANK}/{self.rng.randrange(3)}", self.rng.randbytes(8).hex())
        mark = f"<{next(_numbers):07}>"
        pair = api.CommitRequest(proposals=[{"name": mark * self.rng.choice((1, 9, 700))}])
        tables.held_spans.put(HeldSpan(*key, "", 0, 0), pair)
        self.expected[key] = 0, mark

    def erase(self):
        def work(tables):
            for key in keys:
                self.put(tables, key)
            tables.meta.set(UNSCRUBBED, "yes")

        keys = self.rng.sample(sorted(self.expected), 5)
        marks = {self.expected[key][1] for key in keys}
        self.store.write(work)
        return marks

    def come_and_go(self, tables):
        gone, later = (HeldSpan(*k, "", 0, 0) for k in self.rng.sample(sorted(self.expected), 2))
        tables.held_spans.remove(gone)
        del self.expected[gone[:2]]
        tables.held_spans.requeue(later, received := self.rng.randrange(10**6))
        self.expected[later[:2]] = received, self.expected[later[:2]][1]
        self.put(tables)

    def stored(self):
        with self.store.reading() as tables:
            held = tables.held_spans
            return {
                one[:2]: (one.received, held.proposals(one).proposals[0].name[:9])
                for one in held.under(BANK)
            }


@pytest.fixture
def folder(tmp_path, store_url):
    path = init_directory(tmp_path / "bank", BANK).path
    configure(path, store_url)
    return path


@pytest.fixture
def spans(folder, monkeypatch):
    monkeypatch.setattr(scrubbing, "_TURN_SPANS", 20)
    monkeypatch.setattr(scrubbing, "_TURN_ROWS", 20)
    with closing(OpenPeer(folder, COMMAND)) as peer:
        spans = Spans(peer.coordinator.partition.store)
        spans.store.write(lambda tables: [spans.put(tables) for _ in range(70)])
        yield spans
        spans.store.write(lambda tables: tables.session.run("DELETE FROM held_spans"))
    cli("fsck", "-C", folder)


def test_spans_come_and_go_between_short_turns(spans, folder, store_url, monkeypatch):
    def after_a_commit(writer, work):
        submit(writer, spans.come_and_go)
        result = submit(writer, work)
        with spans.store.reading() as tables, suppress(StorageFailure):
            copied.add(tables.session.all("SELECT count(*) FROM held_spans_new")[0][0])
        return result

    def indexes():
        sql = "SELECT count(*) FROM sqlite_master WHERE type = 'index' AND tbl_name = 'held_spans'"
        if store_url:
            sql = "SELECT count(*) FROM pg_index WHERE indrelid = 'held_spans'::regclass"
        with spans.store.reading() as tables:
            return tables.session.all(sql)[0][0]

    submit = Writer.submit
    for _ in range(3):
        erased, copied = spans.erase(), set()
        with monkeypatch.context() as patch:
            patch.setattr(Writer, "submit", after_a_commit)
            spans.store.scrub()
        assert max(b - a for a, b in pairwise([*sorted(copied), 70])) <= 21
        assert (spans.stored(), indexes()) == (spans.expected, 3)
        assert not erased & marks_in(*data_files(folder, store_url))


def test_cut_short_at_any_turn_no_span_is_lost(spans, folder, store_url, monkeypatch):
    def failing(writer, work):
        if next(turns) == last:
            raise StorageFailure("the disk is full")
        return submit(writer, work)

    submit, is_cut_short, last = Writer.submit, True, 0
    # The other tables have a test of their own.
    monkeypatch.setattr(scrubbing, "APPENDED", ())
    while is_cut_short:
        erased, turns, is_cut_short, last = spans.erase(), count(1), True, last + 1
        with monkeypatch.context() as patch, suppress(StorageFailure):
            patch.setattr(Writer, "submit", failing)
            spans.store.scrub()
            is_cut_short = next(turns) > last
        assert spans.stored() == spans.expected
        # These may be in a copy that was left behind.
        erased |= spans.erase()
        spans.store.write(spans.come_and_go)
        spans.store.scrub()
        assert spans.stored() == spans.expected
        assert not erased & marks_in(*data_files(folder, store_url))
    assert last > 9


def test_a_scrub_that_is_not_due_only_reads(spans, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Writer, "submit", lambda *_: pytest.fail("it took the writer"))
        spans.store.scrub(waits=False)
