"""One ref survives each carrier, and a damaged or repeated one is never guessed at."""

import httpx
import pytest
from a2a.types import Artifact, Message
from google.protobuf import json_format
from opentelemetry import baggage
from opentelemetry.baggage.propagation import W3CBaggagePropagator

from fednode.errors import InvalidInput, LimitExceeded
from fednode.integrations import carriers
from fednode.integrations.receiving import same_value

REF = "bank.example/eu@sha256:" + "ab" * 32
OTHER = "vendor.example@sha3-512:" + "cd" * 64


def test_a_header_is_read_from_a_mapping_or_from_pairs():
    headers = httpx.Headers({"Accept": "*/*", **carriers.to_headers(REF)})
    for form in (headers, dict(headers), headers.raw):
        assert carriers.from_headers(form) == REF
    assert carriers.from_headers({"Accept": "*/*"}) is None


def test_baggage_passes_through_opentelemetry_with_its_other_entries():
    value = carriers.to_baggage(REF, carriers.to_baggage(OTHER, ["user=a%20b", " tier=1 "]))
    assert "@" not in value
    propagator, onward = W3CBaggagePropagator(), {}
    context = propagator.extract({"baggage": value})
    assert baggage.get_all(context) == {"fednode.ref": REF, "user": "a b", "tier": "1"}
    propagator.inject(onward, context)
    assert carriers.from_baggage(onward["baggage"]) == REF


def test_stripping_baggage_leaves_the_rest_as_it_was():
    value = f"a=1;p=2, fednode.ref = {REF} ;hop,fednode.reference=x"
    assert carriers.from_baggage(value) == REF
    assert carriers.strip_baggage(f"{value},fednode.ref=bad") == "a=1;p=2,fednode.reference=x"
    assert carriers.from_baggage(carriers.strip_baggage(value)) is None
    assert carriers.from_baggage(None) is None


@pytest.mark.parametrize("others", [[f"k{n}=v" for n in range(64)], "k=" + "v" * 8192])
def test_baggage_that_could_be_dropped_is_refused(others):
    with pytest.raises(LimitExceeded):
        carriers.to_baggage(REF, others)


def test_meta_keeps_its_other_keys():
    meta = {"progressToken": 1}
    assert carriers.to_meta(REF, meta) == {"progressToken": 1, "org.fednode/ref": REF}
    assert carriers.from_meta(carriers.to_meta(REF)) == REF
    assert carriers.from_meta(meta) is None


@pytest.mark.parametrize("kind", [Message, Artifact])
def test_a2a_carries_a_string_and_names_the_extension(kind):
    message = kind(metadata={"amount": 7}, extensions=["urn:other"])
    assert carriers.from_a2a(message) is None
    carriers.to_a2a(OTHER, message)
    carriers.to_a2a(REF, message)
    arrived = json_format.Parse(json_format.MessageToJson(message), kind())
    assert carriers.from_a2a(arrived) == REF
    assert list(arrived.extensions) == ["urn:other", carriers.A2A_EXTENSION]
    assert arrived.metadata["amount"] == 7


@pytest.mark.parametrize(
    ("read", "carrier"),
    [
        (carriers.from_headers, [("Fednode-Ref", REF), ("fednode-ref", REF)]),
        (carriers.from_headers, httpx.Headers([("Fednode-Ref", REF), ("Fednode-Ref", OTHER)])),
        (carriers.from_headers, {"Fednode-Ref": ""}),
        (carriers.from_headers, {"Fednode-Ref": REF[:-2]}),
        (carriers.from_baggage, [f"fednode.ref={REF}", f"fednode.ref={OTHER}"]),
        (carriers.from_baggage, "fednode.ref"),
        (carriers.from_baggage, "fednode.ref=%ff%"),
        (carriers.from_meta, {carriers.META_KEY: [REF, OTHER]}),
        (carriers.from_meta, {carriers.META_KEY: None}),
        (carriers.from_meta, [REF]),
        (carriers.from_a2a, Message(metadata={carriers.A2A_EXTENSION: 7})),
        (carriers.from_a2a, Message(metadata={carriers.A2A_EXTENSION: [REF, REF]})),
        (carriers.from_a2a, Message(extensions=[carriers.A2A_EXTENSION])),
        (carriers.to_headers, f"{REF}\r\nCookie: a"),
        (carriers.strip_baggage, "a=1\r\nCookie: a"),
    ],
)
def test_a_malformed_or_repeated_value_is_a_coded_error(read, carrier):
    with pytest.raises(InvalidInput):
        read(carrier)


@pytest.mark.parametrize(
    ("committed", "carried"),
    [
        (1, True),
        (False, 0.0),
        (7, "7"),
        (7, 7.5),
        (2**53 + 1, float(2**53 + 1)),
        (["a"], "a"),
        ([1], [1, 1]),
        ({"a": None}, {}),
        ({}, {"a": None}),
        ({"a": [{"b": True}]}, {"a": [{"b": 1}]}),
    ],
)
def test_values_that_differ(committed, carried):
    assert not same_value(committed, carried)


def test_a2a_turning_integers_into_doubles_is_no_difference():
    fields = {"amount": 7, "more": [{"n": 1, "ok": True}, None, "x"]}
    assert same_value(fields, Message(metadata=fields).metadata)
