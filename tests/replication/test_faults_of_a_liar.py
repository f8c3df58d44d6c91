"""Four real engines, and one replica that lies."""

from contextlib import closing, suppress

import pytest

import fednode
from fednode.federation.transport import GrpcTransport
from fednode.peer.directory import ENGINE_KEY, LOG_KEY, WITNESS_KEY, read_signing_key
from fednode.replication.ordering.engine_files import CHAIN_STATE, LAST_VOTE
from fednode.replication.packets import SignedPacket, key_of_token
from fednode.rpc.credentials import AccessToken, read_credential
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.note import Note
from fednode.tlog.signing import sign_note
from fednode.v1 import api_pb2 as api
from fednode.v1 import peer_pb2 as rpc
from fednode.v1 import replica_pb2 as packets
from fednode.v1.bundle_pb2 import Fork
from tests.support.peers import BANK, eventually
from tests.support.replicas import POLICY
from tests.support.rigged_replicas import RiggedPartition

LIAR = "replica-1"
LAX_POLICY = POLICY.replace("1000", "1000000")


@pytest.fixture(scope="module")
def partition(tmp_path_factory):
    rigged = RiggedPartition(tmp_path_factory.mktemp("liar"), [LIAR])
    rigged.honest.remove(LIAR)
    (rigged.rig(LIAR) / "seen").mkdir()
    with rigged.running():
        yield rigged


def seen_by_liar(partition, method, call):
    """A replica that is slow is not always asked."""
    file = partition.rig(LIAR) / "seen" / method
    file.unlink(missing_ok=True)
    return SignedPacket(eventually(lambda: call() and file.exists() and file.read_bytes()))


def commit_by(key, lineage):
    request = api.CommitRequest()
    request.proposals.add(kind="tool", lineage=f"{BANK}/{lineage}", name="forged")
    content = packets.Packet(method="Commit", request=request.SerializeToString())
    return SignedPacket.sign(content, BANK, key)


def owners_key(partition):
    return key_of_token(read_credential(partition.home / "owner.token", AccessToken).secret)


def runs_of(partition, name):
    return {header.core.lineage.removeprefix(f"{BANK}/") for header in partition.log_of(name)}


def check_refuses(partition, lineage):
    ran = []
    with (
        pytest.raises(fednode.Refused, match="large-wires-need-a-person"),
        partition.bank.run(f"{BANK}/{lineage}").step("tool", "wire", fields={"amount": 5000}),
    ):
        ran.append(lineage)
    assert not ran


def test_false_answers_are_not_believed(partition):
    node = partition.commit(payee="alice")
    with partition.faulty(LIAR, "alters-reads") as times:

        def has_lied_thrice():
            assert partition.bank.get(node.ref).fields["payee"] == "alice"
            return times("alters-reads") >= 3

        eventually(has_lied_thrice)
    for _ in range(3):
        partition.commit()
    with partition.faulty(LIAR, "says-admitted") as times:
        check_refuses(partition, "told-admitted")
        assert partition.commit().ref not in partition.acknowledged[:-1]
        partition.commit_until(lambda: times("says-admitted"))
    partition.check()


def test_a_packet_that_is_withheld_from_all_costs_only_rounds(partition):
    faults = [f"withholds-from-{name}" for name in partition.honest]
    packet = commit_by(owners_key(partition), "withheld")
    with partition.faulty(LIAR, *faults, "proposes", proposing=[packet]) as times:
        partition.commit_until(lambda: times("proposes") >= 2 and all(map(times, faults)))
        partition.check()
    assert all("withheld" not in runs_of(partition, name) for name in partition.honest)


def test_a_packet_that_is_withheld_from_one_reaches_it_from_the_others(partition):
    packet, fault = commit_by(owners_key(partition), "shown-to-two"), "withholds-from-replica-4"
    with partition.faulty(LIAR, fault, "proposes", proposing=[packet]) as times:
        partition.commit_until(lambda: "shown-to-two" in runs_of(partition, "replica-4"))
        assert times(fault)
        partition.check()


