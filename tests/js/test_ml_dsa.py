"""Both verifiers, on a bundle whose only witness has an ML-DSA-44 key."""

import subprocess

import pytest

import fednode
from fednode.tlog.note import Note
from fednode.trust.manifest import OutsideWitness
from tests.support.litewitness import ml_dsa_key, ml_dsa_line
from tests.support.logs import Owner, to_bytes
from tests.support.peers import BANK
from tests.support.trust import make_federation

NAME = "pq.example"


def node_has_ml_dsa():
    probe = ["node", "-e", "require('node:crypto').generateKeyPairSync('ml-dsa-44')"]
    return subprocess.run(probe, capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("made", "verdict"),
    [
        ("checkpoint", "verified"),
        ("subtree", "insufficient"),
        ("another", "invalid"),
        ("none", "insufficient"),
    ],
)
def test_node_agrees_or_says_that_it_cannot_check(node, tmp_path, made, verdict):
    outside = [OutsideWitness(NAME, ml_dsa_key(NAME))]
    bank = Owner(make_federation(BANK, outside_witnesses=outside, witnesses={BANK: [NAME]}), BANK)
    bank.step("a")
    records = bank.section(bare=True)
    note = Note.parse(records[0].head.note)
    if made != "none":
        text = note.text.replace(b"/1\n", b"/2\n") if made == "another" else note.text
        records[0].head.note = note.with_lines([ml_dsa_line(NAME, text, made)]).to_bytes()
    bundle, trust = tmp_path / "run.fedproof", tmp_path / "trust.txt"
    bundle.write_bytes(to_bytes(records))
    trust.write_bytes(bank.world.federation.to_bytes())
    assert fednode.verify(bundle, trust=trust, allow="policy-currency").verdict == verdict
    code, report = node("verify.js", bundle, "--trust", trust, "--allow", "policy-currency")
    if made == "none" or node_has_ml_dsa():
        assert report["verdict"] == verdict
    else:
        assert code == 2 and "cannot check the ML-DSA-44" in report["findings"][0]["message"]
