"""A plan's node that needs two approvals."""

import fednode
from fednode.daemon.local import LocalFederation
from tests.sdk.plans.test_runner import noting
from tests.support.governed_plans import PAYING
from tests.support.peers import BANK

POLICY = """
[[rule]]
name = "two"
when = 'node.name == "pay"'
require = 'approved'
approvals = 2
"""


def test_the_runner_waits_on_one_refusal_until_it_has_both(tmp_path):
    calls = []
    with fednode.open(LocalFederation(tmp_path, [BANK])[BANK]) as bank:
        bank.set_policy(POLICY)
        runner = fednode.PlanRunner(bank, f"{BANK}/run", PAYING, noting(PAYING, calls), actor="a")
        waiting = runner.run().waiting
        bank.approve(waiting["pay"], actor="cfo")
        assert (runner.run().waiting, runner.run().waiting, len(calls)) == (waiting, waiting, 1)
        bank.approve(waiting["pay"], actor="risk")
        assert (runner.run().waiting, calls[1][0]) == ({}, "pay")
        assert len(list(bank.query(kind="refusal"))) == 1
