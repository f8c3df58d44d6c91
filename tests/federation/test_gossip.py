"""Anchors and cosignatures: making them, and spreading them."""

import pytest

from fednode import Proposal, errors
from fednode.federation.service import PeerService
from fednode.v1 import peer_pb2 as rpc
from tests.support.peers import BANK, NOTARY, VENDOR

ORIGIN = f"{BANK}/_log/1"
STEP = Proposal("tool", f"{BANK}/run", "work")


def anchored(net):
    net.bank.commit(STEP)
    return net.bank.anchor()


def test_an_anchor_and_its_cosignatures_travel_through_a_relay(net):
    anchored(net)
    net.members[VENDOR].gossip_round()
    net.members[NOTARY].gossip_round()
    anchor = anchored(net)
    net.cut = {(NOTARY, BANK), (VENDOR, NOTARY)}
    net.members[VENDOR].gossip_round()
    assert net.members[NOTARY].book.of(ORIGIN).witnessed.size < anchor.size
    net.members[NOTARY].gossip_round()
    heard = net.members[NOTARY].book.of(ORIGIN).witnessed
    assert (heard.size, set(heard.cosigned)) == (anchor.size, {VENDOR, NOTARY})


def test_an_idle_log_does_not_grow_and_idle_gossip_is_one_call(net):
    anchored(net)

    def settle():
        for coordinator in net.members.values():
            coordinator.anchor_round()
            coordinator.evidence_round()
            coordinator.gossip_round()
        return [coordinator.partition.store.size for coordinator in net.members.values()]

    sizes = settle()
    assert settle() == settle() == sizes
    net.calls.clear()
    settle()
    assert [bool(call.summary) for call in net.calls] == [True] * 6


def test_a_forged_rumour_is_dropped_and_the_rest_are_kept(net):
    anchor = anchored(net)
    forged = anchor.note.replace(b"\n%d\n" % anchor.size, b"\n99\n")
    rumours = [rpc.Rumour(anchor=note) for note in (forged, b"\xff", anchor.note)]
    caller = net.members[VENDOR].partition.entry
    PeerService(net.members[NOTARY]).gossip(caller, rpc.GossipRequest(rumours=rumours))
    assert net.members[NOTARY].book.of(ORIGIN).newest.size == anchor.size


def test_a_witness_that_was_away_cosigns_the_same_anchor_later(net):
    net.cut = {(BANK, NOTARY)}
    short = anchored(net)
    assert (short.cosignatures, short.witnessed) == (1, False)
    net.cut = set()
    whole = net.bank.anchor()
    assert (whole.size, whole.witnessed) == (short.size, True)


def test_a_witness_takes_an_anchor_from_its_owner_only(net):
    request = rpc.WitnessRequest(anchor=anchored(net).note)
    with pytest.raises(errors.Forbidden):
        PeerService(net.members[NOTARY]).witness(net.members[VENDOR].partition.entry, request)
