"""A policy tested by a file of examples, with no peer."""

import re
from pathlib import Path

import pytest

from fednode.errors import FednodeError
from fednode.peer.policy_examples.running import try_examples
from tests.support.peers import cli

PAGE = (Path(__file__).parents[3] / "docs/how-to/policy/test-in-ci.md").read_text()
POLICY, EXAMPLES = re.findall(r"```toml\n(.*?)```", PAGE, re.S)
STEP = "[[step]]\nname = 'a'\nexpect = 'admitted'\n"


@pytest.fixture
def tried(tmp_path):
    def attempt(policy, examples):
        (tmp_path / "examples.toml").write_text(examples)
        return try_examples(policy, {}, tmp_path / "examples.toml")

    return attempt


def test_the_page_passes_and_a_looser_policy_fails_with_the_line(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDNODE_STORE", f"sqlite://{tmp_path}/real.db")
    (tmp_path / "examples.toml").write_text(EXAMPLES)
    command = ("policy", "test", "policy.toml", "--examples", "examples.toml")
    (tmp_path / "policy.toml").write_text(POLICY)
    assert cli(*command, cwd=tmp_path).out.strip().endswith(" 0 failed.")
    (tmp_path / "policy.toml").write_text(POLICY.replace("1000", "2000"))
    first = cli(*command, cwd=tmp_path, expect=1).out.splitlines()[0]
    assert first in PAGE.splitlines()
    assert sorted(one.name for one in tmp_path.iterdir()) == ["examples.toml", "policy.toml"]


def test_labels_state_zones_marks_and_denials(tried):
    policy = """
    label = [{name = "web", when = 'node.name == "browse"'}]
    clear = [{label = "web", require = 'true'}]
    gate = [{from = "default", to = "vault"}]
    rule = [
      {name = "web", when = 'node.name == "pay"', require = '!("web" in labels) || approved'},
      {name = "limit", when = 'node.name == "pay"', require = 'fields.n <= state.limit'},
      {name = "tools", when = 'tool_call', require = 'node.name != "node"'},
      {name = "note", require = 'node.zone != "vault"', warn = true},
    ]"""
    examples = """
    state = {limit = 5}
    step = [
      {name = "pay", fields = {n = 5}},
      {name = "pay", fields = {n = 6}, expect = "refused", rules = ["limit"]},
      {approve = "pay", actor = "cfo", expect = "refused"},
      {kind = "mutation", name = "limit", fields = {value = 6}},
      {retry = "pay"},
      {name = "browse"},
      {name = "pay", fields = {n = 1}, run = "other"},
      {name = "pay", fields = {n = 1}, expect = "waiting"},
      {retry = "pay", expect = "waiting", rules = ["web"]},
      {deny = "pay", actor = "cfo"},
      {approve = "pay", actor = "risk", expect = "refused"},
      {retry = "pay", expect = "refused"},
      {name = "check", clears = ["web"]},
      {name = "pay", fields = {n = 1}},
      {name = "pay", fields = {n = 1}, labels = ["web"], expect = "waiting"},
      {name = "node", framework = true},
      {name = "node", expect = "refused"},
      {kind = "zone_transition", name = "in", zone = "vault", rules = ["note"]},
      {name = "pay", fields = {n = 9}, expect = "refused", rules = ["web"]},
    ]"""
    (failed,) = [one for one in tried(policy, examples) if not one.is_as_expected]
    assert (failed.example.line, failed.got.rules) == (22, ["limit"])


def test_two_approvers_with_roles_and_an_expiry(tried):
    policy = POLICY + 'approvals = 2\napproval_expires = "1h"'
    examples = """step = [
      {name = "wire", id = "big", fields = {amount = 5000}, expect = "waiting"},
      {approve = "big", actor = "intern", expect = "refused", rules = ["builtin:approver"]},
      {approve = "big", actor = "cfo", roles = ["finance"]},
      {approve = "big", actor = "cfo", roles = ["finance"], expect = "refused"},
      {retry = "big", expect = "waiting"},
      {approve = "big", actor = "risk", roles = ["finance"], time = "+50m"},
      {retry = "big", time = "+20m", expect = "waiting"},
      {approve = "big", actor = "cfo", roles = ["finance"]},
      {retry = "big"},
      {retry = "big", expect = "waiting"},
    ]"""
    assert [one for one in tried(policy, examples) if not one.is_as_expected] == []


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ("", "expects anything"),
        ("[[step]]\nname = 'a'", "expects anything"),
        (STEP + "[[step]]\nname = 'a'\nexpcet = 'refused'", "line 6: .*Did you mean 'expect'"),
        (STEP + "[[steps]]\nname = 'a'", "line 4: .*Did you mean 'step'"),
        (STEP + "[[step]]\naprove = 'a'", "line 5: .*Did you mean 'approve'"),
        (STEP + "[[step]]\nname = 'a'\nretry = 'a'", "line 4: .*exactly one"),
        (STEP + "[[step]]\nretry = 'b'", "line 5: no earlier step"),
        (STEP + "[[step]]\napprove = 'a'", "line 4: .*needs an `actor`"),
        (STEP + "id = 'x'\n" + STEP + "id = 'x'", "line 8: an earlier step has the id"),
        (STEP.replace("admitted", "admited"), "line 3: .*Did you mean 'admitted'"),
        (STEP + "rules = 'cap'", "line 4: `rules` must be a list"),
        (STEP + "time = 5", "line 4: `time`"),
        (STEP + "time = '+5'", "line 4: `time`"),
        (STEP + "time = '01/02/2026'", "line 4: `time`"),
        (STEP + "run = 'a b'", "line 1: "),
        (STEP + "fields = {", "line 4: not valid TOML"),
        ("[step]\nname = 'a'", r"line 1: `step` must be written \[\[step"),
    ],
)
def test_a_fault_in_the_file_names_its_line(tried, examples, message):
    with pytest.raises(FednodeError, match=message):
        tried("rule = []", examples)
