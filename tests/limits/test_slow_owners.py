"""`fetch` gives up on an owner that stalls or trickles, and waits for one that is only slow."""

from types import SimpleNamespace

import pytest

import fednode
from fednode.daemon.local import LocalFederation
from fednode.errors import NoAnswer
from fednode.sdk.client import fetch as answers
from fednode.v1 import api_pb2 as api
from tests.support.operations import served
from tests.support.peers import BANK

RUN = f"{BANK}/run"
KIB = 1024
# As the file says, the owner sends so many bytes, and then so many more after each pause.
PACED = """
import pathlib, time
from fednode.peer.api import evidence

def paced(records):
    sent, size, pause = map(int, pathlib.Path({file!r}).read_text().split())
    whole = b"".join(evidence.bundle.encode(records))
    if sent:
        yield whole[:sent]
    while sent < len(whole):
        time.sleep(pause / 1000)
        yield whole[sent : sent + size]
        sent += size

evidence._chunks = paced
"""


@pytest.fixture(scope="module")
def fetch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("owner")
    file, grant = folder / "pace", folder / "grant"

    def paced(pace, **limits):
        file.write_text(pace)
        trust = peers[BANK] / "federation.txt"
        return fednode.fetch(RUN, grants=[grant], trust=trust, out=folder / "out", limits=limits)

    with (
        LocalFederation(folder / "peers", [BANK]) as peers,
        served(peers[BANK], PACED.format(file=str(file))) as process,
    ):
        with fednode.connect(peers[BANK]) as bank:
            bank.commit(fednode.Proposal("tool", RUN, "a", fields={"text": "x" * 640 * KIB}))
            bank.create_grant(lineage=RUN, out=grant, reveal_all=True)
        yield paced
        # It would wait for the calls that sleep.
        process.kill()


def test_an_owner_that_pauses(fetch):
    assert fetch("0 200000 50").report.verdict == "verified"


@pytest.mark.parametrize(
    "pace",
    ["0 0 999999", "600000 0 999999", "0 1 50", "0 0 10"],
    ids=["silent", "stalls midway", "trickles", "sends empty replies"],
)
def test_an_owner_that_would_never_finish(fetch, pace):
    with pytest.raises(NoAnswer, match="wait=1 ") as raised:
        fetch(pace, wait=1)
    assert "--limit wait=4" in raised.value.remedy


@pytest.fixture
def ask(monkeypatch):
    """Counts the replies to one call, each of that size and after so many seconds."""
    clock, patience = SimpleNamespace(now=0), answers.Patience(300)
    monkeypatch.setattr(answers, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def count(replies, size, seconds):
        def stream(_request, reply):
            for _ in range(replies):
                clock.now += seconds
                yield reply(chunk=bytes(size))

        owner = SimpleNamespace(partition=BANK, stream=stream)
        return sum(1 for _ in patience.replies(owner, api.FetchRequest()))

    return count


def test_a_slow_link_and_many_small_calls_outlast_the_limit(ask):
    assert ask(50, 1024 * KIB, 64) == 50
    assert sum(ask(1, 100, 2) for _ in range(200)) == 200


def test_waiting_adds_up_over_calls_and_then_none_is_made(ask):
    assert ask(1, 100, 200) == 1
    for seconds in 200, 0:
        with pytest.raises(NoAnswer, match="wait=300 "):
            ask(1, 100, seconds)
