"""What a block does must not hang on a replica's own circumstances, or on when a liar lists it."""

import inspect
import threading

import pytest

from fednode.errors import CutOff, NoAnswer
from fednode.graph.fields.values import encode_fields
from fednode.v1 import api_pb2 as api
from tests.support.audited import files_holding
from tests.support.peers import BANK
from tests.support.replicas import POLICY

VALUE = "a value to be erased"


@pytest.fixture
def replica(unserved):
    return unserved.open(0)


def kept_answer(replica, packet):
    with replica.executor.results.awaiting(packet.id) as awaited:
        return awaited.answer


def commit(unserved):
    request = api.CommitRequest()
    fields = encode_fields({"payee": VALUE})
    request.proposals.add(kind="tool", lineage=f"{BANK}/run", name="pay", fields=fields)
    return unserved.packet(request)


def erasure(unserved):
    return unserved.packet(api.EraseRequest(target=f"{BANK}/run", all_fields=True))


def test_a_replica_that_has_heard_of_a_fork_carries_a_block_out_like_the_others(unserved):
    both = frozen, other = unserved.open(0), unserved.open(1)
    frozen.coordinator.signer.freeze("it has forked")
    assert frozen.chain.is_frozen() and not other.chain.is_frozen()
    size = other.store.size
    ((token_id, _),) = other.coordinator.partition.access.tokens(
        other.api.caller_of(commit(unserved))
    )
    unserved.carry_out(both, unserved.packet(api.RevokeTokenRequest(id=token_id)))
    assert other.store.size > size
    assert frozen.store.durable.root() == other.store.durable.root()


def test_a_policy_that_was_held_back_does_not_undo_a_later_one(unserved, replica):
    lax, strict = (
        unserved.packet(api.SetPolicyRequest(policy={"source": source}))
        for source in (POLICY.replace("1000", "9999"), POLICY)
    )
    unserved.carry_out([replica], strict)
    in_force = replica.coordinator.partition.current_policy().header.ref
    unserved.carry_out([replica], lax)
    assert kept_answer(replica, lax).failure.code == NoAnswer.code
    assert replica.coordinator.partition.current_policy().header.ref == in_force


def test_an_erased_packet_that_is_listed_again_stays_in_no_file(unserved, replica):
    unserved.carry_out([replica], packet := commit(unserved))
    assert files_holding(unserved.folders[0], [VALUE.encode()])
    unserved.carry_out([replica], erasure(unserved))
    unserved.carry_out([replica], packet)
    assert not files_holding(unserved.folders[0], [VALUE.encode()])


def test_no_answer_is_kept_from_before_an_erasure_in_the_same_block(unserved, replica):
    before, erasing = commit(unserved), erasure(unserved)
    with replica.executor.results.awaiting(before.id) as awaited:
        unserved.carry_out([replica], before, erasing)
    assert awaited.answer.pages and kept_answer(replica, erasing).pages
    assert kept_answer(replica, before) is None


def test_an_erasure_ends_an_export_that_has_read_ahead(unserved, replica):
    unserved.carry_out([replica], commit(unserved))
    pages = (api.DiscloseResponse(chunk=chunk) for chunk in (bytes(2**20), VALUE.encode()))
    cursor = replica.reads.begin("holder", pages, None).cursor
    unserved.carry_out([replica], erasure(unserved))
    rest = replica.reads.more("holder", cursor)
    assert not rest.pages and rest.failure.code == CutOff.code


def test_a_liar_that_sends_a_clients_read_too_does_not_take_its_answer(unserved, replica):
    read, results = unserved.packet(api.ReadManifestRequest()), replica.executor.results
    with results.awaiting(read.id) as client, results.awaiting(read.id) as liar:
        unserved.carry_out([replica], read)
        assert client.view.height == liar.view.height == 1


def test_a_block_has_the_same_room_for_recursion_beside_other_writes(replica):
    store, depths = replica.store, []
    begun, may_end = threading.Event(), threading.Event()

    def block():
        store.in_block(0, lambda _: depths.append(len(inspect.stack(0))))

    def deep(frames=20):
        return deep(frames - 1) if frames else store.write(id)

    def slow(_):
        begun.set()
        may_end.wait()

    (alone := threading.Thread(target=block)).start()
    alone.join()
    threads = [threading.Thread(target=store.write, args=(slow,))]
    threads[0].start()
    assert begun.wait(60)
    # Whichever wakes first would run the work of all.
    threads += [threading.Thread(target=one) for one in (deep, deep, deep, block, deep, deep)]
    for thread in threads[1:]:
        thread.start()
        thread.join(0.02)
    may_end.set()
    for thread in threads:
        thread.join()
    assert depths[0] == depths[1]
