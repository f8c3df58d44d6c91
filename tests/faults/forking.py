"""Programs that fork. Each is run as `python -m tests.faults.forking NAME DIRECTORY ...`."""

import asyncio
import gc
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import pytest

import fednode
from fednode import Proposal, processes
from fednode.sdk.client import seen_secrets
from tests.support.peers import BANK

PATIENCE = 60
RUN = f"{BANK}/forks/{os.getpid()}"


def forked(work, *, after=None):
    """Runs `work` in a child that ends as a program does. Gives a function that waits for it."""
    if pid := os.fork():
        return lambda: _check_exit(pid)
    signal.alarm(PATIENCE)
    try:
        if after is not None:
            os.read(after, 1)
        work()
    except (Exception, pytest.fail.Exception):
        traceback.print_exc()
        os._exit(1)
    sys.exit(0)


def _check_exit(pid):
    assert os.waitpid(pid, 0)[1] == 0


@contextmanager
def inherited(match=None):
    with pytest.raises(fednode.errors.Inherited, match=match):
        yield


def commit(peer):
    return peer.commit(Proposal("tool", RUN, "t")).ref


def steps(peer, name):
    with peer.run(f"{RUN}/{name}", actor="a") as run:
        for _ in range(3):
            with run.step("tool", "t") as step:
                step.output(pid=os.getpid())
            assert peer.get(step.outcome).fields == {"pid": os.getpid()}


@contextmanager
def busy(work):
    """Two threads keep at it. None of them may fail."""
    stop, failures = threading.Event(), []

    def keep_on():
        try:
            while not stop.is_set():
                work()
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=keep_on, daemon=True) for _ in range(2)]
    for thread in threads:
        thread.start()
    yield
    stop.set()
    for thread in threads:
        thread.join()
    assert failures == []


def every_use_of_an_embedded_peer(directory):
    def child():
        uses = [
            lambda: commit(peer),
            lambda: peer.get(acknowledged[0]),
            lambda: peer.query(RUN),
            lambda: list(unread),
            lambda: steps(peer, "child"),
            lambda: asyncio.run(peer.astatus()),
            peer.anchor,
            lambda: fednode.open(directory),
        ]
        for use in uses:
            with inherited():
                use()
        peer.close()
        gc.collect()

    peer = fednode.open(directory)
    acknowledged = [commit(peer)]
    unread = peer.query(RUN)
    with busy(lambda: acknowledged.append(commit(peer))):
        for _ in range(3):
            forked(child)()
    with pytest.raises(fednode.errors.DirectoryBusy, match=str(os.getpid())):
        fednode.open(directory)
    peer.close()
    with fednode.open(directory) as again:
        assert {node.ref for node in again.query(RUN)} == set(acknowledged)


