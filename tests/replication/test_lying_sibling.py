"""What one replica, or one token, can make an honest replica keep or wait for."""

from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack
from threading import Event
from types import SimpleNamespace

import pytest

from fednode.errors import Forbidden, NotFound, Overloaded
from fednode.federation import call_limits
from fednode.federation.service import PeerService
from fednode.graph.refs import Ref
from fednode.partition.auth.caller import OPERATOR, THE_OWNER, Caller
from fednode.peer.directory import LOG_KEY, read_signing_key
from fednode.replication.execution.own_packets import VOUCH, handlers_for
from fednode.replication.federating.service import OtherMembersService
from fednode.replication.packets import SignedPacket
from fednode.replication.sibling_service import SiblingService
from fednode.tlog.note import Note
from fednode.v1 import api_pb2 as api
from fednode.v1 import peer_pb2 as rpc
from fednode.v1 import replica_pb2 as wire
from tests.federation.conftest import Network
from tests.support.audited import files_holding
from tests.support.peers import BANK, VENDOR


@pytest.fixture
def net(tmp_path):
    with ExitStack() as stack:
        yield Network(tmp_path, stack)


def step():
    proposal = api.Proposal(kind="tool", lineage=f"{BANK}/run", name="say")
    return api.CommitRequest(proposals=[proposal])


def test_a_sibling_cannot_pass_a_head_off_as_the_newest_anchor(unserved):
    quorum = [unserved.open(number) for number in range(3)]
    unserved.carry_out(quorum, unserved.packet(step()))
    notes = [one.coordinator.signer.sign_own(1) for one in quorum]
    head = Note(notes[0].text, tuple(line for note in notes for line in note.lines)).to_bytes()
    honest = quorum[0].coordinator
    with pytest.raises(Forbidden):
        liar = honest.partition.entry.servers[3]
        OtherMembersService(honest).witness(liar, rpc.WitnessRequest(anchor=head))
    assert honest.anchoring.newest is None


def test_a_sibling_has_few_seats_in_which_to_wait_for_a_later_size(unserved, monkeypatch):
    monkeypatch.setattr(call_limits, "MOST_WAITING_ON_ONE", 2)
    replica, may_end = unserved.open(0), Event()
    replica.own.wait_until = lambda holds, _: holds() or may_end.wait(20)
    service, liar = SiblingService(replica), replica.siblings.others[0]
    with ThreadPoolExecutor(3) as threads:
        later = wire.SignHeadRequest(size=1)
        calls = [threads.submit(service.sign_head, liar, later) for _ in range(3)]
        (refused,) = wait(calls, return_when=FIRST_COMPLETED).done
        assert isinstance(refused.exception(), Overloaded)
        assert service.sign_head(liar, wire.SignHeadRequest(size=0)).note
        unserved.carry_out([replica], unserved.packet(step()))
        may_end.set()
    assert all(one.result().note for one in calls if one is not refused)


def test_a_message_that_is_vouched_for_after_its_erasure_stays_in_no_file(unserved, net):
    replica, value = unserved.open(0), "a value to be erased"
    partition, sender = replica.coordinator.partition, net.members[VENDOR]
    order = net.vendor.run(f"{VENDOR}/run").delegate("screen", to=BANK, fields={"payee": value})
    request = rpc.ResolveRequest(ids=[Ref.parse(order.ref).id])
    given = PeerService(sender).resolve(partition.entry, request)
    # The replicas stand alone, so they borrow the manifest of an ordinary bank for these checks.
    receiver = net.members[BANK]
    borrowed = SimpleNamespace(
        prefix=BANK,
        entry=partition.entry,
        store=partition.store,
        federation=receiver.partition.federation,
    )
    handlers = handlers_for(SimpleNamespace(partition=borrowed, exchange=receiver.exchange))
    replica.blocks.own[VOUCH] = handlers[VOUCH]
    vouched = wire.VouchedNode(node=given.nodes[0], head=given.head).SerializeToString()
    keys = [read_signing_key(folder / LOG_KEY) for folder in unserved.folders]

    def vouch(number):
        packet = SignedPacket.sign(wire.Packet(method=VOUCH, request=vouched), BANK, keys[number])
        unserved.carry_out([replica], packet)
        return files_holding(unserved.folders[0], [value.encode()])

    assert vouch(0) and vouch(1) and vouch(2)
    unserved.carry_out(
        [replica], unserved.packet(api.EraseRequest(target=order.ref, all_fields=True))
    )
    assert not files_holding(unserved.folders[0], [value.encode()])
    assert not vouch(3)
    unserved.carry_out([replica], later := unserved.packet(step()))
    vouch(3)
    assert replica.pool.spool.get(later.id)


def test_no_operator_can_revoke_the_owners_token(unserved):
    access = unserved.open(0).coordinator.partition.access
    ((token_id, _),) = access.tokens(THE_OWNER)
    assert access.tokens(Caller(OPERATOR, "ops")) == []
    with pytest.raises(NotFound):
        access.revoke_token(token_id, Caller(OPERATOR, "ops"), "ops", frozen=False)
