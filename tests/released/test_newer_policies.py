"""The first release never calls a decision re-run under a policy that it could not enforce."""

import pytest

import fednode
from tests.released.versions import RELEASES, installed
from tests.support.peers import BANK, cli

RULE = '[[rule]]\nname = "small"\nrequire = "fields.amount < 1000 || approved"\n'
# None of the additions has any bearing on the step, so only the policy's header can tell.
ADDITIONS = {
    "nothing": "",
    "total": '[[total]]\nname = "refunds"\nwhen = \'node.name == "refund"\'\n',
    "label": '[[label]]\nname = "web"\nwhen = \'node.name == "browse"\'\n',
    "approvals": "approvals = 2\n",
    "approver": "approver = 'approver.actor == \"cfo\"'\n",
    "expiry": 'approval_expires = "1h"\n',
    "opened sum": '[[total]]\nname = "calls"\n',
}


@pytest.fixture(scope="module")
def old():
    return installed(RELEASES[0])


@pytest.mark.parametrize("addition", ADDITIONS)
def test_what_the_first_release_makes_of_a_policy(old, tmp_path, addition):
    run, bundle, pin = f"{BANK}/run-1", tmp_path / "run.fedproof", tmp_path / "bank/federation.txt"
    cli("init", tmp_path / "bank", "--prefix", BANK)
    with fednode.open(tmp_path / "bank") as peer:
        peer.set_policy(RULE + ADDITIONS[addition])
        peer.run(run).commit("tool", "wire", {"amount": 5})
        peer.disclose(run, out=bundle, reveal=["amount", "calls", "source"])
    assert fednode.verify(bundle, trust=pin).rechecked == 1
    finished = old.cli("verify", bundle, "--trust", pin, "--json", expect=None)
    if addition == "nothing":
        assert (finished.code, finished.json["verdict"]) == (0, "verified")
    elif addition == "opened sum":
        assert (finished.json["verdict"], finished.json["rechecked"]) == ("invalid", 0)
    else:
        assert finished.code != 0
        assert "newer-format" in finished.out + finished.err
        assert "rechecked" not in finished.out
