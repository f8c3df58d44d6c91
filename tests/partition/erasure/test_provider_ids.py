"""A provider's id in a step's key is no copy of a chat. Anything that identifies somebody is."""

import json

import pytest

import fednode
from fednode.graph.fields.copies import Sought
from fednode.peer.directory import init_directory
from fednode.sdk.run import keys
from tests.support.peers import BANK, cli

IBAN, CUSTOMER = "FR1420041010050500013M02606", "451343b6-629a-4f75-a033-5e9eaa09a4d2"
TOOLU, CALL = "toolu_01Hq7RkV2mZxT4bN8cWy3LdF", "call_Zk3Vq8LmT1xRb7NcY2wHd5Gs"
RUN = f"{BANK}/chat"


@pytest.fixture
def folder(tmp_path):
    return init_directory(tmp_path / "bank", BANK).path


def anthropic(id, /, **args):
    return [
        {"content": [{"type": "tool_use", "id": id, "name": "Lookup", "input": args}]},
        {"type": "tool", "name": "Lookup", "tool_call_id": id},
    ]


def langchain(id, **args):
    return [
        {"type": "ai", "tool_calls": [{"type": "tool_call", "id": id, "name": "f", "args": args}]},
        {"type": "tool", "name": "f", "tool_call_id": id},
    ]


def openai(id):
    call = {"id": id, "type": "function", "function": {"name": "f", "arguments": "{}"}}
    return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": id}]


def openai_agents(id):
    return [
        {"type": "function_call", "call_id": id, "name": "Lookup", "arguments": "{}"},
        {"type": "function_call_output", "call_id": id, "output": "none"},
    ]


def pydantic_ai(id):
    return [{"parts": [{"part_kind": "tool-call", "tool_name": "Lookup", "tool_call_id": id}]}]


def message(id):
    return [{"role": "assistant", "id": id}]


def left_by(folder, messages, id, name="Lookup"):
    with fednode.open(folder) as peer:
        asked = peer.commit(fednode.Proposal("prompt", RUN, "ask", fields={"messages": messages}))
        key = keys.nth(keys.tool_calls_of("task", "f", id), 1)
        peer.commit(fednode.Proposal("tool", RUN, name, key=key, fields={"echo": f"for {id}"}))
        erasure = peer.erase(asked, ["messages"], with_copies=True)
    assert {one.field for one in erasure.erased} == {"messages", "echo"}
    return [one.where for one in erasure.remaining]


@pytest.mark.parametrize(
    ("shape", "id"),
    [
        (anthropic, TOOLU),
        (anthropic, TOOLU.replace("_", "_bdrk_")),
        (anthropic, "tooluse_Qm3-vT8xRk2_LbN7cYw5Hd"),
        (langchain, CALL),
        (langchain, CUSTOMER),
        (openai, CALL),
        (lambda id: json.dumps(openai(id)), CALL),
        (openai_agents, CALL),
        (pydantic_ai, "pyd_ai_" + CUSTOMER.replace("-", "")),
        (message, "msg_" + "68a1f0c2d4" * 5),
        (message, f"lc_run--{CUSTOMER}-0"),
    ],
)
def test_a_providers_id_in_a_key_is_no_copy(folder, shape, id):
    assert left_by(folder, shape(id), id) == []


@pytest.mark.parametrize(
    ("messages", "id"),
    [
        (message(IBAN), IBAN),
        (message(CUSTOMER), CUSTOMER),
        ([{"call_id": CUSTOMER}], CUSTOMER),
        ([{"password": CALL}], CALL),
        (langchain(IBAN), IBAN),
        (langchain(f"call_{IBAN}"), f"call_{IBAN}"),
        (langchain(CUSTOMER, customer=CUSTOMER), CUSTOMER),
        (langchain(f"call_x{IBAN}", account=IBAN), f"call_x{IBAN}"),
        (anthropic(TOOLU, id=IBAN), f"{TOOLU} {IBAN}"),
        (json.dumps(anthropic(TOOLU, note=f"pay {IBAN} now")), IBAN),
    ],
)
def test_any_other_identifier_in_a_key_is_one(folder, messages, id):
    assert left_by(folder, messages, id) == ["key"]


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_whole_value_of_short_parts_in_a_key_is_one(folder, spell):
    card = {"pin": "4821", "cvc": "737"}
    with fednode.open(folder) as peer:
        step = fednode.Proposal("tool", RUN, "pay", key=f"pay {spell(card)}", fields={"card": card})
        erasure = peer.erase(peer.commit(step), ["card"], with_copies=True)
    assert [one.where for one in erasure.remaining] == ["key"]


def test_an_identifier_beside_a_providers_id_is_found_in_a_header(folder):
    assert left_by(folder, anthropic(TOOLU, id=IBAN), TOOLU, name=f"pay {IBAN}") == ["header"]


def test_what_a_provider_says_of_every_answer_is_sought_only_elsewhere():
    said = {"service_tier": "priority", "finish_state": "complete", "usage": {}}
    call = {"type": "tool_use", "caller": {"type": "direct"}}
    assert not Sought([[said, call, "an answer"]]).in_text("priority complete direct")
    assert Sought([{"service_tier": "priority", "customer": 7}]).in_text("priority")


def test_a_langgraph_chat_with_tool_calls_is_erased_completely_and_alone(folder):
    pytest.importorskip("langgraph")
    from langchain_core.messages import AIMessage
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    from fednode.integrations.langgraph import govern

    def lookup(q: str) -> str:
        """Looks up."""
        return f"found {q}"

    def model(state):
        last = state["messages"][-1]
        id = f"toolu_{last.id.replace('-', '')[:24]}"
        usage = {"input_tokens": 9, "service_tier": "standard"}
        said = {"usage": usage, "finish_state": "complete"}
        if last.type == "tool":
            return {"messages": [AIMessage(f"I {last.content}", response_metadata=said)]}
        call = {"id": id, "name": "lookup", "args": {"q": last.content}}
        block = {"type": "tool_use", "id": id, "name": "lookup", "input": call["args"]}
        return {"messages": [AIMessage([block], tool_calls=[call], response_metadata=said)]}

    graph = StateGraph(MessagesState).add_node(model).add_node(ToolNode([lookup]))
    graph.add_edge(START, "model").add_edge("tools", "model")
    graph.add_conditional_edges("model", tools_condition)
    with fednode.open(folder) as peer:
        chat = govern(graph.compile(InMemorySaver()), peer, lineage=RUN, actor="clerk")
        for who, turn in ("erika", 1), ("erika", 2), ("erika", 3), ("other", 1):
            asked = {"messages": [("user", f"question {turn} of {who}")]}
            chat.invoke(asked, {"configurable": {"thread_id": who}})
        nodes = list(peer.query(f"{RUN}/erika"))
    assert sum("toolu_" in (one.key or "") for one in nodes) == 3
    last = [one for one in nodes if one.kind == "tool" and "messages" in one.fields][-1]
    cli("erase", last.ref, "--field", "messages", "--with-copies", "--yes", "-C", folder, expect=0)
    with fednode.open(folder) as peer:
        assert not any("erika" in str(one.fields) for one in peer.query(RUN))
        assert not any(one.erased for one in peer.query(f"{RUN}/other"))
