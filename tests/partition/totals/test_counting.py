"""What counts toward a total, and for how long."""

from contextlib import suppress
from decimal import Decimal

import pytest

import fednode
from fednode import Proposal
from fednode.errors import StepFailed, UnresolvedParent
from tests.support.peers import BANK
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


def test_a_failed_step_counts_and_a_refusal_a_resend_or_a_resumed_step_does_not(bank):
    bank.set_policy(cap())

    def fail(amount):
        raise RuntimeError("the bank was closed")

    def program():
        run = bank.run(f"{BANK}/agent", actor="ada")
        with suppress(RuntimeError, StepFailed):
            run.call("tool", "pay", fail, {"amount": 300})
        run.commit("tool", "pay", {"amount": 100})

    for _ in range(2):
        program()
        pay(bank, 500, key="once")
        refused(bank, 101)
        assert sums(bank) == {"": 900}
    pay(bank, 100)
    assert refused(bank, 1).rules == ["cap"]


def test_an_approved_retry_counts_and_its_approval_outlasts_a_moving_sum(bank, folder):
    bank.set_policy(cap("totals.paid <= 1000 || approved"))
    run = bank.run(f"{BANK}/agent", actor="ada")
    with pytest.raises(fednode.Refused) as raised:
        run.commit("tool", "pay", {"amount": 5000})
    pay(bank, 7)
    bank.approve(raised.value.refusal, actor="boss")
    pay(bank, 3)
    run.commit("tool", "pay", {"amount": 5000})
    assert sums(bank) == {"": 5010}
    assert faults(folder) == []


def test_an_amount_that_is_no_plain_number_is_refused(bank):
    bank.set_policy(cap("totals.paid <= 1000 || approved"))
    bad = [-1, -0.01, True, "5", None, [5], 10**100, 1e300, Decimal("1E-101")]
    for proposal in [*map(payment, bad), Proposal("tool", RUN, "pay")]:
        with pytest.raises(fednode.Refused) as raised:
            bank.commit(proposal)
        assert "builtin:total" in raised.value.rules
        assert not raised.value.approvable
    for amount in (float("nan"), float("inf"), Decimal("NaN")):
        with pytest.raises(fednode.FednodeError):
            pay(bank, amount)
    assert refused(bank, 10**99).rules == ["cap"]
    bank.set_policy(cap(add="double(fields.amount) / 0.0"))
    assert "builtin:total" in refused(bank, 0).rules
    assert sums(bank) == {"": 0}


@pytest.mark.parametrize("require", ["totals.paid <= fields.most", 'fields.most >= totals["paid"]'])
def test_a_sum_with_more_digits_than_a_double_compares_with_a_value_too(bank, require):
    def admits(amount, most):
        try:
            bank.commit(
                fednode.Proposal("tool", RUN, "pay", fields={"amount": amount, "most": most})
            )
        except fednode.Refused:
            return False
        return True

    bank.set_policy(cap(require))
    assert admits(0.1 + 0.2, 1000)
    assert admits(100, 1000)
    # The sum is 100.30000000000000004, which a double would take for 100.3.
    limits = (100, 100.3, Decimal("100.3"), "1000", 100.31, Decimal("100.31"), 101)
    assert [admits(0, most) for most in limits] == [False] * 4 + [True] * 3


def test_sums_are_exact(bank, folder):
    bank.set_policy(cap("totals.paid <= 0.3"))
    pay(bank, 0.1)
    pay(bank, Decimal("0.2"))
    refused(bank, Decimal("1E-40"))
    assert sums(bank) == {"": Decimal("0.3")}
    bank.set_policy(cap("true"))
    pay(bank, 10**40)
    pay(bank, Decimal("0.000000000000000000001"))
    assert sums(bank) == {"": Decimal(f"{10**40}.300000000000000000001")}
    assert faults(folder) == []


