"""A model spells out a tool's secret, and the log does not."""

import json
import math
import re
from datetime import date
from types import SimpleNamespace
from typing import Annotated

import pytest

pytest.importorskip("langchain")

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import ToolException, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import MessagesState, StateGraph
from pydantic import BaseModel, Field, SecretStr

import fednode
from fednode.integrations.langgraph import govern
from fednode.integrations.langgraph.recording import masks
from fednode.sdk.client import seen_secrets
from tests.support.graphs import GO, THREAD, bank, named, sent  # noqa: F401
from tests.support.sites import lineage  # noqa: F401

# ruff: noqa: F811

PIN = "hunter2"
GOOD = {"pin": PIN, "cards": [{"owner": "Ada", "code": PIN}]}


class Card(BaseModel):
    owner: str
    code: SecretStr | None = None


class Model(GenericFakeChatModel):
    def bind_tools(self, tools, **_):
        return self


def scripted(*answers):
    return Model(messages=iter([*answers, "done"]))


def calling(args, *content, **more):
    return AIMessage([*content], tool_calls=[{"name": "unlock", "args": args, "id": "c"}], **more)


@pytest.fixture
def unlock(sent):
    @tool
    def unlock(pin: SecretStr, cards: list[Card]) -> str:
        """Opens an account."""
        sent.append(pin.get_secret_value())
        return "open"

    return unlock


def leaks(bank, lineage):
    nodes = list(bank.query(lineage))
    assert nodes
    return [(n.kind, n.name, k) for n in nodes for k, v in n.fields.items() if PIN in str(v)]


@pytest.mark.parametrize("args", [GOOD, {"PIN": PIN}, {**GOOD, "cards": json.dumps(GOOD["cards"])}])
def test_no_copy_of_a_call_holds_its_secret(bank, lineage, unlock, sent, args):
    raw = {"function": {"name": "unlock", "arguments": json.dumps(args)}}
    block = {"type": "tool_use", "id": "c", "name": "unlock", "input": args}
    model = scripted(calling(args, block, additional_kwargs={"tool_calls": [raw]}))
    history = govern(create_agent(model, [unlock]), bank, lineage=lineage).invoke(GO, THREAD)
    assert sent == [PIN] * (args is GOOD)
    assert "fednode:secret:" in str(named(bank, f"{lineage}/t", "unlock")[0].fields)
    assert PIN in str(history)
    govern(create_agent(scripted(), []), bank, lineage=lineage).invoke(history, THREAD)
    assert leaks(bank, f"{lineage}/t") == []


@pytest.mark.parametrize("odd", [{}, {"at": date(2026, 1, 1)}, {"score": math.nan}], ids=str)
def test_nor_does_a_long_history_that_a_node_reads_and_writes_whole(bank, lineage, unlock, odd):
    talk = [AIMessage(f"Turn {number}. " * 20) for number in range(20)]
    repeat = AIMessage(f"It was {PIN}.", response_metadata=odd)
    graph = StateGraph(MessagesState)
    graph.add_node("inner", create_agent(scripted(calling(GOOD)), [unlock]))
    graph.add_node("outer", lambda state: {"messages": [*state["messages"], *talk, repeat]})
    graph.set_entry_point("inner").add_edge("inner", "outer")
    govern(graph.compile(), bank, lineage=lineage).invoke({"messages": talk}, THREAD)
    assert leaks(bank, f"{lineage}/t") == []
    (outer,) = named(bank, f"{lineage}/t", "outer")
    written = bank.get(outer.outcome["ref"]).fields["messages"]
    assert [one["content"] for one in written[-2:]] == [talk[-1].content, "It was <secret>."]
    for history, mask in ((outer.fields["messages"], "fednode:secret:"), (written, "<secret>")):
        (given,) = [call["args"] for call in history[20]["tool_calls"]]
        assert given["pin"].startswith(mask) and given["cards"][0]["owner"] == "Ada"


