"""The rows of docs/reference/limits.md that bound a file, through the command line."""

import json
import os
from pathlib import Path

import pytest

import fednode
from fednode.proof.bundle import encode
from fednode.proof.trusted_core.framing import MAGIC
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.note import Note
from fednode.tlog.signing import sign_note
from fednode.trust.text import TITLE
from fednode.v1 import bundle_pb2 as pb
from fednode.v1.node_pb2 import Core, Field
from tests.limits.capped import MIB, cli, endless, sized, sparse, starved
from tests.support.logs import Owner, to_bytes
from tests.support.peers import BANK
from tests.support.trust import make_federation, make_key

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


@pytest.mark.parametrize(
    "start, repeated, limit",
    [(b'{"a": "', b"a", "128 MiB"), (b'{"bundleId": "a"}', b" ", "67,108,864 bytes")],
)
def test_an_endless_import_is_not_read_past_the_limit(capped, start, repeated, limit):
    printed = capped(read, IMPORT, endless, start, repeated * MIB)
    assert "error[limit-exceeded]" in printed and limit in printed


def with_settings(make, *arguments):
    make("other/fednode.toml", *arguments)
    cli("query", "-C", "other")


def test_settings(capped):
    (capped.folder / "other").mkdir()
    assert "16,777,216 bytes" in capped(with_settings, sparse)
    assert "dotted parts" in capped(with_settings, filled, b"", b"a.", MIB, b"a = 1")


def with_variable(name, value):
    os.environ[f"FEDNODE_{name.upper()}"] = str(value)
    cli("query", "-C", "bank")


@pytest.mark.parametrize("name", ["anchor_every", "parent_deadline", "otlp_hold_seconds"])
def test_a_setting_in_seconds(capped, name):
    assert "at most 86,400" in capped(with_variable, name, 86_401)


# Each of these becomes an object twenty times its size.
DENSE = '"\u0100",'.encode()
VERSION = f"{TITLE}1\n".encode()
PAST = {
    "a body": (COMMIT, STEP + b', "fields": {"a": "', b"a", 70 * MIB, b'"}}', "64 MiB"),
    "a long key": (COMMIT, b'{"', b"a", 40 * MIB, b'": 1}', "no key"),
    "a deep line": (COMMIT, b"", b"[", 4 * MIB, b"", "nested too deeply"),
    "a policy": (POLICY, b"", b"#\n", 15 * MIB, b"", "1 MiB"),
    "a dotted key": (POLICY, b"rule = [{", b"a.", MIB - 99, b"a = 1}]", "dotted parts"),
    "a version's lines": (MANIFEST, VERSION, b"ab\n", 8 * MIB, b"", "4,000,000 bytes"),
    "its signatures": (MANIFEST, VERSION, "\u2014 a\n".encode(), 8 * MIB, b"", "4,000,000 bytes"),
    "blank lines": (MANIFEST, b"", b" \t\n", 63 * MIB, b"", "empty"),
    "versions": (MANIFEST, b"", VERSION, 63 * MIB, b"", "10,000 versions"),
    "cosignatures": (f"anchor verify FILE {TRUST}", b"a\n\n", b"ab\n", 15 * MIB, b"", "1,024"),
}


@pytest.mark.parametrize("name", PAST)
def test_a_file_that_is_small_enough_to_read_is_refused_for_what_it_holds(capped, name):
    command, *content, reason = PAST[name]
    assert reason in capped(read, command, filled, *content, code=1 if "anchor" in command else 2)


JSON_FILES = {
    "commit": (COMMIT, STEP + b', "fields": {"a": [', b"0]}}"),
    "import": (IMPORT, b'{"a": [', b"0]}"),
    "topology": ("topology check FILE", b"[", b"0]"),
}


