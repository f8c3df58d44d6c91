"""The matcher behind erasure's search for copies, and behind withholding."""

import html
import json
import random
import string
import subprocess
import sys
import time
from urllib.parse import quote, quote_plus

import pytest

from fednode.graph.fields import copies
from fednode.graph.fields.copies import Needles, Sought
from fednode.graph.fields.identifiers import identifiers_in
from fednode.graph.fields.values import encode_fields
from fednode.v1 import node_pb2 as pb

ESCAPES = [
    json.dumps,
    lambda text: json.dumps(text, ensure_ascii=False),
    lambda text: json.dumps(text).replace("/", "\\/"),
    repr,
    ascii,
    lambda text: repr(text.encode()),
    quote,
    quote_plus,
    html.escape,
    lambda text: html.escape(text).encode("ascii", "xmlcharrefreplace").decode(),
]
PLAIN = [*"abnux019 /+'\"<;#\n\t\x00\x7f\xa0é€😀"]
LOOK_ESCAPED = [*PLAIN, "\\", "%", "&", "\\n", "%41", "&amp;", "\\u00e9", "\\xe9"]
# Enough other values for the automaton to be used.
OTHERS = [f"another value {number}." for number in range(20)]


def field(value):
    return encode_fields({"f": value})[0]


@pytest.mark.parametrize("others", [[], OTHERS])
@pytest.mark.parametrize("alphabet", [PLAIN, LOOK_ESCAPED])
@pytest.mark.parametrize("seed", range(3))
def test_a_value_is_found_under_any_escapes_and_another_is_not(seed, alphabet, others):
    rng = random.Random(seed)
    for _ in range(400):
        value = "".join(rng.choices(alphabet, k=rng.choice([6, 7, 12, 50])))
        text = value
        for escape in rng.choices(ESCAPES, k=rng.randrange(4)):
            text = escape(rng.choice(["", "got "]) + text + rng.choice(["", "n", "41", " so"]))
        sought, other = Sought([value, *others]), Sought([value + "Z", *others])
        assert sought.in_text(text), (value, text)
        shares_a_part = any(identifiers_in(value.encode()))
        for holder in (text, text.encode(), [{"k": text}], {text: 1}):
            assert sought.held_by(field(holder)), (value, holder)
            assert shares_a_part or not other.held_by(field(holder)), (value, holder)


@pytest.mark.parametrize("seed", range(3))
def test_bytes_are_found_raw_in_a_repr_and_in_a_url(seed):
    rng = random.Random(seed)
    for _ in range(300):
        value = rng.randbytes(rng.choice([6, 40]))
        for holder in (b"<" + value + b">", f"got {value!r}", [repr(value)], quote(value)):
            assert Sought([value]).held_by(field(holder)), (value, holder)


@pytest.mark.parametrize("seed", range(5))
def test_needles_agree_with_a_plain_search(seed):
    rng = random.Random(seed)
    for _ in range(100):
        stem = bytes(rng.choices(b"ab", k=rng.choice([0, 30, 60])))
        needles = [stem + bytes(rng.choices(b"ab", k=rng.randrange(6, 12))) for _ in range(20)]
        text = b"." * rng.choice([0, 2**16 - 20])
        text += b"".join(stem + bytes(rng.choices(b"ab", k=9)) for _ in range(3))
        assert Needles(needles).occur_in(text) == any(one in text for one in needles)


@pytest.mark.parametrize(
    ("value", "holder", "held"),
    [
        (123456, 123456, True),
        (123456, "account 123456.", True),
        (123456, [1, 123456, 2], True),
        (123456, "2024-123456", True),
        (123456, "a%20123456", True),
        (123456, "123456.00 EUR", True),
        (123456.0, 123456, True),
        (1234.5, "1234.50", True),
        (-123456, "a debit of 123456", True),
        (-12345, [-12345], True),
        (1.5e300, [1.5e300], True),
        ("123456", 123456, True),
        (123456, 1234567, False),
        (123456, "9123456", False),
        (123456, 0.123456, False),
        (123456, 123456.5, False),
        (1000.0, 1000, False),
        ({"iban": "DE-1234", "n": 1}, "to DE-1234", True),
        ({"a long key": "DE-1234"}, "a long key", False),
        ({"pin": 1234}, [{"pin": 1234}], True),
        ({"pin": 1234}, 'got {"pin": 1234}', True),
        ({"pin": 1234}, "got {'pin': 1234}", True),
        ({"pin": 1234}, 1234, False),
        ("ééé", "&eacute;&#xE9;&#233;", True),
        ("lone \ud800", ["a lone \ud800"], True),
        ("nabcde", "\nabcde", False),
        ("abcdef", "\\U99999999 &#99999999; &nothing; %zz", False),
    ],
)
def test_what_counts_as_holding_a_value(value, holder, held):
    assert Sought([value]).held_by(field(holder)) == held


@pytest.mark.parametrize(
    ("text", "part"),
    [
        ("  Erika Mustermann\n", "Erika Mustermann"),
        ("KEY=sk-live-REAL998877\n", "sk-live-REAL998877"),
        ("got 'a\\nsk-live-REAL998877'", "sk-live-REAL998877"),
        ("pw hunter2-SECRET-991 ok", "hunter2-SECRET-991"),
        ("id AKIAIOSF0DNN7EXAMPLE.", "AKIAIOSF0DNN7EXAMPLE"),
        ("use ghp_xKqWbTzLmRvNcHdJsYfG now", "xKqWbTzLmRvNcHdJsYfG"),
        ("DB_PASSWORD=correcthorse\nX=1", "correcthorse"),
        ('password: "tr0ub!dor"', "tr0ub!dor"),
        ("at postgres://app:opensesame@db/app", "opensesame"),
        ("write to erika+news@mail.example.", "erika+news@mail.example"),
        ("to NL91 ABNA 0417 1643 00 today", "NL91ABNA0417164300"),
        ("card 4111 1111 1111 1111.", "4111 1111 1111 1111"),
        ("see card-4111111111111111.pdf", "4111111111111111"),
        ("ssn 078-05-1120,", "078-05-1120"),
        ("customer 53201307 called", 53201307),
        ("invoice INV-2026-001 is due", "INV-2026-001"),
    ],
)
@pytest.mark.parametrize("others", [[], OTHERS])
def test_what_identifies_something_is_sought_without_the_rest(text, part, others):
    assert Sought([[{"type": "text", "text": text}], *others]).held_by(field({"k": part}))


