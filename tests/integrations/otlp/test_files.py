import base64
import gzip
import io
import json
import os
import re
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import zstandard
from google.protobuf.json_format import MessageToDict, ParseDict
from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
from opentelemetry.proto.profiles.v1development.profiles_pb2 import ProfilesData
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from fednode.errors import BadFile, LimitExceeded
from fednode.integrations.otlp import files
from fednode.integrations.otlp.files import containers, json_text, stream

COLLECTOR = Path(__file__).parent / "collector"
LINES = (COLLECTOR / "given.jsonl").read_bytes().splitlines(keepends=True)
TRACES, LOGS, METRICS = map(json.loads, LINES)
WRITTEN = ["json", "proto", "json-zstd", "proto-zstd", "json-native-zstd", "proto-native-zstd"]


@pytest.fixture
def read(tmp_path):
    def reading(content, progress=None):
        path = tmp_path / "traces"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return files.read(path, progress)

    return reading


def message(shape, line):
    def in_base64(found):
        return b'Id":"' + base64.b64encode(bytes.fromhex(found[1].decode()))

    return ParseDict(json.loads(re.sub(rb'Id":"([0-9a-f]+)', in_base64, line)), shape())


def tags(**values):
    kinds = {str: "string", bool: "bool", int: "int64", float: "float64"}
    return [
        {"key": key.replace("__", "."), "type": kinds[type(value)], "value": value}
        for key, value in values.items()
    ]


def reference(kind, span):
    return {"refType": kind, "traceID": "ab0000000000cdef", "spanID": span}


def in_jaeger():
    common = {"traceID": "ab0000000000cdef", "processID": "p1", "warnings": None}
    chat = {"spanID": "a1", "operationName": "chat", "startTime": 1700000000000001, "duration": 8}
    chat["tags"] = [
        *tags(text="Zoë 🙂", half=0.5, no=False, span__kind="client", w3c__tracestate="a=b"),
        *tags(otel__status_code="OK", otel__scope__name="agent", otel__scope__version="1"),
        {"key": "large", "type": "int64", "value": "9007199254740993"},
        {"key": "raw", "type": "binary", "value": "/wA="},
    ]
    pay = {"spanID": "a2", "operationName": "pay", "startTime": 1700000000000002, "duration": 1}
    pay["references"] = [reference("FOLLOWS_FROM", "b1"), reference("CHILD_OF", "a1")]
    pay["tags"] = tags(error=True, otel__status_description="no funds")
    pay["tags"] += tags(otel__library__name="agent", otel__library__version="1")
    fields = tags(event="exception", exception__type="Refused")
    pay["logs"] = [{"timestamp": 1700000000000003, "fields": fields}]
    processes = {"p1": {"serviceName": "teller", "tags": []}}
    spans = [common | chat, common | pay]
    return {"traceID": "ab0000000000cdef", "spans": spans, "processes": processes}


def test_lines_of_traces_logs_and_metrics(read):
    found = read(b"".join(LINES))
    chat, pay = found.spans
    assert chat.attributes == {
        "text": "Zoë 🙂",
        "large": 2**53 + 1,
        "half": 0.5,
        "no": False,
        "raw": "/wA=",
    }
    assert (pay.parent, pay.status, pay.message) == (chat.id, "error", "no funds")
    assert [record.body for record in chat.records] == [{"content": "Pay it"}]
    assert [record.body for record in found.records] == ["started"]
    assert found.skipped == {"metrics": 2}
    assert pay.context["resource"] is found.records[0].context["resource"]


@pytest.mark.parametrize("name", WRITTEN)
def test_all_that_the_collector_writes(read, name):
    data, wanted = (COLLECTOR / f"{name}.out").read_bytes(), read(b"".join(LINES))
    assert read(data) == read(gzip.compress(data)) == wanted
    repeats = {"metrics": 4, "repeated spans": 2, "repeated log records": 2}
    assert read(data + data) == replace(wanted, skipped=repeats)