@pytest.mark.parametrize("name", JSON_FILES)
def test_the_values_of_a_file_are_counted_before_it_is_parsed(capped, name):
    command, start, end = JSON_FILES[name]
    printed = capped(read, command, filled, start, DENSE, 60 * MIB, end)
    assert "error[limit-exceeded]" in printed and "6,000,000 JSON values" in printed
    printed = capped(starved, read, command, filled, start, DENSE, 6 * MIB, end)
    assert "error[limit-exceeded]" in printed and "more memory" in printed


@pytest.mark.parametrize("value", [b'"ab" ', b"1e1 ", b"null "])
@pytest.mark.parametrize(
    "start, reason", [(b"", "no format"), (b'{"resourceSpans": []} ', "request 2")]
)
def test_a_series_of_bare_values_is_refused_at_the_first(capped, start, reason, value):
    assert reason in capped(read, IMPORT, filled, start, value, 60 * MIB, b"{")


def long_checkpoint(size):
    """A note whose text has that size, with a signature that nobody made."""
    text = Checkpoint(f"{BANK}/_log/1", 1, bytes(32)).text
    return sign_note(
        Note(text.ljust(size - 1, b"x") + b"\n"), make_key(f"{BANK}/_log/1")
    ).to_bytes()


def verify_anchor(size):
    Path("anchor").write_bytes(long_checkpoint(size))
    cli(*f"anchor verify anchor {TRUST}".split())


def test_a_checkpoint(capped):
    reason = "a checkpoint is larger than 65,536 bytes"
    for size in 2**16 + 1, 15 * MIB:
        assert reason in capped(verify_anchor, size, code=1)
    assert "untrusted" in capped(verify_anchor, 2**16, code=4)


def steps(name, count):
    Path(name).write_text(json.dumps({"bundleId": "a", "steps": [{}] * count}))
    return name


def test_the_items_of_an_import(capped):
    assert "at most 99,999 steps" in capped(read, IMPORT, steps, 100_000)


def framed(record):
    return list(encode([record]))[1]


def one_record(name, tag, start, repeated, count):
    """`start` is the tags of the messages around the repeated bytes, from the outermost."""
    content = repeated * count
    for inner in reversed(start):
        content = sized(inner, content)
    Path(name).write_bytes(MAGIC + sized(0, sized(tag, content))[1:])
    return name


def long_head(name):
    Path(name).write_bytes(to_bytes([pb.Record(head=pb.Head(note=long_checkpoint(2**16 + 1)))]))
    return name


def long_header(name):
    """Its lengths are true, so only the limit refuses it."""
    core = Core(version=1, name="n" * 16 * MIB).SerializeToString()
    entry = pb.Entry(header=len(core).to_bytes(4) + core + bytes(4))
    head = pb.Head(note=long_checkpoint(2**10))
    Path(name).write_bytes(to_bytes([pb.Record(head=head), pb.Record(entry=entry)]))
    return name


ENTRY, BODY, INCLUSION = 0x1A, 0x1A, 0x22
MANIFESTS = "20,000 manifests, of 128 MiB"
PARTS = "2,000,000 protobuf messages and 8,000,000 protobuf fields"
BUNDLES = {
    "no bundle": ((sparse,), "does not start like"),
    "a record of 255 MiB": ((sparse, MAGIC + b"\xff\xff\xff\x7f"), "more than 81 MiB"),
    "an endless length": ((endless, MAGIC, b"\xff" * MIB), "more than 81 MiB"),
    "large manifests": ((endless, MAGIC, framed(pb.Record(manifest=bytes(MIB)))), MANIFESTS),
    "small manifests": ((endless, MAGIC, framed(pb.Record(manifest=b"m")) * 99), MANIFESTS),
    "20,000 manifests are read": (
        (filled, MAGIC, framed(pb.Record(manifest=b"m")), 80_000, b"\x06\x7a\x04\x08\xa0\x9c\x01"),
        "note",
    ),
    "a checkpoint": ((long_head,), "larger than 65,536 bytes"),
    "a header": ((long_header,), "entry 0: a header's lengths"),
    "empty messages": ((one_record, ENTRY, [BODY], b"\x12\x00", 20 * MIB), PARTS),
    "empty hashes": ((one_record, INCLUSION, [], b"\x0a\x00", 20 * MIB), PARTS),
}


