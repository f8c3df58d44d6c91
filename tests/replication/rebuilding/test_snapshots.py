"""What a snapshot holds, who may have one, and what installing one leaves behind."""

import hashlib
import io
import os
import shutil
import time
from contextlib import closing
from functools import partial

import pytest

from fednode.errors import CutOff, Damaged, NewerFormat, NotFound, StorageFailure
from fednode.graph.fields.values import encode_fields
from fednode.graph.times import SECOND
from fednode.peer.directory import ADMIN_KEY, PeerDirectory, init_directory, read_signing_key
from fednode.replication.ordering.chain import ChainState
from fednode.replication.packets import SignedPacket
from fednode.replication.rebuilding import state
from fednode.replication.rebuilding.reasons import why_behind, why_diverged
from fednode.replication.rebuilding.rebuild import Fetched, install
from fednode.replication.rebuilding.snapshots import SNAPSHOT
from fednode.store import schema
from fednode.store.tables.foreign import ForeignNode, LaterAnchor
from fednode.store.tables.log import WatchedHeads
from fednode.trust.drafting import draft_version
from fednode.v1 import api_pb2 as api
from fednode.v1 import replica_pb2 as wire
from tests.support.audited import files_holding
from tests.support.peers import BANK, VENDOR, eventually
from tests.support.replica_states import lose, problems_in, state_of

RUN, VALUE = f"{BANK}/run", "GB29NWBK60161331926819"
HISTORY = "".join(f"line {number}\n" for number in range(4000))


def step(**fields):
    proposal = api.Proposal(kind="tool", lineage=RUN, name="say", fields=encode_fields(fields))
    return api.CommitRequest(proposals=[proposal])


def erasure(*names):
    return api.EraseRequest(target=RUN, fields=names)


def fetched_from(replica):
    with replica.store.reading() as tables:
        return Fetched(replica.executor.height, io.BytesIO(b"".join(state.chunks_of(tables))))


def asking(replica, name):
    return SignedPacket.sign(wire.Packet(method=SNAPSHOT, request=name), BANK, replica.own.key)


def rows(replica, sql):
    with replica.store.reading() as tables:
        return tables.session.all(sql)


def test_every_table_is_classified_once(unserved):
    classified = [*state.AS_STORED, *state.RESHAPED, *state.PHYSICAL, *state.LOCAL]
    replica = unserved.open(0)
    held = rows(replica, "SELECT name FROM sqlite_schema WHERE type = 'table'")
    assert sorted(classified) == sorted(name for (name,) in held)
    for table in state.AS_STORED:
        key = rows(replica, f"SELECT cid FROM pragma_table_info('{table}') WHERE pk")
        assert max(key) <= (1,), f"the first two columns do not order {table}"


@pytest.mark.parametrize("is_opened_again", [True, False])
def test_an_erased_field_arrives_erased_and_leaves_the_old_store(unserved, is_opened_again):
    source, behind = unserved.open(0), unserved.open(1)
    for turn in range(5):
        said = step(account=VALUE, long=f"{VALUE} {turn}" * 200, history=HISTORY + "more" * turn)
        unserved.carry_out([source, behind], unserved.packet(said))
    unserved.carry_out([source], unserved.packet(erasure("account", "long")))
    fetched = fetched_from(source)
    assert VALUE.encode() not in fetched.file.getvalue()
    assert len(files_holding(behind.directory.path, [VALUE.encode()])) > 1

    install(behind, fetched)
    if is_opened_again:
        behind.close()
        folder = behind.directory.path
    else:
        # The files as a crash just after the transaction leaves them.
        folder = unserved.folders[2] = unserved.folders[2].with_name("crashed")
        shutil.copytree(behind.directory.path, folder)
    rebuilt = unserved.open(1 if is_opened_again else 2)
    assert files_holding(folder, [VALUE.encode()]) == []
    assert state_of(folder) == state_of(source.directory.path)
    assert problems_in(folder) == []
    assert rows(rebuilt, "SELECT sum(length(added)) FROM pieces") < [(1.1 * len(HISTORY) + 4000,)]

    unserved.carry_out([source, rebuilt], unserved.packet(erasure("history")))
    assert state_of(folder) == state_of(source.directory.path)
    assert files_holding(folder, [b"line 3999"]) == []


