"""A replicated bank beside an ordinary vendor, each the other's witness. Replica 4 is down."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import count

import pytest

import fednode
from fednode import Proposal, errors
from fednode.federation.recovery import final_head
from fednode.federation.transport import GrpcTransport
from fednode.peer.directory import FEDERATION
from fednode.peer.directory_lock import COMMAND
from fednode.peer.open import OpenPeer
from fednode.proof.forks import fork_proof
from fednode.replication.execution.own_packets import CENSUS
from fednode.replication.local import ReplicatedFederation
from fednode.replication.packets import SignedPacket
from fednode.tlog.note import Note
from fednode.trust.federation import Federation
from fednode.v1 import peer_pb2 as rpc
from fednode.v1 import replica_pb2 as packets
from tests.support.lying_replica import FAR_FUTURE, LyingReplica
from tests.support.peers import BANK, VENDOR, cli, eventually
from tests.support.replicas import need_engine, wire

ONE, TWO, THREE, FOUR, FIVE = (f"{BANK}:replica-{number}" for number in range(1, 6))
RUNS = count()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    need_engine()
    with ReplicatedFederation(tmp_path_factory.mktemp("members"), [VENDOR], {BANK: 4}) as site:
        site.start(VENDOR, ONE, TWO, THREE, anchor_every=3600)
        yield site


@pytest.fixture
def bank(site):
    with fednode.connect(site[BANK], retry_for=120) as bank:
        yield bank


@pytest.fixture
def vendor(site):
    with fednode.connect(site[VENDOR], retry_for=120) as vendor:
        yield vendor


@pytest.fixture
def liar(site):
    with LyingReplica(site[FOUR]).serving() as liar:
        yield liar


def delegate(asker, worker):
    """Gives the asker's outcome, whose ancestry has a node of the worker."""
    run = asker.run(f"{asker.partition}/run-{next(RUNS)}")
    order = run.delegate("screen", to=worker.partition, scope=["*"], fields={"payee": "Acme"})
    with pytest.raises(errors.NotFound):
        run.receive(order)
    with worker.accept(order.ref) as job:
        job.reply(clear=job.request.fields["payee"])
    outcome = run.receive(order)
    assert outcome.fields["clear"] == "Acme"
    return outcome


def witnessed(peer):
    return eventually(lambda: (anchor := peer.anchor()).witnessed and anchor)


def verdict(bundle, trust):
    return fednode.verify(bundle, trust=trust).verdict


def assert_at_peace(bank, vendor):
    for status in (bank.status(), vendor.status()):
        assert not status["frozen"]
        assert {one["state"] for one in status["peers"]} <= {"ok", "unreachable"}


def test_delegations_cross_both_ways_and_their_bundles_verify(site, bank, vendor, tmp_path):
    outcomes = [(bank, delegate(bank, vendor)), (vendor, delegate(vendor, bank))]
    for peer in (bank, vendor):
        witnessed(peer)
    for peer, outcome in outcomes:
        peer.disclose(outcome.ref, out=tmp_path / "bundle")
        assert verdict(tmp_path / "bundle", site.manifest) == "verified"
    with pytest.raises(errors.UnresolvedParent):
        unshared = bank.commit(wire("private")).ref
        vendor.commit(Proposal("tool", f"{VENDOR}/use", "use", parents=[unshared]))


def test_a_token_cannot_have_a_message_kept_that_it_may_not_read(site, bank, vendor, tmp_path):
    order = vendor.run(f"{VENDOR}/unread").delegate("screen", to=BANK, scope=["*"])
    file = tmp_path / "confined.token"
    bank.create_token("agent", "teller", lineage=f"{BANK}/own", out=file)
    with fednode.connect(file, retry_for=120) as agent:
        with pytest.raises(errors.Forbidden), agent.accept(order.ref):
            pass
        for run, error in (("own", errors.UnresolvedParent), ("other", errors.Forbidden)):
            with pytest.raises(error):
                agent.commit(
                    Proposal(kind="tool", lineage=f"{BANK}/{run}", name="x", parents=[order.ref])
                )
    with pytest.raises(errors.NotFound):
        bank.get(order.ref)


