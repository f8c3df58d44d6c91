import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import fednode
from fednode.daemon.local import LocalFederation
from tests.support.peers import BANK
from tests.support.sites import rejected


@pytest.fixture
def site(served):
    return served


@pytest.fixture
def sent():
    return []


@pytest.fixture
def wire(sent):
    @fednode.governed
    def wire(amount):
        sent.append(amount)
        return f"TX-{len(sent)}"

    return wire


@fednode.governed("prompt", name="read", labels=["pii"])
async def read_customer():
    return "Ada"


def test_it_is_gated_and_resumes(bank, lineage, wire, sent):
    for _ in range(2):
        with bank.run(lineage):
            assert wire(900) == "TX-1"
            with pytest.raises(fednode.Refused):
                wire(5000)
    with rejected(bank, "no-run", "outside any run"):
        wire(1)
    assert sent == [900]


def test_methods_leave_out_their_receiver(bank, lineage):
    class Account:
        @fednode.governed
        def pay(self, amount=3):
            return amount

        @fednode.governed(name="make")
        @classmethod
        def create(cls, owner):
            return owner

    with bank.run(lineage):
        assert (Account().pay(), Account.create("a")) == (3, "a")
    assert [n.fields for n in bank.query(lineage, kind="tool")] == [{"amount": 3}, {"owner": "a"}]


def test_tasks_keep_to_their_own_runs(bank, lineage, wire):
    async def work(name):
        async with bank.run(f"{lineage}/{name}"):
            await asyncio.create_task(read_customer())
            await asyncio.to_thread(fednode.carry(wire), 1)

    async def both():
        await asyncio.gather(work("a"), work("b"))

    asyncio.run(both())
    for name in "ab":
        _, answer, step, _ = bank.query(f"{lineage}/{name}")
        assert step.parents == [answer.ref]
        assert "pii" in str(step.envelope.labels)


def test_a_job_encloses_its_steps(bank, run, wire):
    async def work(order):
        async with bank.accept(order, actor="clerk") as job:
            wire(1)
        return job

    with run:
        job = asyncio.run(work(run.delegate("pay")))
        wire(2)
    assert [n.fields for n in bank.query(job.lineage, kind="tool")] == [{"amount": 1}]
    assert [n.fields for n in bank.query(run.lineage, kind="tool")] == [{"amount": 2}]


def test_a_bare_thread_gets_a_run_only_when_it_is_certain(bank, lineage, wire, sent):
    with ThreadPoolExecutor(1) as older, ThreadPoolExecutor(1) as newer:
        older.submit(threading.get_ident).result()
        with bank.run(lineage):
            newer.submit(wire, 1).result()
            with rejected(bank, "no-run", "not certain"):
                older.submit(wire, 2).result()
            older.submit(fednode.carry(wire), 3).result()
            with bank.run(f"{lineage}/other"), rejected(bank, "no-run"):
                newer.submit(wire, 4).result()
            with rejected(bank, "no-run"):
                newer.submit(wire, 5).result()
    assert sent == [1, 3]


def test_it_works_under_trio(bank, lineage, wire, sent):
    @fednode.governed(name="wire")
    async def awire(amount):
        sent.append(amount)

    async def child():
        await read_customer()
        with pytest.raises(fednode.Refused):
            await awire(5000)
        await trio.to_thread.run_sync(wire, 1)

    async def main():
        async with bank.run(lineage):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(child)
            await awire(2)

    trio.run(main)
    (read,) = bank.query(lineage, kind="prompt")
    first, second = bank.query(lineage, kind="tool")
    assert (sent, first.parents) == ([1, 2], [read.outcome["ref"]])
    assert "pii" in str(second.envelope.labels)


def test_a_slow_policy_is_waited_for(bank, lineage, wire, sent, monkeypatch):
    send = bank.send

    def slowly(proposals):
        time.sleep(0.2)
        return send(proposals)

    monkeypatch.setattr(bank, "send", slowly)
    with bank.run(lineage), pytest.raises(fednode.Refused):
        wire(5000)
    assert sent == []


def test_nothing_runs_with_the_peer_down(tmp_path, wire, sent):
    with LocalFederation(tmp_path, [BANK]) as peers:
        peers.start(BANK)
        with fednode.connect(peers[BANK]) as bank, bank.run(f"{BANK}/down"):
            wire(1)
            peers.stop(BANK)
            with pytest.raises(fednode.errors.Unreachable):
                wire(2)
    assert sent == [1]
