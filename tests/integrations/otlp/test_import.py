import base64
import json

from fednode.integrations.importing import import_file
from tests.support.peers import BANK, cli
from tests.support.sites import rejected

TRACE, RUN = "ab" * 16, f"{BANK}/traces"


def span(number, parent=0, attributes=(), **more):
    pairs = [{"key": k, "value": {"stringValue": v}} for k, v in dict(attributes).items()]
    ids = {"traceId": TRACE, "spanId": f"{number:016x}", "parentSpanId": f"{parent:016x}"}
    return ids | {"name": f"s{number}", "attributes": pairs} | more


def request(*spans):
    return {"resourceSpans": [{"scopeSpans": [{"spans": list(spans)}]}]}


def steps(peer):
    return {node.name: node for node in peer.query(RUN) if node.kind != "outcome"}


def is_orphan(node):
    return not node.parents and "parent-span-missing" in node.header.core.labels


def test_both_samples_import_disclose_and_verify(peer, shared, tmp_path):
    for name, count in [("openinference-langchain-rag", 36), ("reference-hex", 2)]:
        path = shared / "samples" / f"otlp-{name}.json"
        first, again = import_file(peer, path, RUN), import_file(peer, path, RUN)
        assert (len(first.nodes), first.replayed) == (count, False)
        assert (again.nodes, again.replayed) == (first.nodes, True)
        assert all(node.observed for node in first.nodes)
    found = steps(peer)
    model = found["ChatOpenAI"]
    assert (model.kind, model.fields["model"]) == ("prompt", "gpt-3.5-turbo")
    assert model.fields["messages"][0]["role"] == "user"
    assert model.parents == [found["stuff_documents_chain"].ref]
    assert "nesting-not-data-flow" in model.header.core.labels
    assert [name for name, node in found.items() if is_orphan(node)] == ["I'm a server span"]
    peer.close()
    bundle, bank = tmp_path / "all.fedproof", tmp_path / "bank"
    assert "38 nodes" in cli("disclose", RUN, "--reveal-all", "--out", bundle, "-C", bank).out
    assert "observed" in cli("verify", bundle, "--trust", bank / "federation.txt").out


def test_every_spelling_is_the_same_import(take):
    child, root = span(11, 12), span(12)

    def spelled(how):
        ids = ("traceId", "spanId", "parentSpanId")
        return request(*(one | {key: how(one[key]) for key in ids} for one in (child, root)))

    first = take(request(child, root))
    for same in (
        spelled(str.upper),
        spelled(lambda id: base64.b64encode(bytes.fromhex(id)).decode()),
        [request(root), request(child), request(root)],
        request(child | {"events": None}, root | {"attributes": None, "parentSpanId": None}),
        f"\ufeff{json.dumps(request(child))}\r\n\r\n{{}}\r\n{json.dumps(request(root))}\r\n",
    ):
        assert take(same) == first._replace(replayed=True)


def test_gen_ai_spans_become_prompts_and_tools(peer, take):
    chat = {"gen_ai.operation.name": "chat", "gen_ai.input.messages": '[{"role": "user"}]'}
    tool = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "wire",
        "gen_ai.tool.call.arguments": '{"amount": 1.10}',
        "gen_ai.tool.call.result": "no",
    }
    take(request(span(1, 0, chat), span(2, 1, tool, status={"code": 2, "message": "declined"})))
    prompt, wire = steps(peer).values()
    assert (prompt.kind, prompt.fields["messages"]) == ("prompt", [{"role": "user", "parts": []}])
    assert (wire.kind, wire.name, wire.fields["input"]) == ("tool", "wire", {"amount": 1.1})
    result = peer.get(wire.outcome["ref"]).fields
    assert (wire.outcome["status"], result["output"], result["error"]) == (
        "failed",
        "no",
        "declined",
    )


def test_no_name_and_no_ring_loses_a_span(peer, take):
    names = ["", "x" * 5000, "a\0b", "\ud800"]
    odd = {"": "1", "fednode:x": "2", "k" * 900: "3", "\0": "4"}
    take(request(*(span(n, n % 4 + 1, odd, name=name) for n, name in enumerate(names, 1))))
    found = steps(peer).values()
    assert sorted(node.fields["span"]["name"] for node in found) == sorted(names)
    assert all(peer.get(node.outcome["ref"]).fields["other_attributes"] == odd for node in found)
    assert sum(map(is_orphan, found)) == 1


def test_a_later_import_keeps_what_is_stored_and_restores_nothing_erased(peer, take):
    child = span(2, 1, {"input.value": "a secret"})
    take(request(child))
    peer.erase(RUN, ["input"])
    assert not take(request(child, span(1), span(3, 2))).replayed
    found = steps(peer)
    assert is_orphan(found["s2"]) and found["s2"].erased == ["input"]
    assert found["s3"].parents == [found["s2"].ref]


def test_a_bad_file_stores_nothing(peer, take):
    take(request(span(1)))
    for document, code, cause in [
        (request(span(2), span(1, name="other")), "key-conflict", "other contents"),
        (request(span(2), span(3, spanId="12")), "bad-file", "span 2: spanId '12'"),
        (request(span(2), span(2, name="other")), "bad-file", "two spans"),
        (request(span(0)), "bad-file", "all zeros"),
        (request(span(2, endTimeUnixNano="-1")), "bad-file", "a time"),
        ([request(span(2)), {"resourceLogs": 1}], "bad-file", "request"),
        (request(span(2, status={"code": "FAILED"})), "bad-file", "status code 'FAILED'"),
        (request(), "bad-file", "no span"),
        (json.dumps(request(span(2))) + '\n{"resourceSp', "bad-file", "line 2"),
    ]:
        with rejected(peer, code, cause):
            take(document)
