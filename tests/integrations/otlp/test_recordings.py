"""Real producers' traces of one story, which `recordings/README.md` tells."""

import json
from pathlib import Path

import pytest

import fednode
from fednode.integrations.importing import import_file
from fednode.integrations.otlp.attributes import unpacked
from fednode.integrations.otlp.reading import Reading
from fednode.integrations.otlp.spans import Span
from fednode.peer.directory import init_directory
from tests.support.peers import BANK

RECORDINGS = Path(__file__).parent / "recordings"
STORIES = sorted(
    {file.name.split(".")[0] for file in RECORDINGS.glob("*.gz")} - {"vercel-6-others"}
)
QUESTION = "My kettle from order A-17 broke. Replace or refund it."
ANSWER = "I refunded 19.99 for order A-17."
FAILURE = "the warehouse is closed"
CALLS = {
    "find_order": ("call_order", {"order": "A-17"}, {"item": "kettle", "paid": 19.99}),
    "check_stock": ("call_stock", {"item": "kettle"}, None),
    "refund": ("call_refund", {"order": "A-17", "amount": 19.99}, "refund R-5 sent"),
}
# A decorator on a function never sees the call's id.
WITHOUT_IDS = ("openinference-openai", "openllmetry", "openllmetry-flattened")


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings") / "bank"
    init_directory(folder, BANK)
    with fednode.open(folder) as peer:

        def importing(path):
            """Each step with its outcome."""
            lineage = f"{BANK}/{path.name.split('.')[0].lower()}"
            import_file(peer, path, lineage)
            steps = [node for node in peer.query(lineage) if node.kind != "outcome"]
            return [(step, peer.get(step.outcome["ref"])) for step in steps]

        yield importing


def with_role(pairs, role):
    """A step with no span is a tool call that only messages show."""
    return [one for one in pairs if one[0].fields.get("span", {}).get("role", "tool") == role]


def parts(node, kind):
    every = (part for message in node.fields.get("messages", []) for part in message["parts"])
    return [part for part in every if part["type"] == kind]


def calls(node):
    return [(one["name"], one["id"], one["arguments"]) for one in parts(node, "tool_call")]


@pytest.mark.parametrize("name", STORIES)
def test_a_recording_tells_the_story(imported, name):
    pairs = imported(RECORDINGS / f"{name}.json.gz")
    chats = [pair for pair in with_role(pairs, "model") if pair[0].fields["model"] == "gpt-4o-mini"]
    chats.sort(key=lambda pair: pair[0].fields["span"]["started"])
    asked = [(tool, id, arguments) for tool, (id, arguments, _) in CALLS.items()]
    assert [calls(outcome) for _, outcome in chats] == [asked[:2], asked[2:], []]
    assert [calls(step) for step, _ in chats] == [[], asked[:2], asked]
    for step, _ in chats:
        assert QUESTION in [part["content"] for part in parts(step, "text")]
    last, answer = chats[-1]
    assert [part["content"] for part in parts(answer, "text")] == [ANSWER]
    results = {
        part["id"]: json.dumps(part["response"]) for part in parts(last, "tool_call_response")
    }
    assert results.keys() == {id for id, _, _ in CALLS.values()}
    assert FAILURE in results["call_stock"] and "R-5" in results["call_refund"]

    tools = {step.name: (step, outcome) for step, outcome in with_role(pairs, "tool")}
    assert len(with_role(pairs, "tool")) == len(tools) and tools.keys() == CALLS.keys()
    for tool, (id, arguments, result) in CALLS.items():
        step, outcome = tools[tool]
        assert step.fields.get("call_id") == (None if name in WITHOUT_IDS else id)
        if name == "openinference-langgraph" and len(arguments) == 1:
            # It records a lone text without its name.
            (arguments,) = arguments.values()
        assert step.fields["input"] == arguments
        if result is None:
            assert FAILURE in json.dumps(outcome.fields)
        elif name.startswith("strands"):
            assert outcome.fields["output"] in ([{"text": result}], [{"text": json.dumps(result)}])
        else:
            assert outcome.fields["output"] == result
        # Messages alone do not say that a call failed.
        assert step.outcome["status"] == (
            "failed" if not result and "span" in step.fields else "ok"
        )
        assert not any(
            later in json.dumps(step.fields) for later in ("R-5", "paid", FAILURE, "success")
        )
    refund, sent = tools["refund"]
    assert (json.dumps(refund.fields).count("A-17"), json.dumps(sent.fields).count("R-5")) == (1, 1)
    assert ANSWER not in json.dumps(last.fields)
    assert not any(
        later in json.dumps(chats[0][0].fields) for later in ("call_order", "2024-07-18")
    )

    def fed_by(step):
        return {tool for tool, (_, outcome) in tools.items() if outcome.ref in step.parents}

    assert fed_by(chats[1][0]) == {"find_order", "check_stock"} and "refund" in fed_by(last)
    for tool, chat in zip(CALLS, (0, 0, 1), strict=True):
        assert chats[chat][1].ref in tools[tool][0].parents


