"""A commit on a stream is treated as a call is, and a stream holds nothing between commits."""

import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import grpc
import pytest

import fednode
from fednode import errors
from fednode.daemon.local import LocalFederation
from fednode.peer.certificates import new_certificate
from fednode.processes import GRPC
from fednode.rpc import client, methods, server
from fednode.rpc.client import TlsIdentity
from fednode.rpc.commit_streams import sending, serving
from fednode.rpc.credentials import AccessToken
from fednode.rpc.declarations import CallScope
from fednode.rpc.lanes import Lanes
from fednode.sdk.client.endpoint import Remote
from fednode.v1 import api_pb2 as api
from fednode.v1.stream_pb2 import StreamServiceCommitRequest
from tests.support.operations import channel_to
from tests.support.peers import BANK, eventually
from tests.support.ports import free_address

RUN = f"{BANK}/run"


@pytest.fixture(autouse=True)
def streams_at_once(monkeypatch):
    monkeypatch.setattr(client, "_CALLS_FIRST", 0)


class Port(methods.Service):
    """A real port. Its service answers with each proposal's name, and notes what it was asked."""

    def __init__(self, most_calls):
        self.secrets, self.begun, self.heard = {"s"}, [], []
        self.may_end = threading.Event()
        self.lanes = Lanes(most_calls, 2**20)
        identity, address = TlsIdentity(*new_certificate(BANK)), free_address()
        certificate = identity.certificate_pem.decode()
        self.token = AccessToken(
            partition=BANK, address=address, certificate=certificate, secret="s"
        )
        self.listener = server.Listener(
            address,
            server.tls(identity),
            [server.Binding(methods.API, self, self.identify)],
            lanes=self.lanes,
            observe=lambda method, code, _seconds: self.heard.append((method, code)),
        )
        self.streams = self.listener._streams

    callers_have = CallScope.WRITING_TOKEN

    def identify(self, context):
        if server.bearer(context) not in self.secrets:
            raise errors.Unauthenticated("no such token")

    def commit(self, _caller, request):
        (proposal,) = request.proposals
        on_stream = threading.current_thread() in self.streams.threads._threads
        self.begun.append((proposal.name, "stream" if on_stream else "call", proposal.key))
        if proposal.name == "slow":
            self.may_end.wait()
        if proposal.name == "bad":
            raise errors.UnresolvedParent("it is absent", remedy="Name another.").in_proposal(3)
        return api.CommitResponse(receipts=[api.Receipt(detail=proposal.name)])

    @property
    def ways(self):
        return [f"{name} by {way}" for name, way, _ in self.begun]


@contextmanager
def serving_port(most_calls=16, **options):
    port = Port(most_calls)
    try:
        with closing(Remote(port.token, **{"retry_for": 0} | options)) as port.remote:
            yield port
    finally:
        port.may_end.set()
        port.listener.stop(0)
        port.lanes.close()


@pytest.fixture
def port(monkeypatch):
    monkeypatch.setattr(serving, "IDLE_SECONDS", 600)
    with serving_port() as port:
        yield port


def commit(port, name, **proposal):
    request = api.CommitRequest(proposals=[api.Proposal(name=name, **proposal)])
    assert port.remote.call(request, api.CommitResponse).receipts[0].detail == name


@contextmanager
def slow_commit(port):
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(commit, port, "slow")
        eventually(lambda: "slow by stream" in port.ways)
        try:
            yield done
        finally:
            port.may_end.set()


@contextmanager
def raw_stream(port, secret="s"):
    requests = queue.SimpleQueue()
    with channel_to(port.token) as channel:
        send = channel.stream_stream(methods.STREAM_PATH)
        call = send(iter(requests.get, None), metadata=[("authorization", f"Bearer {secret}")])
        try:
            yield requests, call
        finally:
            requests.put(None)


def test_only_small_commits_in_quick_succession_share_a_stream(port, monkeypatch):
    monkeypatch.setattr(client, "_CALLS_FIRST", 2)
    monkeypatch.setattr(client, "_PAUSE_SECONDS", 600)
    for name in "abcd":
        commit(port, name)
    commit(port, "large", actor="x" * methods.MOST_STREAMED_BYTES)
    assert port.ways == ["a by call", "b by call", "c by stream", "d by stream", "large by call"]
    assert port.streams.threads.calls == 1
    eventually(lambda: port.heard == [("Commit", "ok")] * 5)


def test_an_error_is_that_of_a_call(port):
    commit(port, "a")
    with pytest.raises(errors.UnresolvedParent, match="proposal 3: it is absent") as raised:
        commit(port, "bad")
    assert (raised.value.item, raised.value.remedy) == (3, "Name another.")
    commit(port, "b")
    assert port.ways == ["a by stream", "bad by stream", "b by stream"]
    assert ("Commit", "unresolved-parent") in port.heard


