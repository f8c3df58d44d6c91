import json
from contextlib import closing

import grpc
import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2_grpc import LogsServiceStub
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import TraceServiceStub
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.trace import set_span_in_context

import fednode
from fednode.daemon.local import LocalFederation
from tests.support.peers import BANK, cli, eventually
from tests.support.ports import free_address
from tests.support.sites import NEVER

RUNS = f"{BANK}/traces"


class Receiver:
    def __init__(self, peers):
        self.peers, self.path = peers, peers[BANK]
        self.address = free_address()
        self.settings = (self.path / "fednode.toml").read_text()
        self.start()
        self.secret = self.token("agent")

    def start(self, more=""):
        table = f'[otlp]\nlisten = "{self.address}"\nhold_spans = 4\n{more}\n'
        (self.path / "fednode.toml").write_text(self.settings + table)
        self.peers.start(anchor_every=NEVER)

    def token(self, scope):
        with fednode.connect(self.path) as peer:
            peer.create_token(scope, "shipper", lineage=RUNS, out=self.path.parent / scope)
        return json.loads((self.path.parent / scope).read_text())["secret"]

    def send(self, *spans, secret=None, request=None):
        trust = grpc.ssl_channel_credentials((self.path / "otlp.crt").read_bytes())
        header = [("authorization", f"Bearer {secret or self.secret}")]
        with grpc.secure_channel(self.address, trust) as channel:
            export = TraceServiceStub(channel).Export
            return export(request or encode_spans(spans), metadata=header).partial_success

    def log(self, span, text):
        request, ids = ExportLogsServiceRequest(), span.context
        records = request.resource_logs.add().scope_logs.add().log_records
        record = records.add(trace_id=ids.trace_id.to_bytes(16), span_id=ids.span_id.to_bytes(8))
        record.body.string_value = text
        trust = grpc.ssl_channel_credentials((self.path / "otlp.crt").read_bytes())
        header = [("authorization", f"Bearer {self.secret}")]
        with grpc.secure_channel(self.address, trust) as channel:
            answer = LogsServiceStub(channel).Export(request, metadata=header)
        assert not answer.partial_success.error_message

    def steps(self, span):
        with fednode.connect(self.path) as peer:
            return {node.name: node for node in peer.query(run_of(span), kind="tool")}


@pytest.fixture(scope="module")
def receiver(tmp_path_factory):
    with LocalFederation(tmp_path_factory.mktemp("otlp"), [BANK]) as peers:
        yield Receiver(peers)


def nested(*inputs):
    """Spans named 0, 1 and so on, each inside the one before."""
    tracer, spans = TracerProvider().get_tracer("test"), []
    for number, value in enumerate(inputs):
        outer = set_span_in_context(spans[-1]) if spans else None
        spans.append(tracer.start_span(str(number), outer, attributes={"input.value": value}))
    for span in reversed(spans):
        span.end()
    return spans


def run_of(span):
    return f"{RUNS}/{span.context.trace_id:032x}"


def labels(node):
    return set(node.header.core.labels) - {"observed"}


def test_an_exporter_with_standard_settings_sends_a_large_span_twice(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"https://{receiver.address}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_CERTIFICATE", str(receiver.path / "otlp.crt"))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", f"authorization=Bearer%20{receiver.secret}")
    root, large, leaf = nested("a", "x" * 5_000_000, "c")
    exporter = OTLPSpanExporter()
    for _ in range(2):
        assert exporter.export([leaf, large]) is SpanExportResult.SUCCESS
    assert not receiver.steps(root)
    assert exporter.export([root]) is SpanExportResult.SUCCESS
    exporter.shutdown()
    found = receiver.steps(root)
    assert [node.parents for node in found.values()] == [[], [found["0"].ref], [found["1"].ref]]
    assert len(found["1"].fields["input"]) == 5_000_000
    assert all(node.observed and node.actor == "shipper" for node in found.values())
    assert not receiver.send(leaf, large, root).rejected_spans
    assert receiver.steps(root) == found


