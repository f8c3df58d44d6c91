"""The first page for an agent's author works as shown, and the API reference is current."""

import re
from contextlib import ExitStack

import pytest

import fednode
from scripts import api_reference
from tests.test_docs import BLOCK, commands, page, run_line

FIRST_AGENT = page("how-to/agents/first-agent")
HASH = re.compile(r"\b[0-9a-f]{8}\b")


def first_peer():
    """What the pages for frameworks take as done: a served peer with the first page's policy."""
    policy = re.search(r"Save this as `policy.toml`:\n\n```toml.*?```", FIRST_AGENT, re.DOTALL)[0]
    return policy + commands(
        "fednode init bank --prefix bank.example",
        "fednode serve -C bank &",
        "fednode policy set policy.toml -C bank",
    )


def pattern_of(shown):
    """A line that ends in `...` may go on, over more lines too. Its hash may be another."""
    lines = [HASH.sub("[0-9a-f]{8}", re.escape(line)) for line in shown.splitlines()]
    return re.compile("\n".join(lines).replace(re.escape("..."), ".*") + "\n+", re.DOTALL)


def test_a_newcomer_gets_from_an_empty_folder_to_a_verified_bundle(tmp_path):
    printed = ""
    with ExitStack() as served:
        for before, _, code in BLOCK.findall(FIRST_AGENT):
            if named := re.search(r"Save this as `(\S+)`", before):
                (tmp_path / named[1]).write_text(code)
                continue
            for command, shown in re.findall(r"\$ (.*)\n([^$]*)", code):
                # A reader types the hash that the last command printed.
                seen = re.search(r"sha256:(\w{8})", printed)
                printed = run_line(HASH.sub(seen[1] if seen else "", command), tmp_path, served)
                assert command.endswith("&") or pattern_of(shown).fullmatch(printed), printed
        with fednode.connect(tmp_path / "agent.token") as agent:
            with pytest.raises(fednode.errors.Forbidden):
                agent.set_policy("")
            with pytest.raises(fednode.errors.Forbidden):
                agent.approve(next(agent.query("bank.example/payments", kind="refusal")))
    report = fednode.verify(tmp_path / "run.fedproof", trust=tmp_path / "bank/federation.txt")
    assert report.verdict == "verified"
    assert [node.fields["amount"] for node in report.nodes if node.kind == "tool"] == [900, 5000]
    assert [node.actor for node in report.nodes if node.kind == "approval"] == ["treasurer"]


def test_the_api_reference_is_current():
    assert api_reference.PAGE.read_text(encoding="utf-8") == api_reference.page(), "Run `make docs`"


@pytest.mark.parametrize("module", api_reference.MODULES)
def test_every_public_name_is_described(module):
    entries = list(api_reference.entries_of(module))
    assert entries
    assert [entry.name for entry in entries if not entry.summary] == []


def test_a_method_with_no_docstring_would_be_noticed(monkeypatch):
    monkeypatch.setattr(fednode.Run, "added", lambda self: None, raising=False)
    entries = api_reference.entries_of("fednode")
    assert [entry.name for entry in entries if not entry.summary] == ["Run.added"]