@pytest.mark.parametrize("name", WRITTEN)
def test_a_cut_off_file_names_the_place(read, name):
    data = (COLLECTOR / f"{name}.out").read_bytes()
    for size in (*range(9, len(data) - 1, 37), len(data) - 2):
        with pytest.raises(BadFile, match="cut off") as caught:
            read(data[:size])
        assert re.search(r"(byte|line) \d", str(caught.value))
        assert "UTF-8" not in caught.value.remedy


def test_damage_names_the_place(read):
    packed, bare = gzip.compress(LINES[0]), message(TracesData, LINES[0]).SerializeToString()
    for data, cause in [
        (packed[:-8] + bytes(8), "gzip data is damaged near byte"),
        (packed + b"junk", f"no request starts at byte {len(packed)}"),
        ((COLLECTOR / "proto.out").read_bytes() + bytes(99), "no request starts at byte"),
        (bare + bare.replace(b"chat", b"\xffhat"), f"the protobuf at byte {len(bare)}"),
        (LINES[0] + LINES[1][:50] + b"\n" + LINES[0], "from line 2: not valid JSON"),
        (LINES[1] + packed, f"damaged at byte {len(LINES[1]) + 1}"),
        (LINES[0] + b'{"level": "info"}', "request 2, at line 2: it is in no format"),
        (b"[" + LINES[0] + LINES[1] + b"]", "Expecting ',' or ']' at line 2 column 1"),
        (b"[" * 9999, "from line 1: not valid JSON"),
        (LINES[0] + LINES[0].replace(b"pay", b"buy"), "two spans that differ"),
        (LINES[2], "it has no span, only metrics"),
        (b"", "it has no span"),
    ]:
        with pytest.raises(BadFile, match=re.escape(cause)):
            read(data)


def test_files_joined_end_to_end(read):
    traces, logs, _ = LINES
    bare = [message(*pair).SerializeToString() for pair in ((TracesData, traces), (LogsData, logs))]
    wanted = read(traces + logs)
    for parts in [
        bare,
        bare[::-1],
        map(gzip.compress, (traces, logs)),
        map(gzip.compress, (traces[:99], traces[99:] + logs)),
        (zstandard.compress(logs), gzip.compress(traces)),
        (json.dumps(one, indent=1).encode("utf-8-sig") for one in (TRACES, [LOGS, {}])),
        (b"\n", (traces + logs).replace(b"\n", b"\r\n")),
        [(traces + logs).decode().encode("utf-16")],
    ]:
        assert read(b"".join(parts)) == wanted
    assert len(read(bare[1]).records) == 2


def test_json_may_be_split_anywhere(read, monkeypatch):
    data = json.dumps([TRACES, LOGS | {"a": [True, None, -1.5e-3]}]).encode() + LINES[0]
    wanted = read(data)
    for size in range(1, 120):
        monkeypatch.setattr(json_text, "PIECE_BYTES", size)
        assert read(data) == wanted


def test_protobuf_that_starts_as_json_does(read):
    request = TracesData()
    span = request.resource_spans.add().scope_spans.add().spans.add()
    span.trace_id, span.span_id, span.name = b"\xab" * 16, b"\xcd" * 8, "a" * 89
    assert request.SerializeToString().startswith(b"\n{")
    assert read(request.SerializeToString()).spans[0].name == span.name


def test_profiles_are_counted(read):
    profiles = ProfilesData()
    profiles.resource_profiles.add().scope_profiles.add().profiles.add(time_unix_nano=1)
    profiles.dictionary.string_table.append("main")
    for form in profiles.SerializeToString(), json.dumps(MessageToDict(profiles)).encode():
        assert read(gzip.compress(LINES[0]) + form).skipped == {"profiles": 1}


