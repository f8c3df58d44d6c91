"""Headers repeat their ancestry's labels, so a small request can have a very large answer."""

import pytest

import fednode
from fednode import Proposal
from fednode.partition.commit.commit import MAX_ANSWER_BYTES
from fednode.rpc.methods import MAX_MESSAGE_BYTES
from tests.support.peers import BANK
from tests.support.sites import lineage, rejected, served  # noqa: F401

# ruff: noqa: F811

LABELS = [f"{number:04}".ljust(512, "x") for number in range(1024)]


@pytest.fixture
def bank(served):
    # On a busy machine the peer may take this client for stalled, and cut a large answer off.
    with fednode.connect(served.peers[BANK], retry_for=300) as bank:
        yield bank


def test_a_commit_stores_nothing_or_returns_and_its_run_can_be_read(bank, lineage):
    assert MAX_ANSWER_BYTES <= MAX_MESSAGE_BYTES
    root = bank.commit(Proposal("tool", lineage, "t", labels=LABELS))
    child = Proposal("tool", lineage, "t", [root])
    with rejected(bank, "limit-exceeded", "proposal 280: the headers"):
        bank.commit_many([child] * 300)
    assert len(bank.commit_many([child] * 150) + bank.commit_many([child] * 150)) == 300
    assert sum(1 for _ in bank.query(lineage, headers_only=True)) == 301
    assert sum(1 for _ in bank.query(lineage)) == 301
    refusing = "[[rule]]\nname = 'no'\nrequire = 'false'"
    assert len(bank.test_policy(refusing, lineage=lineage).differing) == 301
    assert bank.run(lineage, actor="agent").call("tool", "more", lambda: 1) == 1


def test_small_steps_whose_outcomes_are_large(bank, lineage):
    root = bank.commit(Proposal("tool", f"{lineage}-root", "t", labels=LABELS))
    for _ in range(2):
        steps = bank.commit_many([Proposal("tool", lineage, "t", run_labels=False)] * 150)
        bank.commit_many([Proposal("outcome", lineage, "t", [step, root]) for step in steps])
    assert sum(step.outcome is not None for step in bank.query(lineage, kind="tool")) == 300
