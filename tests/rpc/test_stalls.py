"""Clients that stop reading or sending, and busy readers, beside honest ones."""

import os
import resource
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from types import SimpleNamespace

import grpc
import pytest

import fednode
from fednode import errors
from fednode.daemon.local import LocalFederation
from fednode.graph.refs import Ref
from fednode.peer.directory import PeerDirectory, init_directory
from fednode.rpc import chunks, client, load, methods
from fednode.rpc.credentials import AccessToken, Grant, read_credential
from fednode.rpc.handlers import sending
from fednode.rpc.load import ServedCall, Turns
from fednode.trust.certificate import der_to_pem
from fednode.v1 import api_pb2 as api
from fednode.v1 import peer_pb2 as rpc
from fednode.v1.chunk_pb2 import CallRequest, CallResponse
from tests.support.operations import channel_to, scrape, served
from tests.support.peers import BANK, VENDOR, cli, eventually
from tests.support.ports import free_address
from tests.support.stalls import MIB, memory, stalling, stalling_with

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

LONG, SHORT = f"{BANK}/long", f"{BANK}/short"
NODES = 400
COMMIT = "/fednode.v1.ApiService/Commit"
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
# As the manual states them: over an idle peer, by the size of the largest body.
BOUND, BOUND_WITH_LARGE_BODIES = 512 * MIB, 1024 * MIB


def step(lineage, size=0):
    return fednode.Proposal("tool", lineage, "work", fields={"data": os.urandom(size)})


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    peers = LocalFederation(tmp_path_factory.mktemp("stalls"), [BANK, VENDOR])
    with peers:
        peers.start(VENDOR)
        with served(peers[BANK]), fednode.connect(peers[BANK]) as bank:
            bank.commit_many([step(LONG, 20_000) for _ in range(NODES)])
            bank.commit(step(SHORT))
            bank.create_grant(LONG, out=peers.root / "grant", reveal_all=True)
            fields = {"data": os.urandom(MIB)}
            order = bank.run(f"{BANK}/order").delegate(
                "read", to=VENDOR, scope=["*"], fields=fields
            )
            large = bank.commit(step(f"{BANK}/large", 16 * MIB))
        yield SimpleNamespace(peers=peers, order=order.ref, large=large.ref)


@pytest.fixture
def site(stored):
    path, metrics = stored.peers[BANK], free_address()
    with (
        served(path, metrics_listen=metrics) as process,
        fednode.connect(path, retry_for=0) as hasty,
        fednode.connect(path, retry_for=60) as patient,
    ):
        hasty.commit(step(f"{BANK}/first"))
        yield SimpleNamespace(
            **vars(stored),
            path=path,
            token=read_credential(path / "owner.token", AccessToken),
            grant=read_credential(stored.peers.root / "grant", Grant),
            metrics=metrics,
            hasty=hasty,
            patient=patient,
            pid=process.pid,
            idle=memory(process.pid),
        )
    assert "Traceback" not in (path / "serve.log").read_text()


def stalled(site, method):
    return scrape(site.metrics).get(("fednode_calls_total", "stalled", method), 0)


def check_unharmed(site, bound=BOUND):
    site.hasty.commit(step(f"{BANK}/beside", 100_000))
    assert len(list(site.patient.query(SHORT))) == 1
    assert cli("health", "-C", site.path).out == "healthy\n"
    grown = memory(site.pid, "VmHWM") - site.idle
    print(f"grew by {grown // MIB} MiB")
    assert grown < bound


@contextmanager
def as_vendor(site):
    vendor = PeerDirectory.load(site.peers[VENDOR])
    entries = vendor.federation().current.partitions
    identity = vendor.tls_identity(entries[VENDOR].certificate)
    bank = entries[BANK]
    with stalling(bank.peer_address, der_to_pem(bank.certificate), identity=identity) as staller:
        yield staller


def test_unread_streams_of_every_kind_at_once(site, tmp_path):
    ask = api.Ask(targets=[LONG])
    with stalling_with(site.token) as owner, stalling_with(site.grant) as auditor:
        for number in range(300):
            owner.ask(api.QueryRequest(lineage=LONG), in_chunks=number % 2)
            owner.ask(api.DiscloseRequest(ask=ask, fields={"reveal_all": True}))
            auditor.ask(api.FetchRequest(ask=ask))
            owner.withhold(REFLECTION)
        for method in "Query", "Disclose", "Fetch", "ServerReflectionInfo":
            eventually(lambda method=method: stalled(site, method))
        check_unharmed(site)
        assert site.patient.status()["partition"] == BANK
        site.patient.disclose(SHORT, out=tmp_path / "short")
        assert list(site.patient.endpoint.stream(api.ReviewRequest(), api.ReviewResponse))


@pytest.mark.parametrize("in_chunks", [True, False], ids=["chunked", "plain"])
def test_unread_large_answers(site, in_chunks):
    with stalling_with(site.token) as owner:
        for _ in range(100):
            owner.ask(api.GetRequest(ref=site.large), in_chunks=in_chunks)
        eventually(lambda: stalled(site, "Get") > 8)
        check_unharmed(site, BOUND_WITH_LARGE_BODIES)
        assert len(site.patient.get(site.large).fields["data"]) == 16 * MIB