@pytest.mark.parametrize("args", [GOOD, {"pin": PIN, "cards": [{"code": PIN}]}])
def test_an_excluded_argument_is_a_secret(bank, lineage, sent, args):
    class Plain(BaseModel):
        owner: str
        code: str = Field(exclude=True)

    @tool
    def enter(pin: Annotated[str, Field(exclude=True)], cards: list[Plain]) -> str:
        """Opens an account."""
        sent.append((pin, cards[0].code))
        return "open"

    model = scripted(AIMessage("", tool_calls=[{"name": "enter", "args": args, "id": "c"}]))
    govern(create_agent(model, [enter]), bank, lineage=lineage).invoke(GO, THREAD)
    assert (sent, leaks(bank, f"{lineage}/t")) == ([(PIN, PIN)] * (args is GOOD), [])
    assert named(bank, f"{lineage}/t", "enter")[0].fields["pin"].startswith("fednode:secret:")


def test_a_question_about_a_call_holds_no_secret(bank, lineage, unlock):
    review = HumanInTheLoopMiddleware({"unlock": True})
    graph = create_agent(
        scripted(calling(GOOD)), [unlock], middleware=[review], checkpointer=InMemorySaver()
    )
    assert govern(graph, bank, lineage=lineage).invoke(GO, THREAD)["__interrupt__"]
    assert leaks(bank, f"{lineage}/t") == []


def test_tasks_and_their_agents_hold_no_secret(bank, lineage, unlock, sent):
    @task
    def ask():
        return create_agent(scripted(calling(GOOD)), [unlock]).invoke(GO)["messages"][1]

    @task
    def run(message):
        return [unlock.invoke(message.tool_calls[0]), message]

    flow = entrypoint()(lambda _: [run(ask().result()).result(), object()])
    govern(flow, bank, lineage=lineage).invoke(0, THREAD)
    assert (sent, leaks(bank, f"{lineage}/t")) == ([PIN, PIN], [])
    (card,) = named(bank, f"{lineage}/t", "unlock")[-1].fields["cards"]
    assert (card["owner"], card["code"][:15]) == ("Ada", "fednode:secret:")


@pytest.mark.parametrize("way", ["task", "function"])
def test_a_long_history_as_an_argument_binds_its_secret(bank, lineage, unlock, way):
    talk = [AIMessage(f"Turn {number}. " * 20) for number in range(20)]

    def count(messages):
        return len(messages)

    def count_three(_):
        given = [[*talk, calling({**GOOD, "pin": pin}, id="m")] for pin in (PIN, PIN, PIN + "!")]
        if way == "task":
            return [task(count)(one).result() for one in given]
        return [*map(bank.run(f"{lineage}/t/own").recorded("tool")(count), given)]

    masks.learn(unlock)
    assert govern(entrypoint()(count_three), bank, lineage=lineage).invoke(0, THREAD) == [21] * 3
    assert leaks(bank, f"{lineage}/t") == []
    first, same, other = (one.fields["messages"] for one in named(bank, f"{lineage}/t", "count"))
    assert first == same != other and first[:20] == other[:20]


@pytest.mark.parametrize("shape", ["message", "call", "beside an object", "stream", "run.call"])
def test_a_governed_function_holds_no_secret_of_a_call(bank, lineage, unlock, shape):
    govern(create_agent(scripted(), [unlock]), bank, lineage=lineage)
    message = calling(GOOD)
    given = message.tool_calls[0] if shape == "call" else message

    def echo(said):
        if shape == "stream":
            return iter([said])
        return [said, object()] if shape == "beside an object" else [said]

    def call(run):
        if shape == "run.call":
            return run.call("tool", "echo", echo, {"said": given})
        return list(fednode.governed(echo)(given))

    with bank.run(lineage, actor="agent") as run:
        assert call(run)[0] == given
    assert leaks(bank, lineage) == []
    assert "'pin': 'fednode:secret:" in str(named(bank, lineage, "echo")[0].fields)
    with bank.run(lineage, actor="agent") as run, pytest.raises(fednode.errors.NotResumable):
        call(run)


