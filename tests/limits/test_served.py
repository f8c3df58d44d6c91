"""A served peer under the cap, sent what its own client would have refused to send."""

import queue
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import grpc
import httpx
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import fednode
from fednode.errors import LimitExceeded, Overloaded
from fednode.peer.directory import init_directory
from fednode.rpc.credentials import AccessToken, read_credential
from fednode.trust.certificate import TLS_NAME
from fednode.v1 import api_pb2 as api
from tests.limits.capped import MEMORY_BYTES, MIB
from tests.support.operations import served
from tests.support.peers import BANK, eventually
from tests.support.ports import free_address
from tests.support.stalls import NEVER_STALLED
from tests.support.witnesses import follow

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux, for RLIMIT_DATA")

RUN = f"{BANK}/run"
# gRPC's threads reserve address space that they never use, and a stack counts whole.
CAP = f"""
import resource, threading
resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_BYTES},) * 2)
threading.stack_size(2**19)
"""
EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
HELD_SPANS = 10


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    path = init_directory(tmp_path_factory.mktemp("served"), BANK).path
    witness, otlp = follow(path, free_address(), []), free_address()
    settings = {"otlp_hold_spans": HELD_SPANS, "otlp_hold_bytes": MIB, "anchor_every": 3600}
    with (
        served(path, CAP + NEVER_STALLED, otlp_listen=otlp, **settings),
        fednode.connect(path, retry_for=0) as peer,
    ):
        peer.create_token("agent", "agent", out=path / "agent.token")
        token = read_credential(path / "agent.token", AccessToken)
        yield SimpleNamespace(path=path, peer=peer, token=token, witness=witness, otlp=otlp)
    assert "Traceback" not in (path / "serve.log").read_text()


def channel_to(address, certificate, name=TLS_NAME):
    options = [("grpc.ssl_target_name_override", name), ("grpc.enable_http_proxy", 0)]
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(certificate), options)


def api_channel(site):
    return channel_to(site.token.address, site.token.certificate.encode())


def bearer(site):
    return "authorization", f"Bearer {site.token.secret}"


@contextmanager
def refused(code, words):
    with pytest.raises(grpc.RpcError) as raised:
        yield
    assert dict(raised.value.trailing_metadata())["fednode-code"] == code
    assert words in raised.value.details()


def request(value, count=1, encoding=1):
    field = {"name": "scan", "encoding": encoding, "value": value}
    proposal = api.Proposal(kind="tool", lineage=RUN, name="work", fields=[field])
    return api.CommitRequest(proposals=[proposal] * count)


PAST = {
    "a body": (lambda: request(bytes(65 * MIB)), "64 MiB"),
    "a body that is not parsed": (lambda: request(b"?" * 65 * MIB, encoding=0), "64 MiB"),
    "proposals": (lambda: request(b"?", 100_001, encoding=0), "100,000 proposals"),
    "a request": (lambda: request(bytes(50 * MIB), 3), "larger than"),
    "values": (lambda: request(b"[" + b"{}," * 20 * MIB + b"0]", encoding=0), "4,000,000 JSON"),
}


@pytest.mark.parametrize("name", PAST)
def test_a_peer_refuses_what_is_too_large(site, name):
    make, words = PAST[name]
    size = site.peer.status()["size"]
    with pytest.raises(LimitExceeded, match=words):
        site.peer.endpoint.call(make(), api.CommitResponse)
    assert site.peer.status()["size"] == size


def test_a_request_of_empty_messages(site):
    with api_channel(site) as channel, refused("limit-exceeded", "2,000,000 protobuf messages"):
        send = channel.unary_unary("/fednode.v1.ApiService/Commit")
        send(b"\x0a\x00" * 20 * MIB, metadata=[bearer(site)])


def test_it_then_takes_the_largest_body(site):
    (stored,) = site.peer.send(request(bytes(64 * MIB - 1024)).proposals)
    assert len(site.peer.get(stored.node).fields["scan"]) == 64 * MIB - 1024


