"""Webhooks from real peers, which are killed, taken over and forked."""

import shutil
import threading
from contextlib import closing

import fednode
from fednode.daemon.local import LocalFederation
from fednode.peer.directory import PeerDirectory
from fednode.peer.directory_lock import COMMAND
from fednode.peer.open import OpenPeer
from fednode.proof.forks import fork_proof
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.note import Note
from fednode.tlog.signing import sign_note
from tests.faults.test_failover import running
from tests.support.peers import BANK, VENDOR, cli, configure, eventually
from tests.support.webhook_receivers import URL_SECRET, WebhookReceiver, wire, wire_policy


def test_through_a_kill_beside_a_receiver_that_hangs(tmp_path, receiver):
    reached, released = threading.Event(), threading.Event()
    with LocalFederation(tmp_path, [BANK]) as peers, WebhookReceiver() as hung:
        hung.answer = lambda body: (reached.set(), released.wait(), b"")[-1]
        receiver.answer = lambda body: (503, {})
        hung.add_to(peers[BANK], "hung")
        receiver.add_to(peers[BANK])
        peers.start()
        with fednode.connect(peers[BANK]) as bank:
            bank.set_policy(wire_policy('approval_expires = "1s"'))
            first = wire(bank)
            assert reached.wait(60)
            eventually(lambda: "status 503" in str(bank.status()["sinks"]))
            assert "webhook team: the receiver answered" in cli("status", "-C", peers[BANK]).out
        peers.stop(kill=True)
        with fednode.open(peers[BANK]) as bank:
            bank.deny(unserved := wire(bank, "pay/2"))
        receiver.answer = lambda body: (200, {})
        peers.start()
        assert not receiver.wait_for("step.denied", unserved)["waiting"]
        receiver.wait_for("step.waiting", unserved)
        receiver.wait_for("step.waiting", first)
        assert len(set(receiver.ids())) == 3 < len(receiver.ids())
        with fednode.connect(peers[BANK]) as bank:
            bank.approve(first, actor="cfo")
        eventually(lambda: any(one["data"].get("again") for one in receiver.taken()))
        assert peers.stop() == [0]
        released.set()
        log = peers.log(BANK).read_text()
        assert "status 503" in log
        assert URL_SECRET not in log and receiver.secret not in log
        cli("fsck", "-C", peers[BANK])


def test_a_standby_sends_what_was_owed(tmp_path, postgres, receiver):
    receiver.answer = lambda body: (503, {})
    with LocalFederation(tmp_path, [BANK]) as peers:
        configure(peers[BANK], postgres)
        receiver.add_to(peers[BANK])
        with fednode.open(peers[BANK]) as bank:
            bank.set_policy(wire_policy())
        spare = shutil.copytree(peers[BANK], tmp_path / "standby")
        peers.start()
        with running("-m", "fednode", "serve", "--standby", "-C", spare) as standby:
            with fednode.connect(peers[BANK]) as bank:
                bank.deny(ref := wire(bank))
            assert "standing by" in standby.stderr.readline()
            eventually(lambda: receiver.attempts)
            peers.stop(kill=True)
            receiver.answer = lambda body: (200, {})
            receiver.wait_for("step.waiting", ref)
            receiver.wait_for("step.denied", ref)
    assert len(set(receiver.ids())) == 2


def test_a_lost_quorum_a_fork_and_a_freeze(tmp_path, receiver):
    with LocalFederation(tmp_path / "peers", [BANK, VENDOR]) as peers:
        with (peers[BANK] / "fednode.toml").open("a") as config:
            config.write("[webhooks]\nquorum_after = 0.1\n")
        receiver.add_to(peers[BANK])
        peers.start(BANK)
        receiver.wait_for("quorum.lost")
        peers.start(VENDOR)
        receiver.wait_for("quorum.regained")
        peers.stop()
        # The vendor learns of two heads of one size, and its gossip then freezes the bank.
        with closing(OpenPeer(peers[VENDOR], COMMAND)) as vendor:
            entry = vendor.coordinator.partition.federation.entry(BANK)
            key = PeerDirectory.load(peers[BANK]).log_signer(entry)
            heads = (Checkpoint(entry.origin, 5, root * 32) for root in (b"a", b"b"))
            notes = (sign_note(Note(head.text), key).to_bytes() for head in heads)
            vendor.coordinator.forks.add(fork_proof(*notes))
        peers.start()
        assert receiver.wait_for("log.forked")["partition"] == BANK
        assert receiver.wait_for("peer.frozen")["link"].endswith("/console/federation")
