"""Each policy among the recipes, taken from the page, admits and refuses what the page says."""

import re
import time
from datetime import datetime
from itertools import count
from pathlib import Path

import pytest

import fednode
from fednode.daemon.local import LocalFederation

BANK, VENDOR = "bank.example", "vendor.example"
PAGE = (Path(__file__).parent.parent / "docs/how-to/policy/recipes.md").read_text()
RECIPES = {
    int(number): policy
    for number, policy in re.findall(r"^## (\d+)\. .*?```toml\n(.*?)```", PAGE, re.S | re.M)
}
RUN_NUMBERS = count()


@pytest.fixture
def peers(tmp_path):
    with LocalFederation(tmp_path, [BANK, VENDOR]) as federation:
        yield federation


@pytest.fixture
def bank(peers):
    with fednode.open(peers[BANK]) as peer:
        yield peer


def new_run(peer, actor="agent", **options):
    return peer.run(f"{BANK}/runs/{next(RUN_NUMBERS)}", actor=actor, **options)


def pay(run, amount=100, **fields):
    return run.commit("tool", "pay", {"amount": amount, **fields})


def refused_by(rule, action, *args, **options):
    with pytest.raises(fednode.Refused) as raised:
        action(*args, **options)
    assert list(raised.value.rules) == [rule]
    return raised.value.refusal


def test_the_recipes_are_numbered_and_fit_in_one_policy(bank):
    assert list(RECIPES) == list(range(1, len(RECIPES) + 1))
    assert PAGE.count("```toml") == len(RECIPES)
    assert len(RECIPES[1].splitlines()) == 5
    assert bank.set_policy("\n".join(RECIPES.values())).kind == "policy"


def test_vendor_output_needs_a_person(peers, bank):
    rule = "vendor-output-needs-a-person"
    bank.set_policy(RECIPES[1])
    peers.start(VENDOR)
    with fednode.connect(peers[VENDOR]) as vendor:
        advice = vendor.run(f"{VENDOR}/advice").commit("prompt", "advise", share_with=[BANK])
    pay(new_run(bank))

    run = new_run(bank, parents=[advice.ref])
    run.call("prompt", "summarise", lambda: "pay them")
    bank.approve(refused_by(rule, pay, run), actor="treasurer")
    refused_by(rule, pay, run, 101)
    pay(run)
    refused_by(rule, pay, run)


def test_redact_before_sending(bank):
    bank.set_policy(RECIPES[2])
    run = new_run(bank)
    with run.step("tool", "read-customer") as read:
        read.label("pii")
    refused_by("pii-stays-inside", run.commit, "tool", "send-email")
    refused_by("pii-stays-inside", run.delegate, "screen", to=VENDOR)
    refused_by("pii-stays-inside", run.commit, "tool", "publish", share_with=[VENDOR])
    refused_by("clear:pii", run.commit, "tool", "summarise", clears=["pii"])
    run.call("tool", "redact", str, clears=["pii"])
    run.commit("tool", "send-email")
    run.delegate("screen", to=VENDOR)


def test_pay_only_from_the_payments_zone(bank):
    bank.set_policy(RECIPES[3])
    run = new_run(bank, "treasury-agent")
    refused_by("pay-in-payments", pay, run)
    run.transition("payments")
    run.call("prompt", "plan", lambda: "yes")
    assert pay(run).zone == "payments"

    at_gate = refused_by("gate:default->payments", new_run(bank).transition, "payments")
    refused_by("pay-in-payments", pay, new_run(bank, parents=[at_gate]))
    inside = refused_by("enter-by-the-gate", pay, new_run(bank, zone="payments"))
    refused_by("enter-by-the-gate", pay, new_run(bank, parents=[inside]))


def test_a_kill_switch(bank):
    bank.set_policy(RECIPES[4])
    run, on_call = new_run(bank), new_run(bank, "on-call")
    pay(run)
    on_call.mutate("halted", True, prior=bank.state("halted"))
    refused_by("kill-switch", pay, run)
    on_call.mutate("halted", False, prior=bank.state("halted"))
    pay(run)


def test_a_limit_that_changes_without_a_new_policy(bank):
    bank.set_policy(RECIPES[5])
    run = new_run(bank)
    refused_by("within-the-limit", pay, run, 1)
    new_run(bank, "risk-officer").mutate("limit", 500)
    pay(run, 500)
    refused_by("within-the-limit", pay, run, -1)
    bank.approve(refused_by("within-the-limit", pay, run, 500.01), actor="treasurer")
    pay(run, 500.01)


def test_who_may_approve(bank):
    bank.set_policy(RECIPES[6])
    run = new_run(bank)
    pay(run, 1000)
    refusal = refused_by("large-payments", pay, run, 1001)
    refused_by("named-approvers", bank.approve, refusal, actor="intern")
    refused_by("large-payments", pay, run, 1001)
    bank.approve(refusal, actor="controller")
    pay(run, 1001)


def test_who_may_mutate(bank):
    bank.set_policy(RECIPES[7])
    officer, on_call = new_run(bank, "risk-officer"), new_run(bank, "on-call")
    refused_by("field-owners", on_call.mutate, "limit", 9000)
    refused_by("field-owners", officer.mutate, "unlisted", 1)
    officer.mutate("limit", 500)
    on_call.mutate("halted", True)
    assert (bank.state("limit").value, bank.state("halted").value) == (500, True)