def test_a_replicated_witness_counts_only_with_a_quorum(site, vendor):
    vendor.commit(Proposal("tool", f"{VENDOR}/work", "work"))
    note, federation = Note.parse(witnessed(vendor).note), Federation.read(site.manifest)
    assert [line.name for line in note.lines].count(f"{BANK}/_witness") == 3
    assert not federation.check_head(Note(note.text, note.lines[:-1]).to_bytes()).has_quorum


def test_a_replica_s_false_answers_change_nothing(site, bank, vendor, liar, tmp_path):
    def has_lied_in_all():
        outcome = delegate(vendor, bank)
        witnessed(bank)
        vendor.disclose(outcome.ref, out=tmp_path / "bundle")
        assert verdict(tmp_path / "bundle", site.manifest) == "verified"
        return all(liar.lies[one] for one in ("resolve", "find_reply", "prove", "gossip"))

    eventually(has_lied_in_all, 240)
    assert_at_peace(bank, vendor)


@pytest.mark.parametrize("seconds", [1, FAR_FUTURE])
def test_one_replica_cannot_date_an_anchor(site, vendor, liar, seconds):
    liar.seconds, federation, began = seconds, Federation.read(site.manifest), int(time.time())

    def with_its_line():
        vendor.commit(Proposal("tool", f"{VENDOR}/work", "work"))
        head = federation.check_head(witnessed(vendor).note)
        return head.vouched_note.line_of(liar.witness_key.verifier) and head

    head = eventually(with_its_line)
    assert began <= head.as_of <= head.existed <= time.time()


def test_one_replica_s_heads_convict_nobody(bank, vendor, liar):
    bank.commit(wire("steady"))
    anchor, other = witnessed(bank), liar.federation.entry(VENDOR)
    rival, larger = liar.made_up_head(anchor.size), liar.made_up_head(2**40)
    rumours = [
        *(rpc.Rumour(anchor=one) for one in (rival, larger)),
        rpc.Rumour(fork=fork_proof(anchor.note, rival)),
        rpc.Rumour(fork=fork_proof(liar.made_up_head(anchor.size, b"y"), rival)),
    ]
    for peer in (other, *liar.entry.servers[:3]):
        liar.call(peer, rpc.GossipRequest(rumours=rumours), rpc.GossipResponse)
    for head in (rival, larger):
        with pytest.raises(errors.Untrusted):
            liar.call(other, rpc.WitnessRequest(anchor=head), rpc.WitnessResponse)
        with pytest.raises(errors.Forbidden):
            liar.call(liar.entry.servers[0], rpc.ResolveRequest(seen=head), rpc.ResolveResponse)
    bank.commit(wire("steady"))
    assert witnessed(bank).size > anchor.size
    assert_at_peace(bank, vendor)


def test_one_replica_cannot_get_ahead_of_the_anchors(bank, vendor, liar):
    """It offers a true head, with a false proof, that is past the last census."""
    size, other = witnessed(bank).size, liar.federation.entry(VENDOR)
    bank.commit(wire("steady"))
    request = rpc.WitnessRequest(
        anchor=liar.true_head(size + 1), seen_size=size, consistency=[b"x" * 32]
    )
    with pytest.raises(errors.Forbidden, match="is no anchor"):
        liar.call(other, request, rpc.WitnessResponse)
    last = liar.call(other, rpc.LastSeenRequest(origin=liar.entry.origin), rpc.LastSeenResponse)
    assert liar.federation.check_head(last.cosigned).size == size
    assert witnessed(bank).size == size + 2
    assert_at_peace(bank, vendor)


def test_one_replica_cannot_have_a_census_taken(bank, liar):
    size = witnessed(bank).size
    bank.commit(wire("steady"))
    wanted = packets.CensusWanted(covers=size + 1).SerializeToString()
    packet = SignedPacket.sign(packets.Packet(method=CENSUS, request=wanted), BANK, liar.log_key)
    for sibling in liar.entry.servers[:3]:
        liar.call(sibling, packets.OfferRequest(packet=packet.raw), packets.OfferResponse)
    bank.commit(wire("steady"))
    assert witnessed(bank).size == size + 3


