"""Reading a manifest file, and extending a pinned one."""

import hashlib
import random

import pytest

from fednode.errors import BadFile, BadManifest, FednodeError, LimitExceeded, NewerFormat
from fednode.tlog.note import Note, SignatureLine
from fednode.trust import text
from fednode.trust.drafting import Draft, default_tolerated
from fednode.trust.federation import Federation
from fednode.trust.manifest import MAX_VERSION_BYTES, quorum_of
from tests.support.trust import World, make_federation, make_key, make_party, signed

ONE = make_federation("a", "b", "c")
TWO = ONE.change(make_party("d"))
THREE = TWO.change(make_party("e"))
CLEAN = TWO.federation.to_bytes()


def test_the_text_is_the_documented_one():
    party = make_party("a")
    wanted = f"""\
fednode federation manifest, format 1
version 1

member a
  admin-key {party.admin.verifier}

partition a
  owner a
  hash sha256
  peer-address 127.0.0.1:7400
  api-address 127.0.0.1:7401
  generation 1
  log-key {party.log.verifier}
  witness-key {party.witness.verifier}
  certificate Y2VydGlmaWNhdGUgb2YgYSA=
  tolerated-liars 0
  quorum 0 of 0
"""
    assert make_federation(party).federation.text_of(1) == wanted.encode()
    digest = hashlib.sha256(ONE.federation.text_of(1)).hexdigest()
    assert f"version 2\nprevious {digest}\n\n".encode() in TWO.federation.text_of(2)
    assert b"\n".join(TWO.federation.notes_after(0)) == CLEAN


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        b"\xef\xbb\xbf" + CLEAN,
        CLEAN.replace(b"\n", b"\r\n"),
        b"\n\n" + CLEAN.replace(b"\n", b"\n\n"),
        CLEAN.replace(b"\n\n", b"\n").rstrip(),
        CLEAN.replace(b"\n  ", b"\n\t").replace(b"\n", b" \n"),
    ],
    ids=["clean", "bom", "crlf", "blank-lines", "squeezed", "indents"],
)
def test_a_resaved_file_reads_the_same(saved):
    assert Federation.parse(saved).to_bytes() == CLEAN


@pytest.mark.parametrize(
    ("data", "error", "cause"),
    [
        (b"", BadManifest, "empty"),
        (b'{"prefix": "a"}', BadManifest, "not a manifest"),
        (CLEAN.decode().encode("utf-16"), BadFile, "not UTF-8"),
        (CLEAN.replace(b"format 1", b"format 3"), NewerFormat, "format 3"),
        (CLEAN.replace(b"peer-address", b"peer-adress", 1), BadManifest, "peer-adress"),
        (CLEAN.replace(b":7400", b":7402", 1), BadManifest, "signature of a does not match"),
        (CLEAN.replace(b"quorum 2", b"quorum 1", 1), BadManifest, "requires '  quorum 2 of 2'"),
        (CLEAN.replace(b"owner a", b"owner \x1b[2Ja"), BadManifest, r"\\x1b"),
        (CLEAN + b"thanks\n", BadManifest, "neither manifest text nor a signature"),
        (TWO.federation.notes_after(1)[0], BadManifest, "version 1 must come next"),
    ],
    ids=range(10),
)
def test_a_bad_file_names_its_cause(data, error, cause):
    with pytest.raises(error, match=cause):
        Federation.parse(data)


def test_a_changed_byte_never_changes_what_is_trusted():
    note = TWO.federation.notes_after(1)[0]
    rng = random.Random(1)
    for place in range(len(note)):
        damaged = bytearray(note)
        damaged[place] ^= 1 << rng.randrange(8)
        try:
            accepted = ONE.federation.extended([bytes(damaged)])
        except FednodeError:
            continue
        # Only the name or id on a signature beyond the majority can change unnoticed.
        assert place > len(TWO.federation.text_of(2))
        assert accepted.current == TWO.federation.current


def test_a_pin_is_extended_and_versions_already_held_pass():
    notes = THREE.federation.notes_after(0)
    assert ONE.federation.extended(notes).to_bytes() == THREE.federation.to_bytes()
    assert THREE.federation.extended(notes[:2]).version == 3
    assert ONE.federation.version == 1


def test_a_gap_and_a_rival_are_refused():
    rival = ONE.change(make_party("x"))
    with pytest.raises(BadManifest, match="version 2 must come next"):
        ONE.federation.extended(THREE.federation.notes_after(2))
    with pytest.raises(BadManifest, match="version 2 is a rival"):
        TWO.federation.extended(rival.federation.notes_after(1))
    with pytest.raises(BadManifest, match="follows a rival"):
        rival.federation.extended(THREE.federation.notes_after(2))


def test_a_forged_signature_is_refused():
    draft = signed(ONE.draft(make_party("d")), ONE["a"], make_party("d"))
    claimed = ONE["b"].admin.verifier
    forged = SignatureLine("b", claimed.id, make_key("b", seed="thief").sign(draft.note.text))
    with pytest.raises(BadManifest, match="signature of b does not match"):
        ONE.federation.extended([draft.note.with_lines([forged]).to_bytes()])


def test_a_strangers_signature_is_skipped_and_not_kept():
    note = Note.parse(TWO.federation.notes_after(1)[0])
    extra = note.with_lines([SignatureLine("future", b"abcd", bytes(2420))])
    assert ONE.federation.extended([extra.to_bytes()]).to_bytes() == CLEAN


def test_a_draft_survives_its_file_with_any_number_of_signatures():
    draft = ONE.draft(make_party("d"))
    for signer in (ONE["a"], make_party("d"), ONE["c"]):
        assert not draft.tally.complete
        draft = signed(Draft.parse(draft.to_bytes()), signer)
    assert Federation.parse(draft.to_bytes()).version == 2


def test_a_statement_cannot_be_made_twice():
    once = ONE.federation.text_of(1)
    with pytest.raises(BadManifest, match="repeated or out of order"):
        text.parse(once.replace(b"member b\n", b"member a\n"))


def test_an_oversized_version_is_refused():
    with pytest.raises(LimitExceeded):
        ONE.federation.extended([b"x" * (MAX_VERSION_BYTES + 1)])


def test_any_two_quorums_share_an_honest_witness():
    assert [quorum_of(n, default_tolerated(n)) for n in range(8)] == [0, 1, 2, 2, 3, 4, 4, 5]
    for n in range(1, 33):
        for f in range(n):
            assert quorum_of(n, f) <= n and 2 * quorum_of(n, f) - n > f


def test_a_thousand_partitions():
    admins = [make_key(f"member{number}") for number in range(40)]
    parties = [make_party(f"p{n:04}.example", admin=admins[n % 40]) for n in range(1000)]
    world = World(None, {}).change(*parties)
    federation = Federation.parse(world.federation.to_bytes())
    head = federation.check_head(world.head("p0999.example", 1, bytes(32)))
    assert (head.witness_count, head.quorum, head.has_quorum) == (32, 22, True)
    assert len(world.change(make_party("late")).federation.text_of(2)) < 2000
