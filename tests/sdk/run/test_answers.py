"""A person says no, or takes a while to say yes, and the agent waits or is told."""

import math
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from functools import partial

import anyio
import pytest

import fednode
from fednode import Refused, errors
from fednode.daemon.local import LocalFederation
from fednode.sdk.client.client import Client
from fednode.v1 import api_pb2 as api
from tests.support.peers import BANK, eventually
from tests.support.sites import NEVER, rejected

POLICY = """
[[rule]]
name = "one"
when = 'node.name == "wire"'
require = 'fields.amount <= 1000 || approved'
reason = "Too much."

[[rule]]
name = "two"
when = 'node.name == "buy"'
require = 'approved'
approvals = 2

[[rule]]
name = "brief"
when = 'node.name == "rush"'
require = 'approved'
approval_expires = "1s"

[[rule]]
name = "never"
when = 'node.name == "banned"'
require = 'false'
"""
NOTE = "Unknown payee: {0} %s \x1b[2J é"
LONG = 60


@pytest.fixture(scope="module", params=["open", "connect"])
def bank(request, tmp_path_factory):
    with LocalFederation(tmp_path_factory.mktemp("answers"), [BANK]) as peers:
        if request.param == "connect":
            peers.start(anchor_every=NEVER)
        with getattr(fednode, request.param)(peers[BANK]) as bank:
            bank.set_policy(POLICY)
            yield bank


@pytest.fixture
def threads():
    with ThreadPoolExecutor(2) as pool:
        yield pool


class Agent:
    """Each one stands for a new process."""

    def __init__(self, bank, lineage, sent=None):
        self.run, self.sent = bank.run(lineage, actor="agent"), [] if sent is None else sent

    def call(self, name="wire", amount=5000, **options):
        def send(amount):
            self.sent.append(amount)
            return "TX"

        return self.run.call("tool", name, send, {"amount": amount}, **options)

    def refused(self, *args, **options):
        with pytest.raises(Refused) as raised:
            self.call(*args, **options)
        return raised.value


def refusals(bank, lineage):
    return list(bank.query(lineage, kind="refusal"))


def asked(bank, lineage):
    return eventually(lambda: next(bank.waiting(lineage), None))


def told(refused):
    return refused.approvable, refused.denied_by, refused.note, refused.reason


def test_a_denied_step_is_refused_with_the_note_and_waits_no_more(bank, lineage):
    agent = Agent(bank, lineage)
    first = agent.refused()
    assert told(first) == (True, None, None, "Too much.")
    denial = bank.deny(first, actor="cfo", note=NOTE)
    resumed = Agent(bank, lineage)
    for again in (agent.refused(), agent.refused(wait=LONG), resumed.refused(), resumed.refused()):
        for one in (again, pickle.loads(pickle.dumps(again))):
            assert told(one) == (False, "cfo", NOTE, f"Too much. Denied by cfo: {NOTE}")
            assert (one.refusal, one.denial, one.rules) == (first.refusal, denial, ["one"])
            assert "approve" not in one.remedy
    assert (refusals(bank, lineage), list(bank.waiting(lineage))) == ([first.refusal], [])
    assert (agent.call(amount=5), agent.sent) == ("TX", [5])
    assert agent.refused(amount=6000).approvable


def test_a_denial_is_found_among_many_repeats(bank, lineage):
    agent = Agent(bank, lineage)
    made = [agent.refused() for _ in range(7)]
    bank.deny(made[2], actor="cfo")
    assert told(agent.refused()) == (False, "cfo", None, "Too much. Denied by cfo.")
    assert len(refusals(bank, lineage)) == 7


