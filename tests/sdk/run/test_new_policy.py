"""A step waits for an approval, and the policy changes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import fednode
from fednode import Proposal, errors
from fednode.daemon.local import LocalFederation
from fednode.v1 import api_pb2 as api
from tests.sdk.run.test_answers import LONG, Agent, asked, refusals
from tests.support.peers import BANK, cli

RUN = f"{BANK}/pay"


def policy(limit):
    return f"""
[[rule]]
name = "large"
require = 'fields.amount <= {limit} || approved'
approvals = 2
"""


@pytest.fixture
def bank(tmp_path):
    home = LocalFederation(tmp_path, [BANK])[BANK]
    with fednode.open(home) as bank:
        bank.set_policy(policy(1000))
        yield bank
    cli("fsck", "-C", home)


def test_a_waiter_runs_once_it_needs_no_approval(bank):
    agent = Agent(bank, RUN)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(agent.call, wait=LONG)
        asked(bank, RUN)
        bank.set_policy(policy(9000))
        assert call.result(LONG / 2) == "TX"
    assert Agent(bank, RUN, agent.sent).call() == "TX"
    assert (agent.sent, len(refusals(bank, RUN)), list(bank.waiting())) == ([5000], 1, [])


@pytest.mark.parametrize("is_new_process", [False, True])
def test_a_policy_that_still_refuses_costs_a_waiter_no_approval(bank, is_new_process):
    agent = Agent(bank, RUN)
    first = agent.refused().refusal
    bank.approve(first, actor="ada")
    bank.set_policy(policy(2000))
    agent = Agent(bank, RUN) if is_new_process else agent
    assert agent.refused(wait=0.1).refusal == first
    assert refusals(bank, RUN) == [first]
    bank.approve(first, actor="bob")
    assert (agent.call(), agent.sent) == ("TX", [5000])


@pytest.mark.parametrize("approvers", [[], ["ada"]])
@pytest.mark.parametrize("wait", [None, LONG])
def test_an_admitted_repeat_ends_the_wait_of_its_refusals(bank, approvers, wait):
    agent = Agent(bank, RUN)
    other = agent.refused(amount=6000).refusal
    earlier = [agent.refused().refusal for _ in range(2)]
    approvals = [bank.approve(earlier[0], actor=actor) for actor in approvers]
    bank.set_policy(policy(9000))
    assert agent.call(wait=wait) == "TX"
    assert list(bank.waiting()) == [other]
    for refusal in earlier:
        with pytest.raises(errors.AlreadyRecorded, match="has been admitted"):
            bank.approve(refusal, actor="bob")
    for approval in approvals:
        with pytest.raises(errors.NotApproved):
            bank.commit(Proposal("tool", RUN, "wire", [approval], {"amount": 5000}, actor="agent"))


@pytest.mark.parametrize("change", [{"actor": "eve"}, {"fields": {"amount": 1}}, {"name": "x"}, {}])
def test_only_the_same_step_ends_a_wait(bank, change):
    refusal = Agent(bank, RUN).refused().refusal
    step = {"name": "wire", "fields": {"amount": 5000}, "actor": "agent"} | change
    repeat = Proposal("tool", RUN, **step).encode()
    repeat.repeats.append(refusal.ref)
    trial = api.Proposal(only_if_admitted=True)
    trial.MergeFrom(repeat)
    with pytest.raises(errors.NotApproved, match="no refusal of this step"):
        bank.send([trial])
    bank.set_policy(policy(9000))
    bank.send([repeat])[0].admitted()
    assert list(bank.waiting()) == ([refusal] if change else [])