@pytest.mark.parametrize(
    "common",
    [
        *("2026-12-31", "2026-12-31T16:40:11.123456789Z", "20261231", "2019-2026", "1.24.11"),
        *("claude-3-5-sonnet-20241022", "gpt-4o-2024-08-06", "react@18.2.0", "x86_64-linux-gnu"),
        *("id_ed25519", "ISO-8859-1", "1920x1080", "10000000", "2147483647", "0.123456789"),
        *("getElementsByTagName", "Ed25519PrivateKey", "git@forge.example", "report-2026"),
        *("password = get_password()", "API_KEY=$OTHER_KEY", "token: string", 'key: "customer"'),
        "bank.example@sha256:" + "6a0e6ee8" * 8,
        "451343b6-629a-4f75-a033-5e9eaa09a4d2",
    ],
)
def test_what_is_in_everybodys_text_is_not(common):
    sought = Sought([f"one {common} text"], runs=["a/451343b6-629a-4f75-a033-5e9eaa09a4d2"])
    assert not sought.in_text(f"another {common}")


def test_nearly_every_random_key_is_an_identifier():
    rng, alphabet = random.Random(0), (string.ascii_letters + string.digits).encode()
    keys = [bytes(rng.choices(alphabet, k=32)) for _ in range(1000)]
    assert sum(key in identifiers_in(b"use %b now" % key) for key in keys) >= 990


def test_a_real_value_under_a_formats_key_is_sought():
    for record in {"type": "diabetes"}, {"role": "diabetes"}, {"name": "Diabetes", "args": 1}:
        assert Sought([record]).in_text("diabetes Diabetes")
    assert not Sought([{"type": "string"}, {"stdout": "", "isImage": False}, "content", " " * 9])


@pytest.mark.parametrize("key", ["server.password", "service.account", "otel.status_description"])
def test_a_value_under_a_key_that_only_looks_like_a_tracers_is_sought(key):
    assert Sought([{key: "diabetes", "service.name": "checkout"}]).in_text("has diabetes")
    assert not Sought([{key: "diabetes", "service.name": "checkout"}]).in_text("at checkout")


@pytest.mark.parametrize(
    ("record", "copy"),
    [
        ({"model": "NL91ABNA0417164300", "messages": []}, "NL91ABNA0417164300"),
        ({"model": "Passat", "config": {}, "usage": "fleet"}, "Passat"),
        ({"kwargs": {"name": "Erika Mustermann"}, "tags": []}, "Erika Mustermann"),
        ({"id": "erika.m1", "function": "nurse"}, "erika.m1"),
        ({"call_id": "mustermann"}, "mustermann"),
        ({"type": "constructor", "id": ["mustermann"]}, "mustermann"),
        ({"service.name": "NL91ABNA0417164300"}, "NL91ABNA0417164300"),
        ({"operation.name": "heart bypass"}, "heart bypass"),
        ({"tool.parameters": '{"who": "mustermann"}'}, "mustermann"),
        ({"url.full": "https://bank.example/NL91ABNA0417164300/messages"}, "NL91ABNA0417164300"),
        ({"pin": "4711", "model_version": "v2"}, '{"pin": "4711", "model_version": "v2"}'),
    ],
)
def test_an_ordinary_record_with_one_of_a_tracers_keys_is_sought(record, copy):
    assert Sought([record]).in_text(f"about {copy}")


def test_identifiers_beyond_the_bound_are_still_found(monkeypatch):
    monkeypatch.setattr(copies, "_MOST_IDENTIFIERS", 10)
    sought = Sought([" ".join(f"ACC{number:06}" for number in range(0, 200, 2))])
    assert [n for n in range(200) if sought.in_text(f"to ACC{n:06}.")] == [*range(0, 200, 2)]


def test_short_values_and_closed_fields_do_not_count():
    assert not Sought(["short", b"12345", 12345, None, False, [], {}, [1, 2]])
    assert not Sought(["secret"]).held_by(pb.Field(name="f", commitment=b"secret" * 6))


def test_many_values_that_start_alike_are_sought_in_many_fields():
    stem = "You are a careful assistant who answers questions. " * 2
    started = time.process_time()
    sought = Sought(f"{stem}{number * 2}?" for number in range(100_000))
    fields = (pb.Field(value=f'"{stem}{number}?"'.encode()) for number in range(100_000))
    assert sum(map(sought.held_by, fields)) == 50_000
    assert time.process_time() - started < 30


def test_a_huge_value_is_told_from_one_that_differs_at_its_end():
    value = random.Random(0).randbytes(2**24).translate(bytes(range(128, 256)) * 2)
    sought = Sought([value, bytes(2**20) + b"1", *OTHERS])
    assert sought.held_by(field(b"<" + value))
    assert not sought.held_by(field(value[:-1]))
    assert not sought.held_by(field(bytes(2**21)))


def test_the_library_is_loaded_only_on_use():
    code = "import sys, fednode.graph.fields.copies; sys.exit('ahocorasick_rs' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
