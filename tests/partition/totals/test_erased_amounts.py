"""Erasing an amount erases the sums that would give it away, and the total goes on."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import fednode
from fednode import Proposal
from fednode.partition.erasure import erasing, exposing_sums
from fednode.partition.fsck.report import FsckReport
from fednode.peer.admin.backup import back_up
from fednode.peer.admin.migrate import migrate
from fednode.peer.directory import PeerDirectory
from tests.support.audited import files_holding
from tests.support.peers import BANK, cli, configure
from tests.support.postgres import execute
from tests.support.totals import (
    RUN,
    cap,
    faults,
    on_both_databases,
    pay,
    payment,
    refused,
    store_of,
    sums,
)

SECRET = 731_904_826_000
# SECRET + 1000, in other digits than a sum has.
CAP = "totals.paid <= 7.31904827e11"


def opened(peer, *nodes):
    with store_of(peer).reading() as tables:
        return [tables.sums.of(node.index).get("paid") for node in nodes]


def shown(peer, *nodes):
    return [one and int(one.value) for one in opened(peer, *nodes)]


@pytest.fixture
def in_files(folder, url, request):
    def find(*needles):
        place = folder
        if url:
            server = request.getfixturevalue("postgres_server")
            execute(server.url(), "ANALYZE; CHECKPOINT")
            place = Path(server.folder, "base")
        return files_holding(place, [b"%d" % one if type(one) is int else one for one in needles])

    return find


@on_both_databases
def test_one_sum_is_kept_until_its_window_is_over(bank, folder, clock, in_files):
    bank.set_policy(cap(CAP, per="actor", window="day"))
    before, secret, other = pay(bank, 1), pay(bank, SECRET), pay(bank, 5, actor="bob")
    later = [secret, refused(bank, 2000).refusal, *bank.commit_many([payment(1)] * 120)]
    needles = [one.salt for one in opened(bank, *later)] + [SECRET + n for n in (1, 2, 120, 2001)]
    assert in_files(*needles)
    assert bank.erase(secret, ["amount"], preview=True).totals == ["paid"]
    assert all(opened(bank, *later))

    assert bank.erase(secret, ["amount"]).totals == ["paid"]
    second = pay(bank, 79)
    later += [second, pay(bank, 800)]
    error = refused(bank, 1)
    assert in_files(*needles, SECRET + 200, SECRET + 1000, SECRET + 1001) == []
    assert not any(opened(bank, *later, error.refusal))
    assert shown(bank, before, other) == [1, 5]
    told = error.totals["paid"]
    assert (error.rules, told.sum, told.left, told.erased) == (["cap"], None, None, True)
    assert sums(bank) == {"bob": 5}
    assert in_files(SECRET + 121)
    assert faults(folder) == []

    # Two kept sums would differ by the second amount.
    bank.erase(second, ["amount"])
    assert in_files(SECRET + 121) == []
    pay(bank, 0)
    assert refused(bank, 1).rules == ["cap"]
    assert faults(folder) == []

    clock.go_to("2026-03-11T00:00")
    bank.close()
    with fednode.open(folder) as reopened:
        assert in_files(SECRET + 1000) == []
        clock.go_to("2026-03-10T23:59")
        assert "fednode total set" in refused(reopened, 0).reason
        clock.go_to("2026-03-11T00:00")
        assert shown(reopened, pay(reopened, 3)) == [3]
    assert faults(folder) == []


def test_a_closed_run_keeps_no_sum(bank, folder, in_files):
    bank.set_policy(cap(CAP, per="run"))
    pay(bank, SECRET)
    still_open = pay(bank, SECRET + 1, f"{RUN}0")
    bank.run(RUN).close()
    for target in (RUN, still_open):
        bank.erase(target, ["amount"])
    assert in_files(SECRET) == []
    assert "builtin:closed" in refused(bank, 1).rules
    assert refused(bank, 1000, f"{RUN}0").rules == ["cap"]
    assert faults(folder) == []


def test_a_refusal_loses_only_its_own_sum_and_other_fields_take_none(bank, folder, in_files):
    bank.set_policy(cap())
    first = bank.commit(Proposal("tool", RUN, "pay", fields={"amount": 1, "to": "Ada"}))
    refusal, last = refused(bank, SECRET).refusal, pay(bank, 2)
    assert bank.erase(first, ["to"]).totals == []
    assert bank.erase(refusal, ["amount"]).totals == ["paid"]
    assert shown(bank, first, refusal, last) == [1, None, 3]
    assert in_files(SECRET + 1) == []
    assert faults(folder) == []


def test_an_old_window_keeps_nothing_and_the_new_one_stays_open(bank, folder, clock, in_files):
    bank.set_policy(cap(CAP, window="day"))
    secret, later = pay(bank, SECRET), pay(bank, 1)
    clock.go_to("2026-03-11T00:00")
    today = pay(bank, 2)
    bank.close()
    said = cli("erase", secret.ref, "--field", "amount", "-C", folder).out
    assert "Erased the sums of the total paid" in said
    with fednode.open(folder) as reopened:
        assert shown(reopened, secret, later, today) == [None, None, 2]
    assert in_files(SECRET, SECRET + 1) == []
    assert faults(folder) == []


def test_a_setting_reopens_no_window(bank, folder):
    bank.set_policy(cap())
    bank.erase(pay(bank, 500), ["amount"])
    pay(bank, 100)
    nodes = [bank.set_total("paid", 990), pay(bank, 10)]
    assert refused(bank, 1).rules == ["cap"]
    assert opened(bank, *nodes) == [None, None]
    assert faults(folder) == []


def test_steps_that_commit_during_an_erasure_leave_no_sum(bank, folder, monkeypatch):
    bank.set_policy(cap())
    nodes, write = [pay(bank, 500)], store_of(bank).write

    def after_a_step(work):
        monkeypatch.setattr(store_of(bank), "write", write)
        nodes.extend([pay(bank, 1), refused(bank, 1000).refusal])
        monkeypatch.setattr(store_of(bank), "write", after_a_step)
        return write(work)

    monkeypatch.setattr(store_of(bank), "write", after_a_step)
    bank.erase(nodes[0], ["amount"])
    monkeypatch.setattr(store_of(bank), "write", write)
    assert not any(opened(bank, *nodes))
    pay(bank, 500 - len(nodes) // 2)
    refused(bank, 1)
    assert faults(folder) == []


@pytest.mark.parametrize(("module", "step"), [(exposing_sums, "_blank"), (erasing, "destroy")])
def test_an_erasure_that_is_cut_short_is_finished_by_the_next(
    bank, folder, monkeypatch, module, step
):
    bank.set_policy(cap())
    nodes = [pay(bank, 500), pay(bank, 400), refused(bank, 200).refusal]
    with monkeypatch.context() as patch:
        patch.setattr(module, step, lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            bank.erase(nodes[0], ["amount"])
    nodes.append(pay(bank, 100))
    assert faults(folder) == []
    bank.erase(nodes[0], ["amount"])
    assert not any(opened(bank, *nodes))
    refused(bank, 1)


def test_a_closed_total_goes_on_through_compact_backup_and_migrate_to_postgresql(
    folder, clock, tmp_path, postgres
):
    configure(folder, cold=str(tmp_path / "cold"))
    with fednode.open(folder) as bank:
        bank.set_policy(cap(CAP))
        secret = pay(bank, SECRET)
        pay(bank, 400, f"{BANK}/old")
        assert bank.compact("2026-03-11")["nodes"] == 2
        bank.erase(secret, ["amount"])
        pay(bank, 500)
    back_up(PeerDirectory.load(folder), tmp_path / "backup", FsckReport())
    assert files_holding(tmp_path / "backup", [b"%d" % SECRET]) == []
    migrate(PeerDirectory.load(folder), postgres, FsckReport())
    with fednode.open(folder) as moved:
        pay(moved, 100)
        assert refused(moved, 1).totals["paid"].erased


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        ("UPDATE sums SET openings = swap(openings, '4321', '4320')", "not the committed one"),
        ("DELETE FROM sums WHERE position = 1", "its sums are missing"),
        ("UPDATE sums SET openings = swap(openings, '98765', '98764')", "does not add up"),
        ("UPDATE kept_sums SET kept = swap(kept, '4331', '4330')", "not the committed one"),
        ("DELETE FROM kept_sums", "no erasure took it"),
        ("UPDATE sums SET openings = :open WHERE position = 2", "gives an erased amount away"),
        ("UPDATE marks SET position = 1 WHERE role = 'sum'", "the mark 'sum'"),
    ],
)
def test_fsck_finds_damage(bank, folder, damage, fault):
    bank.set_policy(cap("true"))
    pay(bank, 4321)
    secret = pay(bank, 10)
    with store_of(bank).reading() as tables:
        ((was,),) = tables.session.all("SELECT openings FROM sums WHERE position = 2")
    bank.erase(secret, ["amount"])
    pay(bank, 98765)
    bank.close()
    with closing(sqlite3.connect(folder / "store.sqlite")) as database, database:
        database.create_function(
            "swap", 3, lambda data, *pair: data.replace(*map(str.encode, pair))
        )
        database.execute(damage, {"open": was})
    assert fault in faults(folder)[0]
