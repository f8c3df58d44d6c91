"""Served peers whose bank can be copied and restored."""

import shutil

import pytest

import fednode
from fednode.daemon.local import LocalFederation
from tests.support.peers import BANK, NOTARY, VENDOR, cli
from tests.support.sites import NEVER

GOSSIP_EVERY = 0.2


class Served(LocalFederation):
    """Three served peers that gossip often, and anchor only when a test says."""

    def __init__(self, root, prefixes=(BANK, VENDOR, NOTARY)):
        super().__init__(root, prefixes)
        for prefix in prefixes:
            settings = self[prefix] / "fednode.toml"
            text = settings.read_text()
            settings.write_text(
                text.replace("gossip_every = 1.0", f"gossip_every = {GOSSIP_EVERY}")
            )

    def work(self, name, count=1, lineage=f"{BANK}/run"):
        with fednode.connect(self[BANK]) as bank:
            proposals = [fednode.Proposal("tool", lineage, name) for _ in range(count)]
            nodes = bank.commit_many(proposals)
            assert bank.anchor().witnessed
        return nodes[-1]

    def copy_bank(self, name):
        self.stop(BANK)
        shutil.copytree(self[BANK], self.root / name)
        self.start(BANK, anchor_every=NEVER)
        return self.root / name

    def restore_bank(self, copy):
        self.stop(BANK)
        shutil.rmtree(self[BANK])
        shutil.copytree(copy, self[BANK])
        self.start(BANK, anchor_every=NEVER)

    def resume_bank(self):
        """What its operator does after a restore or a recovery."""
        with fednode.connect(self[BANK]) as bank:
            bank.set_policy("rule = []")
            bank.confirm()

    def status(self, prefix):
        with fednode.connect(self[prefix]) as peer:
            return peer.status()

    def bank_as_seen_by(self, prefix):
        return next(one for one in self.status(prefix)["peers"] if one["partition"] == BANK)

    def sign_and_join(self, draft):
        for prefix in (BANK, VENDOR):
            cli("federation", "sign", draft, "-C", self[prefix])
        for prefix in (VENDOR, NOTARY, BANK):
            with fednode.connect(self[prefix]) as peer:
                peer.join(draft)


@pytest.fixture
def peers(tmp_path):
    with Served(tmp_path) as served:
        served.start(anchor_every=NEVER)
        yield served
