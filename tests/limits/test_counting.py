"""The counts that come before parsing agree with the parsers."""

import json
from unittest.mock import patch

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from fednode.errors import LimitExceeded
from fednode.graph import wire
from fednode.graph.limits import json_values
from fednode.v1 import api_pb2 as api
from fednode.v1.node_pb2 import Core
from tests.limits.capped import sized

TEXT = st.text('",:[{}]\\a\u0100', max_size=8)
VALUES = st.recursive(
    st.none() | st.integers() | TEXT, lambda items: st.lists(items) | st.dictionaries(TEXT, items)
)


def values_in(value):
    if isinstance(value, dict):
        value = [*value, *value.values()]
    return 1 + (sum(map(values_in, value)) or 1) if isinstance(value, list) else 1


@given(st.lists(VALUES, min_size=1, max_size=3), st.integers(1, 9))
def test_json_values_are_counted_exactly(values, piece):
    documents, count = [json.dumps(one).encode() for one in values], sum(map(values_in, values))
    for limit in count, count - 1:
        with patch.multiple(json_values, MAX_JSON_VALUES=limit, _PIECE_BYTES=piece):
            assert json_values.has_too_many_values(documents) == (limit < count)


def check(shape, data, messages, fields):
    with patch.multiple(wire, MAX_MESSAGES=messages, MAX_WIRE_FIELDS=fields):
        wire.check_parts(shape, data)


@pytest.mark.parametrize(
    ("message", "messages", "fields"),
    [
        (api.CommitRequest(proposals=[{"parents": [{}, {"takes": ["a" * 200] * 3}]}] * 2), 6, 12),
        (Core(time=2**60, name="\x12\x00" * 99, refusal={"candidate": {}, "failures": [{}]}), 3, 5),
        (api.Ask(since=range(50)), 0, 51),
    ],
    ids=["nested", "long tags and numbers", "packed"],
)
def test_protobuf_parts_are_counted_exactly(message, messages, fields):
    shape, data = type(message), message.SerializeToString()
    check(shape, data, messages, fields)
    for less in (messages - 1, fields), (messages, fields - 1):
        with pytest.raises(LimitExceeded):
            check(shape, data, *less)


def nested_cores(depth):
    data = b""
    for _ in range(depth):
        data = b"\x8a" + sized(0x02, sized(0x0A, data))
    return data


@pytest.mark.parametrize(
    "start",
    [b"\x7b\x7c", b"\x12\xff\x7f", b"\x52\x01\x0a", b"\x08" + b"\x80" * 10, nested_cores(51)],
    ids=["group", "cut short", "overrun", "long number", "deep"],
)
def test_what_cannot_be_counted_is_not_parsed(start):
    with pytest.raises(DecodeError):
        check(Core, start + sized(0x12, b"a" * 999), 200, 999)


def test_an_otlp_request_holds_fewer_messages():
    otlp = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")
    wire.check_parts(otlp.ExportTraceServiceRequest, b"\x0a\x00" * 500_000)
    with pytest.raises(LimitExceeded, match="at most 500,000 protobuf messages"):
        wire.check_parts(otlp.ExportTraceServiceRequest, b"\x0a\x00" * 500_001)
