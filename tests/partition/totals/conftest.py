from datetime import UTC, datetime

import pytest

import fednode
from fednode.peer import open as opening
from fednode.peer.directory import init_directory
from tests.support.peers import BANK, configure


class Clock:
    def __init__(self):
        self.go_to("2026-03-10T12:00:30")

    def go_to(self, time):
        self.now = int(datetime.fromisoformat(time).replace(tzinfo=UTC).timestamp()) * 10**6

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(opening, "_now", Clock())
    return opening._now


@pytest.fixture
def url():
    """A test on both databases parametrizes this."""
    return ""


@pytest.fixture
def folder(tmp_path, url, request):
    store = url and request.getfixturevalue("postgres")
    configure(init_directory(tmp_path / "bank", BANK).path, store)
    return tmp_path / "bank"


@pytest.fixture
def bank(folder, clock):
    with fednode.open(folder) as peer:
        yield peer
