"""Overload, restarts and draining, at a served peer with small bounds."""

import queue
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

import fednode
from fednode import errors
from fednode.peer.directory import init_directory
from fednode.peer.directory_lock import COMMAND
from fednode.peer.open import OpenPeer
from fednode.rpc.credentials import AccessToken, read_credential
from fednode.v1 import api_pb2 as api
from tests.support.operations import channel_to, scrape, served
from tests.support.peers import BANK, cli, eventually
from tests.support.ports import free_address
from tests.support.stalls import NEVER_STALLED

MIB = 2**20
RUN = f"{BANK}/run"


def step(name, size=0):
    return fednode.Proposal("tool", RUN, name, fields={"data": bytes(size)})


@contextmanager
def slow_call(path, stated=100):
    """An empty commit whose request is sent only when the block ends."""
    token, gate = read_credential(path, AccessToken), queue.Queue()
    headers = [("authorization", f"Bearer {token.secret}"), ("fednode-bytes", str(stated))]
    with channel_to(token) as channel:
        send = channel.stream_unary("/fednode.v1.ApiService/Commit")
        call = send.future(iter(gate.get, None), metadata=headers)
        try:
            yield call
        finally:
            gate.put(b"")
            gate.put(None)
            call.exception()


def fails(work, error):
    try:
        work()
    except error:
        return True
    return False


@contextmanager
def crowded(path, probe, calls=1, stated=100):
    """Holds slow calls open, once `probe` is overloaded. A call that lost the race starts again."""
    with ExitStack() as stack:
        held = []

        def is_full():
            held[:] = [call for call in held if not call.done()]
            while len(held) < calls:
                held.append(stack.enter_context(slow_call(path, stated)))
            return all(fails(probe, errors.Overloaded) for _ in range(10)) and not any(
                call.done() for call in held
            )

        eventually(is_full)
        yield held


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    path = init_directory(tmp_path_factory.mktemp("load"), BANK).path
    with (
        served(path, NEVER_STALLED, overload_calls=2, overload_request_bytes=MIB),
        fednode.connect(path, retry_for=0) as hasty,
    ):
        yield SimpleNamespace(path=path, token=path / "owner.token", hasty=hasty)


def test_past_the_call_limit_the_peer_is_overloaded_and_unhealthy(site):
    with crowded(site.token, lambda: site.hasty.commit(step("a")), calls=2):
        assert "no thread free" in cli("health", "-C", site.path, expect=1).out
        assert site.hasty.status()["partition"] == BANK
    eventually(lambda: cli("health", "-C", site.path, expect=None).out == "healthy\n")


def test_large_requests_wait_for_memory_and_small_ones_do_not(site):
    with fednode.connect(site.path, retry_for=60) as patient:
        with crowded(site.token, lambda: site.hasty.commit(step("a", MIB)), stated=MIB):
            patient.commit(step("small"))
        assert patient.commit(step("larger than the bound", 3 * MIB)).name


@pytest.mark.parametrize(
    ("stated", "code"),
    [("1", "invalid-input"), ("x", "invalid-input"), ("9" * 12, "limit-exceeded")],
)
def test_a_wrong_stated_size_is_refused(site, stated, code):
    token = read_credential(site.token, AccessToken)
    headers = [("authorization", f"Bearer {token.secret}"), ("fednode-bytes", stated)]
    request = api.ReadStateRequest(name="limit").SerializeToString()
    with channel_to(token) as channel, pytest.raises(grpc.RpcError) as raised:
        channel.unary_unary("/fednode.v1.ApiService/ReadState")(request, metadata=headers)
    assert dict(raised.value.trailing_metadata())["fednode-code"] == code


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (0, {"overload_calls": 2}),
        (MIB // 2, {"overload_request_bytes": MIB}),
        (0, {"prelude": "from fednode.store import writer; writer.MAX_WAITING = 1"}),
    ],
    ids=["calls", "bytes", "writer"],
)
def test_under_overload_every_step_is_committed_once(tmp_path, size, settings):
    init_directory(tmp_path, BANK)
    address, names = free_address(), []
    with (
        served(tmp_path, metrics_listen=address, **settings),
        fednode.connect(tmp_path, retry_for=120) as bank,
        ThreadPoolExecutor(24) as pool,
    ):

        def commit(name):
            # Threads that shared a connection would share their calls too.
            with fednode.connect(tmp_path, retry_for=120) as own:
                return own.commit(step(name, size)).name

        def refused_enough():
            batch = [f"step-{len(names) + number}" for number in range(48)]
            names.extend(pool.map(commit, batch))
            return scrape(address)["fednode_calls_total", "overloaded", "Commit"] >= 10

        eventually(refused_enough)
        stored = Counter(node.name for node in bank.query(RUN, headers_only=True))
    assert stored == dict.fromkeys(names, 1)