def test_short_narrow_and_few_delegations(bank):
    bank.set_policy(RECIPES[8])
    run = new_run(bank)
    plan = run.commit("prompt", "plan")
    terms = {"to": VENDOR, "scope": ["lookup-*"], "expires": "30m", "parents": [plan]}
    for wider in [{"scope": ["*"]}, {"scope": None}, {"expires": "2h"}, {"expires": None}]:
        refused_by("short-and-narrow", run.delegate, "screen", **terms | wider)
    for _ in range(3):
        run.delegate("screen", **terms)
    refused_by("builtin:fan-out", run.delegate, "screen", **terms)


def test_warn_before_enforcing(bank):
    rule = "payments-cite-an-invoice"
    bank.set_policy(RECIPES[9])
    run = new_run(bank)
    assert not pay(run, invoice="INV-7").decision.get("warnings")
    assert pay(run).decision["warnings"] == [rule]
    bank.set_policy(RECIPES[9].replace("warn = true", ""))
    refused_by(rule, pay, run)


@pytest.mark.parametrize(
    ("moment", "in_hours"),
    [
        ("2030-01-07T07:59:59Z", False),  # A Monday.
        ("2030-01-07T08:00:00Z", True),
        ("2030-01-11T17:59:59Z", True),
        ("2030-01-11T18:00:00Z", False),
        ("2030-01-12T12:00:00Z", False),
        ("2030-01-13T12:00:00Z", False),
    ],
)
def test_office_hours(bank, monkeypatch, moment, in_hours):
    bank.set_policy(RECIPES[10])
    nanoseconds = int(datetime.fromisoformat(moment).timestamp()) * 10**9
    monkeypatch.setattr(time, "time_ns", lambda: nanoseconds)
    run = new_run(bank)
    if not in_hours:
        bank.approve(refused_by("office-hours", pay, run), actor="treasurer")
    assert pay(run).kind == "tool"


def test_which_models_may_be_called(bank):
    bank.set_policy(RECIPES[11])
    run = new_run(bank)
    run.commit("prompt", "plan", {"model": "in-house-large"})
    refused_by("known-models", run.commit, "prompt", "plan", {"model": "other"})
    refused_by("known-models", run.commit, "prompt", "plan")
    run.commit("prompt", "plan", {"model": "hosted-small"})
    run.commit("tool", "read-customer", labels=["pii"])
    run.commit("prompt", "plan", {"model": "in-house-large"})
    refused_by("pii-stays-in-house", run.commit, "prompt", "plan", {"model": "hosted-small"})


def test_mail_only_to_our_own_domain(bank):
    bank.set_policy(RECIPES[12])
    run = new_run(bank)
    run.commit("tool", "send-email", {"to": "Ann@Bank.Example, bob@bank.example"})
    for to in ("ann@bank.example,eve@evil.example", "eve@evil.example;ann@bank.example", ""):
        refused_by("own-domain", run.commit, "tool", "send-email", {"to": to})


def test_allowed_tools(bank):
    bank.set_policy(RECIPES[13])
    run = new_run(bank)
    run.commit("prompt", "plan")
    pay(run)
    refused_by("allowed-tools", run.commit, "tool", "shell")
    node = fednode.Proposal("tool", run.lineage, "agent").encode()
    node.framework = True
    assert not bank.send([node])[0].is_refusal


@pytest.fixture
def clock(monkeypatch):
    """Ask for it before `bank`. It holds the peer's time, in microseconds."""
    now = [time.time_ns() // 1000]
    monkeypatch.setattr("fednode.peer.open._now", lambda: now[0])
    return now


def test_a_daily_cap(clock, bank):
    bank.set_policy(RECIPES[14])
    pay(new_run(bank), 9_999.99)
    pay(new_run(bank, actor="another"), 10_000)
    run = new_run(bank)
    bank.approve(refused_by("daily-cap", pay, run, 0.02), actor="treasurer")
    pay(run, 0.02)
    refused_by("daily-cap", pay, new_run(bank), 1)
    clock[0] += 86_400 * 10**6
    pay(new_run(bank), 10_000)


def test_a_rate_limit(clock, bank):
    bank.set_policy(RECIPES[15])
    for _ in range(20):
        new_run(bank).commit("tool", "search")
    refused_by("rate-limit", new_run(bank).commit, "tool", "search")
    pay(new_run(bank))
    clock[0] += 60 * 10**6
    new_run(bank).commit("tool", "search")


def test_two_approvers(clock, bank):
    bank.set_policy(RECIPES[16])
    run = new_run(bank)
    refusal = refused_by("two-approvers", pay, run, 1001)
    bank.approve(refusal, actor="treasurer")
    refused_by("two-approvers", pay, run, 1001)
    clock[0] += 3600 * 10**6
    bank.approve(refusal, actor="controller")
    refused_by("two-approvers", pay, run, 1001)
    bank.approve(refusal, actor="treasurer")
    pay(run, 1001)


def test_tiered_approvers(bank):
    bank.set_policy(RECIPES[17])
    run = new_run(bank)
    bank.approve(refused_by("tiered-approvers", pay, run, 10_000), actor="treasurer")
    pay(run, 10_000)
    refusal = refused_by("tiered-approvers", pay, run, 10_001)
    refused_by("builtin:approver", bank.approve, refusal, actor="treasurer")
    refused_by("tiered-approvers", pay, run, 10_001)
    bank.approve(refusal, actor="cfo")
    pay(run, 10_001)
