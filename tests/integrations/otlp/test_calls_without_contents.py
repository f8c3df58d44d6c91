"""A tool's span that has no arguments or result gets them from the messages."""

import json

import pytest

import fednode
from fednode.graph.body import field_named
from fednode.graph.node import is_from_messages
from fednode.v1 import node_pb2 as pb
from tests.integrations.otlp.test_import import RUN
from tests.integrations.otlp.test_what_leaves import disclosed

HIDDEN = ("tool_call_args", "tool_response", "llm_request", "llm_response")


@pytest.fixture
def adk(shared):
    """The recording, and what ADK writes when spans may hold no content."""

    def hide(value):
        if value.get("key", "").removeprefix("gcp.vertex.agent.") in HIDDEN:
            return value | {"value": {"stringValue": "{}"}}
        return value

    text = (shared / "samples/traces/adk-content-in-logs.json").read_text()
    decoder, requests, rest = json.JSONDecoder(object_hook=hide), [], text.strip()
    while rest:
        request, end = decoder.raw_decode(rest)
        requests.append(json.dumps(request))
        rest = rest[end:].lstrip()
    return text, "\n".join(requests)


def calls(peer):
    nodes = {node.key: node for node in peer.query(RUN)}
    steps = [one for one in nodes.values() if "call_id" in one.fields]
    return [(step, nodes[f"{step.key}:end"]) for step in steps]


def test_adk_with_content_only_in_its_logs(adk, peer, take, tmp_path):
    take(adk[1])
    found = calls(peer)
    assert [step.name for step, _ in found] == ["get_weather", "get_time"]
    for step, outcome in found:
        assert json.dumps(json.dumps(step.fields["input"])) in adk[0]
        assert json.dumps(json.dumps(outcome.fields["output"])) in adk[0]
        assert is_from_messages(step.header) and is_from_messages(outcome.header)
    again = take(adk[1]).summary
    assert (again.new_nodes, again.already_stored) == (0, again.spans)
    secrets = [field_named(pb.Body(fields=one.encoded_fields), "output").value for _, one in found]
    assert all(secret in disclosed(peer, tmp_path) for secret in secrets)
    assert not any(one in disclosed(peer, tmp_path, withhold=["messages"]) for one in secrets)
    for node in peer.query(RUN):
        if "messages" in node.fields:
            peer.erase(node, ["messages"])
    assert take(adk[1]).summary.new_nodes == 0
    left = [(step.erased, outcome.erased) for step, outcome in calls(peer)]
    assert left == [(["input"], ["output"])] * 2


def test_an_audit_judges_such_a_call_by_the_arguments_in_the_messages(adk, peer, take, tmp_path):
    take(adk[1])
    step = calls(peer)[0][0]
    ((name, value),) = step.fields["input"].items()
    rules = tmp_path / "rules.toml"
    rules.write_text(
        f"""[[rule]]\nname = 'mine'\nwhen = 'node.name == "{step.name}"'\n"""
        f"require = 'fields.{name} != {json.dumps(value)}'\n"
    )
    for withhold, result in ([], "failed"), (["messages"], "not-judged"):
        disclosed(peer, tmp_path, withhold=withhold)
        trust = tmp_path / "bank/federation.txt"
        found = fednode.audit(tmp_path / "out.fedproof", trust=trust, rules=rules)
        assert [(row.node.ref, row.result) for row in found.rows] == [(step.ref, result)]