def test_only_an_agents_token_is_taken(receiver):
    (span,) = nested("a")
    for secret, code in [
        ("wrong", grpc.StatusCode.UNAUTHENTICATED),
        (receiver.token("approver"), grpc.StatusCode.PERMISSION_DENIED),
        (receiver.token("reader"), grpc.StatusCode.PERMISSION_DENIED),
    ]:
        with pytest.raises(grpc.RpcError) as raised:
            receiver.send(span, secret=secret)
        assert raised.value.code() == code
    assert not receiver.steps(span)


def test_a_bad_span_costs_no_other(receiver):
    spans = nested("a", "b", "c")
    receiver.send(spans[0])
    request = encode_spans(spans)
    changed, _, broken = request.resource_spans[0].scope_spans[0].spans
    changed.name, broken.span_id = "other", b"short"
    answer = receiver.send(request=request)
    assert answer.rejected_spans == 2 and "spanId" in answer.error_message
    assert list(receiver.steps(spans[0])) == ["0", "1"]


def test_past_the_size_bound_only_the_outermost_span_is_marked(receiver):
    spans = nested(*"abcdef")
    receiver.send(*spans[1:])
    marks = [labels(node) for node in receiver.steps(spans[0]).values()]
    assert marks == [{"parent-span-missing"}, *[{"nesting-not-data-flow"}] * 4]


def test_erasure_reaches_held_spans(receiver):
    only_held, mixed = nested("a", "first-secret"), nested("second-secret", "b", "a second-secret")
    receiver.send(only_held[1], mixed[0], mixed[2])
    with closing(fednode.connect(receiver.path)) as peer:
        peer.erase(run_of(only_held[0]), ["input"])
        peer.erase(receiver.steps(mixed[0])["0"], ["input"])
    receiver.send(*only_held, *mixed)
    for node in (receiver.steps(only_held[0])["1"], receiver.steps(mixed[0])["2"]):
        assert "input" not in node.fields and "erased-while-held" in labels(node)
    stored = b"".join(path.read_bytes() for path in receiver.path.rglob("*") if path.is_file())
    assert b"first-secret" not in stored and b"second-secret" not in stored


def test_a_held_span_survives_a_kill_and_is_committed_when_overdue(receiver):
    _, child = nested("a", "b")
    certificate = (receiver.path / "otlp.crt").read_bytes()
    receiver.send(child)
    receiver.log(child, "a message")
    assert not receiver.steps(child)
    receiver.peers.stop(kill=True)
    receiver.start("hold_seconds = 0.1")
    node = eventually(lambda: receiver.steps(child))["1"]
    assert (node.parents, node.actor, labels(node)) == ([], "shipper", {"parent-span-missing"})
    receiver.log(child, "a message")
    with fednode.connect(receiver.path) as peer:
        step, outcome = peer.query(run_of(child))
    assert f"{step.fields} {outcome.fields}".count("a message") == 1
    assert (receiver.path / "otlp.crt").read_bytes() == certificate
    assert receiver.peers.stop() == [0]
    receiver.start()


def test_a_span_that_was_erased_while_held_can_be_sent_again(receiver):
    spans = nested("a", "third-secret")
    receiver.send(spans[1])
    with closing(fednode.connect(receiver.path)) as peer:
        peer.erase(run_of(spans[0]), ["input"])
    receiver.send(spans[0])
    assert not receiver.send(*spans).error_message
    assert "input" not in receiver.steps(spans[0])["1"].fields


def test_a_restored_receiver_has_its_exporters_wait_until_it_is_confirmed(tmp_path):
    with LocalFederation(tmp_path, [BANK]) as peers:
        receiver = Receiver(peers)
        cli("backup", "--out", tmp_path / "backup", "-C", receiver.path)
        peers.stop()
        receiver.path.rename(tmp_path / "lost")
        (tmp_path / "backup").rename(receiver.path)
        receiver.start()
        with fednode.connect(receiver.path) as peer:
            for status in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNAUTHENTICATED):
                with pytest.raises(grpc.RpcError) as raised:
                    receiver.send(*nested("a"))
                assert raised.value.code() == status
                if peer.status()["unconfirmed"]:
                    peer.confirm()
