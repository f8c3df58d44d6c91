"""The format page and the JavaScript verifier know every code, each with its right kind."""

import re
from pathlib import Path

from fednode.proof.trusted_core.findings import GAP_KINDS
from fednode.proof.wording import FAILURES

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/formats/bundle.md").read_text()


def rows(*kinds):
    return set(re.findall(rf"^\| `([a-z-]+)` \| ({'|'.join(kinds)}) \|", PAGE, re.MULTILINE))


def test_the_page_has_each_gap_with_its_kind():
    assert rows("chosen", "owed") == set(GAP_KINDS.items())


def test_the_page_has_each_failure_with_its_verdict():
    listed = rows("invalid", "untrusted", "insufficient")
    assert {code for code, _ in listed} == FAILURES.keys()
    # The table of failures has no verdicts. Each is in the call that reports it.
    source = "".join(path.read_text() for path in (ROOT / "fednode/proof").rglob("*.py"))
    calls = re.findall(r'\.(invalid|untrusted|insufficient)\(\s*"([a-z-]+)"', source)
    faults = re.findall(r'(?:Fault|_failing)\(\s*"([a-z-]+)"', source)
    reported = {(code, verdict) for verdict, code in calls} | {(c, "invalid") for c in faults}
    assert reported <= listed
    assert {verdict for _, verdict in listed - reported} <= {"insufficient"}


def test_javascript_sorts_each_gap_as_we_do():
    source = (ROOT / "tests/js/findings.js").read_text()
    lists = re.findall(r"const (OWED|CHOSEN) = \[(.*?)\]", source, re.DOTALL)
    kinds = {code: kind.lower() for kind, text in lists for code in re.findall('"(.+?)"', text)}
    assert kinds == GAP_KINDS
