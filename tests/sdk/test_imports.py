"""A program that only connects loads the client, and nothing of the server."""

import json
import subprocess
import sys

import pytest

from tests.support.peers import BANK
from tests.support.sites import lineage, served  # noqa: F401

# ruff: noqa: F811

MOST_MODULES = 80
SERVER = {"store", "partition", "federation", "peer", "daemon"}
ONE_STEP = """
import json, sys
import fednode
with fednode.connect(sys.argv[1]) as peer, peer.run(sys.argv[2], actor="agent") as run:
    with run.step("tool", "wire", fields={"amount": 900}) as wire:
        wire.output(receipt="TX-1")
print(json.dumps([wire.outcome.ref, list(sys.modules)]))
"""


@pytest.mark.parametrize("by", ["directory", "token"])
def test_connecting_and_one_step_load_little(served, lineage, tmp_path, by):
    where = served.peers[BANK]
    if by == "token":
        served.bank.create_token("agent", actor="agent", out=(where := tmp_path / "agent.token"))
    command = [sys.executable, "-c", ONE_STEP, str(where), lineage]
    outcome, loaded = json.loads(subprocess.check_output(command, timeout=120))
    assert served.bank.get(outcome).fields == {"receipt": "TX-1"}
    ours = sorted(name for name in loaded if name.startswith("fednode"))
    assert len(ours) <= MOST_MODULES, " ".join(ours)
    assert not {"sqlite3", "_sqlite3"} & set(loaded)
    assert not {f"fednode.{package}" for package in {*SERVER, "proof"}} & set(ours)
