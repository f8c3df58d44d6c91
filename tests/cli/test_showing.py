"""`show`, `why` and `export graph`, on a real peer and real bundles."""

import json
import os
import pty
import re
import subprocess
import sys
from types import SimpleNamespace

import pydot
import pytest
from prov import model
from typer.testing import CliRunner

import fednode
from fednode import Proposal
from fednode.cli.main import app
from fednode.daemon.local import LocalFederation
from fednode.graph.node import Node
from fednode.report.exports.formats import FORMATS
from fednode.report.graph_view import GraphView
from fednode.report.terminal_graph import MAX_LANES, draw
from tests.support.peers import BANK, cli

RUN = f"{BANK}/pay"
POLICY = """\
[[rule]]
name = "big-wires"
when = 'node.name == "wire"'
require = 'fields.amount <= state.limit || approved'
reason = "A big wire needs a person."

[[rule]]
name = "memo"
when = 'node.name == "wire"'
require = 'has(fields.memo)'
reason = "A wire should have a memo."
warn = true
"""
HOSTILE = [
    "a\x1b[2J\x9b31m\rb",
    "line\nREFUSED\u2028x",
    'x"]; evil -> y [label="\\',
    'x"] --> evil["<img src=x>`#35; %%{init}%% &lt; \\N',
    "pay\u202egnp.exe\u2066",
]


def run(*arguments, expect=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result.stdout


def short(node):
    return node.ref.rpartition(":")[2][:8]


def line_of(text, node):
    return next(line for line in text.splitlines() if f"  {short(node)}  " in line)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo") / "out"
    cli("demo", "--dir", folder)
    file, trust = folder / "decision.fedproof", folder / "federation.txt"
    return SimpleNamespace(file=file, trust=trust, nodes=fednode.verify(file, trust=trust).nodes)


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    root = tmp_path_factory.mktemp("bank")
    with LocalFederation(root, [BANK]) as peers:
        with fednode.open(peers[BANK]) as peer:

            def step(name, *parents, kind="tool", **more):
                proposal = Proposal(kind, RUN, name, parents, actor="agent", **more)
                return peer.commit_many([proposal])[0]

            policy = peer.set_policy(POLICY)
            record = {"field": "limit", "prior": None, "policy": policy.ref}
            limit = step("limit", kind="mutation", record=record, fields={"value": 1000})
            mail = step("read-mail", labels=["untrusted"], fields={"body": "secret"})
            plan = step("plan", mail, kind="prompt")
            refusal = step("wire", plan, fields={"amount": 5000})
            approval = peer.approve(refusal, actor="treasurer")
            retry = step("wire", plan, approval, fields={"amount": 5000})
            outcome = step("wire", retry, kind="outcome", record={"status": "failed"})
            waits = step("wire", plan, fields={"amount": 7000})
            peer.erase(mail, fields=["body"])
            peer.anchor()
            peer.disclose(RUN, out=root / "run.fedproof", reveal_all=True)
            peer.disclose(waits, out=root / "narrow.fedproof", withhold=["amount"])
        yield SimpleNamespace(**locals(), dir=peers[BANK], trust=peers.manifest)


@pytest.fixture
def peer(bank):
    with fednode.open(bank.dir) as opened:
        yield opened


def test_a_run_folds_outcomes_and_marks_what_matters(bank):
    text = run("show", RUN, "-C", bank.dir)
    assert "unknown" in line_of(text, bank.plan)
    assert "failed" in line_of(text, bank.retry)
    assert short(bank.outcome) not in text
    assert "REFUSED" in line_of(text, bank.refusal)
    assert "APPROVED" in line_of(text, bank.approval)
    for words in ("A big wire needs a person.", "erased: body", "warned by memo", "2 refusals"):
        assert words in text
    assert "\x1b" not in text


def test_a_short_ref_gives_its_ancestry(bank):
    nodes = json.loads(run("show", short(bank.plan), "-C", bank.dir, "--json"))["nodes"]
    assert [node["ref"] for node in nodes] == [bank.mail.ref, bank.plan.ref]


def test_a_bundle_leads_with_its_verdict(demo):
    text = run("show", demo.file, "--trust", demo.trust, "--ascii")
    assert text.startswith("verified") and text.isascii()
    assert "withheld: account" in text and "vendor.example, run" in text


@pytest.mark.parametrize("command", ["show", "why", "export"])
def test_a_changed_bundle_shows_nothing(demo, tmp_path, command):
    bad, out = tmp_path / "bad", tmp_path / "out"
    bad.write_bytes(demo.file.read_bytes()[:-40])
    arguments = {
        "show": [bad],
        "why": [short(demo.nodes[0]), "--bundle", bad],
        "export": ["graph", bad, "--format", "dot", "--out", out],
    }[command]
    text = run(command, *arguments, "--trust", demo.trust, expect=1)
    assert "treasury-agent" not in text and not out.exists()
    assert command == "export" or text.startswith("invalid")


@pytest.mark.parametrize("command", ["show", "why", "export"])
def test_allow_and_strict_decide_the_verdict(bank, command):
    file = bank.root / "run.fedproof"
    arguments = {
        "show": [file],
        "why": [short(bank.retry), "--bundle", file],
        "export": ["graph", file, "--format", "dot"],
    }[command]
    codes = {one.code for one in fednode.verify(file, trust=bank.trust).not_checked}
    strict = [command, *arguments, "--trust", bank.trust, "--strict"]
    assert short(bank.retry) in run(*strict, expect=3)
    assert short(bank.retry) in run(*strict, "--allow", ",".join(codes))


def test_bad_targets_get_a_remedy(bank, demo):
    for arguments, match in [
        (["show", demo.file], "verified before"),
        (["show", f"{BANK}/nothing"], "no run"),
        (["show", ""], "empty"),
        (["show", RUN, "--strict"], "apply only to a bundle"),
        (["why", "abcd", "--allow", "engine"], "apply only to a bundle"),
        (["why", "abcd", "--bundle", demo.file], "go together"),
        (["export", "graph", RUN, "--format", "png"], "not a format"),
    ]:
        with pytest.raises(fednode.FednodeError, match=match):
            run(*arguments, "-C", bank.dir)


def test_an_ascii_terminal_gets_colour_and_ascii(bank):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "PYTHONIOENCODING": "ascii", "TERM": "xterm", "NO_COLOR": ""}
    command = [sys.executable, "-m", "fednode", "show", short(bank.refusal), "-C", bank.dir]
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        subprocess.run(command, stdout=terminal, env=environment, check=True, timeout=60)
        text = screen.read(4096).decode("ascii")
    assert "\x1b[1;31mREFUSED" in text and "\n*" in text