def test_a_member_that_stalls_the_peer_port_stops_no_exchange_and_no_anchor(site):
    with as_vendor(site) as member:
        for _ in range(300):
            member.ask(rpc.ResolveRequest(ids=[Ref.parse(site.order).id]))
            member.withhold("/fednode.v1.PeerService/Witness", ("fednode-bytes", "9"))
        eventually(lambda: any(one.code() == grpc.StatusCode.CANCELLED for one in member.ended()))
        check_unharmed(site)
        with fednode.connect(site.peers[VENDOR], retry_for=60) as vendor:
            assert len(vendor.accept(site.order).request.fields["data"]) == MIB
            eventually(lambda: vendor.anchor().witnessed)


@pytest.mark.parametrize(
    ("calls", "headers"),
    [(1024, [("fednode-bytes", "9")]), (300, []), (2, [("fednode-bytes", str(128 * MIB))])],
    ids=["threads", "unsized", "bytes"],
)
def test_requests_that_never_come(site, calls, headers):
    with stalling_with(site.token) as owner, channel_to(site.token) as channel:
        for _ in range(calls):
            owner.withhold(COMMIT, *headers)

        def commit_until_one_is_ended():
            site.patient.commit(step(f"{BANK}/beside", 100_000))
            return stalled(site, "Commit")

        eventually(commit_until_one_is_ended)
        # As another language's client sends it, with no stated size.
        request = api.CommitRequest(proposals=[step(f"{BANK}/unsized").encode()])
        send = channel.unary_unary(COMMIT).future
        eventually(
            lambda: not send(request.SerializeToString(), metadata=owner.headers).exception()
        )
        assert memory(site.pid, "VmHWM") - site.idle < BOUND


def test_a_request_that_trickles(site):
    def trickle():
        while not done.wait(0.05):
            yield CallRequest(data=b"x", more=True).SerializeToString()

    done, headers = threading.Event(), [("fednode-method", COMMIT), ("fednode-bytes", "134217728")]
    with stalling_with(site.token) as owner:
        for _ in range(2):
            owner.withhold(methods.CHUNKED_PATH, *headers, first=trickle())
        eventually(lambda: site.patient.commit(step(f"{BANK}/beside", MIB)) and owner.ended())
        done.set()


def test_strangers_who_read_no_health_answer_hold_up_nobody(site):
    closed = [("grpc.http2.lookahead_bytes", 0)]
    with stalling(site.token.address, site.token.certificate.encode(), options=closed) as stranger:
        for _ in range(300):
            for method in "Check", "Watch":
                stranger.open(f"/{methods.HEALTH}/{method}", b"", [])
            stranger.withhold(COMMIT)
        check_unharmed(site)


@pytest.fixture
def slow(site, monkeypatch):
    """A client whose library reads no further ahead than its program."""
    monkeypatch.setattr(client, "_OPTIONS", [("grpc.http2.bdp_probe", 0), *client._OPTIONS])
    with fednode.connect(site.path, retry_for=60) as peer:
        yield peer


@contextmanager
def crowd_ends(site, request, method):
    """Until more calls have been ended than were open before."""
    with stalling_with(site.token) as owner:
        before = stalled(site, method)
        for _ in range(64):
            owner.ask(request)
        eventually(lambda: stalled(site, method) > before + 16)
        yield


def test_a_slow_reader_of_a_quiet_peer_is_left_alone(site, slow):
    nodes = slow.query(LONG)
    next(nodes)
    # Twice as long as makes a call stalled.
    time.sleep(2)
    assert len(list(nodes)) == len(list(site.patient.query(LONG))) - 1 and not stalled(
        site, "Query"
    )


def test_a_slow_query_that_is_ended_carries_on_as_of_its_start(site, slow):
    expected = [node.ref for node in site.patient.query(LONG, headers_only=True)]
    nodes = slow.query(LONG)
    first = next(nodes)
    site.patient.commit(step(LONG))
    with crowd_ends(site, api.QueryRequest(lineage=LONG), "Query"):
        assert [first.ref, *(node.ref for node in nodes)] == expected
    assert scrape(site.metrics)["fednode_calls_total", "ok", "Query"] >= 2


def test_any_other_stream_that_is_ended_fails_and_does_not_just_stop(site, slow):
    ask = api.Ask(targets=[LONG])
    request = api.DiscloseRequest(ask=ask, fields={"reveal_all": True})
    with closing(slow.endpoint.stream(request, api.DiscloseResponse)) as answers:
        next(answers)
        with crowd_ends(site, request, "Disclose"), pytest.raises(errors.CutOff):
            list(answers)


