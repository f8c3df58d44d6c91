"""No value costs a step its outcome."""

import json

import pytest

from fednode.errors import InvalidInput
from fednode.graph.commitments import MAX_BODY_BYTES, MAX_FIELDS
from fednode.graph.fields.values import Unencodable, check_new_fields, decode_fields
from fednode.graph.limits.json_values import MAX_JSON_VALUES
from fednode.web.json_api.outcome_fields import read_outcome

AWKWARD = {
    "NaN": b"[NaN, -Infinity]",
    "repeated key": b'{"a": 1, "a": "}],"}',
    "too deep to store": b"[" * 300 + b"]" * 300,
    "too deep to parse": b'{"a":' * 20_000 + b"1" + b"}" * 20_000,
    "long integer": b"9" * 5000,
    "large exponent": b"1e99999",
    "larger exponent": b"1e" + b"9" * 30,
    "many digits in all": b"[" + b"1e4000," * 20_000 + b"1]",
    "Latin-1": b'"caf\xe9"',
    "unescaped": b'"a\nb \\x"',
}


def outcome(fields, rest=b""):
    return b'{"fields": ' + fields + b', "step": "s"' + rest + b"}"


def fields_in(body):
    request, fields = read_outcome(body)
    assert request.step == "s"
    check_new_fields(fields)
    return decode_fields(fields)


@pytest.mark.parametrize("raw", AWKWARD.values(), ids=AWKWARD)
def test_an_awkward_value_is_kept_as_text(agent, lineage, raw):
    step = agent.step(lineage, "read").expect(201)["ref"]
    body = b'\xef\xbb\xbf {"labels": ["pii"], "step": "%s",\r\n "fields": {"odd": %s, "n": 1.50}}\n'
    body %= step.encode(), raw
    ref = agent.post("outcomes", body).expect(201)["ref"]
    assert agent.post("outcomes", body).expect(201)["ref"] == ref
    row = agent.node(ref)
    assert row["fields"] == {"odd": raw.decode(errors="backslashreplace"), "n": 1.5}
    assert row["encodings"] == {"odd": "repr"}
    agent.step(lineage, "mail").expect(403, "refused")


@pytest.mark.parametrize(
    "fields",
    [
        b'{"": 1}',
        b'{"a": 1, "a": 2}',
        b'{"fednode:types": {}}',
        b'{"\\ud800": 1}',
        b'{"%s": 1}' % (b"n" * 600),
        json.dumps(dict.fromkeys(range(MAX_FIELDS + 1), 0)).encode(),
    ],
    ids=["empty", "repeated", "reserved", "surrogate", "long", "many"],
)
def test_fields_with_an_unusable_name_are_kept_as_one(fields):
    (kept,) = fields_in(outcome(fields)).items()
    assert kept in [("result", json.loads(fields)), ("result", fields.decode())]


def test_text_that_is_not_base64_is_kept():
    marks = b', "encodings": {"good": "base64", "bad": "base64"}'
    found = fields_in(outcome(b'{"good": "/w==", "bad": "?"}', marks))
    assert found == {"good": b"\xff", "bad": '"?"'}


def test_only_the_largest_values_give_way():
    half = "x" * (MAX_BODY_BYTES // 2)
    found = fields_in(outcome(f'{{"a": "{half}y", "b": "{half}", "c": 1}}'.encode()))
    assert found == {"a": "<a value too large to store>", "b": half, "c": 1}
    many = b"[" + b"0," * MAX_JSON_VALUES + b"0]"
    assert isinstance(fields_in(outcome(b'{"many": %s}' % many))["many"], Unencodable)


def test_a_totals_figures_are_left_out_as_in_python():
    for rest in (b"", b', "b": NaN'):
        found = fields_in(outcome(b'{"a": "[fednode: counted 5]"%s}' % rest))
        assert found["a"] == "[fednode: not shown]"


@pytest.mark.parametrize(
    "body",
    [
        outcome(b'{"a": NaN}', b', "labels": ["a"], "labels": []'),
        outcome(b'{"a": NaN}', b', "fields": {}'),
        outcome(b'{"a": NaN}', b', "lables": ["pii"]'),
        outcome(b'{"a": NaN}', b', "labels": ["caf\xe9"]'),
        outcome(b'{"a": NaN}')[:-1],
        outcome(b'{"a": NaN}') + b' {"labels": ["pii"]}',
        outcome(b'{"a": "open}', b', "labels": ["pii"]'),
        outcome(b'{"a": NaN,}'),
        outcome(b"[NaN]"),
    ],
)
def test_nothing_but_its_fields_is_forgiven(body):
    with pytest.raises(InvalidInput):
        read_outcome(body)