def a_child_outlives_a_killed_parent(directory):
    """The child ends when standard input does, and leaves the parent's `with` block."""
    with fednode.open(directory) as peer:
        ref = commit(peer)
        ready, tell = os.pipe()
        if os.fork():
            os.read(ready, 1)
            print(ref, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        os.write(tell, b".")
        sys.stdin.read()
    del peer
    gc.collect()


def a_child_opens_once_the_parent_has_closed(directory, other):
    def child():
        with inherited("was open"):
            fednode.open(directory)
        with fednode.open(other) as own:
            steps(own, "child")

    closed, tell = os.pipe()
    peer = fednode.open(directory)
    wait = forked(child, after=closed)
    peer.close()
    os.write(tell, b".")
    wait()
    forked(lambda: steps(fednode.open(directory), "later"))()


def a_fork_in_a_transaction(directory, other):
    def stuck(*_):
        inside.set()
        may_end.wait()

    def child():
        with inherited("in the middle"):
            fednode.open(other)
        peer.close()

    processes.PATIENCE_SECONDS = 0.05
    inside, may_end, acknowledged = threading.Event(), threading.Event(), []
    peer = fednode.open(directory)
    fednode.partition.commit.commit.note_labels = stuck
    thread = threading.Thread(target=lambda: acknowledged.append(commit(peer)))
    thread.start()
    inside.wait()
    forked(child)()
    may_end.set()
    thread.join()
    peer.close()
    assert [node.ref for node in fednode.open(directory).query(RUN)] == acknowledged != []


def a_client(directory, state):
    def grandchild():
        forked(lambda: steps(peer, os.getpid()))()

    def children():
        waits = [
            forked(lambda: steps(peer, os.getpid())),
            forked(lambda: steps(fednode.connect(directory), os.getpid())),
            forked(grandchild),
            forked(peer.close),
        ]
        for wait in waits:
            wait()

    peer = fednode.connect(directory)
    for _ in range({"used": 1, "streaming": 10}.get(state, 0)):
        commit(peer)
    with busy(lambda: commit(peer) if state == "busy" else threading.Event().wait(0.1)):
        children()
    steps(peer, "parent")


def a_query_that_is_half_read(directory):
    def child():
        with inherited():
            list(nodes)
        steps(peer, "child")

    peer = fednode.connect(directory)
    peer.commit_many([Proposal("tool", RUN, "t", [], {"x": bytes(2**20)}) for _ in range(12)])
    nodes = peer.query(RUN)
    forked(child)()
    forked(gc.collect)()
    assert len(list(nodes)) == 12


def fork_support_is_off(directory):
    def child():
        for client in (peer, fednode.connect(directory)):
            with inherited("GRPC_ENABLE_FORK_SUPPORT"):
                commit(client)

    peer = fednode.connect(directory)
    forked(lambda: steps(peer, "before"))()
    commit(peer)
    forked(child)()
    commit(peer)


def grpc_hangs_in_the_child(directory):
    def child():
        # Nothing that the parent does through fednode is known to cause this.
        fednode.rpc.after_fork.PROBE_SECONDS = 0.1
        fednode.rpc.client._ask_health = lambda *_: threading.Event().wait()
        for _ in range(2):
            with inherited("gRPC"):
                commit(peer)

    peer = fednode.connect(directory)
    commit(peer)
    forked(child)()


def another_library_has_used_grpc(directory):
    import grpc

    from fednode.rpc.credentials import OWNER_TOKEN, AccessToken, read_credential
    from fednode.trust.certificate import TLS_NAME

    token = read_credential(Path(directory, OWNER_TOKEN), AccessToken)
    roots = grpc.ssl_channel_credentials(token.certificate.encode())
    options = [("grpc.ssl_target_name_override", TLS_NAME), ("grpc.enable_http_proxy", 0)]
    channel = grpc.secure_channel(token.address, roots, options)
    check = channel.unary_unary("/grpc.health.v1.Health/Check")
    check(b"")
    forked(lambda: steps(fednode.connect(directory), "child"))()
    assert check(b"")


def a_run(directory):
    @fednode.governed
    def work():
        ran.append(os.getpid())

    def child():
        uses = [work, lambda: run.commit("tool", "t", key="own"), run.close, run.__enter__]
        uses += [lambda: step.label("lost"), step.end, lambda: next(stream)]
        for use in uses:
            with inherited("this run"):
                use()
        assert ran == []
        with peer.run(f"{RUN}/child", actor="a"):
            work()
            thread = threading.Thread(target=work)
            thread.start()
            thread.join()
        assert ran == [os.getpid()] * 2

    peer, ran = fednode.connect(directory), []
    with peer.run(f"{RUN}/parent", actor="a") as run:
        stream = run.call("tool", "stream", lambda: iter("ab"))
        with run.step("tool", "outer") as step:
            with seen_secrets._LOCK, fednode.sdk.run.ambient._BLOCKS.lock:
                pid = os.fork()
                # As if another thread had held them.
                if not pid:
                    signal.alarm(PATIENCE)
                    assert not seen_secrets._LOCK.locked()
                    assert not fednode.sdk.run.ambient._BLOCKS.lock.locked()
                    os._exit(0)
            _check_exit(pid)
            forked(child)()
            step.output(by="parent")
        assert list(stream) == ["a", "b"]
    assert step.outcome.fields == {"by": "parent"}
    assert len(list(peer.query(run.lineage))) == 4


def an_event_loop(directory, library):
    import anyio

    async def record():
        async with peer.run(f"{RUN}/{uuid4()}", actor="a").step("tool", "t") as step:
            pass
        assert await peer.aget(step.outcome)

    peer = fednode.connect(directory)
    anyio.run(record, backend=library)
    forked(lambda: anyio.run(record, backend=library))()

    async def fork_in_a_task():
        await record()
        child = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(record()))
        child.start()
        child.join()
        assert child.exitcode == 0

    if library == "asyncio":
        asyncio.run(fork_in_a_task())


if __name__ == "__main__":
    processes.PATIENCE_SECONDS = PATIENCE
    globals()[sys.argv[1]](*sys.argv[2:])