def test_reads_that_hang_on_object_storage_hold_up_no_other(tmp_path):
    path, hung = init_directory(tmp_path / "bank", BANK).path, tmp_path / "hung"
    hanging = f"""
import os, tempfile, time
from fednode.store.blobs.folder import FolderObjects
def read(*asked, read=FolderObjects.get):
    if os.path.exists({str(hung)!r}):
        tempfile.mkdtemp(dir={str(hung)!r})
    while os.path.exists({str(hung)!r}):
        time.sleep(0.05)
    return read(*asked)
FolderObjects.get = read
"""
    with served(path, hanging), fednode.connect(path, retry_for=60) as peer:
        small, large = peer.commit(step(SHORT)), peer.commit(step(LONG, MIB // 2))
        hung.mkdir()
        with stalling_with(read_credential(path / "owner.token", AccessToken)) as owner:
            try:
                # More than there are seats.
                calls = [
                    owner.ask(api.GetRequest(ref=large.ref), in_chunks=False) for _ in range(40)
                ]
                eventually(lambda: len(list(hung.iterdir())) == 4)
                with ThreadPoolExecutor(1) as pool, fednode.connect(path, retry_for=60) as other:
                    assert pool.submit(other.get, small.ref).result(60) == small
                assert len(list(hung.iterdir())) == 4
            finally:
                hung.rename(tmp_path / "freed")
            whole = 0
            for call in calls:
                with suppress(grpc.RpcError):
                    whole += len(next(call)) > MIB // 2
            assert whole >= 4
        assert peer.get(large.ref).fields == large.fields


def test_few_readers_compute_at_once_and_a_first_turn_goes_ahead():
    turns, order = Turns(1), []

    def compute(name):
        with turns.turn(is_first=name == "short"):
            order.append(name)

    # However slowly this runs, no turn may lapse.
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr("fednode.rpc.load._TURN_SECONDS", 3600)
        with turns.turn(is_first=True):
            for waiting, name in enumerate(["long", "short"], 1):
                pool.submit(compute, name)
                eventually(lambda waiting=waiting: len(turns._queue) == waiting)
            assert order == []
    assert order == ["short", "long"]


def test_turns_that_last_long_let_others_begin_up_to_four(monkeypatch):
    monkeypatch.setattr("fednode.rpc.load._TURN_SECONDS", 0)
    turns, begun, done = Turns(1), [], threading.Event()

    def compute():
        with turns.turn(is_first=True):
            begun.append(True)
            done.wait()

    with ThreadPoolExecutor(6) as pool:
        try:
            for _ in range(6):
                pool.submit(compute)
            eventually(lambda: (len(begun), len(turns._queue)) == (4, 2))
            turns.give()
            assert len(turns._queue) == 2
        finally:
            done.set()
    assert len(begun) == 6


def test_only_waiting_for_the_client_counts_against_a_call():
    call = ServedCall(context=None)
    call.begin_wait()
    eventually(lambda: call.seconds_behind() > 0.05)
    call.end_wait(1)
    assert call.seconds_behind() == 0
    call.begin_wait()
    assert call.seconds_behind() > 0.04


def test_a_client_that_keeps_the_stated_pace_is_never_stalled(monkeypatch):
    now = [1.0]
    monkeypatch.setattr(load, "time", SimpleNamespace(monotonic=lambda: now[0]))
    call = ServedCall(SimpleNamespace(is_active=lambda: True))
    for chunk in sending(call, chunks.cut(bytes(16 * MIB), CallResponse)):
        now[0] += len(chunk) / (256 * 1024)
        assert call.seconds_behind() < load.STALLED_SECONDS
    assert now[0] > 64


def test_connections_are_bounded_and_each_that_ends_frees_its_place(tmp_path):
    path = init_directory(tmp_path / "bank", BANK).path
    few_files = "import resource as it; it.setrlimit(it.RLIMIT_NOFILE, (256, 512))"
    with served(path, few_files, overload_connections=4) as process, ExitStack() as held:
        assert resource.prlimit(process.pid, resource.RLIMIT_NOFILE) == (512, 512)
        clients = [held.enter_context(fednode.connect(path, retry_for=60)) for _ in range(4)]
        for one in clients:
            one.status()
        with fednode.connect(path, retry_for=0) as fifth, pytest.raises(errors.NoAnswer):
            fifth.status()
        clients[0].commit(step(SHORT))
        clients.pop().close()
        for _ in range(3):
            with fednode.connect(path, retry_for=60) as next_one:
                next_one.status()
                assert not next_one.endpoint._connection.ailment(60)


def test_unread_health_answers_are_not_kept_without_bound(tmp_path):
    path = init_directory(tmp_path / "bank", BANK).path
    closed = [("grpc.http2.lookahead_bytes", 0)]
    with served(path, "from fednode.rpc import health; health._MOST_KEPT = 10"):
        token = read_credential(path / "owner.token", AccessToken)
        with stalling(token.address, token.certificate.encode(), options=closed) as stranger:
            for _ in range(50):
                stranger.open(f"/{methods.HEALTH}/Check", b"", [])
            eventually(lambda: len(stranger.ended()) >= 40)
            cli("health", "-C", path)