def test_why_explains_a_refusal(bank):
    text = run("why", short(bank.refusal), "-C", bank.dir)
    for words in (
        "was refused",
        "the rule big-wires failed",
        f"{short(bank.policy)} of {BANK}",
        f"set by tool read-mail ({short(bank.mail)})",
        "state limit = 1000",
        "given by treasurer",
        f"its retry {short(bank.retry)} was admitted, and ended failed",
    ):
        assert words in text
    assert f"fednode approve {bank.waits.ref}" in run("why", short(bank.waits), "-C", bank.dir)


def test_why_explains_an_outcome_by_its_step(bank):
    facts = json.loads(run("why", short(bank.outcome), "-C", bank.dir, "--json"))
    assert (facts["ref"], facts["decision"]) == (bank.retry.ref, "admitted")
    assert facts["warnings"] == ["memo"]
    assert [one["actor"] for one in facts["approvals"]] == ["treasurer"]
    assert facts["outcome"]["record"]["status"] == "failed"


def test_why_says_only_what_a_bundle_shows(bank):
    def ask(name):
        return run("why", short(bank.waits), "--bundle", bank.root / name, "--trust", bank.trust)

    whole, narrow = ask("run.fedproof"), ask("narrow.fedproof")
    assert "was re-run" in whole and "was waiting" in whole
    assert "was NOT re-run" in narrow and "None is shown" in narrow


def test_why_names_the_delegation(demo):
    work = next(node for node in demo.nodes if node.name == "lookup-payee")
    text = run("why", short(work), "--bundle", demo.file, "--trust", demo.trust)
    assert re.search(r"Under +delegation screen \(\w+\) by treasury-agent", text)