def test_every_export_gives_the_same_spans(read):
    older = LINES[0].replace(b"scopeSpans", b"instrumentationLibrarySpans")
    older = json.loads(older.replace(b'"scope"', b'"instrumentationLibrary"'))
    wanted = read(TRACES)
    for export in [
        {"data": [in_jaeger()], "total": 0, "errors": None},
        in_jaeger(),
        [in_jaeger()],
        {"result": TRACES},
        {"batches": TRACES["resourceSpans"]},
        {"batches": older["resourceSpans"]},
        {"trace": TRACES, "metrics": {"inspectedBytes": "1"}},
        MessageToDict(message(TracesData, LINES[0]), preserving_proto_field_name=True),
    ]:
        assert read(export) == wanted


def test_what_an_export_lacks_is_told(read):
    trace = in_jaeger() | {"warnings": ["clock skew"]}
    trace["spans"][0]["tags"] += tags(text="again", error="timeout")
    found = read({"data": [trace], "errors": [{"code": 404, "msg": "trace not found"}]})
    assert found.skipped == {
        "Jaeger's warnings": 1,
        "errors in Jaeger's answer": 1,
        "earlier values of repeated tags": 1,
    }
    assert found.spans[0].attributes["error"] == "timeout"
    partial = read({"trace": TRACES, "status": "PARTIAL"})
    assert partial.skipped == {"parts of traces that Tempo left out": 1}
    with pytest.raises(BadFile, match="Jaeger's error 'trace not found'"):
        read({"data": None, "errors": [{"code": 404, "msg": "trace not found"}]})
    with pytest.raises(BadFile, match="no process has the id 'p1'"):
        read(trace | {"processes": {}})