@pytest.mark.parametrize("name", BUNDLES)
def test_a_bundle_past_a_limit_is_invalid(capped, name):
    source, reason = BUNDLES[name]
    printed = capped(read, VERIFY, *source, code=1)
    assert printed.startswith("invalid") and reason in printed


def with_fields(bank, count):
    bank.step("a", fields=dict.fromkeys(map(str, range(count))))
    return bank.section(bare=True)


def with_value(bank, value):
    bank.step("a", fields=[Field(name="a", value=value)])
    return bank.section(bare=True)


def with_siblings(bank, count):
    bank.step("a", lineage=RUN)
    bank.anchor()
    records = bank.section(lineages=[RUN])
    records[-1].census.levels[0].siblings[:] = [b"s" * 32] * count
    return records


# A section of a given size, the limit, the exit code at the limit, and the words past it.
SECTIONS = {
    "fields": (with_fields, 4096, 0, "too many fields"),
    "nesting": (lambda bank, n: with_value(bank, b"[" * n + b"]" * n), 200, 0, "200 deep"),
    "digits": (lambda bank, n: with_value(bank, b"1" * n), 4300, 0, "not valid JSON"),
    "siblings": (with_siblings, 256, 1, "or too many"),
}


def verify_section(name, size):
    bank = Owner(make_federation(BANK), BANK)
    Path("out.fedproof").write_bytes(to_bytes(SECTIONS[name][0](bank, size)))
    Path("trust.txt").write_bytes(bank.world.federation.to_bytes())
    cli("verify", "out.fedproof", "--trust", "trust.txt", "--allow", "policy-currency")


@pytest.mark.parametrize("name", SECTIONS)
def test_a_signed_section_past_a_limit_is_invalid(capped, name):
    _, limit, code, words = SECTIONS[name]
    printed = capped(verify_section, name, limit + 1, code=1)
    assert printed.startswith("invalid") and words in printed
    assert words not in capped(verify_section, name, limit, code=code)


def verify_token(root, size):
    bank = Owner(make_federation(BANK), BANK)
    bank.step("a")
    stamp = pb.Record(timestamp=pb.Timestamp(token=bytes(size)))
    Path("out.fedproof").write_bytes(to_bytes(bank.section(bare=True), [stamp]))
    Path("trust.txt").write_bytes(bank.world.federation.to_bytes())
    cli("verify", "out.fedproof", "--trust", "trust.txt", "--timestamp-root", root)


def test_a_timestamp_token(capped):
    root, reason = capped.folder / "bank/keys/tls.crt", "token is larger than 65,536 bytes"
    assert reason in capped(verify_token, root, 2**16 + 1, code=1)
    assert reason not in capped(verify_token, root, 2**16, code=1)


def verify_dense_field(item, count):
    bank = Owner(make_federation(BANK), BANK)
    dense = [Field(name="a", value=b"[" + item * count + b"0]")]
    bank.record("prompt", "a", observed=True, labels=["observed"], fields=dense)
    Path("dense.fedproof").write_bytes(to_bytes(bank.section(bare=True)))
    print(fednode.verify("dense.fedproof", trust=bank.world.federation).verdict)


def test_a_node_with_more_values_than_a_proposal_may_have_still_verifies(capped):
    assert capped(verify_dense_field, b"0,", 4_000_000, code=0) == "verified\n"


def test_a_want_of_memory_is_an_error_and_no_verdict(capped):
    printed = capped(starved, read, VERIFY, one_record, ENTRY, [BODY], b"\x12\x00", 1_900_000)
    assert "error[limit-exceeded]" in printed and "more memory" in printed
