"""Nothing that draws or exports a trace presents its nesting as data flow."""

import json

import pytest
from playwright.sync_api import expect

import fednode
from fednode import Proposal
from fednode.graph.node import NESTED
from fednode.integrations.importing import import_file
from fednode.peer.directory import init_directory
from fednode.report.exports import formats
from fednode.report.exports.prov_json import prov_document
from fednode.report.graph_view import GraphView
from fednode.report.terminal_graph import draw
from fednode.report.why.explanation import explain_from_peer
from fednode.report.why.prose import in_words
from tests.integrations.otlp.test_import import RUN, TRACE, request, span
from tests.report.page.test_page import browser, visit  # noqa: F401
from tests.support.peers import BANK, cli


@pytest.fixture
def peer(tmp_path):
    talk = {"input.value": "asked", "output.value": "answered"}
    (tmp_path / "spans.json").write_text(json.dumps(request(span(1, 9), span(2, 1, talk))))
    init_directory(tmp_path / "bank", BANK)
    with fednode.open(tmp_path / "bank") as opened:
        import_file(opened, tmp_path / "spans.json", RUN)
        yield opened


def test_text_and_exports(peer):
    view = GraphView(peer.query(RUN))
    outer, inner = (item.ref for item in view.items)
    drawn = "\n".join(draw(view))
    assert f"ran inside {view.short(outer)} (nesting, not data flow)" in drawn
    assert drawn.count("parent span is missing") == 1
    assert "nesting, not data flow" in "".join(in_words(explain_from_peer(peer, inner)))
    assert "parent span is missing" in "".join(in_words(explain_from_peer(peer, outer)))
    mermaid, dot = "".join(formats.mermaid(view)), "".join(formats.dot(view))
    assert "-. encloses .-" in mermaid and "-->" not in mermaid
    assert dot.count("->") == dot.count("dir=none, label=encloses") == 1
    rows = map(json.loads, formats.jsonl(view))
    assert [row.get("nested_in") for row in rows] == [None, None, outer, None]
    document = prov_document(view)
    assert not {"wasInformedBy", "wasInfluencedBy", "used"} & set(document)
    first, second = document["activity"]
    assert document["activity"][second]["fednode:nestedIn"]["$"] == first
    steps = json.loads(formats.cage(view, "cage", f"{RUN}/{TRACE}")[0])["steps"]
    assert [step["parentStepIds"] for step in steps] == [[], []]
    assert steps[1]["metadata"]["nestedIn"] == outer


def test_the_label_explains_away_no_edge_of_an_admitted_step(peer):
    run = f"{BANK}/real"
    first = peer.commit(Proposal("tool", run, "read"))
    peer.commit(Proposal("tool", run, "send", [first], labels=[NESTED]))
    assert "wasInformedBy" in prov_document(GraphView(peer.query(run)))


def test_the_page(peer, tmp_path, visit):  # noqa: F811
    peer.close()
    bundle, bank = tmp_path / "all.fedproof", tmp_path / "bank"
    cli("disclose", RUN, "--reveal-all", "--out", bundle, "-C", bank)
    cli("report", bundle, "--trust", bank / "federation.txt", "--out", tmp_path / "page.html")
    page = visit()
    outer, inner = page.locator(".card").all()
    expect(outer).to_contain_text("parent span missing")
    expect(inner).to_contain_text("input: asked → output: answered")
    inner.click()
    expect(page.locator("#detail")).to_contain_text("Ran inside s1")
    expect(page.locator("#detail")).not_to_contain_text("rests on")
    expect(page.locator("#nesting")).to_be_visible()
    expect(page.locator(".edge path.nesting")).to_have_count(1)
    expect(page.locator(".edge path:not(.nesting)")).to_have_count(0)