def test_packets_of_its_own_making_do_nothing(partition):
    keys = [read_signing_key(partition.home / LIAR / k) for k in (LOG_KEY, WITNESS_KEY, ENGINE_KEY)]
    genuine = commit_by(owners_key(partition), "forged-a")
    forged = [
        *(commit_by(key, "forged-b") for key in keys),
        SignedPacket(genuine.raw.replace(b"forged-a", b"forged-b")),
        *map(SignedPacket, (b"", b"\xff" * 200)),
        *(
            SignedPacket.sign(packets.Packet(method=method, request=b"\xff"), BANK, keys[0])
            for method in ("Census", "Vouch", "Manifest", "SetPolicy", "Get", "Unknown")
        ),
    ]
    # Its run shows that the block was carried out.
    last = commit_by(owners_key(partition), "after-the-forged")
    with partition.faulty(LIAR, "proposes", proposing=[*forged, last]):
        partition.commit_until(lambda: "after-the-forged" in runs_of(partition, "replica-2"))
    partition.check()
    assert not {"forged-a", "forged-b"} & runs_of(partition, "replica-2")


def test_an_old_policy_is_not_set_again_by_its_packet(partition):
    old = seen_by_liar(partition, "SetPolicy", lambda: partition.bank.set_policy(LAX_POLICY))
    partition.bank.set_policy(POLICY)
    after = commit_by(owners_key(partition), "after-the-replay")
    with partition.faulty(LIAR, "replays", "proposes", proposing=[old, after]) as times:
        partition.commit_until(lambda: times("proposes") >= 2)
        check_refuses(partition, "replayed")
        assert "after-the-replay" not in runs_of(partition, "replica-2")
        # Once they have started again from a later block, they vote for it. It must still not run.
        height = max(int(partition.engine_state(n, LAST_VOTE)["height"]) for n in partition.honest)
        partition.commit_until(
            lambda: all(saved_height(partition, n) > height for n in partition.honest)
        )
        partition.replicas.stop(*partition.honest, kill=True)
        partition.replicas.start(*partition.honest)
        partition.commit_until(lambda: "after-the-replay" in runs_of(partition, "replica-2"))
    check_refuses(partition, "replayed-again")
    partition.check()


def saved_height(partition, name):
    with suppress(FileNotFoundError):
        return partition.engine_state(name, CHAIN_STATE)["height"]
    return 0


def test_a_second_head_neither_counts_nor_freezes(partition):
    liar, size = partition.directory(LIAR), len(partition.log_of("replica-2"))
    key, federation = read_signing_key(liar.path / LOG_KEY), liar.federation()
    heads = [
        sign_note(Note(Checkpoint(partition.entry.origin, size, root * 32).text), key).to_bytes()
        for root in (b"a", b"b")
    ]
    heads.append(heads[0] + heads[0].splitlines(keepends=True)[-1] * 2)
    gossip = rpc.GossipRequest(rumours=[rpc.Rumour(anchor=head) for head in heads])
    gossip.rumours.add().fork.MergeFrom(Fork(smaller=heads[0], larger=heads[1]))
    transport = GrpcTransport(lambda: (liar.tls_key_pem(), liar.tls_certificate_pem()))
    with closing(transport), partition.faulty(LIAR, "signs-another-head") as times:
        for honest in (one for one in partition.entry.servers if one.replica != LIAR):
            transport.call(honest, gossip, rpc.GossipResponse, 60)
            for head in heads:
                for request, reply in (
                    (rpc.WitnessRequest(anchor=head), rpc.WitnessResponse),
                    (rpc.ResolveRequest(seen=head), rpc.ResolveResponse),
                ):
                    with pytest.raises(fednode.FednodeError) as told:
                        transport.call(honest, request, reply, 60)
                    assert not told.value.retryable
        for head in heads:
            with pytest.raises(fednode.FednodeError):
                federation.check_head(head)
        partition.check()
        eventually(lambda: times("signs-another-head"))


def test_what_it_admits_against_the_policy_is_refused(partition):
    """Last, since its store is then no longer the partition's."""
    with partition.faulty(LIAR, "admits") as times:
        check_refuses(partition, "admitted-by-one")
        eventually(lambda: times("admits"))
    partition.check()