@pytest.mark.parametrize("denied", [0, 2])
def test_a_denial_ends_every_refusal_of_that_step(bank, lineage, denied):
    agent = Agent(bank, lineage)
    made = [agent.refused() for _ in range(3)]
    other = agent.refused(amount=6000)
    bank.approve(made[1], actor="cfo")
    bank.deny(made[denied], actor="risk", note="No.")
    assert list(bank.waiting(lineage)) == [other.refusal]
    resumed = Agent(bank, lineage)
    for again in (agent.refused(), *(resumed.refused() for _ in made)):
        assert told(again)[:3] == (False, "risk", "No.")


def test_a_denied_step_starts_no_wait_from_another_place_in_its_run(bank, lineage):
    wire = fednode.governed("tool", "wire")(lambda amount: pytest.fail("it ran"))

    @fednode.governed
    def pay():
        try:
            wire(5000)
        except Refused as refused:
            return list(told(refused)[:3])

    with bank.run(lineage, actor="agent"):
        assert pay() == [True, None, None]
        denial = bank.deny(asked(bank, lineage), actor="cfo", note="No.")
        assert pay() == pay() == [False, "cfo", "No."]
        assert list(bank.waiting(lineage)) == []
        assert bank.wait_for_answer(refusals(bank, lineage)[-1], timeout=0).denied_by == "cfo"
        assert [one for one in bank.query(lineage, kind="denial") if "note" in one.fields] == [
            denial
        ]
        bank.erase(denial, ["note"])
        assert pay() == [False, "cfo", None]


def test_a_denial_cancels_an_approval_of_a_queued_step(bank, lineage):
    def enqueue():
        with pytest.raises(Refused) as raised:
            bank.run(lineage, actor="agent").enqueue("tool", "wire", {"amount": 5000})
        return raised.value

    bank.approve(first := enqueue(), actor="cfo")
    anyio.run(partial(bank.adeny, first.refusal.ref, actor="risk", note="No."))
    assert told(enqueue())[:3] == (False, "risk", "No.")
    assert (bank.claim_next(lineage), len(refusals(bank, lineage))) == (None, 1)


def test_bad_input_stores_nothing(bank, lineage):
    agent = Agent(bank, lineage)
    step, final, waits = agent.run.commit("tool", "a"), agent.refused("banned"), agent.refused()
    for wrong in (
        partial(bank.deny, step),
        partial(bank.deny, final),
        partial(bank.deny, waits, note=7),
        partial(bank.wait_for_answer, step, timeout=LONG),
        partial(bank.wait_for_answer, final, timeout=LONG),
        *(partial(bank.wait_for_answer, waits, timeout=t) for t in (-1, math.nan, "1", True, None)),
        partial(agent.call, wait=-1),
    ):
        with rejected(bank, "invalid-input"):
            wrong()


def test_a_wait_ends_with_the_answer(bank, lineage, threads):
    agent = Agent(bank, lineage)
    yes, no, never = (agent.refused(amount=amount) for amount in (2000, 3000, 4000))
    for timeout in (0, timedelta(milliseconds=20)):
        with pytest.raises(errors.StillWaiting):
            bank.wait_for_answer(yes, timeout=timeout)
    waits = [threads.submit(bank.wait_for_answer, one, timeout=LONG) for one in (yes, no, never)]
    bank.approve(yes, actor="cfo")
    assert waits[0].result()
    bank.deny(no, actor="cfo", note="No.")
    assert not waits[1].result()
    assert waits[1].result() == fednode.RefusalAnswer(False, denied_by="cfo", note="No.")
    agent.run.close()
    assert isinstance(waits[2].exception(), errors.RunEnded)


def test_a_step_that_waits_runs_once_and_resumes_alike(bank, lineage, threads):
    def program(agent):
        return agent.call(wait=LONG), agent.call(amount=5)

    sent = []
    done = threads.submit(program, Agent(bank, lineage, sent))
    bank.approve(asked(bank, lineage), actor="cfo")
    assert done.result() == program(Agent(bank, lineage, sent)) == ("TX", "TX")
    assert (sent, len(refusals(bank, lineage))) == ([5000, 5], 1)


