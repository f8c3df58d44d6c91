import pytest

from fednode.errors import BadSignature, Malformed
from fednode.tlog.checkpoint import Checkpoint, cosigned_at
from fednode.tlog.keys import COSIGNATURE, VerifierKey
from fednode.tlog.note import Note, SignatureLine
from fednode.tlog.signing import SigningKey, cosign, sign_note

LOG = SigningKey("bank.example/_log/1", bytes(range(32)))
WITNESS = SigningKey("vendor.example", b"w" * 32, COSIGNATURE)
HEAD = Checkpoint(LOG.name, 42, b"r" * 32)
SIGNED = sign_note(Note(HEAD.text), LOG)
COSIGNED = SIGNED.with_lines([cosign(HEAD.text, WITNESS, 1_800_000_000)])
DATA = SIGNED.to_bytes()
LINE = SIGNED.lines[0].to_bytes()


def test_a_cosigned_head_reads_back():
    note = Note.parse(COSIGNED.to_bytes())
    assert note == COSIGNED
    assert Checkpoint.parse(note.text) == HEAD
    assert note.signed_by(LOG.verifier)
    assert cosigned_at(note, WITNESS.verifier) == 1_800_000_000
    assert cosigned_at(SIGNED, WITNESS.verifier) is None


def test_changing_any_byte_loses_a_signature():
    data = COSIGNED.to_bytes()
    for place in range(len(data)):
        for bit in (1, 2, 0x20, 0x80):
            try:
                note = Note.parse(data[:place] + bytes((data[place] ^ bit,)) + data[place + 1 :])
                whole = note.signed_by(LOG.verifier) and cosigned_at(note, WITNESS.verifier)
            except (Malformed, BadSignature):
                whole = False
            assert not whole, (place, bit)


def test_a_line_counts_only_for_its_name_and_key():
    assert not SIGNED.signed_by(LOG.renamed("other").verifier)
    assert not SIGNED.signed_by(SigningKey(LOG.name, b"x" * 32).verifier)


def test_signatures_and_cosignatures_never_stand_in_for_each_other():
    assert not COSIGNED.signed_by(WITNESS.verifier)
    assert cosigned_at(COSIGNED, LOG.verifier) is None
    with pytest.raises(BadSignature):
        sign_note(SIGNED, WITNESS)
    with pytest.raises(BadSignature):
        cosign(HEAD.text, LOG, 1)


def test_a_key_of_an_unknown_type_verifies_nothing():
    key = VerifierKey.parse(str(VerifierKey(LOG.name, 0x7F, LOG.verifier.public)))
    note = Note(HEAD.text, (SignatureLine(key.name, key.id, LOG.sign(HEAD.text)),))
    assert not note.signed_by(key)


def test_a_new_line_replaces_its_keys_old_one():
    later = sign_note(COSIGNED.with_lines([cosign(HEAD.text, WITNESS, 1_900_000_000)]), LOG)
    assert len(later.lines) == 2
    assert cosigned_at(later, WITNESS.verifier) == 1_900_000_000


def test_text_may_hold_blank_lines_and_unicode_separators():
    note = sign_note(Note("one\n\ntwo\u2028three\n\n".encode()), LOG)
    assert Note.parse(note.to_bytes()) == note


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf" + DATA, "BOM"),
        (DATA.decode().encode("utf-16"), "BOM"),
        (DATA.replace(b"\n", b"\r\n"), "CRLF"),
        (DATA + b"\n", "blank line"),
        (DATA[:-1], "newline"),
        (b"\t" + DATA, "control"),
        (b"\xc0" + DATA, "UTF-8"),
        (HEAD.text, "no signatures"),
        (DATA + LINE, "two signature lines"),
        (DATA + LINE * 1024, "more than 1,024"),
        (DATA + b"- name AAAAAAAA\n", "em dash"),
        (DATA + "— a+b AAAAAAAA\n".encode(), "key name"),
        (DATA + "— name AAAAAA==\n".encode(), "too short"),
        (DATA + "— name AAAAAAB=\n".encode(), "stray bits"),
        (DATA + "— name AAAAAAé=\n".encode(), "not base64"),
        (bytes(2**24 + 1), "16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_note_names_its_cause(data, cause):
    with pytest.raises(Malformed, match=cause):
        Note.parse(data)


@pytest.mark.parametrize("size", ["042", "+42", "4_2", " 42", "-1", "٤٢", str(2**63), "9" * 5000])
def test_a_size_has_one_spelling(size):
    with pytest.raises(Malformed, match="size"):
        Checkpoint.parse(HEAD.text.replace(b"\n42\n", f"\n{size}\n".encode()))


@pytest.mark.parametrize(
    "text", [b"\n" + HEAD.text, HEAD.text + b"\n", b"log\n1\n", b"log\n1\nAAAA\n", HEAD.text[:-1]]
)
def test_a_bad_checkpoint_is_refused(text):
    with pytest.raises(Malformed):
        Checkpoint.parse(text)


def test_an_extension_line_does_not_make_another_head():
    extended = Checkpoint.parse(HEAD.text + b"more\n")
    assert (extended, extended.text) == (HEAD, HEAD.text + b"more\n")


@pytest.mark.parametrize("key", [LOG, WITNESS])
def test_keys_read_back(key):
    assert SigningKey.parse(f"\ufeff{key.encode()}\r\n\r\n") == key
    assert {VerifierKey.parse(str(key.verifier))} == {key.verifier}
    assert "seed" not in repr(key)


@pytest.mark.parametrize(
    "vkey", ["", "a+b", "a+00000000+", "a+00000000+AQ==", "x" + str(LOG.verifier), LOG.encode()]
)
def test_a_bad_verifier_key_is_refused_without_quoting_a_secret(vkey):
    with pytest.raises(Malformed) as raised:
        VerifierKey.parse(vkey)
    assert LOG.encode()[-20:] not in str(raised.value)
