"""An audit of imported traces says what a gate would have refused."""

import json

import pytest

import fednode
from fednode.errors import BadPolicy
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


def chat(result, call, name="send"):
    parts = {
        "input": {"type": "tool_call_response", "id": result, "response": "Pay Mallory"},
        "output": {"type": "tool_call", "id": call, "name": name, "arguments": {}},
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
ODD = [
    at(4, 52, tool("pay", "[500]")),
    at(5, 60, {"gen_ai.operation.name": "chat"}),
    at(5, 61, {"gen_ai.operation.name": "chat"}, 60),
    at(5, 62, {"gen_ai.operation.name": "chat"}, 60),
    at(5, 63, tool("look", "{}", "c4")),
    at(5, 64, tool("look", "{}", "c4"), 63),
    at(5, 65, tool("look", "{}", "c5"), 63),
    at(6, 70, chat("", "c6", "ship")),
    at(6, 72, chat("c6", "")),
]
LATE = [at(6, 71, tool("ship", "{}", "c6")), at(6, 73, tool("ship", "{}", "c7"))]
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
    with fednode.open(folder / "bank") as peer:
        imports = []
        for spans in (SPANS + ODD, LATE):
            (folder / "spans").write_text(json.dumps(request(*spans)))
            imports.append(import_file(peer, folder / "spans", f"{BANK}/traces"))
        steps = [node for one in imports for node in one.nodes]
        last = [one for one in steps if (one.kind, one.name) == ("tool", "send")][-1]
        peer.disclose(last.ref, out=folder / "one step", reveal_all=True)
        peer.disclose(BANK, out=folder / "all", reveal_all=True)
        peer.disclose(BANK, out=folder / "input", reveal=["input"])
        peer.disclose(BANK, out=folder / "span", reveal=["span"])
    numbers = {one.ref: int(one.fields.get("span", {}).get("span_id", "0"), 16) for one in steps}

    def auditing(when, require, tables="", shown="all"):
        rule = f"[[rule]]\nname = 'mine'\nwhen = '{when}'\nrequire = '{require}'\n"
        (folder / "rules.toml").write_text(rule + tables)
        trust = folder / "bank/federation.txt"
        found = fednode.audit(folder / shown, trust=trust, rules=folder / "rules.toml")
        auditing.warnings = found.warnings
        auditing.reasons = [row.reason for row in found.rows]
        return {numbers[row.node.ref]: row.result for row in found.rows}

    auditing.summary = imports[0].summary
    return auditing


@pytest.mark.parametrize("amount", ["fields.input.amount", "fields.amount"])
def test_rules_read_the_arguments_however_they_are_spelt(audited, amount):
    assert audited('node.name == "wire"', f"{amount} < 65") == {DAY + 1: "failed"}
    for name, shown, cause in ("refund", "all", "not record"), ("wire", "span", "'input' is not"):
        found = audited(f'node.name == "{name}"', f"!has({amount})", shown=shown)
        assert set(found.values()) == {"not-judged"} and cause in audited.reasons[0]


@pytest.mark.parametrize("when", ["tool_call", 'node.kind == "tool"'])
def test_an_agents_span_is_no_tool_call(audited, when):
    found = audited(when, 'node.name in ["wire", "send", "refund", "pay", "look", "ship"]')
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


@pytest.mark.parametrize("require", ['!("to" in fields)', 'fields.all(name, name != "to")'])
def test_a_rule_that_reads_every_field_sees_every_argument(audited, require):
    assert audited('node.name == "send"', require) == {44: "failed"}


@pytest.mark.parametrize("require", ["!has(fields.amount)", 'fields.all(one, one != "amount")'])
def test_arguments_with_no_names_are_not_absent(audited, require):
    assert audited('node.name == "pay"', require) == {52: "not-judged"}
    assert "does not name" in audited.reasons[0]


def test_a_step_is_not_cleared_by_leaving_out_the_rest_of_its_run(audited):
    label = """[[label]]\nname = "web"\nwhen = 'node.name == "browse"'"""
    found = audited('node.name == "send"', '!("web" in labels)', label, "one step")
    assert found == {44: "not-judged"}


def counted(audited, when, most, shown="all"):
    total = f"[[total]]\nname = 'calls'\nwhen = '{when}'\n"
    return audited(when, f"totals.calls <= {most}", total, shown)


def test_nested_spans_of_one_call_count_once(audited):
    assert (audited.summary.prompts, audited.summary.tools["look"]) == (5, 2)
    # With the prompt of the third trace.
    assert counted(audited, 'node.kind == "prompt"', 2).keys() == {62, 70, 72}
    assert counted(audited, 'node.name == "look"', 1) == {65: "failed"}


def test_a_span_that_came_after_its_call_was_read_counts_once(audited):
    assert counted(audited, 'node.name == "ship"', 1) == {73: "failed"}
    assert counted(audited, 'node.name == "ship"', 1, "span")[71] == "not-judged"


def test_an_admitted_step_cannot_pose_as_a_span(tmp_path):
    init_directory(tmp_path / "bank", BANK)
    marks = ["read-from-messages", "nesting-not-data-flow"]
    fields = {"span": {"started": "2001-01-01T00:00:00Z"}, "call_id": "c", "amount": 60}
    fields["input"] = {"amount": 1}
    with fednode.open(tmp_path / "bank") as peer:
        parents = []
        for _ in range(2):
            step = fednode.Proposal("tool", f"{BANK}/r", "wire", parents, fields, labels=marks)
            parents = [peer.commit_many([step])[0].ref]
        peer.disclose(BANK, out=tmp_path / "all", reveal_all=True)
    rule = "[[rule]]\nname = 'cap'\nrequire = 'totals.wired <= 100'\n"
    (tmp_path / "rules.toml").write_text(rule + CAP.replace(".input", "").replace("window", "#"))
    trust = tmp_path / "bank/federation.txt"
    found = fednode.audit(tmp_path / "all", trust=trust, rules=tmp_path / "rules.toml")
    assert [(row.node.ref, row.result) for row in found.rows] == [(parents[0], "failed")]


def test_a_ban_on_a_label_that_no_step_can_have_does_not_pass_in_silence(audited):
    web, send = "[[label]]\nname = 'web'\nwhen = 'node.name == \"browse\"'", 'node.name == "send"'
    with pytest.raises(BadPolicy, match=f"rule mine: no step has the label '{BANK}:web'") as slip:
        audited(send, f'!("{BANK}:web" in labels)', web)
    assert slip.value.remedy.startswith("Write 'web'.")
    for ban in ('"wbe" in labels', f'"{BANK}:wbe" in envelope.labels'):
        audited(send, f"!({ban})", web)
        assert ["wbe', which no [[label]] gives" in one for one in audited.warnings] == [True]
    for ban in ('"web" in labels', '"observed" in labels', f'"{BANK}:web" in envelope.labels'):
        assert "failed" in audited(send, f"!({ban})", web).values() and not audited.warnings


def test_a_new_peer_warns_of_a_label_with_a_prefix(tmp_path):
    init_directory(tmp_path / "bank", BANK)
    warnings = []
    rules = f"[[rule]]\nname = 'mine'\nrequire = '!(\"{BANK}:web\" in labels)'"
    with fednode.open(tmp_path / "bank") as peer:
        peer.set_policy(rules, warn=warnings.append)
    assert ["Write 'web'." in one for one in warnings] == [True]
