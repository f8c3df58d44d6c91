from hashlib import sha3_512, sha256

import pytest

from fednode.errors import Malformed, NewerFormat
from fednode.graph.body import salt_fields
from fednode.graph.commitments import body_commitment
from fednode.graph.envelope import seal
from fednode.graph.fields.values import encode_fields
from fednode.graph.hashing import SHA256, sized
from fednode.graph.header import Header
from fednode.v1 import node_pb2 as pb
from tests.graph.cores import core_of

ROOT = seal(core_of(), [])
CORE, ENVELOPE = ROOT.core_bytes, ROOT.envelope.SerializeToString()
LINK = pb.Link(id=ROOT.ref.id)


def refusal_of(candidate):
    record = pb.Refusal(candidate=candidate, failures=[pb.Failure(rule="limit")])
    return core_of(kind="refusal", refusal=record)


@pytest.mark.parametrize(
    ("partition", "function"), [("bank.example", sha256), ("vendor.example", sha3_512)]
)
def test_the_id_is_the_hash_of_the_stored_bytes(partition, function):
    header = Header.parse(seal(core_of([ROOT], partition=partition), [ROOT]).raw)
    assert header.ref == (partition, function(b"fednode/v1/node\0" + header.raw).digest())
    assert header.parents == [ROOT.ref]


def test_the_example_in_the_format_page():
    body = salt_fields(encode_fields({"amount": 900}), SHA256, lambda size: bytes(range(size)))
    header = seal(core_of(name="wire", body=body_commitment(body, SHA256)), [])
    assert header.ref.id.hex() == "548b5645590384d53142fb728e6c25f2a64a0e355f187c6cfaf5a1afb72a83ed"


@pytest.mark.parametrize(
    "core",
    [
        pytest.param(CORE + b"\x32\x01x", id="name twice"),
        pytest.param(CORE + b"\x08\x01", id="version twice, equal"),
        pytest.param(CORE + b"\x62\x00", id="decision twice"),
        pytest.param(CORE + b"\xf8\x01\x01", id="unknown field"),
        pytest.param(CORE + b"\x52\x24" + LINK.SerializeToString() + b"\x78\x01", id="in a link"),
        pytest.param(CORE + b"\x22\x01x", id="wrong wire type"),
        pytest.param(CORE + b"\x20\x00", id="default spelt out"),
        pytest.param(CORE + b"\x20\x81\x00", id="padded number"),
        pytest.param(CORE + b"\xa0\x00\x01", id="padded tag"),
        pytest.param(CORE + b"\x3a\x81\x00x", id="padded length"),
        pytest.param(b"\x08\x81\x00" + CORE[2:], id="padded version"),
        pytest.param(CORE + b"\x3a\x01\xff", id="not UTF-8"),
        pytest.param(CORE[:-1], id="cut"),
    ],
)
def test_a_core_that_parsers_could_read_differently_is_refused(core):
    with pytest.raises(Malformed, match="a Core"):
        Header.parse(sized(core) + sized(ENVELOPE))


@pytest.mark.parametrize("extra", [b"\x08\x01\x08\x02", b"\x30\x01", b"\x2a\x01x", b"\x1a\x01a"])
def test_a_bad_envelope_is_refused(extra):
    with pytest.raises(Malformed):
        Header.parse(sized(CORE) + sized(ENVELOPE + extra))


def test_every_cut_and_any_tail_is_refused():
    for raw in [*(ROOT.raw[:end] for end in range(len(ROOT.raw))), ROOT.raw + b"\0"]:
        with pytest.raises(Malformed):
            Header.parse(raw)


def test_a_changed_byte_is_a_coded_error_or_another_node():
    header = seal(refusal_of(core_of([ROOT])), [])
    raw = Header.parse(header.raw).raw
    for place in range(len(raw)):
        for bit in range(8):
            changed = raw[:place] + bytes((raw[place] ^ 1 << bit,)) + raw[place + 1 :]
            try:
                assert Header.parse(changed).ref.id != header.ref.id
            except (Malformed, NewerFormat):
                continue


def test_a_newer_version_is_not_called_damage():
    with pytest.raises(NewerFormat, match="version 3"):
        Header.parse(sized(b"\x08\x03" + CORE[2:] + b"\xf8\x01\x01") + sized(ENVELOPE))


@pytest.mark.parametrize(
    ("core", "cause"),
    [
        (core_of(version=0), "no version"),
        (core_of(kind="wish"), "unknown kind"),
        (core_of(lineage="bank.example.evil/run"), "outside its partition"),
        (core_of(lineage="bank.example/_policy"), "reserved lineage"),
        (core_of(kind="policy"), "reserved lineage"),
        (core_of(name=""), "no name"),
        (core_of(seq=2**63), "out of range"),
        (core_of(time=2**62), "out of range"),
        (core_of(decision=pb.Decision(siblings=2**63)), "out of range"),
        (core_of([ROOT, ROOT]), "repeats a parent"),
        (core_of(under=pb.Link(id=bytes(64))), "wrong length"),
        (core_of(under=pb.Link(partition="bank.example", id=bytes(32))), "spells out"),
        (core_of(decision=None), "misplaces a decision"),
        (core_of(reply=pb.Reply(status="done")), "wrong record"),
        (core_of(labels=["b", "a"]), "sorted set"),
        (core_of(kind="approval"), "no local subject"),
        (core_of([ROOT], kind="dispatch", clears=["pii"]), "only a step"),
        (refusal_of(refusal_of(core_of())), "no step"),
        (refusal_of(core_of(partition="vendor.example")), "another partition"),
    ],
)
def test_a_misshapen_core_is_refused(core, cause):
    with pytest.raises(Malformed, match=cause):
        Header.parse(seal(core, []).raw)
