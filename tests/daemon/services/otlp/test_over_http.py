"""The web port's answers are those of OTLP's specification."""

import gzip
import json
import secrets
import zlib
from contextlib import ExitStack

import pytest
from google.protobuf.json_format import Parse
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

import fednode
from fednode.peer.directory import init_directory
from fednode.web.otlp import MAX_EXPANDED_BYTES, MAX_EXPORT_VALUES
from tests.daemon.services.otlp.test_receiver import RUNS, nested, run_of
from tests.support.operations import scrape, served
from tests.support.peers import BANK, eventually
from tests.support.stalls import NEVER_STALLED
from tests.support.web_callers import WebCaller, answer_on

PROTOBUF, JSON = "application/x-protobuf", "application/json"
GZIP = "Content-Encoding: gzip"
both_forms = pytest.mark.parametrize("form", [PROTOBUF, JSON])
both_paths = pytest.mark.parametrize("path", ["/v1/traces", "/v1/logs"])


def post(caller, body, *headers, form=JSON, path="/v1/traces", secret=None):
    return caller.ask("POST", path, body, f"Content-Type: {form}", *headers, secret=secret)


def unsent(caller, form, path="/v1/traces", size=1000, secret=None):
    """A connection on which the body is still to come."""
    headers = f"Content-Type: {form}", f"Content-Length: {size}"
    return caller.begin("POST", path, *headers, secret=secret)


def failure(answer, form=JSON):
    assert answer.headers["Content-Type"] == form
    status = Parse(answer.body, Status()) if form == JSON else Status.FromString(answer.body)
    assert status.message
    assert ("Retry-After" in answer.headers) == (answer.status in (429, 503))
    return answer.status, status.message


def span(**more):
    return {"traceId": secrets.token_hex(16), "spanId": "AB" * 8, "name": "look", **more}


def traces(*spans):
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}).encode()


def names(site, sent, lineage=RUNS):
    return [node.name for node in site.peer.query(f"{lineage}/{sent['traceId']}", kind="tool")]


def secret_of(site, scope, **limits):
    out = site.folder / f"{secrets.token_hex(8)}.token"
    site.peer.create_token(scope, "other", out=out, **limits)
    return json.loads(out.read_text())["secret"]


@both_forms
@both_paths
def test_an_empty_request_succeeds(documented, form, path):
    body = b"{}" if form == JSON else b""
    answer = post(documented.caller, body, form=form, path=path)
    assert (answer.status, answer.headers["Content-Type"], answer.body) == (200, form, body)
    assert scrape(documented.metrics)["fednode_calls_total", "ok", "Export"]


@pytest.mark.parametrize(
    ("encoding", "pack"),
    [
        ("identity", bytes),
        ("GZIP", gzip.compress),
        ("gzip", lambda body: gzip.compress(body[:9]) + gzip.compress(body[9:])),
        ("deflate", zlib.compress),
    ],
)
def test_a_compressed_body_in_chunks(documented, encoding, pack):
    body = pack(traces(sent := span(unknownField=1)))
    chunks = b"".join(b"%x\r\n%s\r\n" % (len(one), one) for one in (body[:5], body[5:], b""))
    headers = f"Content-Type: {JSON}; charset=utf-8", f"Content-Encoding: {encoding}"
    chunked = "Transfer-Encoding: chunked"
    with documented.caller.begin("POST", "/v1/traces", chunked, *headers, body=chunks) as sending:
        assert answer_on(sending).json == {}
    assert names(documented, sent) == ["look"]


def test_a_bad_span_or_record_costs_no_other(documented):
    answer = post(documented.caller, traces(span(spanId="xyz"), good := span()))
    assert (answer.status, answer.json["partialSuccess"]["rejectedSpans"]) == (200, "1")
    assert "spanId" in answer.json["partialSuccess"]["errorMessage"]
    assert names(documented, good) == ["look"]

    request = encode_spans(spans := nested("a", "b"))
    request.resource_spans[0].scope_spans[0].spans[1].span_id = b"short"
    answer = post(documented.caller, request.SerializeToString(), form=PROTOBUF)
    assert ExportTraceServiceResponse.FromString(answer.body).partial_success.rejected_spans == 1
    assert len(list(documented.peer.query(run_of(spans[0])))) == 2

    logs = {"resourceLogs": [{"scopeLogs": [{"logRecords": [{"traceId": "xyz"}]}]}]}
    answer = post(documented.caller, json.dumps(logs).encode(), path="/v1/logs")
    assert answer.json["partialSuccess"]["rejectedLogRecords"] == "1"


def test_text_that_javascript_cut_within_a_character_is_kept(documented):
    cut = [{"key": "input.value", "value": {"stringValue": "smile \ud83d"}}]
    sent = span(attributes=cut)
    assert post(documented.caller, traces(sent)).json == {}
    step, _ = documented.peer.query(f"{RUNS}/{sent['traceId']}")
    assert step.fields["input"].startswith("smile ")


def test_spans_at_the_path_for_logs_get_a_warning(documented):
    answer = post(documented.caller, traces(span()), path="/v1/logs")
    assert "no resourceLogs" in answer.json["partialSuccess"]["errorMessage"]


