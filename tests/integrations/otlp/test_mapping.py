import json
from dataclasses import replace
from decimal import Decimal
from types import SimpleNamespace

import pytest

import fednode
from fednode.graph.fields.values import decode_fields
from fednode.integrations.importing import import_file
from fednode.integrations.otlp.mapping import late_child, proposals_for
from fednode.integrations.otlp.spans import LogRecord, Span
from fednode.integrations.otlp.split_calls import with_whole_calls
from fednode.peer.directory import init_directory

RUN = "bank.example/traces"
CHAT = {"gen_ai.operation.name": "chat"}
TOOL = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "wire"}
STRANDS = {"gen_ai.system": "strands-agents"}
CALL = {"type": "tool_call", "id": "c", "name": "wire", "arguments": {"amount": 5}}
RESPONSE = {"type": "tool_call_response", "id": "c", "response": {"sent": True}}
SAMPLES = (
    "adk-content-in-logs",
    "adk-tools-on-spans",
    "jaeger",
    "openai-content-in-logs",
    "strands-span-events",
    "tempo",
)


def span(attributes=(), name="s", events=(), records=(), id="1", parent=""):
    events = [{"name": event, "attributes": own} for event, own in events]
    return Span(
        "ab" * 16, id, parent, name, 1, 2, "unset", "", dict(attributes), events, {}, records
    )


def record(name, body=None, **attributes):
    return LogRecord("ab" * 16, "1", name, 1, body, attributes, {})


def opened(pair):
    step, outcome = pair.proposals
    return SimpleNamespace(
        name=step.name,
        kind=step.kind,
        is_call=step.kind == "tool" and not step.framework,
        sent=decode_fields(step.fields, Decimal),
        got=decode_fields(outcome.fields, Decimal),
        failed=json.loads(outcome.record)["status"] == "failed",
    )


def mapped(*args, **more):
    return opened(proposals_for(span(*args, **more), RUN, None))


def said(role, text):
    return {"role": role, "parts": [{"type": "text", "content": text}]}


def texts(fields, role):
    messages = [one for one in fields.get("messages", []) if one["role"] == role]
    return [part["content"] for one in messages for part in one["parts"] if part["type"] == "text"]


@pytest.fixture
def imported(shared, tmp_path):
    def importing(name):
        init_directory(tmp_path / "bank", "bank.example")
        with fednode.open(tmp_path / "bank") as peer:
            import_file(peer, shared / "samples" / "traces" / f"{name}.json", RUN)
            nodes = {node.ref: node for node in peer.query(RUN)}
            steps = [
                SimpleNamespace(
                    name=node.name,
                    kind=node.kind,
                    is_call=node.kind == "tool"
                    and all(field.name != "fednode:framework" for field in node.encoded_fields),
                    inside=nodes[node.parents[0]].kind if node.parents else None,
                    sent=node.fields,
                    got=nodes[node.outcome["ref"]].fields,
                    failed=node.outcome["status"] == "failed",
                )
                for node in nodes.values()
                if node.kind != "outcome"
            ]
        return sorted(steps, key=lambda step: step.sent.get("span", {}).get("started", ""))

    return importing


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_agrees_with_its_makers_list(name, imported, shared):
    truth = json.loads((shared / "samples" / "traces" / f"{name}.truth.json").read_text())
    (turn,), steps = truth["turns"], imported(name)
    prompts = [step for step in steps if step.kind == "prompt"]
    asked = {text for step in prompts for text in texts(step.sent, "user")}
    assert asked == {turn["user_text"]}
    answers = {text for step in prompts for text in texts(step.got, "assistant")}
    assert answers == {turn["final_text"], *turn["intermediate_texts"]}
    calls = [(s.name, s.sent["input"], s.got["output"], s.failed) for s in steps if s.is_call]
    assert calls == [(c["name"], c["args"], c["result"], c["is_error"]) for c in turn["tool_calls"]]
    # Tempo's has a client's span too, which spells its agent with a hyphen.
    agents = {
        step.sent.get("agent") for step in steps if step.sent.get("span", {}).get("role") == "agent"
    }
    assert {agent.replace("-", "_") for agent in agents if agent} == set(turn["agents"])
    used = [step.got["usage"] for step in prompts if step.inside != "prompt"]
    assert {side: sum(one[f"{side}_tokens"] for one in used) for side in turn["tokens"]} == turn[
        "tokens"
    ]
    assert not any(turn["final_text"][:20] in str(step.sent) for step in steps)
    for later in ("gen_ai.usage", "finish_reason", "status_code", "event_id", "tool_response"):
        assert not any(later in str(step.sent) for step in steps), later


