"""A worker is offered the oldest step that it can claim, and reads none that it cannot."""

from random import Random

import pytest

import fednode
from benchmarks.growth import BOUND
from benchmarks.shapes import RUN, store
from fednode import Proposal
from fednode.daemon.local import LocalFederation
from fednode.graph.names import delegated_lineage
from fednode.graph.times import SECOND
from fednode.partition.restore import lost_history
from fednode.sdk.client.client import as_needed, ask
from fednode.store.tables.backlog import CLAIMABLE, EXPIRING, RELEASED
from fednode.store.upgrade import _mark_claimable
from tests.support.peers import BANK, VENDOR, cli, configure
from tests.support.sites import NEVER

HOUR = 3600 * SECOND


def queue(peer, hours):
    """A step for each, under a delegation of its own that lasts so long, or for ever."""
    terms = ({"to": BANK, "expires": one and f"{one}h"} for one in hours)
    orders = store(peer, [Proposal("delegation", RUN, "help", record=one) for one in terms])
    runs = (delegated_lineage(BANK, order.header.ref.id) for order in orders)
    steps = zip(runs, orders, strict=True)
    return store(peer, [Proposal("tool", run, "job", [one], queued=True) for run, one in steps])


def wait(peer, hours):
    world = peer.endpoint._peer.coordinator.world
    clock = world.clock
    object.__setattr__(world, "clock", lambda: clock() + round(hours * HOUR))


@pytest.mark.parametrize("last", [[], [None], [9]], ids=["nothing", "lasting", "expiring"])
def test_a_first_claim_does_not_read_the_expired_steps(last, tmp_path, counting):
    def work(size):
        directory = LocalFederation(tmp_path / str(size), [BANK])[BANK]
        with fednode.open(directory) as peer:
            live = queue(peer, [1] * size + last)[size:]
        with fednode.open(directory) as peer:
            wait(peer, 2)
            with counting() as counted:
                claim = peer.claim_next()
            assert ([claim.node] if claim else []) == live
        return counted

    small, large = work(20), work(200)
    assert all(large[sort] <= BOUND * small[sort] for sort in small), (small, large)


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_what_is_offered_is_all_that_has_not_lapsed_in_order(database, tmp_path, request):
    directory, random = LocalFederation(tmp_path, [BANK])[BANK], Random(1)
    if database == "postgresql":
        configure(directory, store=request.getfixturevalue("postgres_server").new_store())
    hours = random.choices([1, 2, 3, None], [20, 4, 2, 1], k=140)
    with fednode.open(directory) as peer:
        steps = dict(zip(queue(peer, hours), hours, strict=True))
        for step in random.sample(list(steps), 10):
            peer.claim(step)
            del steps[step]
        answered = next(step for step in steps if steps[step] == 3)
        peer.accept(answered.parents[0]).reply()
        del steps[answered]
        for passed in (0.5, 1.5, 2.5, 3.5):
            wait(peer, min(passed, 1))
            live = [step for step, lasts in steps.items() if not lasts or lasts > passed]
            asked = {"pending": "queued", "skip_lapsed": True}
            assert list(as_needed(peer, **asked)) == live
            assert ask(peer, lineage=f"{BANK}/delegated", **asked) == live
            assert ask(peer, lineage=live[-1].lineage, one_run=True, **asked) == live[-1:]
    cli("fsck", "-C", directory)


