"""Erasing a run finds the messages that address it, and reads no others."""

import sqlite3
from contextlib import closing

import pytest

import fednode
from benchmarks.growth import BOUND
from fednode.daemon.local import LocalFederation
from fednode.graph.names import delegated_lineage
from fednode.sdk.client.client import receive_message
from fednode.store.upgrade import file_stored_replies
from tests.support.peers import BANK, VENDOR, cli
from tests.support.sites import NEVER


@pytest.fixture
def peers(tmp_path):
    with LocalFederation(tmp_path, [BANK, VENDOR]) as peers:
        peers.start(VENDOR, anchor_every=NEVER)
        yield peers


def exchange(peers, names):
    """For each name, a reply and a delegation from the vendor, which no node of the bank cites."""
    peers.start(BANK, anchor_every=NEVER)
    exchanged = []
    with fednode.connect(peers[BANK]) as bank, fednode.connect(peers[VENDOR]) as vendor:
        for name in names:
            run = bank.run(f"{BANK}/{name}")
            # A null has no copies to seek, and that search may be linear.
            with vendor.accept(run.delegate("help", to=VENDOR).ref) as job:
                reply = job.reply(n=None)
            order = vendor.run(f"{VENDOR}/{name}").delegate("help", to=BANK, fields={"n": None})
            for message in (reply, order):
                receive_message(run.client, message.ref, reply_to=False)
            work = delegated_lineage(BANK, order.header.ref.id)
            exchanged.append({run.lineage: reply.ref, work: order.ref})
    peers.stop(BANK)
    return exchanged


def test_erasing_a_run_reads_only_its_own_messages(peers, counting):
    def work(name, count):
        names = [f"{name}-first", name, *(f"other/{name}-{number}" for number in range(count))]
        first, messages, *others = exchange(peers, names)
        with fednode.open(peers[BANK]) as bank:
            for run in first:
                bank.erase(run, ["n"])
            with counting() as counted:
                for run in messages:
                    bank.erase(run, ["n"])
            assert [bank.get(ref).erased for ref in messages.values()] == [["n"]] * 2
        return counted, others

    (small, _), (large, others) = work("small", 3), work("large", 45)
    assert all(large[sort] <= BOUND * small[sort] for sort in small), (small, large)
    replies, orders = zip(*(one.values() for one in others), strict=True)
    with fednode.open(peers[BANK]) as bank:
        bank.erase(f"{BANK}/delegated", ["n"])
        assert all(bank.get(ref).erased for ref in orders)
        assert not any(bank.get(ref).erased for ref in replies)
        bank.erase(f"{BANK}/other", ["n"])
        assert all(bank.get(ref).erased for ref in replies)


def test_the_migration_files_replies_and_fsck_checks_them(peers):
    def migrate(transaction):
        session = transaction.session
        kept = session.all("SELECT * FROM replies")
        session.run("DELETE FROM replies")
        file_stored_replies(session)
        assert session.all("SELECT * FROM replies") == kept != []

    exchange(peers, ["run"])
    with fednode.open(peers[BANK]) as bank:
        bank.endpoint._peer.coordinator.partition.store.write(migrate)
    cli("fsck", "-C", peers[BANK])
    with closing(sqlite3.connect(peers[BANK] / "store.sqlite")) as database, database:
        database.execute("UPDATE replies SET number = 99")
    said = cli("fsck", "-C", peers[BANK], expect=1).out
    assert "a reply is filed wrongly" in said and "filed that is not stored" in said