def test_one_replica_spends_only_its_own_allowance(bank, liar):
    other = liar.federation.entry(VENDOR)
    flood = rpc.GossipRequest(rumours=[rpc.Rumour()] * 256)
    with pytest.raises(errors.Overloaded, match="replica-4 of"):
        for _ in range(1000):
            liar.call(other, flood, rpc.GossipResponse)
    bank.commit(wire("steady"))
    assert witnessed(bank).cosignatures == 1


def test_one_replica_does_not_answer_for_a_witness(site, liar):
    """A recovery must cover what was cosigned, and this one says that nothing was."""
    site.stop(VENDOR)
    try:
        with closing(OpenPeer(site[VENDOR], COMMAND)) as peer:
            transport, call = peer.coordinator.world.transport, GrpcTransport.call

            def only_to_the_liar(server, *rest):
                if server.replica != "replica-4":
                    raise errors.NoAnswer(f"{server.name} cannot be reached")
                return call(transport, server, *rest)

            transport.call = only_to_the_liar
            with pytest.raises(errors.WitnessesAbsent):
                final_head(peer.coordinator, unwitnessed=False, declare_gap=False)
        assert liar.lies["last_seen"]
    finally:
        site.start(VENDOR, anchor_every=3600)


@contextmanager
def committing(peer):
    done, refs = threading.Event(), []

    def work():
        while not done.wait(0.2):
            refs.append(peer.commit(wire("meanwhile")).ref)

    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(work)
        try:
            yield refs
        finally:
            done.set()
        worker.result()


def test_a_replica_is_replaced_while_commits_go_on(site, bank, vendor, tmp_path):
    home, draft, new = site[BANK], tmp_path / "next.txt", site[FIVE]
    site.start(FOUR, anchor_every=3600)
    early = delegate(bank, vendor)
    witnessed(vendor)
    bank.disclose(early.ref, out=tmp_path / "old")
    bank.create_token("agent", "early", out=tmp_path / "early.token")
    bank.create_grant(BANK, out=tmp_path / "early.grant")

    with committing(bank) as refs:
        cli("replicas", "new", new, "--from", site.manifest, "--prefix", BANK)
        cli("replicas", "replace", "replica-1", new / "replica.json", "--out", draft, "-C", home)
        for signer in (BANK, VENDOR, TWO, THREE):
            cli("federation", "sign", draft, "-C", site[signer])
        assert "1 more replica of" in cli("federation", "join", draft, "-C", home, expect=2).err
        assert "no signature" in cli("federation", "sign", draft, "-C", new, expect=2).err
        cli("federation", "sign", draft, "-C", site[ONE])
        assert "together" in cli("federation", "join", draft, "-C", site[TWO], expect=2).err
        # Gossip brings it to the replicas.
        for joiner in (VENDOR, FIVE):
            cli("federation", "join", draft, "-C", site[joiner])
        site.start(FIVE, anchor_every=3600)
        assert site.processes[ONE].wait(120) == 2
        assert "has retired replica-1" in site.log(ONE).read_text()
        cli("federation", "join", draft, "-C", home)
    assert Federation.read(home / FEDERATION).version == 2

    # No quorum is left without the new one.
    site.stop(TWO, kill=True)
    with fednode.connect(tmp_path / "early.token", retry_for=120) as agent:
        agent.commit(wire("later"))
    assert [one.ref for one in bank.query(f"{BANK}/meanwhile")] == refs
    late = delegate(bank, vendor)
    witnessed(vendor)
    witnessed(bank)
    bank.disclose(early.ref, late.ref, out=tmp_path / "new")
    assert verdict(tmp_path / "old", draft) == verdict(tmp_path / "new", draft) == "verified"
    fednode.fetch(
        f"{BANK}/later", grants=[tmp_path / "early.grant"], trust=draft, out=tmp_path / "f"
    )
    assert verdict(tmp_path / "f", draft) == "verified"
    assert_at_peace(bank, vendor)
