"""What an owner discloses with `since` is what the verifier asks for."""

import fednode
from fednode.daemon.local import LocalFederation
from tests.support.peers import BANK

RUN = f"{BANK}/run"


def test_a_disclosure_extends_every_kept_anchor(tmp_path):
    out, kept = tmp_path / "run.fedproof", [tmp_path / f"{n}.anchor" for n in range(4)]
    with LocalFederation(tmp_path, [BANK]) as peers, fednode.open(peers[BANK]) as bank:
        for path in kept:
            bank.commit(fednode.Proposal("tool", RUN, "work"))
            bank.disclose(RUN, out=out)
            (anchor,) = fednode.verify(out, trust=peers.manifest).anchors
            path.write_bytes(anchor.note.to_bytes())
        report = fednode.verify(out, trust=peers.manifest, since=kept)
        assert [finding.code for finding in report.findings] == ["not-extended"] * 3
        bank.disclose(RUN, out=out, since=kept)
    assert fednode.verify(out, trust=peers.manifest, since=kept, expect=RUN)