@pytest.mark.parametrize(
    ("form", "body", "headers", "status"),
    [
        (JSON, b"{", [], 400),
        (JSON, b"[]", [], 400),
        (JSON, b"\xff", [], 400),
        (JSON, b"[" * 100_000, [], 400),
        (JSON, b'{"resourceSpans": 1}', [], 400),
        (PROTOBUF, b"\x0a\x05", [], 400),
        (PROTOBUF, b"not gzip", [GZIP], 400),
        (JSON, gzip.compress(b"{}")[:-4], [GZIP], 400),
        (PROTOBUF, gzip.compress(b"") * 17, [GZIP], 413),
        (PROTOBUF, b"", ["Content-Encoding: zstd"], 415),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_body(documented, form, body, headers, status):
    assert failure(post(documented.caller, body, *headers, form=form), form)[0] == status


def test_each_limit_on_size(documented):
    caller = documented.caller
    packed = gzip.compress(bytes(MAX_EXPANDED_BYTES // 4 + 1), 1) * 4
    empty_messages = b"\x0a\x00" * 500_001
    with unsent(caller, JSON, size=2**30) as connection:
        stated = answer_on(connection)
    for answer, form, cause in [
        (stated, JSON, "larger than"),
        (post(caller, packed, GZIP), JSON, "expands"),
        (post(caller, b"[" + b"0," * MAX_EXPORT_VALUES + b"0]"), JSON, "JSON values"),
        (post(caller, traces(*[0] * 50_001)), JSON, "50,000"),
        (post(caller, empty_messages, form=PROTOBUF, path="/v1/logs"), PROTOBUF, "500,000"),
    ]:
        status, message = failure(answer, form)
        assert status == 413
        assert cause in message


@both_forms
@both_paths
def test_a_token_is_checked_before_the_body_comes(documented, form, path):
    for secret, status in [("", 401), ("wrong", 401), (secret_of(documented, "reader"), 403)]:
        with unsent(documented.caller, form, path, secret=secret) as connection:
            assert failure(answer_on(connection), form)[0] == status


def test_a_token_with_no_lineage(documented):
    post(documented.caller, traces(sent := span()), secret=secret_of(documented, "agent"))
    assert names(documented, sent, f"{BANK}/otlp") == ["look"]


def test_another_method_type_or_scheme(documented):
    caller = documented.caller
    answer = caller.ask("GET", "/v1/traces")
    assert (failure(answer)[0], answer.headers["Allow"]) == (405, "POST")
    assert failure(post(caller, b"{}", form="text/plain"))[0] == 415
    with caller.dial() as plain:
        plain.sendall(caller.head("POST", "/v1/logs", f"Content-Type: {PROTOBUF}"))
        assert failure(answer_on(plain), PROTOBUF) == (400, "OTLP is taken only over https://")


@both_forms
def test_metrics_are_turned_away_unread(documented, form):
    with unsent(documented.caller, form, "/v1/metrics") as connection:
        status, message = failure(answer_on(connection), form)
    assert status == 404
    assert "OTEL_METRICS_EXPORTER=none" in message


def test_exports_that_fill_their_lane_leave_commits_theirs(tmp_path):
    """Also shows that the web port takes exports with no setting for them."""
    bank, calls = init_directory(tmp_path, BANK).path, 4
    with served(bank, NEVER_STALLED, overload_calls=calls), ExitStack() as stack:
        caller = tracer_at(bank)
        assert post(caller, traces(span())).json == {}
        for _ in range(calls):
            stack.enter_context(unsent(caller, JSON))
        eventually(lambda: stack.enter_context(unsent(caller, JSON)) and is_full(caller))
        assert caller.step(f"{BANK}/run").status == 201


def test_a_body_that_comes_too_slowly_may_be_resent(tmp_path):
    bank = init_directory(tmp_path, BANK).path
    hasty = "from fednode.web import request_body\nrequest_body.seconds_for = lambda _: 0.05"
    with served(bank, hasty), unsent(tracer_at(bank), JSON) as connection:
        status, message = failure(answer_on(connection))
    assert status == 503
    assert "did not arrive in time" in message


def tracer_at(bank):
    with fednode.connect(bank) as peer:
        peer.create_token("agent", "tracer", out=bank / "tracer.token")
    return WebCaller(bank / "tracer.token")


def is_full(caller):
    answer = post(caller, b"{}")
    return answer.status != 200 and failure(answer)[0] == 429


def test_null_stands_for_a_key_that_is_left_out(documented):
    sent = span(events=None, traceState=None, status={"code": 1, "message": None})
    answer = post(documented.caller, traces(sent))
    assert (answer.status, json.loads(answer.body)) == (200, {})
    assert names(documented, sent) == ["look"]


def test_a_repeated_key_does_not_drop_spans_unseen(documented):
    body = traces(span())[:-1] + b', "resourceSpans": []}'
    status, message = failure(post(documented.caller, body))
    assert status == 400
    assert "appears twice" in message
