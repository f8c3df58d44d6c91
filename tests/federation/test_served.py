"""Federation between real processes, over mutual TLS."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import fednode
from fednode import Proposal
from fednode.daemon.local import LocalFederation
from fednode.errors import Unreachable
from fednode.federation.transport import GrpcTransport
from fednode.federation.witness.watcher import checkpoint_of
from fednode.files import CONFIG
from fednode.graph.refs import Ref
from fednode.peer.directory import PeerDirectory
from fednode.trust.federation import Federation
from fednode.v1 import peer_pb2 as rpc
from tests.go.driver import consistency_check, go_verdicts, inclusion_check, note_check
from tests.support.peers import BANK, VENDOR, eventually

OFFER = Proposal("tool", f"{VENDOR}/run", "offer", share_with=[BANK])


@pytest.fixture(scope="module")
def peers(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    with LocalFederation(root, [BANK, VENDOR], {VENDOR: "sha3-512"}) as peers:
        config = peers[BANK] / CONFIG
        quick = config.read_text().replace("gossip_every = 1.0", "gossip_every = 0.1")
        config.write_text(quick.replace("parent_deadline = 5.0", "parent_deadline = 2.0"))
        yield peers


@pytest.fixture
def both(peers):
    if stopped := {BANK, VENDOR} - peers.processes.keys():
        peers.start(*stopped, anchor_every=3600)
    with fednode.connect(peers[BANK]) as bank, fednode.connect(peers[VENDOR]) as vendor:
        yield bank, vendor


def use(bank, *parents):
    return bank.commit(Proposal("tool", f"{BANK}/run", "use", parents=parents))


def test_go_accepts_a_real_anchor_and_its_proofs(peers, both, go_verifier):
    _, vendor = both
    vendor.commit(OFFER)
    older = vendor.anchor()
    ids = [Ref.parse(node.ref).id for node in vendor.commit_many([OFFER] * 5)]
    anchor = vendor.anchor()
    assert anchor.cosignatures == 1
    owner, bank = Federation.read(peers.manifest).entry(VENDOR), PeerDirectory.load(peers[BANK])
    with closing(GrpcTransport(lambda: (bank.tls_key_pem(), bank.tls_certificate_pem()))) as line:
        request = rpc.ResolveRequest(ids=ids, seen=older.note)
        reply = line.call(owner, request, rpc.ResolveResponse, 30)
    old, new = checkpoint_of(older.note), checkpoint_of(anchor.note)
    checks = [
        note_check(anchor.note, owner.log_key),
        consistency_check(old.size, new.size, old.root, new.root, list(reply.consistency)),
    ]
    for id, node in zip(ids, reply.nodes, strict=True):
        checks.append(inclusion_check(id, node.index, new.size, list(node.inclusion), new.root))
    assert go_verdicts(go_verifier, checks) == ["ok"] * 7


def test_a_paused_owner_fails_its_parents_and_no_local_commit(peers, both):
    bank, vendor = both
    offer, process = vendor.commit(OFFER), peers.processes[VENDOR]
    process.send_signal(signal.SIGSTOP)
    try:
        # A crowd of waiting commits must not use up the peer's threads.
        with ThreadPoolExecutor(100) as pool:
            waiting = [pool.submit(use, bank, offer) for _ in range(100)]
            local = 0
            while not any(one.done() for one in waiting):
                use(bank)
                local += 1
            failures = [one.exception() for one in waiting]
    finally:
        process.send_signal(signal.SIGCONT)
    assert local > 1
    assert all(isinstance(one, Unreachable) and one.retryable for one in failures)
    assert all(f"{VENDOR} at " in str(one) for one in failures)
    assert use(bank, offer).parents == [offer.ref]


def test_a_stored_parent_gets_its_anchor_and_outlives_its_owner(peers, both, tmp_path):
    bank, vendor = both
    stored, unseen = vendor.commit_many([OFFER] * 2)
    child = use(bank, stored)
    size = vendor.anchor().size
    eventually(lambda: bank.status()["peers"][0]["witnessed_size"] == size)
    out = tmp_path / "child.fedproof"
    bank.disclose(child, out=out)
    peers.stop(VENDOR, kill=True)
    with pytest.raises(Unreachable, match=VENDOR) as raised:
        use(bank, unseen)
    assert raised.value.retryable
    assert use(bank, stored).parents == [stored.ref]
    bank.disclose(child, out=out)
    report = fednode.verify(out, trust=peers.manifest, expect=child.ref)
    assert report.verdict == "verified"
    assert stored.ref in [node.ref for node in report.nodes]
    assert any(head.partition == VENDOR and head.has_quorum for head in report.heads)