@pytest.mark.parametrize(
    "damage", ["DELETE FROM shares", "DELETE FROM pieces", "DELETE FROM bodies"]
)
def test_a_store_that_has_lost_a_value_gives_no_snapshot(unserved, damage):
    source = unserved.open(0)
    unserved.carry_out([source], unserved.packet(step(history=HISTORY)))
    source.store.write(lambda transaction: transaction.session.run(damage))
    with pytest.raises(Damaged):
        fetched_from(source)


def test_a_rebuild_keeps_what_the_replica_heard_and_takes_nothing_that_another_did(unserved):
    source, behind = unserved.open(0), unserved.open(1)
    unserved.carry_out([source, behind], unserved.packet(step(n=1)))

    def hear(words, transaction):
        transaction.heads.put_watch("vendor", WatchedHeads(words))
        transaction.meta.set(schema.SIGHTINGS + "vendor", words.decode())
        header = transaction.nodes.at(0).header
        transaction.foreign.keep(ForeignNode(header, None, 0, [], "vendor", 1, b"head"))
        transaction.foreign.set_later_anchor("vendor", 1, LaterAnchor(words, []))

    source.store.write(partial(hear, b"the source's"))
    behind.store.write(partial(hear, b"its own"))
    unserved.carry_out([source], unserved.packet(step(n=2)))
    source.store.write(lambda transaction: transaction.meta.set("a name of the future", "kept"))
    fetched = fetched_from(source)
    assert b"the source's" not in fetched.file.getvalue()
    install(behind, fetched)
    with behind.store.reading() as tables:
        assert tables.heads.watches() == {"vendor": WatchedHeads(b"its own")}
        assert tables.meta.get(schema.SIGHTINGS + "vendor") == "its own"
        assert tables.foreign.later_anchor("vendor", 1).note == b"its own"
        assert tables.meta.get("a name of the future") == "kept"


def test_an_install_that_fails_leaves_the_old_state(unserved):
    source, behind = unserved.open(0), unserved.open(1)
    unserved.carry_out([source, behind], unserved.packet(step(n=1)))
    unserved.carry_out([source], unserved.packet(step(n=2)))
    before = state_of(behind.directory.path)
    source.store.write(lambda transaction: transaction.meta.set("format", "3"))
    with pytest.raises(NewerFormat, match="format 3"):
        install(behind, fetched_from(source))
    assert state_of(behind.directory.path) == before


def test_a_snapshot_that_the_replica_has_passed_does_not_undo_an_erasure(unserved):
    source, other = unserved.open(0), unserved.open(1)
    unserved.carry_out([source, other], unserved.packet(step(account=VALUE)))
    fetched = fetched_from(source)
    unserved.carry_out([other], unserved.packet(erasure("account")))
    install(other, fetched)
    assert files_holding(other.directory.path, [VALUE.encode()]) == []


def test_a_snapshot_is_as_of_its_block_for_its_asker_and_ends_at_an_erasure(unserved):
    source, asker, name = unserved.open(0), unserved.open(1), bytes(16)
    snapshots = source.snapshots
    unserved.carry_out([source], unserved.packet(step(account=VALUE, large="x" * 2**21)))
    unserved.carry_out([source], asking(asker, name))
    stream = fetched_from(source).file.getvalue()
    unserved.carry_out([source], unserved.packet(step(n=2)))
    eventually(lambda: snapshots.describe(asker.name, name).digest)
    assert snapshots.describe(asker.name, name) == wire.DescribeSnapshotResponse(
        height=2, size=len(stream), digest=hashlib.sha256(stream).digest()
    )
    with pytest.raises(NotFound):
        snapshots.chunk_at("replica-3", name, 0)
    for offset in (0, 0, 2**20):
        assert snapshots.chunk_at(asker.name, name, offset) == stream[offset : offset + 2**20]
    with pytest.raises(CutOff, match="sent once"):
        snapshots.chunk_at(asker.name, name, 0)

    unserved.carry_out([source], unserved.packet(erasure("account")))
    assert files_holding(source.directory.path, [VALUE.encode()]) == []
    with pytest.raises(CutOff, match="erasure"):
        snapshots.chunk_at(asker.name, name, 2**21)


def test_a_replica_has_one_snapshot_at_a_time_and_must_rest_between_two(unserved):
    source, asker = unserved.open(0), unserved.open(1)
    first, hasty, later = (bytes([number]) * 16 for number in range(3))
    unserved.carry_out([source], asking(asker, first), asking(asker, hasty))
    eventually(lambda: source.snapshots.describe(asker.name, first).digest)
    with pytest.raises(CutOff, match="too soon"):
        source.snapshots.describe(asker.name, hasty)
    unserved.carry_out([source], asking(asker, later), later=3 * SECOND)
    eventually(lambda: source.snapshots.describe(asker.name, later).digest)
    assert sum(not view.is_ended for view in source.store._views) == 1


