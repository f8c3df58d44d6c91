from itertools import combinations
from random import Random

import pytest

from fednode.errors import BadProof, Malformed
from fednode.graph.body import holds_values, salt_fields, withholding
from fednode.graph.commitments import body_commitment, check_opening
from fednode.graph.envelope import seal
from fednode.graph.fields.values import decode_fields, encode_fields
from fednode.graph.hashing import SHA3_512, SHA256
from fednode.graph.node import Node
from tests.graph.cores import core_of

VALUES = {"account": "DE89370400440532013000", "amount": 900, "scan": b"\x89PNG"}


@pytest.fixture(params=[SHA256, SHA3_512], ids=lambda algorithm: algorithm.name)
def algorithm(request):
    return request.param


@pytest.fixture
def body(algorithm):
    return salt_fields(encode_fields(VALUES), algorithm, Random(1).randbytes)


def test_any_fields_can_be_withheld(body, algorithm):
    commitment = body_commitment(body, algorithm)
    for shown in (names for n in range(4) for names in combinations(VALUES, n)):
        partial = withholding(body, algorithm, shown.__contains__)
        check_opening(partial, commitment)
        assert decode_fields(partial.fields) == {name: VALUES[name] for name in shown}
        data = partial.SerializeToString()
        for field in body.fields:
            assert (field.salt in data) == (field.value in data) == (field.name in shown)


@pytest.mark.parametrize(
    ("part", "value"), [("value", b"901"), ("name", "amounts"), ("encoding", 1)]
)
def test_an_altered_field_does_not_open(body, algorithm, part, value):
    commitment = body_commitment(body, algorithm)
    setattr(body.fields[1], part, value)
    with pytest.raises(BadProof):
        check_opening(body, commitment)


def test_a_withheld_field_cannot_be_renamed_or_dropped(body, algorithm):
    commitment = body_commitment(body, algorithm)
    renamed, dropped = (withholding(body, algorithm, lambda name: False) for _ in range(2))
    renamed.fields[0].name = "a"
    del dropped.fields[0]
    for wrong in (renamed, dropped):
        with pytest.raises(BadProof):
            check_opening(wrong, commitment)


def test_one_name_cannot_open_twice_even_if_the_owner_committed_to_both(algorithm):
    twice = encode_fields({"amount": 1}) + encode_fields({"amount": 9})
    body = salt_fields(twice, algorithm, Random(1).randbytes)
    with pytest.raises(Malformed, match="distinct"):
        check_opening(body, body_commitment(body, algorithm))


def test_a_value_cannot_ride_beside_a_commitment(body, algorithm):
    partial = withholding(body, algorithm, lambda name: False)
    partial.fields[1].value = b"1"
    with pytest.raises(Malformed, match="neither opened nor withheld"):
        check_opening(partial, body_commitment(body, algorithm))


@pytest.mark.parametrize("values", [{}, VALUES])
def test_equal_values_have_unrelated_commitments(algorithm, values):
    random = Random(1).randbytes
    one, other = (salt_fields(encode_fields(values), algorithm, random) for _ in range(2))
    assert body_commitment(one, algorithm) != body_commitment(other, algorithm)
    assert len({one.nonce, *(field.salt for field in one.fields)}) == len(values) + 1


def test_a_resend_is_compared_by_value(body):
    assert holds_values(body, encode_fields(VALUES))
    assert not holds_values(body, encode_fields(VALUES | {"amount": 900.0}))
    assert not holds_values(body, encode_fields({"account": VALUES["account"]}))


def test_a_node_shows_what_is_open_and_names_what_is_not(body, algorithm):
    partial = withholding(body, algorithm, lambda name: name != "account")
    row = Node(seal(core_of(), []), partial.fields).to_json()
    assert row["fields"] == {"amount": 900, "scan": "iVBORw=="}
    assert (row["encodings"], row["withheld"]) == ({"scan": "base64"}, ["account"])
