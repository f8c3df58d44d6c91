"""Ctrl-C at any moment, caught as a REPL would, leaves the peer and the client as they were."""

import dis
import itertools
import random
import signal
import sys
import threading
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import pytest

import fednode
from fednode import Proposal
from fednode.partition.commit import commit
from fednode.sdk import concurrency
from tests.faults.forking import busy
from tests.support.peers import BANK, eventually
from tests.support.sites import bank, embedded, lineage, run, served, site  # noqa: F401

# ruff: noqa: F811

# An interrupt in pure code elsewhere is no different from one at its call.
SHARING_STATE = tuple(
    str(Path(fednode.__file__).parent / folder)
    for folder in ("sdk", "store", "rpc", "peer", "daemon", "federation", "processes.py")
)
LEAVING_A_BLOCK = {"LOAD_CONST", "PRECALL", "CALL", "NOP", "SWAP", "POP_TOP"}


@cache
def unreachable(code):
    """From the end of a `with` block to its `__exit__`, CPython runs no signal's handler."""
    steps = list(dis.get_instructions(code))
    lines = {one.positions.lineno for one in steps if one.opname == "BEFORE_WITH"}
    return {
        one.offset
        for one in steps
        if one.positions.lineno in lines and one.opname in LEAVING_A_BLOCK
    }


def interrupted_everywhere(work):
    """Runs `work` again and again, each time up to an instruction that it has not stopped at."""
    stopped = set()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(SHARING_STATE):
            return None
        frame.f_trace_opcodes = True
        place = frame.f_code, frame.f_lasti
        if event == "opcode" and place not in stopped and place[1] not in unreachable(place[0]):
            stopped.add(place)
            raise KeyboardInterrupt
        return trace

    while True:
        before, earlier = len(stopped), sys.gettrace()
        with suppress(KeyboardInterrupt):
            sys.settrace(trace)
            try:
                work()
            finally:
                sys.settrace(earlier)
        if len(stopped) == before:
            assert before > 100
            return
        yield


@contextmanager
def keeping(bank, lineage):
    """Another thread writes all the while, and all that anyone was told is kept."""
    acknowledged = []

    def write():
        acknowledged.append(bank.commit(Proposal("tool", f"{lineage}/other", "t")).ref)
        threading.Event().wait(0.02)

    with busy(write):
        yield acknowledged
    assert set(acknowledged) <= {node.ref for node in bank.query(lineage, headers_only=True)}


def operations(bank, lineage, acknowledged):
    numbers = itertools.count()

    def one_commit():
        acknowledged.append(bank.commit(Proposal("tool", lineage, "t")).ref)

    def one_step():
        with bank.run(f"{lineage}/{next(numbers)}") as run, run.step("tool", "t") as step:
            step.output(x=1)
        acknowledged.append(step.outcome.ref)

    def one_query():
        assert list(bank.query(f"{lineage}/none")) == []

    return {"commit": one_commit, "step": one_step, "query": one_query}


@pytest.fixture(autouse=True)
def no_run_is_left_open(monkeypatch):
    monkeypatch.setattr(fednode.sdk.run.ambient, "_BLOCKS", fednode.sdk.run.ambient._Blocks())
    with fednode.sdk.run.ambient.among(()):
        yield


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("site", "name"),
    # The main thread's part of a step is the same wherever the peer is.
    [("embedded", "step"), *itertools.product(["embedded", "served"], ["commit", "query"])],
    indirect=["site"],
)
def test_at_every_instruction(bank, lineage, name):
    # A move of the endpoint's code must not take it out of this test.
    assert bank.endpoint.call.__code__.co_filename.startswith(SHARING_STATE)
    with keeping(bank, lineage) as acknowledged:
        # A run that has had a chat's history counts its own nodes.
        bank.commit(Proposal("prompt", lineage, "ask", fields={"messages": [{"content": "Hi."}]}))
        work = operations(bank, lineage, acknowledged)[name]
        work()
        for _ in interrupted_everywhere(work):
            work()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_by_real_signals(bank, lineage):
    chance, main = random.Random(0), threading.get_ident()
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with keeping(bank, lineage) as acknowledged:
        works = list(operations(bank, lineage, acknowledged).values())
        for work in works:
            work()
        for work in works * 30:
            ctrl_c = threading.Timer(0.001 + chance.random() / 100, signal.pthread_kill, (main, 2))
            with suppress(KeyboardInterrupt):
                ctrl_c.start()
                while ctrl_c.is_alive():
                    work()
            work()
    signal.signal(signal.SIGINT, earlier)


@contextmanager
def ctrl_c_in_the_writer(monkeypatch, kind):
    def note_labels(transaction, entry, parents):
        if entry.header.core.kind == kind:
            monkeypatch.undo()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert seen.wait(60)
        original(transaction, entry, parents)

    def interrupt(*_):
        seen.set()
        raise KeyboardInterrupt

    original, seen, grace = commit.note_labels, threading.Event(), concurrency.GRACE_SECONDS
    monkeypatch.setattr(commit, "note_labels", note_labels)
    earlier, concurrency.GRACE_SECONDS = signal.signal(signal.SIGINT, interrupt), 60
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGINT, earlier)
        concurrency.GRACE_SECONDS = grace


@pytest.mark.parametrize("site", ["embedded"], indirect=True)
@pytest.mark.parametrize(("kind", "again", "paid"), [("tool", 1, [1]), ("tool", 2, [2])])
def test_a_step_that_never_began_can_be_tried_again(run, monkeypatch, kind, again, paid):
    ran = []

    @run.recorded("tool")
    def pay(amount):
        ran.append(amount)

    with ctrl_c_in_the_writer(monkeypatch, kind):
        pay(1)
    pay(again)
    assert ran == paid
    outcomes = run.client.query(run.lineage, kind="outcome")
    assert [outcome.record["status"] for outcome in outcomes] == ["interrupted", "ok"]


@pytest.mark.parametrize("site", ["embedded"], indirect=True)
def test_a_step_that_has_ended_keeps_its_outcome(bank, run, monkeypatch):
    with ctrl_c_in_the_writer(monkeypatch, "outcome"):
        run.call("tool", "pay", lambda: "TX-1")
    assert bank.run(run.lineage, actor="agent").call("tool", "pay", lambda: "TX-2") == "TX-1"


def test_a_call_that_was_given_up_is_not_sent_again(served, monkeypatch):
    def away(*_):
        tries.append(None)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        eventually(concurrency.is_abandoned)
        raise fednode.errors.NoAnswer("away")

    tries = []
    monkeypatch.setattr(concurrency, "GRACE_SECONDS", 60)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with fednode.connect(served.peers[BANK], retry_for=3600) as client:
        monkeypatch.setattr(fednode.rpc.client.Connection, "call", away)
        with pytest.raises(KeyboardInterrupt):
            client.status()
    signal.signal(signal.SIGINT, earlier)
    assert len(tries) == 1
