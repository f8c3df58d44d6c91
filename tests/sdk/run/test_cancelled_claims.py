"""A claimed step whose block never began is not left in doubt."""

import asyncio
import os
import signal

import anyio
import pytest

from fednode.errors import InvalidInput
from fednode.sdk import concurrency
from fednode.sdk.client.client import in_run
from fednode.sdk.run.claims import Claim
from tests.support.cancelling import cancelled_in_commit, during_commit, statuses
from tests.support.peers import eventually

pytestmark = pytest.mark.parametrize("site", ["embedded", "served"], indirect=True)


def produce(bank, run):
    return bank.run(run.lineage, actor="agent").enqueue("tool", "pay")


def running(bank, run):
    return len(in_run(bank, run.lineage, pending="running"))


def assert_runs_once_later(bank, run):
    assert eventually(lambda: statuses(bank, run.lineage)) == ["interrupted"]
    assert running(bank, run) == 0
    produce(bank, run)
    with bank.claim_next(run.lineage, actor="worker"):
        pass
    produce(bank, run)
    assert bank.claim_next(run.lineage, actor="worker") is None
    assert statuses(bank, run.lineage) == ["interrupted", "ok"]


@pytest.mark.parametrize("by_ref", [True, False])
def test_cancelled_while_the_peer_grants_it(bank, run, by_ref):
    queued = produce(bank, run)
    claim, what = (bank.aclaim, queued) if by_ref else (bank.aclaim_next, run.lineage)
    asyncio.run(cancelled_in_commit(claim(what, actor="worker"), "dispatch"))
    assert_runs_once_later(bank, run)


@pytest.mark.parametrize("by_ref", [True, False])
def test_ctrl_c_while_the_peer_grants_it(bank, run, by_ref):
    def interrupt():
        os.kill(os.getpid(), signal.SIGINT)
        eventually(concurrency.is_abandoned)

    queued = produce(bank, run)
    claim, what = (bank.claim, queued) if by_ref else (bank.claim_next, run.lineage)
    with during_commit("dispatch", interrupt), pytest.raises(KeyboardInterrupt):
        claim(what, actor="worker")
    assert_runs_once_later(bank, run)


@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_cancelled_between_the_claim_and_its_block(bank, run, library):
    async def main():
        with anyio.CancelScope() as scope:
            scope.cancel()
            async with claim:
                pytest.fail("the block ran")

    claim = bank.claim(produce(bank, run), actor="worker")
    anyio.run(main, backend=library)
    assert_runs_once_later(bank, run)
    with pytest.raises(InvalidInput, match="interrupted"), claim:
        pytest.fail("the block ran")


def test_ctrl_c_while_it_is_entered(bank, run, monkeypatch):
    def interrupted(claim):
        os.kill(os.getpid(), signal.SIGINT)
        eventually(concurrency.is_abandoned)
        return admit(claim)

    admit, claim = Claim._admit, bank.claim(produce(bank, run), actor="worker")
    with monkeypatch.context() as patch:
        patch.setattr(Claim, "_admit", interrupted)
        with pytest.raises(KeyboardInterrupt), claim:
            pytest.fail("the block ran")
    assert_runs_once_later(bank, run)


def test_cancelled_inside_the_block_it_stays_in_doubt(bank, run):
    async def main():
        with anyio.CancelScope() as scope:
            async with await bank.aclaim(produce(bank, run), actor="worker"):
                scope.cancel()
                await anyio.sleep_forever()

    anyio.run(main)
    assert (statuses(bank, run.lineage), running(bank, run)) == ([], 1)