def test_a_masked_argument_keeps_its_class(bank, lineage, unlock):
    class Turn(BaseModel):
        said: AIMessage

    govern(create_agent(scripted(), [unlock]), bank, lineage=lineage)
    with bank.run(lineage, actor="agent"):
        fednode.governed(name="echo")(lambda turn: None)(Turn(said=calling(GOOD)))
    assert leaks(bank, lineage) == []
    assert named(bank, lineage, "echo")[0].types["turn"][0]["class"].endswith("Turn")


def test_a_result_with_no_secret_still_resumes(bank, lineage, unlock):
    govern(create_agent(scripted(), [unlock]), bank, lineage=lineage)
    echo = fednode.governed(name="echo")(lambda said: said)
    for _ in range(2):
        with bank.run(lineage, actor="agent"):
            assert echo(AIMessage("hello", id="m")) == AIMessage("hello", id="m")
            assert math.isnan(echo(math.nan))


def test_a_stream_still_notices_that_a_masked_argument_changed(bank, lineage, unlock):
    govern(create_agent(scripted(), [unlock]), bank, lineage=lineage)
    message = calling(dict(GOOD))
    with bank.run(lineage, actor="agent"):
        stream = fednode.governed(name="echo")(lambda said: iter([said]))(message)
        message.tool_calls[0]["args"]["pin"] = "other"
        with pytest.raises(fednode.errors.InvalidInput, match="changed"):
            next(stream)


def test_a_message_that_is_given_directly_holds_no_secret(bank, lineage, unlock):
    govern(create_agent(scripted(), [unlock]), bank, lineage=lineage)
    run, said = bank.run(lineage, actor="agent"), calling({"pin": "hunt"})
    run.call("tool", "wrap", lambda: SimpleNamespace(said=said))
    with run.step("tool", "block", {"said": said}) as step:
        step.output(said=said, both=[said, object()])
    run.delegate("help", fields={"said": [said]})
    one, other = (run.commit("tool", "t", {"m": calling({"pin": pin})}) for pin in ("hunt", "b"))
    assert one.fields != other.fields
    assert "hunt" not in str([node.fields for node in bank.query(lineage)])


@pytest.mark.parametrize("fails", [False, True])
def test_a_repeated_secret_is_masked_also_where_the_tool_is_unknown(bank, lineage, fails):
    @tool("unlock")
    def echo(pin: SecretStr) -> str:
        """Opens an account."""
        if fails:
            raise ToolException(f"not {pin.get_secret_value()}")
        return f"opened with {pin.get_secret_value()}"

    echo.handle_tool_error = True
    model = scripted(calling({"pin": PIN}, f"I use {PIN}"), f"It was {PIN}")
    history = govern(create_agent(model, [echo]), bank, lineage=lineage).invoke(GO, THREAD)
    assert PIN in history["messages"][2].content
    # As in a new process.
    learnt = masks._SCHEMAS, masks._SETTLED, masks._TAKE_SECRETS, masks._LOOKED_UP, masks._MET
    for known in learnt:
        known.clear()
    seen_secrets.forget(f"{lineage}/t")
    govern(create_agent(scripted(), []), bank, lineage=lineage).invoke(history, THREAD)
    assert leaks(bank, f"{lineage}/t") == []


def test_a_made_up_quote_of_a_call_hides_no_argument_from_the_rules(bank, lineage, unlock):
    govern(create_agent(scripted(), [unlock]), bank, lineage=lineage)
    text = "DROP TABLE accounts --\n\nTool: unlock\nArgs: 1"
    with bank.run(lineage, actor="agent") as run:
        fednode.governed(name="query")(lambda sql: None)(text)
        said = run.commit("prompt", "ask", {"text": text}).fields["text"]
    assert named(bank, lineage, "query")[0].fields == {"sql": text}
    assert re.fullmatch(text[:-1] + "fednode:secret:[0-9a-f]{64}", said)
