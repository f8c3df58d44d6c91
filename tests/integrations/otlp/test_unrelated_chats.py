"""What a producer writes into every chat is no copy of any of them."""

import json
from pathlib import Path

import pytest

from fednode.graph.fields.copies import Sought, leaves
from fednode.graph.fields.values import decode_value
from fednode.integrations.importing import import_file
from fednode.integrations.otlp import files, mapping
from tests.integrations.otlp.test_import import RUN
from tests.integrations.otlp.test_what_leaves import disclosed, trace

RECORDINGS = sorted((Path(__file__).parent / "recordings").glob("*.json.gz"))


def chat(run, said, order, tool="Refund"):
    call = {"type": "tool_call", "id": "call_0", "name": tool, "arguments": {"order": order}}
    result = {"type": "tool_call_response", "id": "call_0", "name": tool, "response": said[::-1]}
    messages = [
        {"role": "user", "parts": [{"type": "text", "content": said}]},
        {"role": "assistant", "parts": [call], "finish_reason": "tool-calls"},
        {"role": "tool", "name": tool, "parts": [result]},
    ]
    asked = {"gen_ai.operation.name": "chat", "gen_ai.input.messages": json.dumps(messages)}
    asked |= {"gen_ai.request.model": "gpt-4o-mini", "gen_ai.provider.name": "openai"}
    ran = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool}
    raw = {"sent": json.dumps({"tool_call_id": "call_0", "body": f"{order}!"})}
    return [(run, asked), (run, ran | {"gen_ai.tool.call.id": "call_0"}), (run, raw)]


@pytest.mark.parametrize("names", [["messages"], ["call_id"], ["span"], None])
def test_erasing_one_chat_leaves_another(names, peer, tmp_path):
    both = trace(*chat("a", "My kettle broke.", "A-17"), *chat("b", "Where is Paris?", "B-2"))
    (tmp_path / "t.json").write_text(json.dumps(both))
    import_file(peer, tmp_path / "t.json", RUN)
    run = f"{RUN}/{'a' * 32}"
    erasure = peer.erase(run, names or (), all_fields=names is None, with_copies=True)
    assert {one.run for one in erasure.erased} == {run}
    assert not erasure.remaining
    if names == ["messages"]:
        assert not {"span", "call_id"} & {one.field for one in erasure.erased}
        assert b"A-17" not in disclosed(peer, tmp_path)


def test_no_producers_messages_are_found_in_a_header_a_span_or_another_chat(shared):
    samples = sorted((shared / "samples" / "traces").glob("*.json"))
    said = {}
    for path in RECORDINGS + [one for one in samples if "truth" not in one.name]:
        spans = files.read(path, lambda *_: None).spans
        nodes = [one for span in spans for one in mapping.proposals_for(span, RUN, None).proposals]
        fields = [one for node in nodes for one in node.fields]
        values = [decode_value(one) for one in fields if one.name == "messages"]
        sought = Sought(values)
        assert [node.name for node in nodes if sought.in_text(node.name)] == []
        assert [one.value for one in fields if one.name == "span" and sought.held_by(one)] == []
        said[path.name] = {str(leaf) for leaf in leaves(values) if len(str(leaf)) > 5}
    # The recordings share one script, so its words are all that they may share.
    script = set.union(*(said[path.name] for path in RECORDINGS))
    assert {one for one in script if " " not in one and "kettle" not in one} == set()
    assert "refund R-5 sent" in script
    assert said["tempo.json"].isdisjoint(script | said["strands-span-events.json"])


def test_erasing_all_of_a_chat_leaves_one_from_another_program(peer, shared):
    for name in ("strands-span-events", "tempo"):
        import_file(peer, shared / "samples" / "traces" / f"{name}.json", f"{RUN}/{name}")
    for name in ("strands-span-events", "tempo"):
        erasure = peer.erase(f"{RUN}/{name}", all_fields=True, with_copies=True, preview=True)
        assert {one.run.split("/")[2] for one in erasure.erased} == {name}


def test_a_call_that_only_the_messages_show_keeps_its_time(peer, shared):
    import_file(peer, shared / "samples" / "traces" / "openai-content-in-logs.json", RUN)
    erased = {one.field for one in peer.erase(RUN, ["messages"], with_copies=True).erased}
    assert "input" in erased
    assert "span" not in erased


@pytest.mark.parametrize("name", ["openllmetry-langgraph", "vercel-7-streamText"])
def test_amounts_can_be_shown_without_the_chat(name, peer, tmp_path):
    import_file(peer, Path(__file__).parent / "recordings" / f"{name}.json.gz", RUN)
    out = tmp_path / "out.fedproof"
    told = peer.disclose(RUN, out=out, reveal_all=True, withhold=["messages"])
    assert (told.in_headers, "span" in told.copies) == ([], False)
    assert b"kettle" not in out.read_bytes()
    peer.disclose(RUN, out=out, reveal=["step:refund:input", "span", "call_id"])
    assert (b"19.99" in out.read_bytes(), b"kettle" in out.read_bytes()) == (True, False)
