"""Large bodies cross gRPC in chunks, so that its usual limit of 4 MiB is enough."""

import queue
import signal
from itertools import chain, repeat
from random import Random

import grpc
import pytest

import fednode
from fednode import errors
from fednode.daemon.local import LocalFederation
from fednode.peer.directory import init_directory
from fednode.rpc import chunks, client, methods
from fednode.rpc.credentials import AccessToken, read_credential
from fednode.v1 import api_pb2 as api
from fednode.v1.chunk_pb2 import CallRequest, CallResponse
from tests.support.operations import channel_to, served
from tests.support.peers import BANK, VENDOR, eventually
from tests.support.sites import POLICY

MIB = 2**20
RUN = f"{BANK}/run"
COMMIT = "/fednode.v1.ApiService/Commit"
USUAL = ("grpc.max_receive_message_length", 4 * MIB)
USUAL_EVERYWHERE = f"""
from fednode.rpc import client, server
client._OPTIONS, server._OPTIONS = [{USUAL}, *client._OPTIONS], [{USUAL}, *server._OPTIONS]
"""


@pytest.fixture(scope="module")
def peers(tmp_path_factory):
    with (
        LocalFederation(tmp_path_factory.mktemp("chunks"), [BANK, VENDOR]) as peers,
        served(peers[BANK], USUAL_EVERYWHERE),
        served(peers[VENDOR], USUAL_EVERYWHERE),
    ):
        yield peers


def send(peers, parts, method=COMMIT, secret=None, stated=None):
    token = read_credential(peers[BANK] / "owner.token", AccessToken)
    headers = [("authorization", f"Bearer {secret or token.secret}"), ("fednode-method", method)]
    headers += [("fednode-bytes", str(stated))] if stated else []
    with channel_to(token) as channel:
        call = channel.stream_stream("/fednode.v1.ChunkService/Call")
        return list(map(CallResponse.FromString, call(iter(parts), metadata=headers)))


def refusal(*arguments, **options):
    with pytest.raises(grpc.RpcError) as raised:
        send(*arguments, **options)
    return dict(raised.value.trailing_metadata()).get("fednode-code", raised.value.code())


def commit_of(lineage, size=0):
    field = {"name": "scan", "encoding": 1, "value": bytes(size)}
    proposal = api.Proposal(kind="tool", lineage=lineage, name="work", fields=[field])
    return api.CommitRequest(proposals=[proposal]).SerializeToString()


def chunk(data, more):
    return CallRequest(data=data, more=more).SerializeToString()


