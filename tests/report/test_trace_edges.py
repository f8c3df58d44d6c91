"""Real traces get the same data flow however they come, and every reader shows it as such."""

import csv
import json
from dataclasses import replace

import pytest
from playwright.sync_api import expect

import fednode
from fednode.daemon.services.otlp.holding import Holding
from fednode.graph.node import data_parents
from fednode.integrations.importing import import_file
from fednode.integrations.otlp import files
from fednode.peer.config import OtlpConfig
from fednode.report.exports import formats
from fednode.report.exports.prov_json import prov_document
from fednode.report.graph_view import GraphView
from fednode.report.terminal_graph import draw
from fednode.report.why.explanation import explain_from_peer
from fednode.report.why.prose import in_words
from tests.daemon.services.otlp.test_holding import RUNS, site  # noqa: F401
from tests.js.comparison import Case, agreed
from tests.js.conftest import node  # noqa: F401
from tests.released.versions import RELEASES, installed
from tests.report.page.test_page import browser, visit  # noqa: F401
from tests.support.peers import BANK, cli

# ruff: noqa: F811

# For each tool, the first digits of the span whose answer asked for it.
ASKED_BY = {
    "adk-content-in-logs": {"get_weather": "02c8", "get_time": "3d14"},
    "adk-tools-on-spans": {"get_weather": "4ca0", "get_time": "2d5b"},
    "openai-content-in-logs": {"get_weather": "23a6"},
    "strands-span-events": {"get_weather": "23a6"},
    "tempo": {"helm_list_releases": "0e5d"},
}


@pytest.fixture
def sample(shared):
    return lambda name: shared / "samples/traces" / f"{name}.json"


def edges(peer, lineage):
    key_of = {node.ref: node.key for node in peer.query(lineage)}
    return {
        node.key: ([key_of[ref] for ref in node.parents], list(node.header.core.labels))
        for node in peer.query(lineage)
    }


def receive(site, spans, lineage, **bounds):
    holding = Holding(site.coordinator, OtlpConfig(**bounds))
    if records := [record for span in spans for record in span.records]:
        assert holding.take_records(records, lineage, "shipper") == []
    assert holding.take([replace(span, records=()) for span in spans], lineage, "shipper") == []


def why(peer, name):
    step = next(peer.query(RUNS, kind="tool", name=name))
    return step, "\n".join(in_words(explain_from_peer(peer, step.ref)))


@pytest.mark.parametrize("name", ASKED_BY)
def test_a_tool_rests_on_the_answer_that_asked_for_it(site, sample, name):
    import_file(site.peer, sample(name), RUNS)
    for tool, span in ASKED_BY[name].items():
        step, words = why(site.peer, tool)
        (answer,) = map(site.peer.get, data_parents(step))
        assert answer.key.startswith(f"otel:{span}") and answer.key.endswith(":end")
        assert f"Rests on  the answer ({answer.ref.rpartition(':')[2][:8]})" in words
        assert ("read from messages" in words) == name.startswith("openai")
    imported, spans = edges(site.peer, RUNS), files.read(sample(name)).spans
    assert import_file(site.peer, sample(name), RUNS).replayed
    for _ in range(2):
        for span in sorted(spans, key=lambda span: span.end):
            receive(site, [span], f"{BANK}/singly")
        receive(site, spans, f"{BANK}/together")
    # Tempo's lacks a root.
    Holding(site.coordinator, OtlpConfig(hold_seconds=1e-6)).release_overdue()
    assert edges(site.peer, f"{BANK}/singly") == edges(site.peer, f"{BANK}/together") == imported


@pytest.mark.parametrize("name", ["openai-content-in-logs", "strands-span-events"])
def test_spans_that_follow_their_root_one_by_one(site, sample, name):
    import_file(site.peer, sample(name), RUNS)
    for span in sorted(files.read(sample(name)).spans, key=lambda span: span.start):
        receive(site, [span], f"{BANK}/later")
    assert edges(site.peer, f"{BANK}/later") == edges(site.peer, RUNS)


@pytest.mark.parametrize(
    ("site", "name"),
    [("postgresql", "openai-content-in-logs"), ("sqlite", "strands-span-events")],
    indirect=["site"],
)
def test_importing_spans_that_the_receiver_holds(site, sample, name):
    spans = files.read(sample(name)).spans
    receive(site, [span for span in spans if span.parent], RUNS)
    imported = import_file(site.peer, sample(name), RUNS, actor="shipper").nodes
    Holding(site.coordinator, OtlpConfig(hold_seconds=1e-6)).release_overdue()
    assert [node.ref for node in site.peer.query(RUNS)] == [node.ref for node in imported]
    receive(site, spans, f"{BANK}/received")
    assert edges(site.peer, f"{BANK}/received") == edges(site.peer, RUNS)
    with site.coordinator.partition.store.reading() as tables:
        assert tables.held_spans.oldest() is None


