import json
from types import SimpleNamespace

import pytest

import fednode
from fednode.daemon.local import LocalFederation
from fednode.peer.directory import init_directory
from tests.support.peers import BANK, VENDOR


@pytest.fixture
def bank(tmp_path):
    """A one-member peer that is not served."""
    return init_directory(tmp_path / "bank", BANK).path


@pytest.fixture
def lines():
    def render(*rows):
        step = {"kind": "tool", "lineage": f"{BANK}/run", "name": "work"}
        return "".join(json.dumps(step | row) + "\n" for row in rows).encode()

    return render


@pytest.fixture(scope="module")
def paid(tmp_path_factory):
    """Two served peers, and a wire that rests on the vendor's answer. No anchor comes unasked."""
    with LocalFederation(tmp_path_factory.mktemp("paid"), [BANK, VENDOR]) as peers:
        peers.start(anchor_every=3600)
        with fednode.connect(peers[BANK]) as bank, fednode.connect(peers[VENDOR]) as vendor:
            run = bank.run(f"{BANK}/payments/run-1", actor="treasury")
            order = run.delegate("screen", to=VENDOR, scope=["lookup"], fields={"payee": "Acme"})
            with vendor.accept(order.ref, actor="screener") as job:
                with job.step("tool", "lookup", {"list": "sanctions"}) as lookup:
                    lookup.output(hits=0)
                reply = job.reply(verdict="clear")
            run.receive(reply.ref)
            with run.step("tool", "wire", {"amount": 900, "account": "DE89-3704"}) as wire:
                wire.output(receipt="TX-1")
            other = bank.commit(fednode.Proposal("tool", f"{BANK}/hiring/run-7", "shortlist"))
            yield SimpleNamespace(
                peers=peers, bank=bank, vendor=vendor, wire=wire.ref, lookup=lookup.ref, other=other
            )
