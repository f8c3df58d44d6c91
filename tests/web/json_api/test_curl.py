"""The how-to runs as it is written, with curl."""

import re
import shutil
import subprocess

import pytest

import fednode
from tests.support.operations import served
from tests.support.peers import BANK, cli
from tests.test_docs import ENVIRONMENT, page


@pytest.mark.skipif(not all(map(shutil.which, ("curl", "jq"))), reason="needs curl and jq")
def test_the_how_to(tmp_path):
    script = "".join(re.findall(r"```sh\n(.*?)```", page("how-to/agents/json-api"), re.DOTALL))
    policy = re.search(r"```toml\n(.*?)```", page("how-to/agents/first-agent"), re.DOTALL)[1]
    cli("init", bank := tmp_path / "bank", "--prefix", BANK)
    with served(bank), fednode.connect(bank) as peer:
        peer.set_policy(policy)
        done = subprocess.run(
            ["bash", "-e", "-o", "pipefail", "-c", script],
            cwd=tmp_path,
            env=ENVIRONMENT | {"no_proxy": "*"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        peer.disclose(
            f"{BANK}/payments", f"{BANK}/delegated", out=tmp_path / "run", reveal_all=True
        )
    assert re.findall(r"sending \S+|wire was refused\. A wire above", done.stdout) == [
        "sending 900.50",
        "wire was refused. A wire above",
        "sending 5000",
    ]
    assert done.stdout.endswith('["ok",{"risk":"low"}]\n')
    assert fednode.verify(tmp_path / "run", trust=bank / "federation.txt").verdict == "verified"