def test_a_secret_that_is_replaced_is_used_on_no_stream_again():
    with serving_port(reread=lambda: "new") as port:
        with slow_commit(port):
            commit(port, "a")
        port.secrets = {"new"}
        commit(port, "b")
        assert port.heard.count(("Commit", "unauthenticated")) == 1


def test_a_stranger_is_refused_before_any_message(port):
    with raw_stream(port, "other") as (_, call):
        assert call.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("size", [None, methods.MOST_STREAMED_BYTES])
def test_a_broken_or_large_message_is_refused(port, size):
    request = api.CommitRequest(proposals=[api.Proposal(name="x" * (size or 0))])
    whole = StreamServiceCommitRequest(request=request).SerializeToString()
    with raw_stream(port) as (requests, call):
        requests.put(whole if size else whole[:-1])
        assert call.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert port.begun == []


def test_a_slow_commit_holds_up_no_other(port):
    with slow_commit(port) as slow:
        commit(port, "a")
        assert not slow.done()
    assert port.ways == ["slow by stream", "a by stream"]


def test_a_commit_with_a_deadline_takes_a_stream_and_ends_when_that_passes(port):
    def within(seconds, name):
        request = api.CommitRequest(proposals=[api.Proposal(name=name)])
        return port.remote.call_within(seconds, request, api.CommitResponse).receipts[0].detail

    assert within(600, "a") == "a"
    with pytest.raises(errors.NoAnswer):
        within(0.05, "slow")
    assert within(600, "b") == "b"
    assert port.ways[0] == "a by stream"


def test_a_commit_counts_against_the_limit_and_an_idle_stream_does_not():
    with serving_port(most_calls=1) as port, raw_stream(port) as (requests, call):
        eventually(lambda: port.streams._open)
        assert port.listener.ailment() == ""
        with slow_commit(port):
            with pytest.raises(errors.Overloaded):
                commit(port, "a")
            requests.put(b"")
            assert call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert port.ways == ["slow by stream"]


def test_past_the_most_streams_commits_go_by_calls(port, monkeypatch):
    monkeypatch.setattr(serving, "MOST_STREAMS", 1)
    with raw_stream(port):
        eventually(lambda: port.streams._open)
        commit(port, "a")
    eventually(lambda: not port.streams.threads.calls)
    commit(port, "b")
    assert port.ways == ["a by call", "b by call"]


def test_a_peer_that_has_no_streams_is_called(port, monkeypatch):
    monkeypatch.setattr(methods, "STREAM_PATH", "/fednode.v1.Absent/Commit")
    commit(port, "a")
    assert port.ways == ["a by call"]


def test_an_idle_stream_is_ended_on_both_sides(monkeypatch):
    monkeypatch.setattr(serving, "IDLE_SECONDS", 0.1)
    with serving_port() as port:
        commit(port, "a")
        eventually(lambda: not port.streams.threads.calls and not sending._OPEN)
        commit(port, "b")
        assert port.ways == ["a by stream", "b by stream"]


def test_a_commit_that_crosses_the_end_of_its_stream_is_made_once(port, monkeypatch):
    monkeypatch.setattr(sending, "_SHUN_SECONDS", 0)
    names = [str(number) for number in range(300)]
    with ThreadPoolExecutor(1) as pool:
        commits = pool.submit(lambda: [commit(port, name) for name in names])
        while not commits.done():
            port.streams._end_idle(0.0)
            time.sleep(0.001)
        commits.result()
    assert [name for name, _, _ in port.begun] == names
    assert {way for _, way, _ in port.begun} == {"stream", "call"}


@pytest.mark.parametrize("retry_for", [0, 60])
def test_a_commit_whose_stream_breaks_is_in_doubt_or_resent_with_its_key(retry_for):
    with serving_port(retry_for=retry_for) as port:
        with slow_commit(port) as slow:
            (stream,) = port.streams._open
            stream._context.cancel()
        if retry_for:
            slow.result()
            first, second = (key for _, _, key in port.begun)
            assert first == second != ""
        else:
            assert isinstance(slow.exception(), errors.NoAnswer)


def test_a_draining_port_finishes_its_commits_and_waits_for_no_idle_stream(port):
    with ExitStack() as stack:
        _, idle = stack.enter_context(raw_stream(port))
        pool = stack.enter_context(ThreadPoolExecutor(1))
        with slow_commit(port) as slow:
            commit(port, "a")
            eventually(lambda: len(port.streams._open) == 3)
            drained = pool.submit(port.listener.drain, 600)
            eventually(port.lanes.draining.is_set)
            with pytest.raises(errors.Draining):
                commit(port, "late")
            assert not drained.done()
        slow.result()
        drained.result(60)
        assert idle.code() == grpc.StatusCode.OK


