"""The counts of refusals are exact, and neither they nor a page of sums cost more with history."""

from collections import Counter
from datetime import UTC, datetime, timedelta
from random import Random

import pytest

import fednode
from benchmarks.shapes import store
from fednode import Proposal
from fednode.errors import InvalidInput
from fednode.graph.names import is_under
from tests.cost.statements import collecting
from tests.partition.totals.conftest import bank, clock, folder, url  # noqa: F401
from tests.support.peers import BANK, cli

LONG = "\N{MONEY BAG}" * 512
POLICY = f"""
[[rule]]
name = "small"
require = 'fields.amount < 2'

[[rule]]
name = "{LONG}"
require = 'fields.amount % 2 == 0'

[[total]]
name = "paid"
per = "run"
"""
RUNS = [BANK + name for name in ("", "/a", "/a/b", "/a-b", "/c/d")]
START = {
    "hour": lambda time: time.replace(minute=0, second=0),
    "day": lambda time: time.replace(hour=0, minute=0, second=0),
    "month": lambda time: time.replace(day=1, hour=0, minute=0, second=0),
}


def pay(run, amount):
    return Proposal("tool", run, "pay", fields={"amount": amount})


@pytest.mark.parametrize("url", ["", "postgresql"])
def test_counts_are_those_of_the_log(folder, clock):  # noqa: F811
    random, now = Random(1), datetime(2026, 3, 1, 1, 30)  # noqa: DTZ001
    with fednode.open(folder) as peer:
        peer.set_policy(POLICY)
        # On each side of the start of an hour, a day, a month, the period and the next day.
        for back in (0, 1800, 1801, 5400, 5401, 9000, 9001, 10**6, 10**7, -(10**5)):
            clock.go_to((now - timedelta(seconds=back)).isoformat())
            peer.commit_many([pay(random.choice(RUNS), number % 4) for number in range(12)])
        clock.go_to(now.isoformat())
        with pytest.raises(fednode.FednodeError, match="no earlier proposal"):
            peer.commit_many([pay(BANK, 3), Proposal("tool", BANK, "orphan", ["absent"])])
        refusals = list(peer.query(kind="refusal"))
        peer.erase(refusals[0], ["amount"])
        for lineage in ("", *RUNS, f"{BANK}/c", f"{BANK}/none"):
            for window, start in START.items():
                counts = peer.count_refusals(lineage, window=window, last=3)
                assert len(counts) == 3
                assert counts[-1].start == start(now).replace(tzinfo=UTC)
                for count in counts:
                    own = [
                        one.header.core.refusal.failures
                        for one in refusals
                        if start(one.time) == count.start and is_under(one.lineage, lineage or BANK)
                    ]
                    rules = Counter(one.rule for failures in own for one in failures)
                    assert (count.refusals, count.rules) == (len(own), rules)
        assert peer.count_refusals(window="hour", last=1)[0].rules == {"small": 12, LONG: 12}
        assert peer.count_refusals(window="month", last=1000)[0].start.year == 1970
    cli("fsck", "-C", folder)


@pytest.mark.parametrize("asked", [{"window": "week"}, {"last": 0}, {"last": 1001}, {"last": 1.5}])
def test_a_bad_period_is_refused(bank, asked):  # noqa: F811
    with pytest.raises(InvalidInput):
        bank.count_refusals(**asked)


def test_history_adds_no_work(counting, folder, clock):  # noqa: F811
    def work(numbers):
        store(peer, (pay(f"{BANK}/a/{n:04}", amount) for n in numbers for amount in (0, 3)))
        with counting() as done:
            assert peer.count_refusals(f"{BANK}/a")[-1].refusals == numbers.stop
            assert len(peer.totals("paid", start=f"{BANK}/a/0020", limit=5)) == 6
        return done

    with fednode.open(folder) as peer:
        peer.set_policy(POLICY)
        few, many = work(range(64)), work(range(64, 320))
    assert many["steps"] < 1.2 * few["steps"]
    assert many["calls"] < 1.2 * few["calls"]


def test_an_admitted_step_touches_no_count(bank):  # noqa: F811
    bank.set_policy(POLICY)
    for amount, is_counted in ((0, False), (3, True)):
        with collecting() as issued:
            bank.commit_many([pay(BANK, amount)])
        assert any("INTO counts" in one.sql for one in issued.values()) == is_counted
