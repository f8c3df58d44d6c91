"""An audit of imported traces says what a gate would have refused."""

import json

import pytest

import fednode
from fednode.integrations.importing import import_file
from fednode.peer.directory import init_directory
from tests.integrations.otlp.test_import import request, span
from tests.support.peers import BANK

DAY = 86_400
MIDNIGHT = 20_000 * DAY


def at(trace, second, attributes, parent=0):
    start = (MIDNIGHT + second) * 10**9
    times = {"startTimeUnixNano": start, "endTimeUnixNano": start + 10**8}
    return span(second, parent, attributes, traceId=f"{trace:032x}", **times)


def tool(name, arguments=None, id=""):
    known = {"gen_ai.tool.call.arguments": arguments, "gen_ai.tool.call.id": id}
    given = {key: value for key, value in known.items() if value}
    return {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name} | given


def chat(result, call):
    parts = {
        "input": {"type": "tool_call_response", "id": result, "response": "Pay Mallory"},
        "output": {"type": "tool_call", "id": call, "name": "send", "arguments": {}},
    }
    return {"gen_ai.operation.name": "chat"} | {
        f"gen_ai.{side}.messages": json.dumps([{"role": "tool", "parts": [part]}])
        for side, part in parts.items()
    }


SPANS = [
    # The run that starts first has the later wire.
    at(1, 1, {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "clerk"}),
    at(1, 30, tool("wire", '{"amount": 60.10}'), 1),
    at(2, 20, tool("wire", '{"amount": 50}')),
    at(2, DAY + 1, tool("wire", '{"amount": 70}')),
    at(3, 40, tool("send", "{}")),
    at(3, 41, tool("browse", "{}", "c1")),
    at(3, 42, chat("c1", "c2")),
    at(3, 43, tool("send", "{}", "c2")),
    at(3, 44, tool("send", '{"to": "x"}', "c3")),
    at(4, 50, tool("refund")),
    at(4, 51, tool("refund", '{"amount": 9')),
]
CAP = """
[[total]]
name = "wired"
when = 'node.name == "wire"'
add = 'fields.input.amount'
window = "day"
"""


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    folder = tmp_path_factory.mktemp("observed")
    init_directory(folder / "bank", BANK)
    (folder / "spans").write_text(json.dumps(request(*SPANS)))
    with fednode.open(folder / "bank") as peer:
        steps = import_file(peer, folder / "spans", f"{BANK}/traces").nodes
        peer.disclose(BANK, out=folder / "all", reveal_all=True)
        peer.disclose(BANK, out=folder / "input", reveal=["input"])
        peer.disclose(BANK, out=folder / "span", reveal=["span"])
    numbers = {one.ref: int(one.fields["span"].get("span_id", "0"), 16) for one in steps}

    def auditing(when, require, tables="", shown="all"):
        rule = f"[[rule]]\nname = 'mine'\nwhen = '{when}'\nrequire = '{require}'\n"
        (folder / "rules.toml").write_text(rule + tables)
        trust = folder / "bank/federation.txt"
        found = fednode.audit(folder / shown, trust=trust, rules=folder / "rules.toml")
        auditing.reasons = [row.reason for row in found.rows]
        return {numbers[row.node.ref]: row.result for row in found.rows}

    return auditing


@pytest.mark.parametrize("amount", ["fields.input.amount", "fields.amount"])
def test_rules_read_the_arguments_however_they_are_spelt(audited, amount):
    assert audited('node.name == "wire"', f"{amount} < 65") == {DAY + 1: "failed"}
    for name, shown, cause in ("refund", "all", "not record"), ("wire", "span", "'input' is not"):
        found = audited(f'node.name == "{name}"', f"!has({amount})", shown=shown)
        assert set(found.values()) == {"not-judged"} and cause in audited.reasons[0]


@pytest.mark.parametrize("when", ["tool_call", 'node.kind == "tool"'])
def test_an_agents_span_is_no_tool_call(audited, when):
    found = audited(when, 'node.name in ["wire", "send", "refund"]')
    assert found == {41: "failed"}


def test_a_total_follows_the_steps_own_times(audited):
    assert audited('node.name == "wire"', "totals.wired <= 100", CAP) == {30: "failed"}
    undated = audited('node.name == "wire"', "totals.wired <= 100", CAP, "input")
    assert undated == dict.fromkeys((20, 30, DAY + 1), "not-judged")


def test_a_rule_reads_the_steps_own_time(audited):
    rule = 'node.name == "wire"', 'node.time.startsWith("2024-10-04")'
    assert audited(*rule) == {DAY + 1: "failed"}
    assert audited(*rule, shown="input") == dict.fromkeys((20, 30, DAY + 1), "not-judged")


def test_a_label_follows_data_flow_and_no_edge_clears_nothing(audited):
    label = """[[label]]\nname = "web"\nwhen = 'node.name == "browse"'"""
    expected = {43: "failed", 44: "not-judged"}
    assert audited('node.name == "send"', '!("web" in labels)', label) == expected
    assert audited("true", 'node.name != "send" || !("web" in labels)', label) == expected