@pytest.mark.parametrize(("name", "count"), [("jaeger", 72), ("tempo", 86)])
def test_real_exports(shared, name, count):
    spans = files.read(shared / "samples" / "traces" / f"{name}.json").spans
    assert len(spans) == count
    assert all(span.context["resource"]["service.name"] for span in spans)


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("traces.json", LINES[0])
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("Zipkin", [[{"traceId": "ab", "id": "cd", "timestamp": 1}]]),
        ("Python SDK", {"context": {}, "start_time": "", "resource": {}}),
        ("JavaScript SDK", b"{\n  resource: { attributes: {} },\n  traceId: 'ab'\n}"),
        ("LangSmith", {"runs": [{"run_type": "llm"}]}),
        ("Langfuse", {"trace": {"id": "a", "projectId": "b"}, "observations": []}),
        ("Phoenix", {"context.span_id": "ab"}),
        ("CSV", b"trace,span,name\r\n1,2,3\r\n"),
        ("other text before it", b"```json\n" + LINES[0]),
        ("Parquet", b"PAR1\x15\xff"),
        ("zip archive", zipped()),
        ("no format", b"\x89PNG\r\n\x1a\n\0"),
        ("no format", gzip.compress(bytes(9999))),
        ("no format", {"name": "package"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_tools_file_is_told_what_is_read(read, name, content):
    with pytest.raises(BadFile, match=name) as caught:
        read(content)
    assert "Give OTLP traces and logs" in caught.value.remedy


def test_a_cage_bundle_is_left_to_its_own_reader(read):
    assert read({"bundleId": "a", "steps": []}) is None
    with pytest.raises(BadFile, match="packed CAGE bundle"):
        read(gzip.compress(b'{"bundleId": "a"}'))


def test_a_cage_bundle_in_a_pipe_is_read_once():
    source, sink = os.pipe()
    os.write(sink, text := b'{"bundleId": "a"}\n')
    os.close(sink)
    assert files.read(f"/dev/fd/{source}", bundle=(kept := bytearray())) is None
    os.close(source)
    assert kept == text


def test_text_in_another_encoding(read):
    with pytest.raises(BadFile, match="not UTF-8") as caught:
        read(LINES[0].decode().encode("latin-1", "replace"))
    assert caught.value.remedy == "Save it as UTF-8."


@pytest.mark.parametrize("pack", [gzip.compress, zstandard.compress])
def test_a_compression_bomb_is_refused_near_its_start(read, pack):
    bomb, seen = pack(b" " * 2**22) * 4000, []
    with pytest.raises(LimitExceeded, match="500 times its size"):
        read(bomb, lambda done, size: seen.append(done))
    assert seen == [stream.PIECE_BYTES]
    data = LINES[0]
    for _ in range(5):
        data = pack(data)
    with pytest.raises(LimitExceeded, match="more than 4 times over"):
        read(data)


@pytest.mark.parametrize(
    ("module", "limit", "cause"),
    [
        (files, "MAX_SPANS", "1 spans"),
        (files, "MAX_RECORDS", "1 log records"),
        (files, "MAX_REQUESTS", "1 requests"),
        (containers, "MAX_BYTES", "a file of traces takes"),
        (stream, "MAX_REQUEST_BYTES", "one request in a file"),
    ],
)
def test_limits(read, monkeypatch, module, limit, cause):
    monkeypatch.setattr(module, limit, 1)
    with pytest.raises(LimitExceeded, match=cause):
        read((COLLECTOR / "proto.out").read_bytes())


def test_progress_is_in_bytes_of_the_file(read):
    seen, piece = [], stream.PIECE_BYTES
    read(LINES[0].ljust(2 * piece + 1), lambda *told: seen.append(told))
    assert seen == [(done, 2 * piece + 1) for done in (piece, 2 * piece, 2 * piece + 1)]


def records(*given):
    return json.dumps({"resourceLogs": [{"scopeLogs": [{"logRecords": given}]}]}).encode()


def test_equal_records_are_a_resend_only_in_another_request(read):
    said = {"timeUnixNano": 1, "body": {"stringValue": "Yes"}, "droppedAttributesCount": 1}
    found = read(records(said, said) * 2)
    assert [record.body for record in found.records] == ["Yes", "Yes"]
    assert found.skipped == {"repeated log records": 2}


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ({"severityNumber": 17}, {"severity": "ERROR"}),
        ({"severityNumber": "SEVERITY_NUMBER_ERROR"}, {"severity": "ERROR"}),
        ({"severityNumber": 24}, {"severity": "FATAL4"}),
        ({"severityNumber": 99}, {"severity": "99"}),
        ({"severityNumber": "SEVERITY_NUMBER_UNSPECIFIED"}, {}),
        ({"severityText": "info"}, {"severity": "info"}),
        ({"severityNumber": 13, "severityText": "warn"}, {"severity": "WARN"}),
        (
            {"severityNumber": 10, "severityText": "Notice"},
            {"severity": "INFO2", "severity_text": "Notice"},
        ),
        ({"droppedAttributesCount": 3}, {"dropped_attributes": 3}),
    ],
)
def test_what_a_record_says_of_itself_is_kept(read, given, kept):
    assert read(records(given)).records[0].context == kept


def test_javascript_calls_every_whole_number_an_integer(read):
    found = read(records(*({"body": {"intValue": one}} for one in (1e21, 1e3, "7", "NaN"))))
    assert [repr(record.body) for record in found.records] == ["1e+21", "1000", "7", "'nan'"]


def test_a_span_that_only_follows_another_has_jaegers_parent(read):
    trace = in_jaeger()
    elsewhere = reference("CHILD_OF", "c1") | {"traceID": "1"}
    trace["spans"][1]["references"] = [elsewhere, reference("FOLLOWS_FROM", "a1")]
    chat, pay = read(trace).spans
    assert pay.parent == chat.id
    assert [link["span_id"] for link in pay.context["links"]] == ["c1".zfill(16)]


def test_grafanas_download_of_a_jaeger_trace(read):
    """It keeps times in milliseconds, and multiplies them again."""
    trace = in_jaeger()
    trace["spans"][0] |= {"startTime": 1700000000000001.2, "duration": 7.999999999999999}
    trace["spans"][1]["logs"][0]["timestamp"] = 1700000000000002.8
    assert read(trace) == read(TRACES)
    trace["spans"][0]["duration"] = float("inf")
    with pytest.raises(BadFile, match="duration"):
        read(trace)
