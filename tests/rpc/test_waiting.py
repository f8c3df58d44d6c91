"""Waiting for the log to grow: who is woken, what ends a wait, and what waiters cannot hold up."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import fednode
from fednode import errors
from fednode.daemon.local import LocalFederation
from fednode.peer.directory import init_directory
from fednode.rpc.long_waits import MOST_LOG_WAITERS
from fednode.v1 import api_pb2 as api
from tests.support.peers import BANK, eventually

STEP = fednode.Proposal("tool", f"{BANK}/run", "work")


@pytest.fixture(scope="module")
def peers(tmp_path_factory):
    with LocalFederation(tmp_path_factory.mktemp("waiting"), [BANK]) as peers:
        peers.start(anchor_every=3600)
        yield peers


@pytest.fixture
def owner(peers):
    with fednode.connect(peers[BANK], retry_for=0) as owner:
        yield owner


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as threads:
        yield threads


def wait(peer, size=0, milliseconds=0, mark=b"", lineage=""):
    request = api.WaitRequest(size=size, milliseconds=milliseconds, mark=mark, lineage=lineage)
    return peer.endpoint.call(request, api.WaitResponse)


def begin_wait(peer, size, lineage=""):
    """A call that is on its way when this returns, and needs no thread."""
    connection = peer.endpoint._connection
    data = api.WaitRequest(size=size, milliseconds=30_000, lineage=lineage).SerializeToString()
    send = connection._open().unary_unary("/fednode.v1.ApiService/Wait")
    return send.future(data, metadata=connection._headers(data))


def code_of(call):
    return dict(call.trailing_metadata())["fednode-code"]


def test_a_wait_ends_at_its_deadline_or_once_the_log_has_grown(owner):
    end = wait(owner)
    assert wait(owner, end.size, 50, end.mark) == api.WaitResponse(size=end.size, mark=end.mark)
    waiting = begin_wait(owner, end.size)
    node = owner.commit(STEP)
    assert api.WaitResponse.FromString(waiting.result()).size == node.index + 1
    assert wait(owner, end.size, 30_000, end.mark).size == node.index + 1


def test_only_a_node_under_its_lineage_is_news_to_a_waiter(owner, tmp_path):
    quiet, size = f"{BANK}/quiet", wait(owner).size
    owner.create_token("reader", "r", lineage=quiet, out=tmp_path / "r")
    with fednode.connect(tmp_path / "r") as reader:
        calls = [begin_wait(owner, size, quiet), begin_wait(reader, size)]
        near = owner.commit(fednode.Proposal("tool", f"{quiet}er", "work"))
        end = wait(reader, size, 50)
        assert (end.size, end.has_news) == (near.index + 1, False)
        inside = owner.commit(fednode.Proposal("tool", f"{quiet}/below", "work"))
        ends = [api.WaitResponse.FromString(call.result()) for call in calls]
        for end in (*ends, wait(reader, size, 30_000)):
            assert (end.size, end.has_news) == (inside.index + 1, True)
        with pytest.raises(errors.Forbidden):
            wait(reader, lineage=STEP.lineage)


def test_a_wait_on_some_other_log_is_refused(owner):
    owner.commit(STEP)
    end = wait(owner)
    for size, mark in ((end.size + 1, b""), (end.size - 1, end.mark)):
        with pytest.raises(errors.InvalidInput, match="does not start with"):
            wait(owner, size, 30_000, mark)


def test_an_embedded_waiter_is_woken_by_a_commit_and_by_closing(tmp_path, store_url, threads):
    init_directory(tmp_path, BANK, store=store_url)
    with fednode.open(tmp_path) as bank:
        waiting = threads.submit(wait, bank, wait(bank).size, 30_000)
        size = bank.commit(STEP).index + 1
        assert waiting.result().size == size
        waiting = threads.submit(wait, bank, size, 30_000)
        # It would wait for a waiter that held a snapshot.
        bank.endpoint._peer.coordinator.partition.store.scrub()
    with pytest.raises(errors.Closed):
        waiting.result()


def test_a_wait_ends_when_its_token_is_revoked_or_expires(owner, tmp_path):
    token_id = owner.create_token("agent", "a", out=tmp_path / "a")
    with fednode.connect(tmp_path / "a") as agent:
        waiting = begin_wait(agent, wait(agent).size)
        agent.status()
        owner.revoke_token(token_id)
        assert code_of(waiting) == "unauthenticated"
    owner.create_token("agent", "b", expires="3s", out=tmp_path / "b")
    with fednode.connect(tmp_path / "b") as agent:
        assert code_of(begin_wait(agent, wait(owner).size)) == "unauthenticated"


def fill(owner):
    size = wait(owner).size
    calls = [begin_wait(owner, size) for _ in range(MOST_LOG_WAITERS + 1)]
    (refused,) = eventually(lambda: [call for call in calls if call.done()])
    assert code_of(refused) == "overloaded"
    return [call for call in calls if call is not refused]


def test_as_many_waiters_as_may_be_hold_up_nothing_and_are_all_woken(owner):
    calls = fill(owner)
    assert owner.status()["partition"] == BANK
    list(owner.query(BANK))
    node = owner.commit(STEP)
    assert {api.WaitResponse.FromString(call.result()).size for call in calls} == {node.index + 1}


def test_stopping_the_peer_ends_every_wait(peers, owner):
    calls = fill(owner)
    assert peers.stop() == [0]
    try:
        assert {code_of(call) for call in calls} == {"draining"}
    finally:
        peers.start(anchor_every=3600)
