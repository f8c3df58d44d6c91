import sys

import fednode
from tests.typescript.packages import EXAMPLE, run

RUN = "bank.example/screening/run-1"
PRINTS = [
    'agent: read_text_file gave {"content":"payee,account\\nAcme,DE89 3704\\n"}',
    "peer: refused screen. Calling a vendor after reading customer data needs an approval.",
    "treasurer: approves",
    "vendor: looked up Acme",
    'agent: screen gave {"verdict":"clear"}',
    "auditor: verified, across bank.example and vendor.example",
]


def test_the_example_ends_in_a_bundle_that_proves_its_story(tmp_path):
    assert run(sys.executable, EXAMPLE / "story.py", cwd=tmp_path).splitlines()[:-1] == PRINTS

    bundle, trust = (
        tmp_path / "fednode-example" / one for one in ("run.fedproof", "federation.txt")
    )
    report = fednode.verify(bundle, trust=trust, expect=RUN, strict=True)
    assert report.verdict == "verified"
    nodes = {(one.kind, one.name): one for one in report.nodes}
    assert nodes["tool", "read_text_file"].fields == {"path": "customers.csv"}
    assert "bank.example:customer-data" in nodes["refusal", "screen"].envelope.labels
    assert nodes["approval", "approve"].actor == "treasurer"
    assert nodes["approval", "approve"].ref in nodes["tool", "screen"].parents
    assert nodes["tool", "lookup"].parents == [nodes["delegation", "check"].ref]
    assert nodes["reply", "check"].ref in nodes["outcome", "check"].parents
    assert nodes["outcome", "check"].ref in nodes["outcome", "screen"].parents
    assert b"DE89" not in bundle.read_bytes()
