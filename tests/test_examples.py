"""Every program in examples/ runs as it is, says what it should, and leaves nothing behind."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
PRINTS = {
    "audited_approval.py": [
        "refused: A payment that descends from the vendor's output needs an approval.",
        "the treasurer approved pay",
        "paid 25,000",
        "audit: verified",
    ],
    "crash_and_resume.py": [
        "planned INV-7",
        "paid 900",
        "the agent died with exit code 1",
        "in doubt: pay",
        "sent receipt TX-1",
    ],
    "langgraph_mcp.py": [
        "waiting: A payment that rests on the vendor's answer needs an approval.",
        "paid Acme 25,000",
        "audit: verified, across bank.example and vendor.example",
    ],
    "plan_across_peers.py": [
        "publish waits for a person",
        "published: clear",
        "evidence owed: {'publish': ['filed']}",
        "audit: verified, 9 decisions made again",
        *(f"{node}: VERIFIED" for node in ("history", "screen", "merge", "check", "publish")),
    ],
    "refinement_loop.py": [
        (
            "refused: GATE_SKIPPED: 'review' has not succeeded on every path to this step. "
            "An editor approves what is published."
        ),
        "sent back: Rates are very low.",
        "refused: An editor approves what is published.",
        "published: Rates are low.",
        "audit: verified, with 8 decisions made again",
    ],
    "queued_workers.py": [
        "refused press@news.example",
        "sent to audit@bank.example",
        "sent to risk@bank.example",
        "still queued: 0",
    ],
}


@pytest.mark.parametrize("name", sorted({*PRINTS, *(path.name for path in EXAMPLES.glob("*.py"))}))
def test_an_example_runs(name, tmp_path):
    done = subprocess.run(
        [sys.executable, EXAMPLES / name], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    if name in PRINTS:
        assert done.stdout.splitlines() == PRINTS[name]
    assert list(tmp_path.iterdir()) == []
