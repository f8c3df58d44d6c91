"""The list of a period leaves no run out, whatever times its owner writes."""

from datetime import UTC, datetime

import pytest

from fednode.errors import InvalidInput
from fednode.graph.times import SECOND
from tests.support.logs import Owner, check, outcome
from tests.support.trust import NOW, make_federation

TOP = "bank.example/payments"
START, END = NOW - 2000, NOW - 1000
PERIOD = {"expect_runs": TOP, "after": START, "before": END}


def history(bank, **last_census):
    """Returns the size at the first census."""
    for run in ("old", "both"):
        bank.step("wire", lineage=f"{TOP}/{run}")
    bank.anchor(time=START * SECOND)
    size = len(bank.log)
    for run in ("both", "new", "new"):
        bank.step("wire", lineage=f"{TOP}/{run}")
    bank.anchor(time=END * SECOND, **last_census)
    return size


def listings(bank, size, **first_signing):
    first_signing.setdefault("at", START)
    opening = bank.section([], size=size, lineages=[TOP], **first_signing)
    closing = bank.section([], lineages=[TOP], at=END)
    return opening + bank.consistency(size, at=END), closing + bank.prefix_proof(size)


def test_the_runs_that_grew_are_the_list(world, bank):
    sections = listings(bank, history(bank))
    for report in (check(world, *sections, **PERIOD), check(world, *sections)):
        (period,) = report.periods
        assert report.verdict == "verified"
        assert period.runs == {f"{TOP}/both": 1, f"{TOP}/new": 2}
        assert (period.start.timestamp(), period.end.timestamp()) == (START, END)
        assert period.witnessed
        assert report.as_of == datetime.fromtimestamp(END, UTC)
    assert check(world, *sections, since=[bank.head()]).verdict == "verified"


@pytest.mark.parametrize(
    ("wider", "code"),
    [
        ({"after": START - 1}, "no-census"),
        ({"after": None}, "no-census"),
        ({"before": END + 1}, "too-old"),
    ],
)
def test_the_censuses_must_enclose_the_period(world, bank, wider, code):
    report = check(world, *listings(bank, history(bank)), **PERIOD | wider)
    assert (outcome(report), report.periods) == (("insufficient", {code}), [])


@pytest.mark.parametrize("signing", [{"at": END}, {"cosigners": []}])
def test_a_backdated_census_does_not_open_a_period(world, bank, signing):
    history(bank)
    bank.anchor(time=START * SECOND)
    size = len(bank.log)
    bank.anchor(time=END * SECOND)
    report = check(world, *listings(bank, size, **signing), **PERIOD)
    assert outcome(report) == ("insufficient", {"no-census"})


def test_a_postdated_census_does_not_close_one(world, bank):
    bank.anchor(time=END * SECOND)
    report = check(world, bank.section([], lineages=[TOP], at=START), **PERIOD)
    assert outcome(report) == ("insufficient", {"too-old"})


def test_one_census_lists_from_the_start_of_the_log(world, bank):
    history(bank)
    (period,) = check(world, bank.section([], lineages=[TOP]), **PERIOD).periods
    assert (period.start, len(period.runs)) == (None, 3)


def test_a_census_that_drops_a_run_is_false(world, bank):
    size = history(bank, claim={f"{TOP}/both": None})
    assert outcome(check(world, *listings(bank, size), **PERIOD)) == ("invalid", {"false-census"})


def test_with_no_witness_the_times_are_said_to_be_the_owners():
    world = make_federation("bank.example")
    bank = Owner(world, "bank.example")
    report = check(world, *listings(bank, history(bank)), **PERIOD)
    assert [period.witnessed for period in report.periods] == [False]
    assert [one.code for one in report.not_checked] == ["unwitnessed"]


def test_a_period_needs_a_lineage(world):
    with pytest.raises(InvalidInput, match="list of runs"):
        check(world, after=START)
