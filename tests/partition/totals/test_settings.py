"""After a restore or a recovery, a total fails closed until an operator has set it."""

from contextlib import contextmanager

import pytest

import fednode
from fednode.errors import InvalidInput, NotFound
from fednode.partition.fsck.report import FsckReport
from fednode.peer.admin.backup import back_up
from fednode.peer.directory import PeerDirectory
from tests.support.peers import BANK, cli
from tests.support.totals import RUN, cap, faults, pay, refused, sums

NEW = f"{BANK}/pay/new"


@pytest.fixture
def restored(folder, tmp_path):
    @contextmanager
    def restore():
        back_up(PeerDirectory.load(folder), tmp_path / "backup", FsckReport())
        with fednode.open(tmp_path / "backup") as peer:
            peer.confirm()
            yield peer
        assert faults(tmp_path / "backup") == []

    return restore


def waits(peer, *args, **options):
    return "must run `fednode total set paid VALUE" in refused(peer, *args, **options).reason


def test_each_holder_waits_to_be_set_or_accepted(bank, restored, tmp_path):
    policy, warnings = cap(per="actor", window="day"), []
    bank.set_policy(policy)
    pay(bank, 100)
    pay(bank, 200, actor="bob")
    with restored() as peer:
        peer.set_policy(policy, warn=warnings.append)
        assert "fednode total accept paid" in warnings[-1]
        assert peer.status()["problems"] == warnings[-1:]
        assert "--for ada`" in refused(peer, 1, NEW).reason
        peer.run(NEW).commit("tool", "read")

        setting = peer.set_total("paid", 990, holder="ada", by="cfo")
        assert (setting.kind, setting.actor, setting.record["holder"]) == ("total", "cfo", "ada")
        pay(peer, 10, NEW)
        assert refused(peer, 1, NEW).rules == ["cap"]
        assert waits(peer, 1, NEW, "bob")
        assert "must run `fednode total accept paid`" in refused(peer, 1, NEW, "eve").reason
        assert [row.holder for row in peer.totals() if row.waits] == ["", "bob"]

        peer.accept_total("paid")
        pay(peer, 1, NEW, "bob")
        pay(peer, 1, NEW, "eve")
        assert sums(peer) == {"ada": 1000, "bob": 201, "eve": 1}
        assert peer.status()["problems"] == []

        peer.erase(pay(peer, 1, NEW, "bob"), ["amount"])
        peer.anchor()
        peer.disclose(BANK, out=tmp_path / "all", reveal_all=True)
        report = fednode.verify(tmp_path / "all", trust=tmp_path / "backup/federation.txt")
        assert report.verdict != "invalid", report.findings


def test_setting_a_sum_warns_only_of_a_holder_that_no_window_had(bank, clock):
    bank.set_policy(cap(per="actor", window="day"))
    pay(bank, 100)
    clock.go_to("2026-03-11T00:00")
    warnings = []
    for holder in ("ada", "adda"):
        bank.set_total("paid", 5, holder=holder, warn=warnings.append)
    assert len(warnings) == 1 and "never had a sum for 'adda'" in warnings[0]


def test_the_command_gives_the_holder_and_the_old_sum(folder):
    with fednode.open(folder) as peer:
        peer.set_policy(cap(per="actor"))
        pay(peer, 100)
    known, new = (
        cli("total", "set", "paid", 5, "--for", one, "-C", folder) for one in ("ada", "da")
    )
    assert "Set paid for ada to 5 (it was 100)" in known.out and "never had" not in known.err
    assert "(it was 0)" in new.out and "never had a sum for 'da'" in new.err


def test_a_total_whose_policy_was_lost_waits_until_its_window_is_over(bank, restored, clock):
    bank.set_policy("rule = []")
    with restored() as peer:
        peer.set_policy(cap(window="day"))
        assert waits(peer, 1, NEW)
        clock.go_to("2026-03-11T00:00")
        pay(peer, 1, NEW)


def test_a_window_that_is_ahead_of_the_clock_waits_too(bank, restored, clock):
    policy = cap(per="actor", window="day")
    bank.set_policy(policy)
    pay(bank, 100)
    clock.go_to("2026-03-09T12:00")
    with restored() as peer:
        peer.set_policy(policy)
        assert waits(peer, 1, NEW)
        peer.set_total("paid", 0, holder="bob")
        assert waits(peer, 1, NEW)


@pytest.mark.parametrize("gap", [False, True])
def test_only_a_recovery_with_a_gap_makes_a_total_wait(bank, folder, gap):
    bank.set_policy(cap())
    pay(bank, 100)
    bank.accept_total("paid")
    bank.endpoint._peer.coordinator.partition.hold.begin_generation(2, gap=gap)
    bank.set_policy(cap())
    assert [(row.sum, row.waits) for row in bank.totals()] == [(100, gap)]
    assert waits(bank, 1000, NEW) is gap


def test_the_sum_of_steps_with_no_actor_is_set_as_the_refusal_says(bank, restored):
    bank.set_policy(cap(per="actor"))
    with restored() as peer:
        peer.set_policy(cap(per="actor"))
        assert "VALUE --for ''`" in refused(peer, 1, NEW, None).reason
        with pytest.raises(InvalidInput):
            peer.set_total("paid", 999)
        peer.set_total("paid", 999, holder="")
        pay(peer, 1, NEW, None)
        assert refused(peer, 1, NEW, None).rules == ["cap"]


def test_a_bad_setting_is_an_error(bank):
    bank.set_policy(cap(per="run"))
    size = bank.status()["size"]
    with pytest.raises(NotFound):
        bank.set_total("payed", 1, holder=RUN)
    for value in (-1, "NaN", "sNaN", "many", "", True, "1e100", 10**5000):
        with pytest.raises(InvalidInput):
            bank.set_total("paid", value, holder=RUN)
    for holder in (None, "vendor.example/run", f"{BANK}/_policy"):
        with pytest.raises(InvalidInput):
            bank.set_total("paid", 1, holder=holder)
    assert bank.status()["size"] == size