def test_it_takes_the_most_values_of_the_costliest_kind(site):
    nest = b"[" * 99 + b"0" + b"]" * 99
    value = b"[" + b",".join([nest] * 39_999 + [b"0"] * 99) + b"]"
    with pytest.raises(LimitExceeded, match="4,000,000 JSON"):
        site.peer.send(request(value[:-1] + b",0]", encoding=0).proposals)
    assert site.peer.send(request(value, encoding=0).proposals)


@pytest.mark.parametrize(
    ("calls", "stated", "words"),
    [(1024, 100, "1,024 calls"), (2, 128 * MIB, "268,435,456 bytes")],
    ids=["calls", "bytes"],
)
def test_overload(site, calls, stated, words):
    """Each call says how large its request is, and sends it only at the end."""
    gate, held = queue.SimpleQueue(), []
    headers = [bearer(site), ("fednode-bytes", str(stated))]
    probe = request(bytes(2**17))

    def slowly():
        yield gate.get()

    def is_full():
        # One that lost a race with the probe starts again, and gets a head start on the next.
        held[:] = [call for call in held if not call.done()]
        if lacking := calls - len(held):
            held.extend(send.future(slowly(), metadata=headers) for _ in range(lacking))
            return False
        try:
            site.peer.endpoint.call(probe, api.CommitResponse)
        except Overloaded as error:
            return words in str(error)
        return False

    with api_channel(site) as channel:
        send = channel.stream_unary("/fednode.v1.ApiService/Commit")
        try:
            eventually(is_full)
        finally:
            for _ in range(4 * calls):
                gate.put(b"")
        for call in held:
            call.exception()
    with fednode.connect(site.path, retry_for=60) as patient:
        assert patient.send(request(bytes(MIB)).proposals)


def test_watchers_of_health(site):
    with api_channel(site) as channel, ExitStack() as watching:

        def watch():
            call = HealthStub(channel).Watch(HealthCheckRequest())
            watching.callback(call.cancel)
            return next(call)

        for _ in range(8):
            watch()
        with pytest.raises(grpc.RpcError, match="too many watchers"):
            watch()


def test_a_witness_request(site):
    for size, status in (2**18, 400), (2**18 + 1, 413):
        url = f"{site.witness}/add-checkpoint"
        assert httpx.post(url, content=bytes(size), trust_env=False).status_code == status


def export(site, spans):
    message = ExportTraceServiceRequest(resource_spans=[{"scope_spans": [{"spans": spans}]}])
    with channel_to(site.otlp, (site.path / "otlp.crt").read_bytes(), "localhost") as channel:
        channel.unary_unary(EXPORT)(message.SerializeToString(), metadata=[bearer(site)])


def orphans(trace, count, text=""):
    """Spans whose parents never come. Each has its own, since siblings stop waiting together."""
    same = {
        "trace_id": bytes([trace]) * 16,
        "name": "a",
        "start_time_unix_nano": 1,
        "end_time_unix_nano": 2,
        "attributes": [{"key": "input.value", "value": {"string_value": text}}],
    }
    return [
        same | {"span_id": (number + 1).to_bytes(8), "parent_span_id": (number + 1000).to_bytes(8)}
        for number in range(count)
    ]


def logged(site, trace):
    return list(site.peer.query(f"{BANK}/otlp/{bytes([trace] * 16).hex()}", kind="tool"))


def test_spans_in_one_request(site):
    with refused("limit-exceeded", "50,000 spans"):
        export(site, [{}] * 50_001)


@pytest.mark.parametrize(
    ("trace", "text", "waiting"),
    [(1, "", HELD_SPANS), (2, "a" * 300_000, 3)],
    ids=["spans", "bytes"],
)
def test_spans_past_a_bound_stop_waiting(site, trace, text, waiting):
    export(site, orphans(trace, 20, text))
    entered = logged(site, trace)
    assert len(entered) == 20 - waiting
    assert all("parent-span-missing" in node.header.core.labels for node in entered)


def test_a_span_with_too_many_values_in_its_text_keeps_it_as_text(site):
    text = "[" + "{}," * 4 * MIB + "0]"
    export(site, orphans(3, 1, text))
    (span,) = logged(site, 3)
    assert span.fields["input"] == text
