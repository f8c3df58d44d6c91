"""The rows of docs/limits.md that bound a file, through the command line."""

import json
from pathlib import Path

import pytest

import fednode
from fednode.proof.bundle import MAGIC, encode
from fednode.trust.text import TITLE
from fednode.v1 import bundle_pb2 as pb
from fednode.v1.node_pb2 import Field
from tests.limits.capped import MIB, cli, endless, sparse, starved
from tests.support.logs import Owner, to_bytes
from tests.support.peers import BANK
from tests.support.trust import make_federation

RUN = f"{BANK}/run"
TRUST = "--trust bank/federation.txt"
STEP = f'{{"kind": "tool", "lineage": "{RUN}", "name": "work"'.encode()

COMMIT = "commit FILE -C bank"
IMPORT = f"import FILE --lineage {RUN} -C bank"
POLICY = "policy set FILE -C bank"
MANIFEST = "verify none.fedproof --trust FILE"
VERIFY = f"verify FILE {TRUST}"

READERS = {
    COMMIT: "128 MiB",
    IMPORT: "67,108,864 bytes",
    POLICY: "16,777,216 bytes",
    MANIFEST: "67,108,864 bytes",
    "federation join FILE -C bank": "67,108,864 bytes",
    "query --token FILE": "16,777,216 bytes",
    f"fetch {RUN} --grant FILE {TRUST} --out out.fedproof": "16,777,216 bytes",
    f"anchor verify FILE {TRUST}": "16,777,216 bytes",
    f"verify none.fedproof {TRUST} --since FILE": "16,777,216 bytes",
    f"verify none.fedproof {TRUST} --timestamp-root FILE": "1,048,576 bytes",
    "plan check FILE": "16,777,216 bytes",
    "topology check FILE": "134,217,728 bytes",
}


def read(command, make, *arguments):
    cli(*command.replace("FILE", make("input", *arguments)).split())


def filled(name, start, repeated, size, end=b""):
    with open(name, "wb") as stream:
        stream.writelines((start, repeated * (size // len(repeated)), end))
    return name


@pytest.mark.parametrize("command", READERS)
def test_an_endless_pipe_is_not_read_past_the_limit(capped, command):
    printed = capped(read, command, endless, b"", b"a" * MIB)
    assert "error[limit-exceeded]" in printed and READERS[command] in printed


def with_settings(make, *arguments):
    make("other/fednode.toml", *arguments)
    cli("query", "-C", "other")


def test_settings(capped):
    (capped.folder / "other").mkdir()
    assert "16,777,216 bytes" in capped(with_settings, sparse)
    assert "dotted parts" in capped(with_settings, filled, b"", b"a.", MIB, b"a = 1")


# Each of these becomes an object twenty times its size.
DENSE = '"\u0100",'.encode()
VERSION = f"{TITLE}1\n".encode()
PAST = {
    "a body": (COMMIT, STEP + b', "fields": {"a": "', b"a", 70 * MIB, b'"}}', "64 MiB"),
    "a dense line": (COMMIT, STEP + b', "fields": {"a": [', DENSE, 70 * MIB, b"0]}}", "memory"),
    "a long key": (COMMIT, b'{"', b"a", 40 * MIB, b'": 1}', "no key"),
    "a deep line": (COMMIT, b"", b"[", 8 * MIB, b"", "nested too deeply"),
    "a dense import": (IMPORT, b"[", DENSE, 63 * MIB, b"0]", "memory"),
    "a dense CAGE bundle": ("topology check FILE", b"[", DENSE, 70 * MIB, b"0]", "memory"),
    "a policy": (POLICY, b"", b"#\n", 15 * MIB, b"", "1 MiB"),
    "a dotted key": (POLICY, b"rule = [{", b"a.", MIB - 99, b"a = 1}]", "dotted parts"),
    "a version's lines": (MANIFEST, VERSION, b"ab\n", 63 * MIB, b"", "4,000,000 bytes"),
    "its signatures": (MANIFEST, VERSION, "\u2014 a\n".encode(), 63 * MIB, b"", "4,000,000 bytes"),
    "blank lines": (MANIFEST, b"", b" \t\n", 63 * MIB, b"", "empty"),
    "versions": (MANIFEST, b"", VERSION, 63 * MIB, b"", "10,000 versions"),
    "cosignatures": (f"anchor verify FILE {TRUST}", b"a\n\n", b"ab\n", 15 * MIB, b"", "1,024"),
}


@pytest.mark.parametrize("name", PAST)
def test_a_file_that_is_small_enough_to_read_is_refused_for_what_it_holds(capped, name):
    command, *content, reason = PAST[name]
    assert reason in capped(read, command, filled, *content, code=1 if "anchor" in command else 2)


def spans(name, count):
    span = {"traceId": "1" * 32, "name": "a", "startTimeUnixNano": "1", "endTimeUnixNano": "2"}
    made = [span | {"spanId": f"{number + 1:016x}"} for number in range(count)]
    Path(name).write_text(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": made}]}]}))
    return name


def steps(name, count):
    Path(name).write_text(json.dumps({"bundleId": "a", "steps": [{}] * count}))
    return name


def test_the_items_of_an_import(capped):
    assert "at most 50,000 spans" in capped(read, IMPORT, spans, 50_001)
    assert "at most 99,999 steps" in capped(read, IMPORT, steps, 100_000)


def framed(record):
    return list(encode([record]))[1]


def sized(tag, content):
    """A length-delimited protobuf field, spelt out so that its content is never parsed here."""
    return bytes([tag]) + pb.Record(manifest=content).SerializeToString()[1:]


def crowded(name):
    """An entry whose body has five million empty fields."""
    body = sized(0x1A, b"\x12\x00" * (5 * MIB))
    Path(name).write_bytes(MAGIC + sized(0, sized(0x1A, body))[1:])
    return name


BUNDLES = {
    "no bundle": ((sparse,), "does not start like"),
    "a record of 255 MiB": ((sparse, MAGIC + b"\xff\xff\xff\x7f"), "more than 81 MiB"),
    "an endless length": ((endless, MAGIC, b"\xff" * MIB), "more than 81 MiB"),
    "endless manifests": ((endless, MAGIC, framed(pb.Record(manifest=bytes(MIB)))), "manifest"),
}


@pytest.mark.parametrize("name", BUNDLES)
def test_a_bundle_past_a_limit_is_invalid(capped, name):
    source, reason = BUNDLES[name]
    printed = capped(read, VERIFY, *source, code=1)
    assert printed.startswith("invalid") and reason in printed


def verify_dense_field():
    bank = Owner(make_federation(BANK), BANK)
    dense = [Field(name="a", value=b"[" + DENSE * (10 * MIB // len(DENSE)) + b"0]")]
    bank.record("prompt", "a", observed=True, labels=["observed"], fields=dense)
    Path("dense.fedproof").write_bytes(to_bytes(bank.section(bare=True)))
    print(fednode.verify("dense.fedproof", trust=bank.world.federation).verdict)


def test_a_want_of_memory_is_an_error_and_no_verdict(capped):
    for printed in capped(starved, verify_dense_field), capped(starved, read, VERIFY, crowded):
        assert "error[limit-exceeded]" in printed and "memory" in printed
