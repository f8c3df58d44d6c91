"""Answers that a replica keeps open between their pages."""

from contextlib import closing

import pytest

from fednode.errors import CutOff
from fednode.replication.execution import reads
from fednode.replication.execution.store import ReplicaStore
from fednode.store.sql.sqlite import Sqlite
from fednode.v1 import api_pb2 as api
from tests.support.peers import BANK


def test_abandoned_answers_give_way_to_one_that_is_being_read(tmp_path, monkeypatch):
    monkeypatch.setattr(reads, "_MOST_OPEN", 3)
    monkeypatch.setattr(reads, "_ANSWER_BYTES", 1)
    with closing(ReplicaStore(Sqlite(tmp_path / "store"), BANK, "sha256", tmp_path)) as store:
        open_answers, views = reads.Reads(store), []

        def begin():
            views.append(store.new_view())
            pages = (api.QueryResponse(size=number) for number in range(1, 100))
            return open_answers.begin("key", pages, views[-1])

        answer, abandoned = begin(), begin()
        for number in range(2, 10):
            begin()
            answer = open_answers.more("key", answer.cursor)
            assert api.QueryResponse.FromString(answer.pages[0]).size == number
        with pytest.raises(CutOff):
            open_answers.more("key", abandoned.cursor)
        assert sum(not view.is_ended for view in views) == 3
