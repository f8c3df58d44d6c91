"""ML-DSA-44 cosignatures, as Go's torchwood makes them."""

import time
from dataclasses import replace

import pytest

from fednode.errors import BadSignature
from fednode.tlog.checkpoint import Checkpoint, cosigned_at
from fednode.tlog.keys import VerifierKey
from fednode.tlog.note import Note, SignatureLine
from tests.support.litewitness import ml_dsa_key, ml_dsa_line

NAME = "pq.example/w"
HEAD = Checkpoint("bank.example/_log/1", 7, bytes(range(32)))


@pytest.fixture(scope="module")
def key():
    return ml_dsa_key(NAME)


@pytest.fixture(scope="module")
def line():
    return ml_dsa_line(NAME, HEAD.text)


def test_a_cosignature_gives_its_time_and_is_no_signature(key):
    before = int(time.time())
    note = Note(HEAD.text, (ml_dsa_line(NAME, HEAD.text),))
    assert before <= cosigned_at(note, key) <= time.time()
    assert not note.signed_by(key)


@pytest.mark.parametrize(
    "change", [{"origin": "b/_log/1"}, {"origin": "b" * 256}, {"size": 8}, {"root": bytes(32)}]
)
def test_it_covers_the_head(key, line, change):
    with pytest.raises(BadSignature):
        cosigned_at(Note(replace(HEAD, **change).text, (line,)), key)


def test_it_covers_its_time_and_its_name(key, line):
    signature, renamed = line.signature, replace(key, name="other")
    for signer, signed in (
        (key, bytes(7) + b"\1" + signature[8:]),
        (key, bytes(8) + signature[8:]),
        (key, signature[:-1]),
        (key, signature + b"\0"),
        (key, signature[:3]),
        (renamed, signature),
    ):
        with pytest.raises(BadSignature):
            cosigned_at(Note(HEAD.text, (SignatureLine(signer.name, signer.id, signed),)), signer)


def test_one_with_no_time_does_not_count(key):
    assert cosigned_at(Note(HEAD.text, (ml_dsa_line(NAME, HEAD.text, "subtree"),)), key) is None


def test_a_key_out_of_shape_parses_and_verifies_nothing(key, line):
    for odd in replace(key, public=key.public[1:]), replace(key, name="n" * 256):
        note = Note(HEAD.text, (SignatureLine(odd.name, odd.id, line.signature),))
        assert cosigned_at(note, VerifierKey.parse(str(odd))) is None