def test_embeddings_and_reranking(imported):
    pairs = imported(RECORDINGS / "vercel-6-others.json.gz")
    embedded = {step.name: (step, outcome) for step, outcome in with_role(pairs, "model")}
    assert embedded.keys() == {"ai.embed.doEmbed", "ai.embedMany.doEmbed"}
    step, outcome = embedded["ai.embedMany.doEmbed"]
    assert step.fields["input"] == ["broken kettle", "late parcel"]
    assert outcome.fields["embeddings"] == [[0.25, 0.5]] * 2
    step, outcome = next(pair for pair in pairs if pair[0].name == "ai.rerank.doRerank")
    assert step.fields["documents"] == ["We ship daily.", "Refund within 30 days."]
    assert outcome.fields["output"][0]["index"] == 1


@pytest.mark.parametrize("name", ["openinference-langgraph", "openllmetry-langgraph"])
def test_a_retriever_has_its_query_and_documents(imported, name):
    ((step, outcome),) = with_role(imported(RECORDINGS / f"{name}.json.gz"), "retrieval")
    assert step.fields["input"] == "broken kettle"
    assert "30 days" in json.dumps(outcome.fields["documents"]) and "30 days" not in json.dumps(
        step.fields
    )


def said(content, role="user"):
    return [{"role": role, "parts": [{"type": "text", "content": content}]}]


PAYING = [
    {
        "role": "assistant",
        "parts": [{"type": "tool_call", "id": "c", "name": "pay", "arguments": {"to": 1}}],
    }
]
PAID = [{"type": "tool_call_response", "id": "c", "response": "done"}]
LLM = {"openinference.span.kind": "LLM"}
OLD_VERCEL = {"operation.name": "ai.generateText.doGenerate shop"}
OLD_CALL = {"toolCallId": "c", "toolName": "pay", "args": '{"to": 1}'}
OLD_RESULT = {"type": "tool-result", "toolCallId": "c", "result": "done"}


@pytest.mark.parametrize(
    ("attributes", "sent", "came_back"),
    [
        (
            LLM | {"llm.prompts.0.prompt.text": "Q", "llm.choices.0.completion.text": "A"},
            said("Q"),
            said("A", "assistant"),
        ),
        (
            LLM
            | {
                "llm.input_messages.0.message.role": "user",
                "llm.input_messages.0.message.tool_call_id": "c",
                "llm.input_messages.0.message.content": "done",
                "llm.output_messages.0.message.role": "assistant",
                "llm.output_messages.0.message.function_call_name": "pay",
                "llm.output_messages.0.message.function_call_arguments_json": '{"to": 1}',
            },
            [{"role": "user", "parts": PAID}],
            [{"role": "assistant", "parts": [PAYING[0]["parts"][0] | {"id": None}]}],
        ),
        (
            {
                "llm.request.type": "completion",
                "llm.prompts.0.user": "Q",
                "llm.completions.0.content": "A",
            },
            said("Q"),
            said("A", "assistant"),
        ),
        ({"llm.request.type": "chat", "gen_ai.prompt.0.content": "[1.50]"}, said("[1.50]"), None),
        (
            OLD_VERCEL
            | {
                "ai.prompt.messages": json.dumps([{"role": "tool", "content": [OLD_RESULT]}]),
                "ai.result.text": "",
                "ai.result.toolCalls": json.dumps([OLD_CALL]),
            },
            [{"role": "tool", "parts": PAID}],
            PAYING,
        ),
    ],
)
def test_forms_that_no_recording_has(attributes, sent, came_back):
    span = Span("ab" * 16, "cd" * 8, "", "call", 0, 1, "ok", "", attributes, [], {})
    reading = Reading(span, unpacked)
    assert (reading.role, reading.step["messages"]) == ("model", sent)
    assert reading.outcome == ({"messages": came_back} if came_back else {})
