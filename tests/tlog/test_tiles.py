"""Tiles, tlog-proofs and tlog-policies, against the files of other logs."""

import base64
import json

import pytest

from fednode.errors import BadProof, Malformed
from fednode.tlog import merkle, tiles
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.note import COSIGNATURE, Note, VerifierKey
from fednode.tlog.tiles import Tile, TiledTree
from fednode.tlog.tlog_policy import Group, Signer, TlogPolicy
from fednode.tlog.tlog_proof import TlogProof
from fednode.trust.quorum_policy import quorum_policy
from tests.support.trust import make_federation, make_key

A, B = (make_key(name, COSIGNATURE).verifier for name in "ab")


def test_paths():
    assert Tile(0, 5).path == "tile/0/005"
    assert Tile(1, 1000, 7).path == "tile/1/x001/000.p/7"
    assert Tile(0, 1234067).entries_path == "tile/entries/x001/x234/067"
    paths = ["tile/0/000", "tile/0/001", "tile/0/002.p/88", "tile/1/000.p/2"]
    assert [tile.path for tile in tiles.new_tiles(0, 600)] == paths
    assert [tile.path for tile in tiles.new_tiles(600, 601)] == ["tile/0/002.p/89"]
    assert list(tiles.new_tiles(600, 600)) == []


@pytest.mark.parametrize("size", range(1, 16))
def test_tessera_tiles_are_read_and_written(shared, size):
    log = json.loads((shared / "vectors/tlog/tessera-log.json").read_text())
    files = {path: base64.b64decode(data) for path, data in log["files_base64"].items()}
    notes = [Note.parse(note.encode()) for note in log["checkpoints_by_size"]]
    assert notes[size].signed_by(VerifierKey.parse(log["log_vkey"]))
    heads = [Checkpoint.parse(note.text) for note in notes]
    tree = TiledTree(heads[size], lambda tile: files.get(tile.path), published_size=15)
    for old in heads[: size + 1]:
        assert merkle.range_root(0, old.size, tree.read) == old.root
    (tile,) = tiles.new_tiles(0, size)
    if size in (1, 7, 15):
        entries = tiles.unpack_entries(files[tile.entries_path])
        assert tiles.pack_entries(entries) == files[tile.entries_path]
        read = merkle.memory_reader([merkle.leaf_hash(entry) for entry in entries])
        assert tiles.hash_tile(tile, read) == files[tile.path]


@pytest.mark.parametrize("data", [b"\0", b"\0\2a"])
def test_a_cut_bundle_is_refused(data):
    with pytest.raises(Malformed):
        tiles.unpack_entries(data)


def test_rekors_proof_meets_a_real_policy(shared):
    folder = shared / "vectors/tlog"
    data = (folder / "rekor-v2.tlog-proof").read_bytes()
    proof = TlogProof.parse(data)
    assert proof.to_bytes() == data
    proof.check_inclusion((folder / "rekor-v2.leaf").read_bytes())
    with pytest.raises(BadProof):
        proof.check_inclusion(b"another entry")
    extra = data.replace(b"\nindex", b"\nextra aGk=\nindex")
    assert (TlogProof.parse(extra).extra, TlogProof.parse(extra).to_bytes()) == (b"hi", extra)
    for bad in (data[1:], data.replace(b"index ", b"index 0"), data.replace(b"\n", b"\r\n")):
        with pytest.raises(Malformed):
            TlogProof.parse(bad)

    text = (folder / "policy-example.txt").read_bytes()
    policy = TlogPolicy.parse(text)
    assert policy.to_bytes() == text
    assert TlogPolicy.parse(b"\xef\xbb\xbf # note\n\n" + text.replace(b"\n", b"\t\r\n")) == policy
    assert not policy.accepts(proof.note)
    rows = map(json.loads, (folder / "notes.jsonl").read_text().splitlines())
    key = next(row["log_vkey"] for row in rows if row["name"] == "rekor-v2-staging-cosigned")
    policy.logs.append(Signer(VerifierKey.parse(key)))
    assert policy.accepts(proof.note)
    assert not policy.accepts(Note(proof.note.text, proof.note.lines[:-1]))


def test_any_and_all():
    text = f"witness a {A}\nwitness b {B}\ngroup g all a b\ngroup h any g\nquorum h\n"
    groups = {"g": Group(2, ("a", "b")), "h": Group(1, ("g",))}
    assert TlogPolicy.parse(text.encode()).groups == groups


@pytest.mark.parametrize(
    "rest",
    [
        "",
        "quorum a\nquorum a",
        "quorum b",
        "group g 0 a\nquorum g",
        "group g 2 a\nquorum g",
        "group g 2 a a\nquorum g",
        "group g 1 none\nquorum g",
        "group g 1 a\ngroup h 1 a\nquorum g",
        f"witness b {A}\nquorum a",
        f"witness none {B}\nquorum a",
        f"witness b {make_key('b').verifier}\nquorum a",
    ],
)
def test_a_bad_policy_is_refused(rest):
    with pytest.raises(Malformed):
        TlogPolicy.parse(f"witness a {A}\n{rest}\n".encode())


@pytest.mark.parametrize("others", [[], ["none"], ["b", "c", "d", "e"]])
def test_an_exported_quorum_agrees_with_the_manifest(others):
    world = make_federation("a", *others)
    policy = TlogPolicy.parse(quorum_policy(world.federation, "a").to_bytes())
    for count in range(len(others) + 1):
        note = world.head("a", 1, bytes(32), cosigners=others[:count])
        assert policy.accepts(Note.parse(note)) == world.federation.check_head(note).has_quorum