def test_a_held_span_that_differs_from_the_imported_one_is_kept(site, sample):
    span = next(one for one in files.read(sample("strands-span-events")).spans if one.parent)
    receive(site, [replace(span, attributes=span.attributes | {"more": "news"})], RUNS)
    import_file(site.peer, sample("strands-span-events"), RUNS, actor="shipper")
    Holding(site.coordinator, OtlpConfig(hold_seconds=1e-6)).release_overdue()
    assert "news" in str([node.fields for node in site.peer.query(f"{RUNS}/{span.trace}/late")])


def test_a_trace_with_no_answers_shows_no_data_flow(site, sample):
    import_file(site.peer, sample("claude-code"), RUNS)
    assert "the trace shows no data flow" in why(site.peer, "Bash")[1]


def test_text_and_exports_of_a_step_that_has_both(site, sample):
    import_file(site.peer, sample("strands-span-events"), RUNS)
    view, step = GraphView(site.peer.query(RUNS)), why(site.peer, "get_weather")[0]
    outer, answer = step.parents
    prompt = view.nodes[answer].parents[0]
    inside, after, own = map(view.short, (outer, prompt, step.ref))
    drawn = "\n".join(draw(view))
    assert f"ran inside {inside}" in drawn and f"rests on {after}" in drawn
    assert {f"  n{inside} -. encloses .- n{own}", f"  n{after} --> n{own}"} <= {
        *formats.mermaid(view)
    }
    assert f"  n{after} -> n{own};" in formats.dot(view)
    assert view.rows[step.ref]["nested_in"] == outer
    assert len(prov_document(view)["used"]) == 2 and "wasInformedBy" not in prov_document(view)
    row = next(row for row in csv.DictReader(formats.csv(view)) if row["ref"] == step.ref)
    assert (row["trace:nested_in"], row["trace:rests_on"]) == (outer, prompt)
    steps = json.loads(formats.cage(view, "cage", step.lineage)[0])["steps"]
    by_ref = {one["metadata"]["ref"]: one for one in steps}
    assert by_ref[step.ref]["parentStepIds"] == [by_ref[prompt]["stepId"]]


def test_the_bundle_and_its_page(site, sample, tmp_path, visit, node):
    import_file(site.peer, sample("openai-content-in-logs"), RUNS)
    site.peer.close()
    bundle, bank = tmp_path / "all.fedproof", tmp_path / "bank"
    trust = ("--trust", bank / "federation.txt")
    cli("disclose", RUNS, "--reveal-all", "--out", bundle, "-C", bank)
    cli("verify", bundle, *trust)
    case = Case("flow", bundle.read_bytes(), trust[1].read_bytes())
    assert agreed(node, tmp_path, [case])["flow"]["verdict"] == "verified"
    installed(RELEASES[0]).cli("verify", bundle, *trust)
    cli("report", bundle, *trust, "--out", tmp_path / "page.html")
    page = visit()
    root, _, tool, last = page.locator(".card").all()
    expect(tool).to_contain_text("read from messages")
    last.click()
    expect(page.locator("#detail")).to_contain_text("Ran inside agent_run")
    sources = page.locator("#detail dt:has-text('rests on') + dd")
    expect(sources).to_contain_text("get_weather")
    expect(sources).not_to_contain_text("agent_run")
    root.click()
    expect(page.locator("#detail")).not_to_contain_text("leads to")
    expect(page.locator(".edge path:not(.nesting)")).to_have_count(2)


def test_a_call_is_withheld_with_its_messages(site, sample, tmp_path):
    import_file(site.peer, sample("openai-content-in-logs"), RUNS)
    site.peer.close()
    bundle, bank = tmp_path / "some.fedproof", tmp_path / "bank"
    cli("disclose", RUNS, "--reveal-all", "--withhold", "messages", "--out", bundle, "-C", bank)
    nodes = fednode.verify(bundle, trust=bank / "federation.txt").nodes
    assert [node.fields for node in nodes if node.name == "get_weather"] == [{}, {}]


@pytest.mark.parametrize("side", [0, 1], ids=["answer", "next prompt"])
def test_a_call_is_erased_with_its_messages(site, sample, side):
    path = sample("openai-content-in-logs")
    import_file(site.peer, path, RUNS)
    first, second = site.peer.query(RUNS, kind="prompt")
    site.peer.erase((first.outcome["ref"], second.ref)[side], fields=["messages"])
    assert import_file(site.peer, path, RUNS).replayed
    assert [node.fields for node in site.peer.query(RUNS, name="get_weather")] == [{}, {}]


def test_labels_travel_along_data_flow_in_an_audit(site, sample, tmp_path):
    import_file(site.peer, sample("adk-tools-on-spans"), RUNS)
    site.peer.close()
    bundle, bank, rules = tmp_path / "all.fedproof", tmp_path / "bank", tmp_path / "rules.toml"
    rules.write_text(
        """[[label]]\nname = "weather"\nwhen = 'node.name == "get_weather"'\n"""
        """[[rule]]\nname = "apart"\nwhen = 'node.name == "get_time"'\n"""
        """require = '!("weather" in labels)'\n"""
    )
    cli("disclose", RUNS, "--reveal-all", "--out", bundle, "-C", bank)
    done = cli("audit", bundle, "--rules", rules, "--trust", bank / "federation.txt", expect=1)
    assert "apart [failed]" in done.out
