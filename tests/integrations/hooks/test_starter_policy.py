"""The starter policy gives the verdicts of its examples, and its page works as written."""

from pathlib import Path

from tests.integrations.hooks.conversations import run_command
from tests.test_docs import ENVIRONMENT, follow, page


def test_the_examples_hold(tmp_path):
    (tmp_path / "policy.toml").write_text(run_command("hook", "policy").stdout)
    examples = Path(__file__).with_name("starter-examples.toml")
    assert run_command("policy", "test", tmp_path / "policy.toml", "--examples", examples).stdout


def test_the_page_ends_with_a_refusal_that_waits(tmp_path, monkeypatch):
    monkeypatch.setitem(ENVIRONMENT, "HOME", str(tmp_path))
    assert "git push" in follow(page("how-to/agents/coding-agents"), tmp_path)
    assert (tmp_path / ".claude/settings.json").exists()
