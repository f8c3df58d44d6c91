"""Checking JSON in pieces accepts and refuses exactly what parsing it whole does."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fednode.errors import UnencodableField
from fednode.graph.fields import large_json
from fednode.graph.fields.values import JSON, REPR, check_encoded
from fednode.v1.node_pb2 import Field

TEXT = st.text('ab,:"\\[]{} é\ud800', max_size=3)
VALUES = st.recursive(
    st.none() | st.integers(0, 99) | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
    max_leaves=20,
)
EDITS = st.lists(
    st.tuples(st.integers(0, 999), st.integers(0, 2), st.text('ab,:"\\[]{}0', max_size=1)),
    max_size=2,
)


def accepts(check, data, encoding):
    try:
        check([Field(name="a", encoding=encoding, value=data)])
    except UnencodableField:
        return False
    return True


def agreed(data, encoding=JSON):
    whole = accepts(check_encoded, data, encoding)
    for size in 1, 2, 3, 7, 20:
        with patch.object(large_json, "_PIECE_BYTES", size):
            assert accepts(large_json.check_in_pieces, data, encoding) == whole, size
    return whole


@settings(max_examples=500, deadline=None)
@given(VALUES, EDITS, st.sampled_from([None, 1]))
def test_on_any_value_and_any_small_damage(value, edits, indent):
    text = json.dumps(value, indent=indent)
    for at, dropped, added in edits:
        at %= len(text) + 1
        text = text[:at] + added + text[at + dropped :]
    assert agreed(text.encode()) or edits


@pytest.mark.parametrize(
    ("data", "valid"),
    [
        (b'{"a":1,"b":[1,2,3],"a":2}', False),
        (b'{"a":[1,2],"\\u0061":2}', False),
        (b'[0,{"x":{"a":1,"b":2,"c":3,"a":4}}]', False),
        (b'[{"a":1,"b":2},{"a":1,"b":2}]', True),
        (b'{"a":{"a":1,"b":2},"b":{"a":1,"b":2},"":0}', True),
        (b"[,1]", False),
        (b"[1,,1]", False),
        (b"[1,2,]", False),
        (b"[1,2],[3]", False),
        (b"[1,2][3,4]", False),
        (b"[1,2}", False),
        (b"[1,2", False),
        (b'[1,"\xff",2]', False),
        (b"[1," + b"1" * 4301 + b"]", False),
        (b"[0," * 200 + b"0" + b"]" * 200, True),
        (b'{"":' * 200 + b"0" + b"}" * 200, True),
        (b"[0," * 201 + b"0" + b"]" * 201, False),
        (b"[" * 5000, False),
        (b'""' * 5000, False),
        (b'"' + b"[{}]" * 5000 + b'"', True),
        (b'{"' + b"[" * 5000 + b'":[0,"' + b'\\"}' * 5000 + b'"],"a":0}', True),
    ],
    ids=lambda one: str(one)[:30],
)
def test_at_the_cuts(data, valid):
    assert agreed(data) == valid


def test_a_repr_is_one_string():
    assert agreed(b'"a, b, c"', REPR) and not agreed(b'["a","b"]', REPR)


def test_each_byte_in_a_text_and_after_it():
    for byte in range(256):
        for data in b'"a%cb"' % byte, b'"a"%c' % byte, b'"%c"' % byte:
            for encoding in JSON, REPR, REPR + 1:
                agreed(data, encoding)