def test_claude_code_agrees_with_its_raw_spans(imported, shared):
    document = json.loads((shared / "samples" / "traces" / "claude-code.json").read_text())
    groups = [scoped for group in document["resourceSpans"] for scoped in group["scopeSpans"]]
    raw = {one["spanId"]: one for scoped in groups for one in scoped["spans"]}

    def values(described):
        return {pair["key"]: next(iter(pair["value"].values())) for pair in described["attributes"]}

    def named(name):
        return {id for id, one in raw.items() if one["name"] == f"claude_code.{name}"}

    steps = {step.sent["span"]["span_id"]: step for step in imported("claude-code")}
    assert {id for id, step in steps.items() if step.is_call} == named("tool")
    assert {id for id, step in steps.items() if step.kind == "prompt"} == named("llm_request")
    runs = [raw[id] for id in named("tool.execution")]
    failed = {one["parentSpanId"] for one in runs if not values(one)["success"]}
    assert failed and {id for id in named("tool") if steps[id].failed} == failed
    for id in named("tool"):
        step, own = steps[id], values(raw[id])
        assert (step.name, step.sent["call_id"]) == (own["tool_name"], own["tool_use_id"])
        assert step.sent.get("input", {}).get("command") == own.get("full_command")
        for event in raw[id].get("events", []):
            output = values(event)["output"]
            assert step.got["output"] == output or step.got["output"] == json.loads(output)
    for id in named("llm_request"):
        assert steps[id].got["usage"]["output_tokens"] == int(values(raw[id])["output_tokens"])
    asked = [
        (steps[id].sent["input"], values(raw[id])["user_prompt"]) for id in named("interaction")
    ]
    assert asked and all(given == text for given, text in asked)
    for later in ("duration_ms", "_tokens", "stop_reason", "success", "ttft_ms", "decision"):
        assert not any(later in str(step.sent) for step in steps.values()), later


def test_arguments_keep_every_digit_or_stay_text():
    def given(text):
        step = mapped(TOOL | {"gen_ai.tool.call.arguments": text, "gen_ai.tool.call.result": text})
        assert step.sent["input"] == step.got["output"]
        return step.sent["input"]

    digits = "12345678901234567890.123456789"
    assert given(f' {{\n  "amount" : {digits}}}') == {"amount": Decimal(digits)}
    for text in ('{"a": 1, "a": 2}', "[NaN]", "[1e99999]", '{"cut', "[" * 190 + "]" * 190):
        assert given(text) == text


def test_an_unknown_attribute_may_be_a_result():
    step = mapped(CHAT | {"gen_ai.request.seed": 7, "app.verdict": "fraud"})
    assert step.sent["other_attributes"] == CHAT | {"gen_ai.request.seed": 7}
    assert step.got["other_attributes"] == {"app.verdict": "fraud"}


