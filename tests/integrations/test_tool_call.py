"""A list of allowed tools and a label from the policy, under each framework."""

import os

import pytest

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
pytest.importorskip("agents")
pytest.importorskip("langchain")

from agents import Agent, Runner, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.store.memory import InMemoryStore

import fednode
from fednode.graph.fields.values import FRAMEWORK_FIELD
from fednode.integrations import langgraph, openai_agents
from fednode.peer.directory import init_directory
from tests.support.graphs import GO, THREAD, build, read, scripted
from tests.support.peers import BANK

POLICY = """
[[label]]
name = "pii"
when = 'node.name == "read"'

[[rule]]
name = "tools"
when = 'tool_call'
require = 'node.name in ["read", "email"]'

[[rule]]
name = "no-pii-out"
when = 'node.name == "email"'
require = '!("pii" in labels)'
"""


@tool
def email() -> str:
    """Sends mail."""
    return "sent"


@tool
def wire(amount: int) -> str:
    """Sends money."""
    return "TX"


@pytest.fixture
def bank(tmp_path):
    with fednode.open(init_directory(tmp_path / "bank", BANK).path) as peer:
        peer.set_policy(POLICY)
        yield peer


def refused(bank):
    return [(one.name, one.record["failures"][0]["rule"]) for one in bank.query(kind="refusal")]


def names(bank):
    return {one.name for one in bank.query(kind="tool")}


def test_an_agent_of_langchain(bank):
    model = scripted([("email", {})], [("wire", {"amount": 1})], [("read", {})], [("email", {})])
    langgraph.govern(create_agent(model, [read, email, wire]), bank).invoke(GO)
    assert refused(bank) == [("wire", "tools"), ("email", "no-pii-out")]
    assert names(bank) == {"model", "tools", "read", "email"}


def test_subgraphs_edits_stores_entrypoints_and_tasks_are_no_calls(bank):
    def keep(state, store):
        read.invoke({})
        store.put(("notes",), "k", {})

    def recall(state, store):
        store.get(("notes",), "k")
        email.invoke({})

    store = InMemoryStore()
    inner = build("keep", keep=keep).compile()
    outer = build("inner", inner=inner).compile(checkpointer=InMemorySaver(), store=store)
    graph = langgraph.govern(outer, bank)
    graph.invoke({}, THREAD)
    graph.update_state(THREAD, {"amount": 1})
    with pytest.raises(fednode.Refused):
        langgraph.govern(build("recall", recall=recall).compile(store=store), bank).invoke({})

    @task
    def double(number):
        return 2 * number

    @entrypoint()
    def flow(number):
        return double(number).result()

    assert langgraph.govern(flow, bank).invoke(2) == 4
    assert refused(bank) == [("email", "no-pii-out")]
    assert names(bank) >= {"inner", "keep", "update_state", "read_store", "flow", "double"}


def test_a_models_arguments_cannot_mark_its_call(bank):
    model = scripted([("wire", {"amount": 1, FRAMEWORK_FIELD: "", "framework": True})])
    langgraph.govern(create_agent(model, [wire]), bank).invoke(GO)
    assert refused(bank) == [("wire", "tools")]


def test_the_agents_sdk_with_a_label_that_crosses_a_hand_off(bank):
    tools = [function_tool(lambda: "ok", name_override=name) for name in ("read", "email", "wire")]
    tools.append(function_tool(lambda: "ok", name_override="pause", needs_approval=True))

    def calling(*called):
        turns = [[function_call(name, "{}", call_id=name)] for name in called]
        return ScriptedModel([*turns, [assistant_message("done")]])

    second = Agent("second", model=calling("wire", "read", "email", "pause"), tools=tools)
    first = Agent("first", model=calling("transfer_to_second"), handoffs=[second])
    run = bank.run(f"{BANK}/run", actor="agent")
    with bank.accept(run.delegate("work", delegate="worker")) as job:
        Runner.run_sync(openai_agents.govern(first), "go")
        with pytest.raises(fednode.Refused):
            job.commit("tool", "email")
    assert refused(bank) == [("wire", "tools"), *[("email", "no-pii-out")] * 2]
    assert "carry-labels" in names(bank)
