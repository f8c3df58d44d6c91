"""`follow` gives each matching node once, in order, whatever happens to the peer meanwhile."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import anyio
import pytest

import fednode
from fednode import Proposal, errors
from fednode.daemon.local import LocalFederation
from tests.support.peers import BANK
from tests.support.sites import NEVER

RUN = f"{BANK}/run"


@pytest.fixture
def peers(tmp_path):
    with LocalFederation(tmp_path, [BANK]) as peers:
        yield peers


def refs(nodes, count=None):
    return [node.ref for node in islice(nodes, count)]


@pytest.mark.parametrize("way", ["open", "connect"])
def test_racing_commits_are_each_given_once_and_in_order(peers, way):
    if way == "connect":
        peers.start(anchor_every=NEVER)
    with getattr(fednode, way)(peers[BANK]) as bank, ThreadPoolExecutor(4) as threads:
        root = bank.commit(Proposal("tool", RUN, "a", actor="ann"))
        filters = [{}, {"lineage": RUN}, {"lineage": f"{RUN}/1"}, {"descendants_of": root}]
        filters += [{"lineage": RUN, "kind": "tool", "name": "a", "actor": "ann"}]
        followers = [bank.follow(**one) for one in filters]

        def commit(number):
            lineage = (RUN, f"{RUN}/1", f"{BANK}/other")[number % 3]
            return bank.commit(Proposal("tool", lineage, "ab"[number % 2], [root], actor="ann"))

        committed = threads.map(commit, range(150))
        seen = [refs(follower, 20) for follower in followers]
        list(committed)
        last = bank.commit(Proposal("tool", f"{RUN}/1", "a", [root], actor="ann"))
        for one, follower, early in zip(filters, followers, seen, strict=True):
            expected = refs(bank.query(**one))
            assert early + refs(follower, len(expected) - 20) == expected
            assert expected[-1] == last.ref


def test_bad_filters_are_refused_by_the_call_itself(peers):
    with fednode.open(peers[BANK]) as bank:
        for wrong in ({"kind": "tools"}, {"actor": 7}, {"since": "soon"}):
            with pytest.raises(errors.InvalidInput):
                bank.follow(**wrong)


def test_a_follower_learns_that_the_log_was_replaced(peers, tmp_path):
    def commit(*names):
        with fednode.open(peers[BANK]) as bank:
            bank.commit_many(Proposal("tool", RUN, name) for name in names)

    commit("shared")
    shutil.copy(peers[BANK] / "store.sqlite", tmp_path / "earlier")
    commit("lost")
    with fednode.open(peers[BANK]) as first:
        follower = first.follow(RUN)
        assert [node.name for node in islice(follower, 2)] == ["shared", "lost"]
    shutil.copy(tmp_path / "earlier", peers[BANK] / "store.sqlite")
    commit("other", "longer")
    with fednode.open(peers[BANK]) as second:
        # As a connection comes to reach the restored peer.
        vars(first.endpoint).update(vars(second.endpoint))
        with pytest.raises(errors.InvalidInput, match="does not start with"):
            next(follower)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_async_followers_take_no_other_calls_thread_and_can_be_cancelled(peers, backend):
    async def follow(bank, seen):
        async for node in bank.afollow(RUN):
            await seen.send(node.name)

    async def main(bank):
        anyio.to_thread.current_default_thread_limiter().total_tokens = 1
        send, receive = anyio.create_memory_object_stream(10)
        async with send, receive, anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(follow, bank, send)
            for name in "ab":
                await bank.acommit(Proposal("tool", RUN, name))
                assert [await receive.receive() for _ in range(3)] == [name] * 3
                assert not anyio.to_thread.current_default_thread_limiter().borrowed_tokens
            tasks.cancel_scope.cancel()

    with fednode.open(peers[BANK]) as bank:
        anyio.run(main, bank, backend=backend)