def test_a_step_that_waits_in_vain_raises_its_one_refusal(bank, lineage, threads):
    agent = Agent(bank, lineage)
    first, second = agent.refused(wait=0.02), agent.refused(wait=0.02)
    assert (first.approvable, second.refusal) == (True, first.refusal)
    third = threads.submit(agent.refused, wait=LONG)
    bank.deny(first, actor="cfo", note="No.")
    assert (third.result().note, refusals(bank, lineage)) == ("No.", [first.refusal])
    assert not agent.refused("banned", wait=LONG).approvable


def test_a_resumed_step_does_not_wait_for_a_refusal_that_it_once_got_past(bank, lineage):
    agent = Agent(bank, lineage)
    agent.refused()
    bank.approve(agent.refused(), actor="cfo")
    agent.call()
    resumed = Agent(bank, lineage)
    resumed.refused(wait=math.inf)
    resumed.refused(wait=math.inf)
    assert (resumed.call(wait=math.inf), agent.sent, resumed.sent) == ("TX", [5000], [])


def test_arguments_that_change_in_the_wait_do_not_run(bank, lineage, threads):
    run, payees = bank.run(lineage, actor="agent"), ["Acme"]
    fields = {"amount": 5000, "payees": payees}
    done = threads.submit(run.call, "tool", "wire", lambda **_: "TX", fields, wait=LONG)
    refusal = asked(bank, lineage)
    payees.append("Eve")
    bank.approve(refusal, actor="cfo")
    assert isinstance(done.exception(), fednode.Diverged)


def test_one_approval_of_two_leaves_the_same_refusal_waiting(bank, lineage, threads):
    agent = Agent(bank, lineage)
    first = agent.refused("buy")
    bank.approve(first, actor="cfo")
    for again in (agent.refused("buy"), Agent(bank, lineage).refused("buy")):
        assert (again.refusal, again.approvable) == (first.refusal, True)
    with pytest.raises(errors.StillWaiting, match="1 of 2"):
        bank.wait_for_answer(first, timeout=0)
    done = threads.submit(agent.call, "buy", wait=LONG)
    bank.approve(first, actor="risk")
    assert (done.result(), agent.sent, refusals(bank, lineage)) == ("TX", [5000], [first.refusal])
    assert bank.wait_for_answer(first, timeout=0).approvers == ("cfo", "risk")


def test_an_approval_that_comes_just_after_a_try_is_used(bank, lineage, monkeypatch):
    agent = Agent(bank, lineage)
    first = agent.refused("buy")
    bank.approve(first, actor="cfo")
    send = Client.send

    def approving_after(self, proposals):
        try:
            return send(self, proposals)
        except errors.NotApproved:
            monkeypatch.undo()
            bank.approve(first, actor="risk")
            raise

    monkeypatch.setattr(Client, "send", approving_after)
    assert (agent.call("buy"), refusals(bank, lineage)) == ("TX", [first.refusal])