OLDER = [
    ("gen_ai.user.message", {"content": "Pay."}),
    (
        "gen_ai.assistant.message",
        {
            "tool_calls": [
                {
                    "id": "c",
                    "type": "function",
                    "function": {"name": "wire", "arguments": '{"amount": 5}'},
                }
            ]
        },
    ),
    ("gen_ai.tool.message", {"id": "c", "content": '{"sent": true}'}),
    ("gen_ai.choice", {"message": {"content": "Paid."}}),
]
CURRENT = [
    said("user", "Pay."),
    {"role": "assistant", "parts": [CALL]},
    {"role": "tool", "parts": [RESPONSE]},
]
DETAILS = {"gen_ai.input.messages": CURRENT, "gen_ai.output.messages": [said("assistant", "Paid.")]}
AS_TEXT = {name: json.dumps(value) for name, value in DETAILS.items()}
OPENAI = [{"role": name.split(".")[1]} | body for name, body in OLDER[:3]]
GEMINI = [
    {"role": "user", "parts": [{"text": "Pay.", "function_call": None}]},
    {
        "role": "model",
        "parts": [{"function_call": {"id": "c", "name": "wire", "args": {"amount": 5}}}],
    },
    {"role": "tool", "parts": [{"function_response": {"id": "c", "response": {"sent": True}}}]},
]
FORMS = {
    "attributes": span(CHAT | AS_TEXT),
    "details, and attributes too": span(
        CHAT | AS_TEXT, records=(record("gen_ai.client.inference.operation.details", **DETAILS),)
    ),
    "log records": span(CHAT, records=tuple(record(*one) for one in OLDER)),
    "span events": span(
        CHAT, events=[(name, {"gen_ai.event.content": json.dumps(body)}) for name, body in OLDER]
    ),
    "content events": span(
        CHAT,
        events=[
            ("gen_ai.content.prompt", {"gen_ai.prompt": json.dumps(OPENAI)}),
            ("gen_ai.content.completion", {"gen_ai.completion": "Paid."}),
        ],
    ),
    "flattened": span(
        CHAT
        | {
            "gen_ai.prompt.0.content": "Pay.",
            "gen_ai.prompt.2.role": "assistant",
            "gen_ai.prompt.2.tool_calls.0.id": "c",
            "gen_ai.prompt.2.tool_calls.0.name": "wire",
            "gen_ai.prompt.2.tool_calls.0.arguments": '{"amount": 5}',
            "gen_ai.prompt.10.role": "tool",
            "gen_ai.prompt.10.tool_call_id": "c",
            "gen_ai.prompt.10.content": '{"sent": true}',
            "gen_ai.completion.0.content": "Paid.",
        }
    ),
    "ADK's records": span(
        CHAT,
        records=(
            *(record("gen_ai.user.message", {"content": content}) for content in GEMINI),
            record("gen_ai.choice", {"content": {"role": "model", "parts": [{"text": "Paid."}]}}),
        ),
    ),
    "Strands' events": span(
        CHAT | STRANDS,
        events=[
            ("gen_ai.user.message", {"content": '[{"text": "Pay."}]'}),
            (
                "gen_ai.assistant.message",
                {"content": '[{"toolUse":{"toolUseId":"c","name":"wire","input":{"amount":5}}}]'},
            ),
            (
                "gen_ai.tool.message",
                {"content": '[{"toolResult": {"toolUseId": "c", "content": {"sent": true}}}]'},
            ),
            ("gen_ai.choice", {"message": '[{"text": "Paid."}]'}),
        ],
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_messages_once(form):
    before = repr(FORMS[form])
    step = opened(proposals_for(FORMS[form], RUN, None))
    assert step.sent.pop("messages") == CURRENT
    assert step.got.pop("messages") == [said("assistant", "Paid.")]
    assert not any(text in str((step.sent, step.got)) for text in ("Pay.", "Paid.", "amount"))
    assert repr(FORMS[form]) == before


@pytest.mark.parametrize(
    "odd",
    [
        7,
        False,
        [],
        {},
        [None, [1]],
        {"role": [1], "parts": {"type": {}}},
        [{"tool_calls": [1, {"type": []}], "message": {"role": 3}}],
    ],
)
def test_no_shape_of_value_rejects_a_span(odd):
    names = [
        "gen_ai.input.messages",
        "gen_ai.prompt.0.a",
        "gen_ai.prompt.0.a.b",
        "gen_ai.output.events",
        "gcp.vertex.agent.llm_request",
        "gen_ai.usage.input_tokens",
    ]
    records = (record("gen_ai.choice", odd), record("gen_ai.tool.message", odd))
    assert mapped(CHAT | dict.fromkeys(names, odd), records=records).kind == "prompt"


def test_a_strands_tool_in_both_its_forms():
    details = "gen_ai.client.inference.operation.details"
    older = [
        ("gen_ai.tool.message", {"content": '{"amount": 5}', "id": "c"}),
        ("gen_ai.choice", {"message": '{"sent": true}'}),
    ]
    newer = [
        (details, {"gen_ai.input.messages": json.dumps(CURRENT[1:2])}),
        (details, {"gen_ai.output.messages": json.dumps(CURRENT[2:])}),
    ]
    for events in (older, newer):
        step = mapped(TOOL | STRANDS | {"gen_ai.tool.status": "error"}, events=events)
        assert (step.sent.pop("input"), step.got.pop("output")) == ({"amount": 5}, {"sent": True})
        assert step.failed and "amount" not in str((step.sent, step.got))


def test_a_strands_cycles_results_are_not_what_it_was_sent():
    results = STRANDS | {"gen_ai.input.messages": json.dumps(CURRENT[2:])}
    step = mapped(results, "execute_event_loop_cycle")
    assert "sent" not in str(step.sent) and "sent" in str(step.got)


def test_adks_placeholders_and_merged_spans_are_no_values_and_no_calls():
    def adk(args, response, tool="wire"):
        own = {"gcp.vertex.agent.tool_call_args": args, "gcp.vertex.agent.tool_response": response}
        return mapped(TOOL | own | {"gen_ai.tool.name": tool})

    hidden = adk("{}", "{}")
    assert hidden.is_call and "input" not in hidden.sent and "output" not in hidden.got
    assert not adk("N/A", "{}", "(merged tools)").is_call
    assert adk("{}", '{"error": "no"}').failed and not adk("{}", '{"error": ""}').failed
    elided = mapped(CHAT, records=(record("gen_ai.user.message", {"content": "<elided>"}),))
    assert elided.sent["messages"] == [{"role": "user", "parts": []}]


def test_retrieval_and_mcp():
    found = mapped(
        {
            "gen_ai.operation.name": "retrieval",
            "gen_ai.retrieval.query.text": "fees",
            "gen_ai.retrieval.documents": '[{"id": "d"}]',
        }
    )
    assert (found.sent["input"], found.got["documents"]) == ("fees", [{"id": "d"}])
    call = mapped(
        {"mcp.method.name": "tools/call", "gen_ai.tool.name": "wire", "error.type": "tool_error"}
    )
    assert (call.name, call.is_call, call.failed) == ("wire", True, True)
    assert not mapped({"mcp.method.name": "tools/list"}).is_call


def test_memories_are_a_searchs_result_and_an_updates_request():
    own = {"gen_ai.memory.records": '[{"content": "Vegan."}]', "gen_ai.memory.query.text": "diet"}
    found = mapped(own | {"gen_ai.operation.name": "search_memory", "gen_ai.retrieval.top_k": 3})
    assert (found.sent["input"], found.got["documents"]) == ("diet", [{"content": "Vegan."}])
    assert found.sent["other_attributes"]["gen_ai.retrieval.top_k"] == 3
    stored = mapped(own | {"gen_ai.operation.name": "upsert_memory"})
    assert stored.sent["documents"] == [{"content": "Vegan."}] and "Vegan" not in str(stored.got)


def test_a_vector_databases_matches_are_its_outcomes_documents():
    matches = [{"db.query.result.id": id, "db.query.result.document": "Fees."} for id in "ab"]
    own = {"db.query.text": "cost", "db.query.retrieved_documents": "Rates."}
    found = mapped(own, "chroma.query", [("db.query.result", match) for match in matches])
    assert found.got.pop("documents") == matches and "Fees." not in str((found.sent, found.got))
    assert found.sent["other_attributes"] == {"db.query.text": "cost"}


def test_a_reranker_has_the_documents_given_and_those_kept():
    ranked = mapped(
        {
            "openinference.span.kind": "RERANKER",
            "reranker.query": "cost",
            "reranker.input_documents.0.document.id": "a",
            "reranker.input_documents.1.document.id": "b",
            "reranker.output_documents.0.document.id": "b",
        }
    )
    assert (ranked.sent["input"], ranked.sent["documents"]) == ("cost", [{"id": "a"}, {"id": "b"}])
    assert ranked.got["documents"] == [{"id": "b"}] and not ranked.is_call


def test_claude_codes_records_reach_their_call_and_not_the_turn():
    arguments = '{"command": "rm -r...", "timeout": 5}'
    result = record(
        "tool_result", tool_use_id="c", tool_input=arguments, success="false", error="no"
    )
    turn = span(
        name="claude_code.interaction", records=(record("user_prompt", prompt="Tidy."), result)
    )
    own = {"tool_name": "Bash", "tool_use_id": "c", "full_command": "rm -r old"}
    tool = span(own, "claude_code.tool", id="2", parent="1")
    asked, called = (
        opened(proposals_for(one, RUN, None)) for one in with_whole_calls([turn, tool])
    )
    assert (asked.sent["input"], asked.failed) == ("Tidy.", False)
    assert called.sent["input"] == {"command": "rm -r old", "timeout": 5}
    assert (called.failed, called.got["error"]) == (True, "no")
    wait = span({"decision": "reject"}, "claude_code.tool.blocked_on_user", id="3", parent="2")
    assert opened(proposals_for(with_whole_calls([tool, wait])[0], RUN, None)).failed


def test_a_name_quotes_no_user():
    question = "Is my account 4711 frozen?"
    assert mapped({"input.value": question}, f"ask: {question[:22]}…").name == "other span"
    assert mapped({"http.request.method": "GET"}, "GET /users/ada").name == "GET"
    assert (
        mapped({"mcp.method.name": "resources/read"}, "resources/read file:///ada").name
        == "resources/read"
    )
    assert opened(late_child(record(question), "2", RUN, None)).name == "log record"


def test_a_late_record_is_no_second_call():
    late = replace(record("gen_ai.choice", {"message": {"content": "Paid."}}), span="9")
    step = opened(late_child(late, "2", RUN, None))
    assert (step.kind, step.is_call, step.sent["span"]["parent_span_id"]) == ("tool", False, "9")
    assert step.got["messages"] == [said("assistant", "Paid.")] and "Paid." not in str(step.sent)