def test_an_observed_node_is_never_called_admitted(bank, monkeypatch):
    to_json = Node.to_json
    monkeypatch.setattr(Node, "to_json", lambda node: to_json(node) | {"observed": True})
    for arguments in (["why"], ["show"], ["export", "graph", "--format", "prov"]):
        text = run(*arguments, short(bank.plan), "-C", bank.dir)
        assert "observed" in text and "admitted" not in text


def test_prov_maps_steps_outcomes_and_delegations(demo, tmp_path):
    out = tmp_path / "prov.json"
    run("export", "graph", demo.file, "--trust", demo.trust, "--format", "prov", "--out", out)
    document = model.ProvDocument.deserialize(str(out))
    kinds = [node.kind for node in demo.nodes]
    activities = [str(one.label) for one in document.get_records(model.ProvActivity)]
    assert activities.count("tool wire") == 2 and "refused tool wire" not in activities
    assert len(list(document.get_records(model.ProvGeneration))) == kinds.count("outcome")
    behalf = {tuple(map(str, one.args[:2])) for one in document.get_records(model.ProvDelegation)}
    assert behalf == {("actor:vendor.example/screener", "actor:bank.example/treasury-agent")}


def test_jsonl_holds_every_node(demo):
    text = run("export", "graph", demo.file, "--trust", demo.trust, "--format", "jsonl")
    assert list(map(json.loads, text.splitlines())) == [node.to_json() for node in demo.nodes]


def test_a_cut_edge_is_plain(bank):
    view = GraphView([bank.plan])
    assert f"cut: follows {BANK}@{short(bank.mail)}" in "\n".join(draw(view))
    assert "-.->" in "\n".join(FORMATS["mermaid"](view))


@pytest.mark.parametrize("text", HOSTILE)
def test_hostile_text_stays_text(bank, monkeypatch, text):
    # Set on the row, since a peer already turns some of these names away.
    to_json = Node.to_json
    hostile = {"name": text, "actor": text, "zone": text, "withheld": [text]}
    hostile["fields"] = {text: text}
    monkeypatch.setattr(Node, "to_json", lambda node: to_json(node) | hostile)
    view = GraphView([bank.mail, bank.plan])
    written = {name: list(write(view)) for name, write in FORMATS.items()}
    why = run("why", short(bank.plan), "-C", bank.dir).split("\n")
    for line in (*draw(view), *why, *written["dot"], *written["mermaid"], *written["jsonl"]):
        assert line.isprintable()
    (graph,) = pydot.graph_from_dot_data("\n".join(written["dot"]))
    assert (len(graph.get_subgraphs()[0].get_nodes()), len(graph.get_edges())) == (2, 1)
    boxes = [line.strip() for line in written["mermaid"] if line.startswith("    ")]
    assert len(boxes) == 2
    assert all(re.fullmatch(r'n\w+\["(#\d+;|<br/>|[\w .,/-])*"\]', box) for box in boxes)
    document = model.ProvDocument.deserialize(content=written["prov"][0])
    for activity in document.get_records(model.ProvActivity):
        assert activity.get_attribute("fednode:name") == {text}


def test_forks_and_joins_are_drawn(peer):
    lineage = f"{BANK}/shape"
    shape = {"a": "", "b": "a", "c": "a", "d": "bc"}
    peer.commit_many(Proposal("tool", lineage, k, list(up), key=k) for k, up in shape.items())
    lines = list(draw(GraphView(peer.query(lineage))))[1:5]
    assert [line[:3] for line in lines] == ["●  ", "├─●", "● │", "●─┘"]


def test_a_wide_join_in_5000_nodes_stays_narrow(peer):
    lineage, fan = f"{BANK}/wide", [f"w{n}" for n in range(200)]
    shape = {"root": [], **dict.fromkeys(fan, ("root",)), "c0": fan}
    shape |= {f"c{n}": [f"c{n - 1}"] for n in range(1, 4799)}
    peer.commit_many(Proposal("tool", lineage, k, list(up), key=k) for k, up in shape.items())
    lines = list(draw(GraphView(peer.query(lineage))))
    assert lines[-1].startswith("5,000 nodes")
    # Short ids grow by a digit when two of these random ones start alike.
    assert max(len(re.sub("[0-9a-f]{8,}", "x" * 8, line)) for line in lines) <= 130
    assert any(f"and {200 - MAX_LANES - 6} more (no line)" in line for line in lines)
