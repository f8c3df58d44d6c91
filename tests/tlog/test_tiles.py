"""Tiles, tlog-proofs and tlog-policies, against the files of other logs."""

import base64
import json

import pytest

from fednode.errors import BadProof
from fednode.tlog import merkle, tiles
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.keys import VerifierKey
from fednode.tlog.note import Note
from fednode.tlog.tiles import Tile, TiledTree
from fednode.tlog.tlog_policy import Signer
from fednode.trust.quorum_policy import quorum_policy
from tests.support.tlog_files import accepts, read_entries, read_policy, read_proof
from tests.support.trust import make_federation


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
        entries = read_entries(files[tile.entries_path])
        assert tiles.pack_entries(entries) == files[tile.entries_path]
        read = merkle.memory_reader([merkle.leaf_hash(entry) for entry in entries])
        assert tiles.hash_tile(tile, read) == files[tile.path]


def test_rekors_proof_meets_a_real_policy(shared):
    folder = shared / "vectors/tlog"
    data = (folder / "rekor-v2.tlog-proof").read_bytes()
    proof = read_proof(data)
    assert proof.to_bytes() == data
    proof.check_inclusion((folder / "rekor-v2.leaf").read_bytes())
    with pytest.raises(BadProof):
        proof.check_inclusion(b"another entry")

    text = (folder / "policy-example.txt").read_bytes()
    policy = read_policy(text)
    assert policy.to_bytes() == text
    assert not accepts(policy, proof.note)
    rows = map(json.loads, (folder / "notes.jsonl").read_text().splitlines())
    key = next(row["log_vkey"] for row in rows if row["name"] == "rekor-v2-staging-cosigned")
    policy.logs.append(Signer(VerifierKey.parse(key)))
    assert accepts(policy, proof.note)
    assert not accepts(policy, Note(proof.note.text, proof.note.lines[:-1]))


@pytest.mark.parametrize("others", [[], ["none"], ["b", "c", "d", "e"]])
def test_an_exported_quorum_agrees_with_the_manifest(others):
    world = make_federation("a", *others)
    policy = read_policy(quorum_policy(world.federation, "a").to_bytes())
    for count in range(len(others) + 1):
        note = world.head("a", 1, bytes(32), cosigners=others[:count])
        assert accepts(policy, Note.parse(note)) == world.federation.check_head(note).has_quorum