def test_an_expired_approval_leaves_the_same_refusal_waiting(bank, lineage):
    agent = Agent(bank, lineage)
    first = agent.refused("rush")
    bank.approve(first, actor="cfo")
    asked(bank, lineage)
    for again in (agent.refused("rush"), Agent(bank, lineage).refused("rush")):
        assert (again.refusal, again.approvable) == (first.refusal, True)
    assert refusals(bank, lineage) == [first.refusal]
    # On a loaded machine this one may expire too.
    while not agent.sent:
        bank.approve(asked(bank, lineage), actor="cfo")
        with suppress(Refused):
            Agent(bank, lineage, agent.sent).call("rush")
    assert agent.sent == [5000]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_async_waiters_leave_threads_to_commits_and_can_be_cancelled(bank, lineage, backend):
    run, sent = bank.run(lineage, actor="agent"), []

    @run.recorded("tool", "wire", wait=LONG)
    async def wire(amount):
        sent.append(amount)

    async def in_block():
        async with run.step("tool", "wire", {"amount": 4000}, wait=LONG):
            sent.append(4000)

    async def delegate():
        await run.adelegate("wire", fields={"amount": 5000}, expires=timedelta(hours=1), wait=LONG)
        sent.append(5000)

    async def until(condition):
        with anyio.fail_after(LONG):
            while not condition():  # noqa: ASYNC110
                await anyio.sleep(0.01)

    async def main():
        anyio.to_thread.current_default_thread_limiter().total_tokens = 1
        async with anyio.create_task_group() as tasks:
            for work in (partial(wire, 2000), partial(wire, 3000), in_block, delegate):
                tasks.start_soon(work)
            await until(lambda: len(refusals(bank, lineage)) == 4)
            by_amount = {one.fields["amount"]: one for one in refusals(bank, lineage)}
            tasks.start_soon(partial(bank.await_for_answer, by_amount[2000], timeout=math.inf))
            for amount in (5000, 4000, 3000):
                await bank.aapprove(by_amount[amount], actor="cfo")
                await until(lambda: amount in sent)  # noqa: B023
            tasks.cancel_scope.cancel()
        await bank.aapprove(by_amount[2000], actor="cfo")
        assert await bank.await_for_answer(by_amount[2000], timeout=0)
        assert 2000 not in sent
        await wire(2000)

    anyio.run(main, backend=backend)
    assert (sent, len(refusals(bank, lineage))) == ([5000, 4000, 3000, 2000], 4)


WAITER = """
import signal, sys, fednode
signal.signal(signal.SIGINT, signal.default_int_handler)
run = fednode.connect(sys.argv[1], retry_for=0).run(sys.argv[2], actor="agent")
try:
    run.commit("tool", "wire", {"amount": 5000})
except fednode.Refused as refused:
    try:
        print("waiting", flush=True)
        print(run.client.wait_for_answer(refused, timeout=600).note)
    except KeyboardInterrupt:
        print("interrupted")
"""


def test_a_wait_outlasts_restarts_and_ends_at_ctrl_c(tmp_path):
    with LocalFederation(tmp_path, [BANK]) as peers:
        peers.start(anchor_every=NEVER)
        with fednode.connect(peers[BANK]) as bank:
            bank.set_policy(POLICY)
        commands = ([sys.executable, "-c", WAITER, peers[BANK], f"{BANK}/{n}"] for n in "ab")
        waiters = [subprocess.Popen(one, stdout=subprocess.PIPE, text=True) for one in commands]
        try:
            assert [one.stdout.readline() for one in waiters] == ["waiting\n"] * 2
            for kill in (False, True):
                peers.stop(kill=kill)
                peers.start(anchor_every=NEVER)
            with fednode.connect(peers[BANK]) as bank:
                bank.deny(asked(bank, f"{BANK}/a"), actor="cfo", note="No.")
            waiters[1].send_signal(signal.SIGINT)
            assert [one.communicate(timeout=LONG)[0] for one in waiters] == [
                "No.\n",
                "interrupted\n",
            ]
        finally:
            for one in waiters:
                one.kill()


def test_a_raw_resend_is_told_of_the_denial(bank, lineage, request):
    wire = fednode.Proposal("tool", lineage, "wire", [], {"amount": 5000}, "k", "clerk")
    (refusal,) = bank.commit_many([wire])
    bank.deny(refusal, actor="ada", note="Unknown payee")
    with pytest.raises(Refused, match="Denied by ada: Unknown payee") as raised:
        bank.commit(wire)
    assert not raised.value.approvable
    if request.node.callspec.params["bank"] == "connect":
        resent = api.CommitRequest(proposals=[wire.encode()])
        (receipt,) = bank.endpoint.call(resent, api.CommitResponse).receipts
        assert not receipt.approvable
        assert receipt.reason == "Too much. Denied by ada: Unknown payee"