def test_a_patient_client_rides_out_a_kill_and_a_restart(tmp_path):
    init_directory(tmp_path, BANK)
    acknowledged, stop = [], threading.Event()

    def work(worker):
        while not stop.is_set():
            acknowledged.append(bank.commit(step(f"{worker}-{len(acknowledged)}")).name)

    with (
        served(tmp_path) as first,
        ThreadPoolExecutor(9) as pool,
        fednode.connect(tmp_path, retry_for=120) as bank,
        fednode.connect(tmp_path) as usual,
    ):
        workers = [pool.submit(work, number) for number in range(8)]
        try:
            eventually(lambda: len(acknowledged) > 50)
            first.kill()
            first.wait()
            reader = pool.submit(lambda: next(bank.query(RUN)))
            with pytest.raises(errors.Unreachable):
                usual.status()
        finally:
            stop.set()
        with served(tmp_path):
            for one in (*workers, reader):
                one.result()
            assert Counter(node.name for node in bank.query(RUN)) == Counter(acknowledged)


def test_a_draining_peer_says_so_and_finishes_its_calls(tmp_path):
    init_directory(tmp_path, BANK)
    owner = tmp_path / "owner.token"
    prelude = f"{NEVER_STALLED}; from fednode.daemon import listeners; listeners.DRAIN_SECONDS = 60"
    with (
        served(tmp_path, prelude, overload_calls=1) as process,
        fednode.connect(tmp_path, retry_for=0) as bank,
        channel_to(read_credential(owner, AccessToken)) as channel,
    ):
        watch = HealthStub(channel).Watch(HealthCheckRequest())
        assert next(watch).status == HealthCheckResponse.SERVING
        with crowded(owner, lambda: bank.commit(step("early"))) as (call,):
            process.terminate()
            assert [one.status for one in watch] == [HealthCheckResponse.NOT_SERVING]
            assert "draining" in cli("health", "-C", tmp_path, expect=1).out
            with pytest.raises(errors.Draining):
                bank.commit(step("late"))
        assert call.code() == grpc.StatusCode.OK
        assert process.wait() == 0
    assert "cannot be reached" in cli("health", "-C", tmp_path, expect=1).out


def test_a_frozen_peer_is_unhealthy_and_still_revokes(tmp_path):
    init_directory(tmp_path, BANK)
    with fednode.open(tmp_path) as bank:
        token_id = bank.create_token("agent", "clerk", out=tmp_path / "agent.token")
    with closing(OpenPeer(tmp_path, COMMAND)) as peer:
        peer.coordinator.signer.freeze("for a test")
    address = free_address()
    with served(tmp_path, metrics_listen=address), fednode.connect(tmp_path) as bank:
        assert cli("health", "-C", tmp_path, "--json", expect=1).json["healthy"] is False
        assert scrape(address)["fednode_frozen"] == 1
        assert bank.revoke_token(token_id)["state"] == "revoked"


@pytest.mark.parametrize("seconds", [-1, float("nan"), "60", None, True])
def test_retry_for_is_a_number_of_seconds(tmp_path, seconds):
    with pytest.raises(errors.InvalidInput, match="retry_for"):
        fednode.connect(tmp_path, retry_for=seconds)
