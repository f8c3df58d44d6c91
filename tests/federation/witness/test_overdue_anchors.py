"""A served witness, and an owner that works on without anchoring."""

import json

import fednode
from fednode import Proposal
from fednode.daemon.local import LocalFederation
from tests.support.operations import scrape, served
from tests.support.peers import BANK, VENDOR, cli, eventually
from tests.support.ports import free_address

IMPATIENT = (
    "from fednode.federation.witness import overdue_anchors; overdue_anchors.PATIENCE_SECONDS = 1"
)
WARNING = f"{BANK} has stopped anchoring"


def test_a_lapse_is_in_status_the_log_and_the_metrics_until_the_next_anchor(tmp_path):
    address = free_address()
    with LocalFederation(tmp_path, [BANK, VENDOR]) as peers:
        peers.start(BANK, anchor_every=3600)
        with (
            served(peers[VENDOR], IMPATIENT, metrics_listen=address),
            fednode.connect(peers[BANK]) as bank,
            fednode.connect(peers[VENDOR]) as vendor,
        ):
            offer = bank.commit(Proposal("tool", f"{BANK}/run", "offer", share_with=[VENDOR]))
            vendor.commit(Proposal("tool", f"{VENDOR}/run", "use", parents=[offer]))
            eventually(lambda: WARNING in (peers[VENDOR] / "serve.log").read_text())
            assert f"WARNING: {WARNING}" in cli("status", "-C", peers[VENDOR]).out
            status = json.loads(cli("status", "--json", "-C", peers[VENDOR]).out)
            assert "fednode anchor create" in status["warnings"][0]
            assert status["peers"][0]["state"] == "ok"
            assert scrape(address)["fednode_peer_unanchored_seconds", BANK] > 1
            eventually(lambda: bank.anchor().witnessed)
            assert vendor.status()["warnings"] == []
            assert scrape(address)["fednode_peer_unanchored_seconds", BANK] == 0