def test_a_large_body_goes_every_way_under_the_usual_limit(peers, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_OPTIONS", [USUAL, *client._OPTIONS])
    fields, trust = {"scan": Random(1).randbytes(9 * MIB + 1)}, peers[BANK] / "federation.txt"
    with fednode.connect(peers[BANK]) as bank, fednode.connect(peers[VENDOR]) as vendor:
        bank.set_policy(POLICY)
        run = bank.run(RUN)
        order = run.delegate("read", to=VENDOR, scope=["*"], fields=fields)
        assert vendor.accept(order.ref).request.fields == fields
        assert bank.get(order.ref).fields == fields
        assert [node.fields for node in bank.query(RUN)] == [fields]
        run.mutate("archive", fields["scan"])
        assert bank.state("archive").value == fields["scan"]
        bank.disclose(RUN, out=tmp_path / "disclosed", reveal_all=True)
        bank.create_grant(RUN, out=tmp_path / "grant", reveal_all=True)
    fednode.fetch(order.ref, grants=[tmp_path / "grant"], trust=trust, out=tmp_path / "fetched")
    for name in "disclosed", "fetched":
        assert fednode.verify(tmp_path / name, trust=trust).verdict == "verified"
        assert fields["scan"] in (tmp_path / name).read_bytes()


def test_the_usual_limit_is_in_force_at_these_peers(peers):
    assert refusal(peers, [chunk(commit_of(f"{RUN}-whole", 5 * MIB), False)]) == (
        grpc.StatusCode.RESOURCE_EXHAUSTED
    )


def test_a_request_that_lacks_its_last_chunk_commits_nothing(peers):
    half = commit_of(f"{RUN}-cut")
    assert refusal(peers, [chunk(half, True)]) == "malformed"
    with fednode.connect(peers[BANK]) as bank:
        assert list(bank.query(f"{RUN}-cut")) == []
    (answer,) = send(peers, [chunk(half, True), chunk(half, False)])
    assert len(api.CommitResponse.FromString(answer.data).receipts) == 2


@pytest.mark.parametrize(
    ("parts", "options", "code"),
    [
        ([], {}, "invalid-input"),
        ([b"\xff"], {}, "malformed"),
        (repeat(chunk(b"", True)), {}, "malformed"),
        (repeat(chunk(bytes(MIB), True)), {}, "limit-exceeded"),
        (repeat(chunk(bytes(MIB), True)), {"stated": 2 * MIB}, "limit-exceeded"),
        (repeat(chunk(bytes(MIB), True)), {"secret": "wrong"}, "unauthenticated"),
        ([b""], {"method": "/fednode.v1.AuditService/Fetch"}, "unauthenticated"),
        ([b""], {"method": "/fednode.v1.PeerService/Resolve"}, grpc.StatusCode.UNIMPLEMENTED),
        ([b""], {"method": methods.CHUNKED_PATH}, grpc.StatusCode.UNIMPLEMENTED),
    ],
)
def test_chunks_meet_the_same_guards(peers, parts, options, code):
    assert refusal(peers, parts, **options) == code


@pytest.mark.parametrize("size", [0, 1, MIB - 1, MIB, MIB + 1, 2 * MIB])
def test_messages_come_back_as_they_were_cut(size):
    messages = [Random(size).randbytes(size), b"next"]
    parts = [part for message in messages for part in chunks.cut(message, CallResponse)]
    assert max(len(CallResponse.FromString(part).data) for part in parts) <= MIB
    assert list(chunks.join(parts, CallResponse, max(size, 4))) == messages
    with pytest.raises(errors.LimitExceeded):
        list(chunks.join(parts, CallResponse, max(size, 4) - 1))


# With no collector, whatever is caught in a cycle stays. A signal has the peer say what it holds.
UNCOLLECTED = """
import gc, pathlib, signal, tracemalloc
gc.disable()
tracemalloc.start()
def tell(*_):
    pathlib.Path({path!r}).write_text(str(tracemalloc.get_traced_memory()[0]))
signal.signal(signal.SIGUSR1, tell)
"""


def test_a_call_that_fails_or_is_cancelled_frees_its_request_at_once(tmp_path):
    bank, told, size = init_directory(tmp_path / "bank", BANK).path, tmp_path / "held", 16 * MIB
    start = [chunk(bytes(MIB), True)] * (size // MIB)

    def held():
        told.write_text("")
        process.send_signal(signal.SIGUSR1)
        eventually(told.read_text)
        return int(told.read_text())

    def cancel():
        token, gate = read_credential(bank / "owner.token", AccessToken), queue.Queue()
        headers = [("authorization", f"Bearer {token.secret}"), ("fednode-method", COMMIT)]
        with channel_to(token) as channel:
            parts = chain(start, iter(gate.get, None))
            call = channel.stream_stream(methods.CHUNKED_PATH)(parts, metadata=headers)
            eventually(lambda: held() > before + size)
            call.cancel()
            gate.put(None)

    def miss_a_parent():
        with fednode.connect(bank) as peer, pytest.raises(errors.FednodeError, match="absent"):
            peer.commit_many(
                [fednode.Proposal("tool", RUN, "work", ["absent"], {"a": bytes(size)})]
            )

    with served(bank, UNCOLLECTED.format(path=str(told))) as process:
        before = held()
        for fail in (
            cancel,
            lambda: refusal({BANK: bank}, start),
            lambda: refusal({BANK: bank}, start, stated=size - 1),
            miss_a_parent,
        ):
            fail()
            eventually(lambda: held() < before + size / 2)


def test_only_a_read_ever_has_its_large_answer_left_out(peers):
    token = read_credential(peers[BANK] / "owner.token", AccessToken)
    headers = [("authorization", f"Bearer {token.secret}"), ("fednode-small-only", "yes")]
    with channel_to(token) as channel, fednode.connect(peers[BANK]) as bank:
        receipts, _ = channel.unary_unary(COMMIT).with_call(
            commit_of(f"{RUN}-many") * 8000, metadata=headers
        )
        assert len(receipts) > MIB
        step = fednode.Proposal("tool", f"{RUN}-read", "work", fields={"scan": bytes(MIB)})
        request = api.GetRequest(ref=bank.commit(step).ref).SerializeToString()
        get = channel.unary_unary("/fednode.v1.ApiService/Get")
        answer, call = get.with_call(request, metadata=headers)
        assert (answer, list(dict(call.trailing_metadata()))) == (b"", ["fednode-small-only"])
        assert len(get(request, metadata=headers[:1])) > MIB
