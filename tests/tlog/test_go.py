"""Go's sumdb packages accept our notes and proofs, and refuse damaged ones."""

from fednode.tlog import inclusion, merkle, proving
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.keys import COSIGNATURE
from fednode.tlog.note import Note
from fednode.tlog.signing import SigningKey, cosign, sign_note
from tests.go.driver import consistency_check, go_verdicts, inclusion_check, note_check

ENTRIES = [b"entry %d" % n for n in range(40)]
READ = merkle.memory_reader([merkle.leaf_hash(entry) for entry in ENTRIES])
ROOTS = [merkle.range_root(0, size, READ) for size in range(len(ENTRIES) + 1)]


def test_go_opens_a_cosigned_head(go_verifier):
    key = SigningKey("bank.example/_log/1", b"k" * 32)
    text = Checkpoint(key.name, 40, ROOTS[40]).text
    line = cosign(text, SigningKey("vendor.example", b"w" * 32, COSIGNATURE), 1_800_000_000)
    note = sign_note(Note(text), key).with_lines([line]).to_bytes()
    notes = [note, note.replace(b"\n40\n", b"\n41\n")]
    good, bad = go_verdicts(go_verifier, [note_check(data, key.verifier) for data in notes])
    assert good == "ok"
    assert "invalid signature" in bad


def test_go_checks_every_proof(go_verifier):
    checks = []
    for size in range(1, len(ROOTS)):
        for index in range(size):
            path = inclusion.inclusion_proof(index, size, READ)
            checks.append(inclusion_check(ENTRIES[index], index, size, path, ROOTS[size]))
            old = index + 1
            proof = proving.consistency_proof(old, size, READ)
            checks.append(consistency_check(old, size, ROOTS[old], ROOTS[size], proof))
    assert go_verdicts(go_verifier, checks) == ["ok"] * len(checks)
    wrong = go_verdicts(go_verifier, [check | {"root": ROOTS[0]} for check in checks])
    assert [verdict[:6] for verdict in wrong] == ["failed"] * len(checks)