def test_the_migration_finds_when_another_partitions_delegation_expires(tmp_path):
    def migrate(transaction):
        session, sql = transaction.session, "SELECT * FROM marks WHERE role = ? ORDER BY name"
        kept = session.all(sql, (EXPIRING,))
        session.run("DELETE FROM marks WHERE role = ?", (EXPIRING,))
        _mark_claimable(session, BANK)
        assert session.all(sql, (EXPIRING,)) == kept != []

    with LocalFederation(tmp_path, [BANK, VENDOR]) as peers:
        peers.start(VENDOR, anchor_every=NEVER)
        with fednode.open(peers[BANK]) as bank, fednode.connect(peers[VENDOR]) as vendor:
            order = vendor.run(f"{VENDOR}/run").delegate("help", to=BANK, expires="1h")
            step = bank.accept(order.ref).enqueue("tool", "job")
            bank.endpoint._peer.coordinator.partition.store.write(migrate)
            assert ask(bank, pending="queued", skip_lapsed=True) == [step]
            wait(bank, 2)
            assert ask(bank, pending="queued", skip_lapsed=True) == []


def after_gap(peer, *released):
    """With no lineage, it records a restore."""
    partition = peer.endpoint._peer.coordinator.partition

    def write(transaction):
        if not released:
            lost_history.record_restore(transaction, partition.events, "a test")
        for lineage in released:
            lost_history.release(transaction, partition.events, lineage, "operator")

    partition.store.write(write)


@pytest.mark.parametrize("last", ["nothing", "released", "new"])
def test_a_claim_after_a_restore_reads_no_step_that_awaits_release(last, tmp_path, counting):
    def work(size):
        directory = LocalFederation(tmp_path / str(size), [BANK])[BANK]
        with fednode.open(directory) as peer:
            jobs = [Proposal("tool", f"{RUN}/{n}", "job", queued=True) for n in range(2 * size + 1)]
            steps = store(peer, jobs)
            after_gap(peer)
            peer.set_policy("rule = []")
            # Runs that were released, and whose work is done, are history too.
            after_gap(peer, *(step.lineage for step in steps[:size]))
            store(peer, [Proposal("dispatch", one.lineage, "job", [one]) for one in steps[:size]])
            live = steps[-1:] if last == "released" else []
            if live:
                after_gap(peer, live[0].lineage)
            if last == "new":
                live = store(peer, [Proposal("tool", f"{RUN}/new", "job", queued=True)])
        with fednode.open(directory) as peer, counting() as counted:
            claim = peer.claim_next()
        assert ([claim.node] if claim else []) == live
        return counted

    small, large = work(10), work(100)
    assert all(large[sort] <= BOUND * small[sort] for sort in small), (small, large)


def test_what_is_offered_after_a_restore_is_what_was_released_since(tmp_path):
    def offered(**place):
        return list(as_needed(peer, pending="queued", skip_lapsed=True, **place))

    def migrate(transaction):
        session, sql = transaction.session, "SELECT * FROM marks ORDER BY role, name"
        kept = session.all(sql)
        for role in (CLAIMABLE, EXPIRING, RELEASED + CLAIMABLE, RELEASED + EXPIRING):
            session.run("DELETE FROM marks WHERE role = ?", (role,))
        _mark_claimable(session, BANK)
        assert session.all(sql) == kept

    directory, delegated = LocalFederation(tmp_path, [BANK])[BANK], f"{BANK}/delegated"
    with fednode.open(directory) as peer:
        steps = queue(peer, [None, 1, 3, None, 3])
        after_gap(peer)
        new = store(peer, [Proposal("tool", f"{BANK}/new", "job", queued=True)])
        assert offered() == new
        after_gap(peer, steps[3].lineage, steps[1].lineage, steps[2].lineage)
        assert offered() == [*steps[1:4], *new]
        assert offered(lineage=steps[0].lineage, one_run=True) == []
        assert offered(lineage=steps[1].lineage, one_run=True) == steps[1:2]
        peer.endpoint._peer.coordinator.partition.store.write(migrate)
        peer.claim(steps[3])
        wait(peer, 2)
        assert offered(lineage=delegated) == steps[2:3]
        after_gap(peer)
        assert offered() == []
        after_gap(peer, delegated)
        assert offered() == [steps[0], steps[2], steps[4]]
        after_gap(peer, BANK)
        assert offered() == [steps[0], steps[2], steps[4], *new]
    cli("fsck", "-C", directory)
