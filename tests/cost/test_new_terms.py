"""A policy with new terms reads only the approvals that are still unused, a few in each write."""

import pytest

import fednode
from benchmarks.growth import BOUND
from benchmarks.shapes import RUN
from fednode import Proposal
from fednode.daemon.local import LocalFederation
from fednode.partition.approvals import waiting
from fednode.store.store import Store
from tests.cost.statements import rows_read
from tests.support.peers import BANK, cli, configure

ONE = "[[rule]]\nname = 'ask'\nwhen = 'node.kind == \"tool\"'\nrequire = 'approved'\n"
TWO = f"{ONE}approvals = 2\n"


def approved(peer, lineage, count):
    refusals = peer.commit_many([Proposal("tool", lineage, "wire", actor="agent")] * count)
    return [peer.approve(one, actor="boss") for one in refusals]


def test_approvals_that_were_used_or_whose_run_has_ended_are_not_read(tmp_path):
    def work(size):
        with fednode.open(LocalFederation(tmp_path / str(size), [BANK])[BANK]) as peer:
            peer.set_policy(ONE)
            retries = peer.commit_many(
                Proposal("tool", RUN, "wire", [one], actor="agent")
                for one in approved(peer, RUN, size)
            )
            assert {one.kind for one in retries} == {"tool"}
            approved(peer, f"{BANK}/ended", size)
            peer.run(f"{BANK}/ended").close()
            (unused,) = approved(peer, RUN, 1)
            with rows_read() as read:
                peer.set_policy(TWO)
            assert [one.ref for one in peer.query(pending="waiting")] == [unused.parents[0]]
            return read.total()

    assert work(60) <= BOUND * work(6)


def test_with_no_terms_before_or_after_no_approval_is_read(tmp_path, monkeypatch):
    with fednode.open(LocalFederation(tmp_path, [BANK])[BANK]) as peer:
        for policy in (TWO, ONE):
            peer.set_policy(policy)
        approved(peer, RUN, 1)
        monkeypatch.setattr(waiting, "review", lambda *_: pytest.fail("it was reviewed"))
        peer.set_policy(f"{ONE}# changed\n")
        assert peer.status()["waiting"] == 0


def test_each_write_reviews_a_few_and_a_restart_does_the_rest(tmp_path, store_url, monkeypatch):
    directory, reviews = LocalFederation(tmp_path, [BANK])[BANK], [0]
    configure(directory, store=store_url or "")
    write, review = Store.write, waiting.review

    def counted(*given):
        reviews[-1] += 1
        review(*given)

    monkeypatch.setattr(waiting, "_REVIEWS_A_WRITE", 3)
    monkeypatch.setattr(waiting, "review", counted)
    monkeypatch.setattr(Store, "write", lambda *given: reviews.append(0) or write(*given))
    with fednode.open(directory) as peer:
        peer.set_policy(ONE)
        approved(peer, RUN, 10)
    for policy, waits in ((TWO, 10), (ONE, 0)):
        reviews[:] = [0]
        with monkeypatch.context() as dying, fednode.open(directory) as peer:
            dying.setattr(waiting.Expiries, "catch_up", lambda *_: None)
            peer.set_policy(policy)
        assert sum(reviews) == 3
        with fednode.open(directory) as peer:
            assert peer.status()["waiting"] == waits
        assert (max(reviews), sum(reviews)) == (3, 10)
        cli("fsck", "-C", directory)
