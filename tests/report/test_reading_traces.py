"""What people read of an imported trace: its drawing, `why`, the summary and an audit's rows."""

import json

import pytest

import fednode
from fednode.cli.import_report import summary_lines
from fednode.integrations.importing import import_file
from fednode.peer.directory import init_directory
from fednode.report.audit_lines import audited_report_lines, step_facts
from fednode.report.graph_view import GraphView, title_of
from fednode.report.page.data import page_data
from fednode.report.terminal_graph import draw
from fednode.report.why.explanation import explain_from_bundle
from fednode.report.why.prose import in_words
from tests.integrations.otlp.test_import import request
from tests.proof.rerun.test_observed_steps import CAP, at, chat, tool
from tests.support.peers import BANK

SPANS = [
    at(1, 1, {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "clerk"}),
    at(1, 2, tool("wire", '{"amount": 60}'), 1),
    at(1, 3, tool("wire", '{"amount": 50}'), 1),
    at(2, 70, chat("", "c6", "ship")),
    at(2, 72, chat("c6", "")),
]
RECORD = {"traceId": f"{1:032x}", "spanId": f"{1:016x}", "eventName": "note", "timeUnixNano": 1}
LOGS = {"resourceLogs": [{"scopeLogs": [{"logRecords": [RECORD]}]}]}


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    folder, summaries = tmp_path_factory.mktemp("reading"), []
    init_directory(folder / "bank", BANK)
    with fednode.open(folder / "bank") as peer:
        for sent in (request(*SPANS), LOGS):
            (folder / "file").write_text(json.dumps(sent))
            summaries.append(import_file(peer, folder / "file", f"{BANK}/traces").summary)
        peer.disclose(BANK, out=folder / "all", reveal_all=True)
    rule = "[[rule]]\nname = 'cap'\nwhen = 'node.name == \"wire\"'\nrequire = 'totals.wired <= 99'"
    (folder / "rules").write_text(rule + CAP)
    trust = folder / "bank/federation.txt"
    return fednode.audit(folder / "all", trust=trust, rules=folder / "rules"), summaries


def test_only_a_call_is_drawn_as_a_tool(imported):
    report = imported[0].report
    view = GraphView(report.nodes, report)
    drawing = "\n".join(draw(view))
    assert all(f"  {one}" in drawing for one in ("span s1", "tool wire", "log note"))
    rows = page_data(report)["rows"]
    kinds = {row["node"]["name"]: row["node"].get("drawn_as") for row in rows}
    assert [kinds[name] for name in ("s1", "wire", "note")] == ["span", None, "log"]
    # Exports keep the stored kind.
    assert "tool s1" in map(title_of, view.rows.values())


def test_why_leads_with_the_cause_and_the_time(imported):
    report = imported[0].report

    def why(name):
        step = next(node for node in report.nodes if node.name == name)
        return list(in_words(explain_from_bundle(report, step.ref)))

    lines = why("wire")
    assert lines[2].startswith("  Rests on")
    assert "from 2024-10-04T00:00:02.000000000Z until 2024-10-04T00:00:02.1" in lines[3]
    assert "observed span s1" in lines[4] and "  Labels" not in "".join(lines)
    assert "some time after 2024-10-04T00:01:10.1" in "".join(why("ship"))
    assert why("note")[0].startswith("The log note")


def test_the_summary_advises_joining_logs_that_came_late(imported):
    advised = ["Join the files" in "".join(summary_lines(one, None)) for one in imported[1]]
    assert advised == [False, True]


def test_an_audit_gives_the_time_the_value_and_the_sum(imported):
    began, *rest = step_facts(*imported[0].rows)
    assert began.startswith("began at 2024-10-04T00:00:03")
    assert rest == ['input = {"amount": 50}', "total wired stands at 110"]
    said = "".join(audited_report_lines(imported[0].report))
    assert "passed no gate" in said and "fednode audit" not in said and "whole run" not in said