@pytest.mark.parametrize(
    ("per", "expected"),
    [
        ("partition", {"": 7}),
        ("actor", {"ada": 5, "bob": 2}),
        ("run", {RUN: 3, f"{RUN}/below": 4}),
    ],
)
def test_each_holder_has_a_sum(bank, per, expected):
    bank.set_policy(cap(per=per))
    bank.commit_many([payment(1), payment(2, actor="bob"), payment(4, f"{RUN}/below")])
    assert sums(bank) == expected


@pytest.mark.parametrize(
    ("window", "last", "end"),
    [
        ("minute", "2026-03-10T12:00:59", "2026-03-10T12:01:00"),
        ("hour", "2026-03-10T12:59:59", "2026-03-10T13:00:00"),
        ("day", "2026-03-10T23:59:59", "2026-03-11T00:00:00"),
        ("month", "2026-03-31T23:59:59", "2026-04-01T00:00:00"),
    ],
)
def test_a_window_is_the_calendars(bank, clock, window, last, end):
    bank.set_policy(cap(window=window))
    pay(bank, 1000)
    clock.go_to(last)
    assert refused(bank, 1).totals["paid"].to_json()["ends"] == f"{end}Z"
    clock.go_to(end)
    pay(bank, 1000)


def test_a_total_with_no_window_is_for_ever(bank, clock):
    bank.set_policy(cap())
    pay(bank, 1000)
    clock.go_to("2030-01-01T00:00")
    assert refused(bank, 1).totals["paid"].ends is None


def test_a_clock_that_goes_back_reopens_no_window(bank, clock, folder):
    bank.set_policy(cap(per="actor", window="day"))
    pay(bank, 1000)
    clock.go_to("2026-03-11T00:00:01")
    pay(bank, 900, actor="bob")
    clock.go_to("2026-03-10T23:59")
    refused(bank, 101, actor="bob")
    pay(bank, 1000)
    clock.go_to("2026-03-11T00:00:02")
    refused(bank, 1)
    assert faults(folder) == []


@pytest.mark.parametrize(
    ("policies", "expected"),
    [
        ([cap("totals.paid <= 5000"), cap(add="fields.amount * 2")], 600),
        ([cap(window="day")], 0),
        ([cap(per="actor"), cap()], 0),
        (["rule = []", cap()], 0),
    ],
)
def test_a_total_carries_on_while_its_name_holder_and_window_stay(bank, policies, expected):
    bank.set_policy(cap())
    pay(bank, 600)
    for policy in policies:
        bank.set_policy(policy)
    assert sums(bank) == {"": expected}


@on_both_databases
def test_a_batch_that_is_rolled_back_counts_nothing(bank, folder):
    bank.set_policy(cap(window="day"))
    for _ in range(2):
        with pytest.raises(UnresolvedParent):
            bank.commit_many([payment(400), payment(1, parents=["absent"])])
        pay(bank, 400)
    kinds = [one.kind for one in bank.commit_many([payment(150), payment(51), payment(50)])]
    assert kinds == ["tool", "refusal", "tool"]
    assert faults(folder) == []


@on_both_databases
def test_a_commit_costs_the_same_however_many_have_counted(bank, monkeypatch):
    """In PostgreSQL, a batch that updated one row for each step would be quadratic."""
    bank.set_policy(cap("totals.paid <= 5000", window="day"))
    session = store_of(bank).write(lambda transaction: transaction.session._session)
    statements = []

    def run_many(sql, rows, real=session.run_many):
        statements.extend(sql for _ in rows)
        real(sql, rows)

    def all(sql, params=(), real=session.all):
        statements.append(sql)
        return real(sql, params)

    monkeypatch.setattr(session, "run_many", run_many)
    monkeypatch.setattr(session, "all", all)

    def cost(count):
        statements.clear()
        bank.commit_many([payment(1)] * count)
        return [sql for sql in statements if "sums" in sql or "marks" in sql]

    cost(1)
    cost(1)
    early = cost(1)
    assert len(cost(1000)) == len(early) + 999
    assert cost(1) == early
    assert sums(bank) == {"": 1004}
