"""Other implementations' vectors, from ../shared/vectors/tlog."""

import json
from base64 import b64decode

import pytest

from fednode.errors import BadProof, BadSignature
from fednode.tlog import inclusion, merkle, proving
from fednode.tlog.checkpoint import Checkpoint, cosigned_at
from fednode.tlog.frontier import Frontier
from fednode.tlog.keys import ED25519, VerifierKey
from fednode.tlog.multiproof import verify_multi
from fednode.tlog.note import Note
from fednode.tlog.proving import multi_from_inclusions


@pytest.fixture
def load(shared):
    def read(name):
        text = (shared / "vectors/tlog" / name).read_text(encoding="utf-8")
        if name.endswith(".jsonl"):
            return [json.loads(line) for line in text.strip().split("\n")]
        return json.loads(text)

    return read


def hashes(case):
    return [b64decode(item) for item in case["proof"] or []]


def passes(verify, *arguments):
    try:
        verify(*arguments)
    except BadProof:
        return False
    return True


def test_inclusion(load):
    cases = load("inclusion.jsonl")
    assert len(cases) == 98
    for case in cases:
        leaf, root = b64decode(case["leafHash"]), b64decode(case["root"])
        index, size, proof = case["leafIdx"], case["treeSize"], hashes(case)
        valid = not case["wantErr"]
        assert passes(inclusion.verify_inclusion, leaf, index, size, proof, root) == valid, case
        assert passes(verify_as_multi, leaf, index, size, proof, root) == valid, case


def verify_as_multi(leaf, index, size, proof, root):
    verify_multi({index: leaf}, size, multi_from_inclusions({index: proof}, size), root)


def test_consistency(load):
    cases = load("consistency.jsonl")
    assert len(cases) == 98
    for case in cases:
        roots = b64decode(case["root1"]), b64decode(case["root2"])
        # One case is valid upstream with roots of 12 bytes. Ours have 32.
        valid = not case["wantErr"] and len(roots[0]) == 32
        sizes = case["size1"], case["size2"]
        assert passes(merkle.verify_consistency, *sizes, *roots, hashes(case)) == valid, case


def test_roots_and_proofs_of_the_tree_of_eight(load):
    tree = load("tree8.json")
    leaves = [merkle.leaf_hash(bytes.fromhex(entry)) for entry in tree["leaves_hex"]]
    assert [merkle.root_of(leaves[:n]).hex() for n in range(9)] == tree["roots_hex_by_size"]
    read = merkle.memory_reader(leaves)
    included = [case for case in load("inclusion.jsonl") if "happy-path" in case["name"]]
    extended = [case for case in load("consistency.jsonl") if "happy-path" in case["name"]]
    assert len(included) == len(extended) == 5
    for case in included:
        assert inclusion.inclusion_proof(case["leafIdx"], case["treeSize"], read) == hashes(case)
    for case in extended:
        assert proving.consistency_proof(case["size1"], case["size2"], read) == hashes(case)


def test_notes_and_cosignatures(load):
    signatures = cosignatures = 0
    for case in load("notes.jsonl"):
        data = case["note"].encode()
        note, key = Note.parse(data), VerifierKey.parse(case["log_vkey"])
        altered = Note(b"x" + note.text, note.lines)
        assert (note.to_bytes(), str(key)) == (data, case["log_vkey"])
        assert note.line_of(key) is not None
        assert note.signed_by(key) == (key.type == ED25519)
        if key.type == ED25519:
            signatures += 1
            with pytest.raises(BadSignature):
                altered.signed_by(key)
        if case["is_checkpoint"]:
            assert Checkpoint.parse(note.text).text == note.text
        for witness in map(VerifierKey.parse, case["witness_vkeys"]):
            cosignatures += 1
            assert cosigned_at(note, witness) > 1_600_000_000
            with pytest.raises(BadSignature):
                cosigned_at(altered, witness)
    assert (signatures, cosignatures) == (5, 4)


def test_rekor_inclusion(load):
    cases = load("rekor-inclusion.jsonl")
    assert len(cases) == 2
    for case in cases:
        head = Checkpoint.parse(Note.parse(case["checkpoint"].encode()).text)
        leaf = merkle.leaf_hash(b64decode(case["leaf"]))
        rest = head.size, hashes(case), head.root
        inclusion.verify_inclusion(leaf, case["index"], *rest)
        unsharded = case["global_index"] == case["index"]
        assert passes(inclusion.verify_inclusion, leaf, case["global_index"], *rest) == unsharded


def test_a_frontier_follows_tesseras_signed_heads(load):
    log = load("tessera-log.json")
    key = VerifierKey.parse(log["log_vkey"])
    tile = b64decode(log["files_base64"]["tile/0/000.p/15"])
    frontier = Frontier()
    for size, text in enumerate(log["checkpoints_by_size"]):
        if size:
            frontier.append(tile[(size - 1) * 32 : size * 32])
        note = Note.parse(text.encode())
        assert note.signed_by(key)
        assert note.text == Checkpoint(key.name, size, frontier.root()).text
    assert frontier.size == 15
