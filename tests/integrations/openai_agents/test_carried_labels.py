"""Labels cross an open hand-off, whatever was cleared before."""

import pytest

pytest.importorskip("agents")

import fednode
from fednode.daemon.local import LocalFederation
from fednode.integrations.openai_agents.handoffs import HandOff
from tests.support.peers import BANK


@pytest.mark.parametrize("later_steps", [0, 20])
def test_a_cleared_label_is_carried_again_once_it_is_gained_again(tmp_path, later_steps):
    with fednode.open(LocalFederation(tmp_path, [BANK])[BANK]) as bank:
        bank.set_policy('[[clear]]\nlabel = "pii"\nrequire = "true"')
        run = bank.run(f"{BANK}/run", actor="triage")
        order = run.delegate("help", to=BANK, delegate="helper", key="order")
        job = HandOff(run, order, run.cursor.get()).job
        for _ in range(3):
            run.call("tool", "read", lambda: 1, {}, labels=["pii"])
            for _ in range(later_steps):
                run.commit("tool", "meanwhile")
            assert list(job.commit("tool", "mail").envelope.labels) == [f"{BANK}:pii"]
            job.call("tool", "scrub", lambda: 1, {}, clears=["pii"])
            assert list(job.commit("tool", "mail").envelope.labels) == []