def test_a_stuck_commit_holds_up_its_lane_s_closing_and_not_the_port_s(port):
    with ThreadPoolExecutor(1) as pool:
        with slow_commit(port):
            pool.submit(port.listener.drain, 0).result(60)
            closed = pool.submit(port.lanes.close)
            with pytest.raises(TimeoutError):
                closed.result(0.1)
        closed.result(60)


def test_a_port_that_moves_answers_the_commit_under_way(port):
    with slow_commit(port) as slow:
        port.listener.retire(600)
    slow.result()
    eventually(lambda: not port.streams.threads.calls)


def test_no_thread_of_a_stream_is_left_when_a_fork_begins(port):
    def threads():
        new = set(threading.enumerate()) - before
        return [one for one in new if not one.name.startswith(("Dummy", "fednode-rpc"))]

    before = set(threading.enumerate())
    commit(port, "a")
    assert len(threads()) == 2
    GRPC.shut()
    GRPC.reopen()
    assert threads() == []
    commit(port, "b")


def test_a_program_s_end_waits_for_no_thread_of_a_busy_stream(port, monkeypatch):
    awaited = []
    with slow_commit(port), monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "join", lambda thread, _seconds: awaited.append(thread))
        sending._end_idle_streams()
    assert awaited == []


def test_an_answer_that_is_read_after_its_stream_has_ended_is_not_lost(port):
    request = api.CommitRequest(proposals=[api.Proposal(name="a")])
    with raw_stream(port) as (requests, call):
        requests.put(StreamServiceCommitRequest(request=request).SerializeToString())
        eventually(lambda: port.heard)
        port.streams.close()
        eventually(lambda: not port.streams.threads.calls)
        assert len(list(call)) == 1


def test_closing_ends_a_commit_under_way_and_every_stream(port):
    with slow_commit(port) as slow:
        commit(port, "a")
        port.remote.close()
        assert isinstance(slow.exception(60), errors.Closed)
    eventually(lambda: not port.streams.threads.calls and not sending._OPEN)


class TestServedPeer:
    @pytest.fixture
    def owner(self, tmp_path):
        with LocalFederation(tmp_path, [BANK]) as self.peers:
            self.peers.start()
            with fednode.connect(self.peers[BANK]) as owner:
                yield owner

    def commit_until_refused(self, owner, token, end, error, match):
        """Commits without a pause, so that one stream stays open while `end` takes effect."""
        stored, streams, has_ended = [], set(), threading.Event()

        def work():
            while True:
                was_late = has_ended.is_set()
                stored.append(agent.commit(fednode.Proposal("tool", RUN, "work")).ref)
                streams.update(sending._OPEN)
                assert not was_late

        with ThreadPoolExecutor(1) as pool, fednode.connect(token) as agent:
            working = pool.submit(work)
            eventually(lambda: streams or working.done())
            end()
            has_ended.set()
            with pytest.raises(error, match=match):
                working.result(60)
        assert streams
        assert [node.ref for node in owner.query(RUN)] == stored

    def test_a_revoked_token_is_refused_on_its_open_stream(self, owner, tmp_path):
        made = owner.create_token("agent", "clerk", out=(token := tmp_path / "token"))
        revoke = partial(owner.revoke_token, made)
        self.commit_until_refused(owner, token, revoke, errors.Unauthenticated, "revoked")

    def test_an_expired_token_is_refused_on_its_open_stream(self, owner, tmp_path):
        owner.create_token("agent", "clerk", expires="4s", out=(token := tmp_path / "token"))
        expire = partial(eventually, lambda: owner.tokens()[-1]["state"] == "expired")
        self.commit_until_refused(owner, token, expire, errors.Unauthenticated, "expired at")

    def test_a_freeze_is_felt_on_an_open_stream(self, owner, tmp_path):
        owner.create_token("agent", "clerk", out=(token := tmp_path / "token"))
        self.commit_until_refused(owner, token, owner.find_final_head, errors.Frozen, None)


def test_a_new_certificate_spares_an_open_stream_as_it_does_its_connection(monkeypatch):
    shown = []

    def changing(identity):
        shown.append(identity)
        return server.changing_tls(lambda: shown[-1])

    monkeypatch.setattr(serving, "IDLE_SECONDS", 600)
    monkeypatch.setattr(server, "tls", changing)
    with serving_port() as port:
        commit(port, "a")
        shown.append(TlsIdentity(*new_certificate(BANK)))
        commit(port, "b")
        commit(port, "large", actor="x" * methods.MOST_STREAMED_BYTES)
        port.remote = Remote(port.token, 0)
        with closing(port.remote), pytest.raises(errors.UnpinnedCertificate):
            commit(port, "old pin")
        renewed = AccessToken(
            partition=BANK,
            address=port.token.address,
            certificate=shown[-1].certificate_pem.decode(),
            secret="s",
        )
        with closing(Remote(renewed, 0)) as port.remote:
            commit(port, "c")
        assert port.ways == ["a by stream", "b by stream", "large by call", "c by stream"]
