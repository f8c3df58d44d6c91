"""A total's actors and runs, a page at a time."""

import pytest

from fednode import Proposal
from fednode.errors import InvalidInput
from tests.support.peers import BANK

POLICY = """
[[total]]
name = "by-actor"
per = "actor"
window = "day"

[[total]]
name = "by-run"
per = "run"
"""
# The last is the longest that a name can be, which an index must take too.
ACTORS = ["a", "a b", "a!", "ab", "z", "é", "\N{MONEY BAG}" * 512]


def work(bank, *actors):
    bank.commit_many([Proposal("tool", f"{BANK}/run", "pay", actor=one) for one in actors])


def holders(bank, **page):
    return [row.holder for row in bank.totals("by-actor", **page)[1:]]


@pytest.mark.parametrize("url", ["", "postgresql"])
def test_pages_hold_each_holder_of_this_window_once(bank, clock):
    bank.set_policy(POLICY)
    work(bank, "a", "aa", "b", "y")
    clock.go_to("2026-03-11T00:00")
    assert holders(bank) == []
    work(bank, *ACTORS[:3])
    # These are dated before the window that they count in.
    clock.go_to("2026-03-09T00:00")
    work(bank, *ACTORS[3:])
    assert holders(bank) == ACTORS
    for number, start in enumerate(ACTORS):
        assert holders(bank, start=start, limit=2) == ACTORS[number : number + 2]
    assert [(row.name, row.holder) for row in bank.totals(limit=0)] == [
        ("by-actor", ""),
        ("by-run", ""),
    ]


def test_a_long_list_is_whole(bank):
    bank.set_policy(POLICY)
    work(bank, *(actors := [f"{number:03}" for number in range(300)]))
    assert holders(bank) == actors


@pytest.mark.parametrize("page", [{"limit": -1}, {"limit": "2"}, {"start": 1}, {"start": "a\0"}])
def test_a_bad_page_is_refused(bank, page):
    with pytest.raises(InvalidInput):
        bank.totals(**page)
