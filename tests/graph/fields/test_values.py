import pytest
from hypothesis import given
from hypothesis import strategies as st

from fednode.errors import LimitExceeded, UnencodableField
from fednode.graph.fields import values
from fednode.graph.fields.values import Unencodable, decode_fields, encode_fields
from fednode.v1 import node_pb2 as pb

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


def nested(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


def reads_back(value):
    fields = encode_fields({"v": value})
    values.check_encoded(fields)
    # repr tells 1 from 1.0 and True, and finds NaN equal to itself.
    return repr(decode_fields(fields)["v"]) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        [float("nan"), float("inf"), float("-inf"), -0.0, 1.0, 1, True],
        [2**64, -(10**400)],
        {"\udc00": "\\\ud800 \U0001f600 \0"},
        b"\xff\0",
        b"",
        "",
        None,
        {"b": 1, "a": 2},
        nested(values.MAX_NESTING),
    ],
    ids=range(9),
)
def test_awkward_values_come_back_as_they_went_in(value):
    assert reads_back(value)


@given(JSON_VALUES | st.binary())
def test_any_value_comes_back_as_it_went_in(value):
    assert reads_back(value)


class BrokenRepr:
    def __repr__(self):
        raise RuntimeError


CYCLE = []
CYCLE.append(CYCLE)
UNSTORABLE = [
    {1: "a"},
    {1, 2},
    [b"inside"],
    CYCLE,
    nested(values.MAX_NESTING + 1),
    nested(5000),
    10**5000,
    chr(0xD83D) + chr(0xDE00),
    BrokenRepr(),
]


@pytest.mark.parametrize("number", range(len(UNSTORABLE)))
def test_an_unstorable_input_is_named_and_an_output_is_kept_as_its_repr(number):
    fields = {"fine": 1, "odd": UNSTORABLE[number]}
    with pytest.raises(UnencodableField, match="'odd'"):
        encode_fields(fields)
    kept = decode_fields(encode_fields(fields, lenient=True))
    assert kept["fine"] == 1
    assert isinstance(kept["odd"], Unencodable)


@pytest.mark.parametrize(
    ("encoding", "data"),
    [
        (0, b'{"amount":1,"amount":9}'),
        (0, b"{"),
        (0, b'"\xff"'),
        (0, b"[" * 201 + b"]" * 201),
        (0, b"[" * 100_000),
        (2, b"1"),
        (3, b"1"),
    ],
    ids=range(7),
)
def test_another_programs_bad_encoding_is_refused(encoding, data):
    with pytest.raises(UnencodableField, match="'v'"):
        values.check_encoded([pb.Field(name="v", encoding=encoding, value=data)])


def test_a_body_has_limits():
    values.check_body_size(encode_fields({str(n): n for n in range(values.MAX_FIELDS)}))
    values.check_body_size(encode_fields({"scan": bytes(20_000_000)}))
    with pytest.raises(LimitExceeded, match="4,096 fields"):
        values.check_body_size(encode_fields({str(n): n for n in range(values.MAX_FIELDS + 1)}))
    with pytest.raises(LimitExceeded, match="'scan'"):
        values.check_body_size(encode_fields({"a": 1, "scan": bytes(values.MAX_BODY_BYTES)}))
