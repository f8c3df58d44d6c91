"""The published document is current, and the served peer keeps to it."""

import json
import os
import re
import subprocess
import sys
from contextlib import closing

from scripts import openapi
from tests.support.json_callers import JsonCaller
from tests.support.peers import BANK
from tests.test_docs import ROOT


def test_the_published_document_is_the_one_served(agent):
    served = json.loads(agent.get("openapi.json").raw)
    assert json.loads(openapi.FILE.read_text(encoding="utf-8")) == served, "Run `make docs`"


def test_schemathesis_finds_no_fault(json_site, agent, lineage, tmp_path):
    def refs(send):
        return [send(number).json["ref"] for number in range(5)]

    steps = refs(lambda _: agent.step(lineage, "read"))
    orders = refs(lambda _: agent.post("delegations", lineage=lineage, name="ask"))
    agent.post("replies", delegation=orders[0]).expect(201)
    refusals = refs(lambda number: agent.step(lineage, "wire", {"amount": 5000 + number}))
    real = dict.fromkeys(("step", "after", "ancestors_of", "descendants_of"), steps)
    real |= {"delegation": orders, "under": orders, "ref": orders[:2], "refusal": refusals}
    real["lineage"] = [f"{lineage}/{number}" for number in range(7)]
    with closing(JsonCaller(json_site.peers[BANK] / "owner.token")) as owner:
        token = owner.token
    (certificate := tmp_path / "peer.pem").write_text(token["url_certificate"])
    done = subprocess.run(
        [
            *(sys.executable, "-m", "schemathesis.cli", "run", f"{token['url']}/v1/openapi.json"),
            *("--tls-verify", certificate, "--header", f"Authorization: Bearer {token['secret']}"),
            # No schema can say that a lineage is this peer's, or that a ref names a refusal.
            *("--checks", "all", "--exclude-checks", "positive_data_acceptance"),
            *("--phases", "coverage,fuzzing", "--suppress-health-check", "all", "--no-color"),
            *("--max-examples", os.environ.get("FEDNODE_API_EXAMPLES", "15"), "--seed", "1"),
        ],
        cwd=tmp_path,
        env={
            **os.environ,
            "PYTHONPATH": str(ROOT),
            "NO_PROXY": "*",
            "SCHEMATHESIS_HOOKS": "tests.web.json_api.schemathesis_hooks",
            "REAL_VALUES": json.dumps(real),
        },
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"Selected: (\d+)/\1\s+Tested: \1\b", done.stdout), done.stdout
    assert {row["kind"] for row in agent.nodes(f"lineage={lineage}&limit=1000")} >= {
        "approval",
        "denial",
        "outcome",
    }
