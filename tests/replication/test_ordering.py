"""The spool, the pool and the engine's application, with no engine."""

import errno
import socket
import threading

import pytest
from google.protobuf.proto import serialize_length_prefixed

from fednode.errors import Overloaded, Unreachable
from fednode.replication.ordering import pool as pool_module
from fednode.replication.ordering import spool as spool_module
from fednode.replication.ordering.abci import AbciServer
from fednode.replication.ordering.chain import ALARM, Chain
from fednode.replication.ordering.pool import MOST_A_BLOCK, PacketPool
from fednode.replication.ordering.rosters import POWER, engine_id, transaction_for
from fednode.replication.ordering.spool import Spool
from fednode.replication.packets import SignedPacket
from fednode.v1 import abci_pb2 as abci
from tests.support.audited import files_holding

A, B, C = (SignedPacket(b"the packet %b" % name) for name in (b"A", b"B", b"C"))
FIRST = tuple(bytes([number]) * 32 for number in range(4))
SECOND = (*FIRST[:3], b"n" * 32)
ACCEPT, REJECT = 1, 2


@pytest.fixture
def spool(tmp_path):
    return Spool(tmp_path)


@pytest.fixture
def pool(spool):
    return PacketPool(spool)


@pytest.fixture
def full_disk(monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    return lambda: monkeypatch.setattr(spool_module, "sync_data", fail)


def held(holder):
    return [one for one in (A, B, C) if holder.get(one.id) == one]


def on_disk(folder):
    return [one for one in (A, B, C) if files_holding(folder, [one.raw])]


def test_a_spool_that_is_torn_anywhere_keeps_what_came_before_and_after(tmp_path):
    Spool(tmp_path / "whole").keep([A, B], 1)
    (whole,) = (tmp_path / "whole").iterdir()
    data = whole.read_bytes()
    for size in range(len(data) // 2, len(data)):
        (folder := tmp_path / str(size)).mkdir()
        (folder / whole.name).write_bytes(data[:size] + bytes(size % 2 * 40))
        Spool(folder).keep([C], 2)
        assert held(Spool(folder)) == [A, C]


@pytest.mark.parametrize("is_reopened", [False, True])
def test_destroying_leaves_only_later_packets(tmp_path, spool, is_reopened):
    spool.keep([A, B], 1)
    spool.keep([B, C], 2)
    (Spool(tmp_path) if is_reopened else spool).destroy_through(1)
    assert on_disk(tmp_path) == held(Spool(tmp_path)) == [B, C]


def test_a_destroyed_packet_does_not_return_with_its_old_block(tmp_path, spool, pool):
    spool.destroy_through(5)
    pool.add(A)
    pool.list_in(5, [A.id])
    assert on_disk(tmp_path) == []


def test_what_a_failed_write_left_is_destroyed_too(tmp_path, spool, full_disk, monkeypatch):
    spool.keep([B], 9)
    full_disk()
    with pytest.raises(OSError):
        spool.keep([A], 1)
    monkeypatch.undo()
    assert held(spool) == [B]
    spool.destroy_through(1)
    assert on_disk(tmp_path) == [B]


def test_packets_stay_for_a_replica_that_is_behind_while_there_is_room(spool, monkeypatch):
    spool.keep([A], 3)
    spool.trim(done_here=3, done_by_all=2)
    monkeypatch.setattr(spool_module, "_KEPT_BYTES", 0)
    spool.trim(done_here=2, done_by_all=3)
    assert held(spool) == [A]
    spool.trim(done_here=3, done_by_all=0)
    assert held(spool) == []


def test_a_packet_waits_once_and_not_after_it_is_listed(pool):
    for packet in (A, B, A):
        pool.add(packet)
    assert pool.for_block() == [A.id, B.id]
    pool.list_in(7, [A.id])
    pool.add(A)
    pool.forget([A.id])
    assert (pool.for_block(), pool.height_of(A.id), held(pool)) == ([B.id], 7, [A, B])


def test_a_packet_whose_client_has_left_is_dropped_and_frees_its_room(pool, monkeypatch):
    monkeypatch.setattr(pool_module, "_MOST_WAITING", 1)
    monkeypatch.setattr(pool_module, "_WAITING_SECONDS", 0)
    pool.add(A)
    with pytest.raises(Overloaded):
        pool.add(B)
    assert pool.for_block() == []
    pool.add(B)


def test_a_replica_that_floods_takes_no_room_from_others(pool):
    with pytest.raises(Overloaded):
        for number in range(10_000):
            pool.add(SignedPacket(b"%d" % number), offered_by="liar")
    pool.add(A)
    pool.add(B, offered_by="honest")
    pool.list_in(1, pool.for_block())
    assert pool.for_block() == [A.id, B.id]


class Application:
    """Asks a chain as its engine would."""

    def __init__(self, folder):
        self.rosters, self.elsewhere = [FIRST], []
        self.pool = PacketPool(Spool(folder / "packets"))
        self.chain = Chain(folder / "chain.json", self.pool, lambda: self.rosters, self.fetch)

    def fetch(self, ids, _room):
        if self.elsewhere is None:
            raise Unreachable("nobody answers")
        return [one for one in self.elsewhere if one.id in ids]

    def ask(self, kind, **fields):
        response = self.chain.answer(abci.AbciRequest(**{kind: fields}))
        assert response.WhichOneof("value") == kind
        return getattr(response, kind)

    def vote(self, *transactions):
        height = self.chain.state.height + 1
        return self.ask("process_proposal", txs=transactions, height=height).code

    def decide(self, *transactions):
        height = self.chain.state.height + 1
        block = {"txs": transactions, "height": height, "time": {"seconds": height}}
        finalized = self.ask("finalize_block", **block)
        assert self.ask("finalize_block", **block) == finalized
        self.ask("commit")
        return finalized


@pytest.fixture
def app(tmp_path):
    return Application(tmp_path)


def test_it_votes_only_once_every_packet_is_on_its_disk(app, tmp_path):
    app.pool.add(A)
    assert app.vote(A.id, B.id) == REJECT
    app.elsewhere = None
    assert app.vote(A.id, B.id) == REJECT
    app.elsewhere = [B]
    assert app.vote(A.id, B.id) == ACCEPT
    assert held(Spool(tmp_path / "packets")) == [A, B]


def test_a_full_disk_costs_its_vote_and_does_not_stop_the_engine(app, full_disk):
    app.pool.add(A)
    full_disk()
    assert app.vote(A.id) == REJECT
    app.decide(A.id)
    assert app.ask("info").last_block_height == 1


def test_it_votes_for_no_block_that_an_honest_replica_would_not_propose(app):
    many = [SignedPacket(b"%d" % number) for number in range(MOST_A_BLOCK + 1)]
    app.elsewhere = [A, B, *many]
    app.decide(B.id)
    for block in (
        [A.id, A.id],
        [B.id],
        [b""],
        [ALARM],
        [transaction_for(1, SECOND)],
        [one.id for one in many],
    ):
        assert app.vote(*block) == REJECT
    assert app.vote() == app.vote(A.id) == ACCEPT


def test_a_frozen_replica_neither_proposes_a_packet_nor_votes_for_one(app):
    app.pool.add(A)
    app.chain.is_frozen = lambda: True
    assert not app.ask("prepare_proposal").txs and not app.chain.has_work()
    assert (app.vote(A.id), app.vote()) == (REJECT, ACCEPT)


def test_a_block_takes_the_next_ones_time_and_an_empty_one_asks_for_no_other(app):
    listing = app.decide(A.id)
    assert listing.app_hash and not app.chain.decided
    assert app.decide().app_hash == app.decide().app_hash == listing.app_hash
    assert [block[:3] for block in app.chain.decided] == [(1, (A.id,), 2_000_000)]


def test_a_restart_from_any_saved_state_gives_the_same_blocks(app, tmp_path):
    blocks = [[A.id], [B.id], [], [], [C.id, transaction_for(1, SECOND)], []]
    answers = [app.decide(*block) for block in blocks]
    decided = list(app.chain.decided)
    for at, done in enumerate(decided, 1):
        app.chain.start_from(done.state)
        again = Application(tmp_path)
        height = (info := again.ask("info")).last_block_height
        assert info.last_block_app_hash == answers[height - 1].app_hash
        assert [again.decide(*block) for block in blocks[height:]] == answers[height:]
        assert list(again.chain.decided) == decided[at:]


def test_the_alarm_stays_in_the_mempool_only_while_there_is_work(app):
    def keeps(transaction):
        return app.ask("check_tx", tx=transaction).code == 0

    assert not keeps(ALARM)
    app.pool.add(A)
    assert keeps(ALARM) and not any(map(keeps, (b"", A.id))) and app.chain.is_ringing()
    assert app.ask("prepare_proposal").txs == [A.id]
    app.decide(A.id)
    assert not keeps(ALARM) and not app.chain.is_ringing()


def test_a_new_roster_changes_the_votes_and_who_may_connect(app):
    def may_connect():
        paths = (f"/p2p/filter/id/{engine_id(key)}" for key in (FIRST[3], SECOND[3]))
        return [app.ask("query", path=path).code == 0 for path in paths]

    assert may_connect() == [True, False]
    app.rosters.append(SECOND)
    assert may_connect() == [True, True]
    (change,) = app.ask("prepare_proposal").txs
    assert (app.vote(change, change), app.vote(change)) == (REJECT, ACCEPT)
    updates = {one.pub_key.ed25519: one.power for one in app.decide(change).validator_updates}
    assert updates == {FIRST[3]: 0, SECOND[3]: POWER}
    assert may_connect() == [False, True]
    assert app.vote(change) == REJECT and not app.chain.has_work()


@pytest.mark.parametrize("kind", ["list_snapshots", "load_snapshot_chunk"])
def test_what_a_peer_can_make_the_engine_ask_gets_an_empty_answer(app, kind):
    assert app.ask(kind).ByteSize() == 0


def test_closing_the_socket_waits_for_the_last_request_of_a_killed_engine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    begun, may_end = threading.Event(), threading.Event()

    def answer(_):
        begun.set()
        may_end.wait()
        return abci.AbciResponse()

    server = AbciServer("abci", answer)
    with socket.socket(socket.AF_UNIX) as link:
        link.connect("abci")
        with link.makefile("wb") as stream:
            serialize_length_prefixed(abci.AbciRequest(commit={}), stream)
            stream.write(b"\x20half a request")
    assert begun.wait(60)
    (closing := threading.Thread(target=server.close)).start()
    closing.join(0.1)
    assert closing.is_alive()
    may_end.set()
    closing.join()