def test_a_packet_that_is_listed_again_after_an_erasure_ends_no_snapshot(unserved):
    source, asker, name = unserved.open(0), unserved.open(1), bytes(16)
    unserved.carry_out([source], packet := unserved.packet(step(account=VALUE)))
    unserved.carry_out([source], unserved.packet(erasure("account")))
    unserved.carry_out([source], asking(asker, name))
    stream = fetched_from(source).file.getvalue()
    unserved.carry_out([source], packet)
    assert source.snapshots.chunk_at(asker.name, name, 0) == stream
    assert files_holding(source.directory.path, [VALUE.encode()]) == []


def test_snapshots_that_overlap_for_ever_do_not_fill_the_disk(unserved, monkeypatch):
    monkeypatch.setattr("fednode.replication.rebuilding.snapshots._MOST_GROWTH_BYTES", 2**21)
    monkeypatch.setattr("fednode.replication.rebuilding.snapshots._MOST_GROWTH_TIMES", 0)
    source, liars, sizes = unserved.open(0), [unserved.open(1), unserved.open(2)], []
    for turn in range(16):
        large = os.urandom(2**18).hex()
        packets = asking(liars[turn % 2], bytes([turn]) * 16), unserved.packet(step(n=large))
        unserved.carry_out([source], *packets, later=2 * turn * SECOND)
        sizes.append(source.store.file_sizes()[1])
    assert 2**20 < max(sizes) <= 2**21


def test_no_fewer_than_two_of_four_can_cause_a_rebuild(unserved):
    replica = unserved.open(0)
    unserved.carry_out([replica], unserved.packet(step(n=1)))
    true, progress = replica.progress(), replica.siblings.progress
    false = wire.ProgressResponse(
        height=9, size=1, root=bytes(32), asked_size=1, asked_root=bytes(32)
    )
    replica.executor.lacks_since = time.monotonic() - 60
    progress.update({"replica-2": false, "replica-3": true, "replica-4": true})
    assert (why_diverged(replica), why_behind(replica)) == ("", "")
    progress["replica-3"] = wire.ProgressResponse(
        height=9, size=5, asked_size=1, asked_root=bytes(32)
    )
    assert why_diverged(replica) == "the others have another log of 1 entries"
    assert "no longer have the packets" in why_behind(replica)
    replica.executor.lacks_since = None
    assert why_behind(replica) == ""


def test_a_store_older_than_its_engine_is_given_every_block_again(unserved):
    replica = unserved.open(0)
    unserved.carry_out([replica], unserved.packet(step(n=1)))
    for saved, resumed in ((2, 2), (3, 0)):
        replica.chain.start_from(ChainState(replica.chain.state.roster, height=saved))
        replica.close()
        replica = unserved.open(0)
        assert replica.chain.state.height == resumed


def test_a_manifest_newer_than_the_snapshots_is_kept_and_not_yet_in_force(unserved, tmp_path):
    source, folder = unserved.open(0), unserved.folders[1]
    unserved.carry_out([source], unserved.packet(step(n=1)))
    vendor = init_directory(tmp_path / "vendor", VENDOR)
    draft = draft_version(source.directory.federation(), [vendor.identity()])
    for holder in (folder.parent, vendor.path):
        draft = draft.signed(read_signing_key(holder / ADMIN_KEY))
    lose(folder, "store.sqlite*")
    PeerDirectory.load(folder).install(draft.finished())
    with closing(unserved.open(1)) as new:
        assert new.coordinator.partition.federation.version == 2
        assert why_behind(new) == "its store does not have the partition's state"
        install(new, fetched_from(source))
    rebuilt = unserved.open(1)
    assert rebuilt.coordinator.partition.federation.version == 1
    assert rebuilt.directory.federation().version == 2


def test_a_full_disk_is_never_a_packets_answer(unserved):
    replica = unserved.open(0)
    before = state_of(replica.directory.path)
    packets = [unserved.packet(one) for one in (step(n=1), step(large="x" * 2**21), step(n=2))]
    pages = rows(replica, "PRAGMA page_count")[0][0]
    replica.store.write(lambda tables: tables.session.all(f"PRAGMA max_page_count = {pages + 20}"))
    with pytest.raises(StorageFailure):
        replica.blocks.carry_out(unserved.block(packets), packets, is_last_try=True)
    assert state_of(replica.directory.path) == before
