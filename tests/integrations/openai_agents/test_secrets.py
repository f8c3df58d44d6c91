"""A model spells out a secret argument, and the log does not."""

import asyncio
import os
from typing import Annotated

import pytest

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
pytest.importorskip("agents")

from agents import Agent, FunctionTool, Runner, function_tool, handoff
from agents.testing import ScriptedModel, assistant_message, function_call
from pydantic import BaseModel, Field, Secret, SecretStr

from fednode.graph.names import delegated_lineage
from fednode.integrations.openai_agents import govern
from fednode.sdk.client import seen_secrets
from tests.integrations.openai_agents.test_pauses import bank, home  # noqa: F401
from tests.support.sites import lineage  # noqa: F401

# ruff: noqa: F811

PIN = "hunter2"
GIVEN = {"owner": "Ada", "pin": PIN}


class Typed(BaseModel):
    owner: str
    pin: SecretStr


class Generic(BaseModel):
    owner: str
    code: Secret[str] = Field(alias="pin")


class Excluded(BaseModel):
    owner: str
    pin: str = Field(exclude=True)


def agent_of(name, *calls, **options):
    turns = [[function_call(tool, given, call_id=tool)] for tool, given in calls]
    return Agent(name, model=ScriptedModel([*turns, [assistant_message("done")]]), **options)


def step_of(bank, lineage, agent, name):
    """Runs the agent, and checks that no node holds the secret."""
    asyncio.run(Runner.run(govern(agent, bank.run(lineage, actor="agent")), "go"))
    nodes = list(bank.query(lineage))
    for order in [node for node in nodes if node.kind == "delegation"]:
        nodes += bank.query(delegated_lineage(order.partition, order.header.ref.id))
    assert [(n.kind, k) for n in nodes for k, v in n.fields.items() if PIN in str(v)] == []
    return next(node for node in nodes if node.name == name)


def is_bound(fields):
    return fields["owner"] == "Ada" and fields["pin"].startswith("fednode:secret:")


@pytest.mark.parametrize("nests", [False, True])
@pytest.mark.parametrize("kind", [Typed, Generic, Excluded])
def test_a_hand_off_keeps_a_digest_of_its_secret(bank, lineage, kind, nests):
    got = []
    to_payer = handoff(
        agent_of("payer"),
        input_type=kind,
        on_handoff=lambda _, given: got.append(given),
        nest_handoff_history=nests,
    )
    desk = agent_of("desk", ("transfer_to_payer", GIVEN), handoffs=[to_payer])
    assert is_bound(step_of(bank, lineage, desk, "transfer_to_payer").fields)
    assert got == [kind(**GIVEN)]


def test_a_secret_that_the_model_omits_has_its_real_default(bank, lineage):
    class Defaulted(BaseModel):
        owner: str
        pin: SecretStr = SecretStr(PIN)

    got = []
    to_payer = handoff(
        agent_of("payer"), input_type=Defaulted, on_handoff=lambda _, given: got.append(given)
    )
    desk = agent_of("desk", ("transfer_to_payer", {"owner": "Ada"}), handoffs=[to_payer])
    step_of(bank, lineage, desk, "transfer_to_payer")
    assert [one.pin.get_secret_value() for one in got] == [PIN]


def test_an_excluded_parameter_is_a_secret(bank, lineage):
    got = []

    @function_tool
    def unlock(owner: str, pin: Annotated[str, Field(exclude=True)]) -> None:
        got.append(pin)

    desk = agent_of("desk", ("unlock", GIVEN), tools=[unlock])
    assert is_bound(step_of(bank, lineage, desk, "unlock").fields)
    assert got == [PIN]


def test_an_excluded_field_of_a_parameter_is_a_secret(bank, lineage):
    got = []

    @function_tool
    def unlock(cards: list[Excluded]) -> None:
        got.append(cards[0].pin)

    desk = agent_of("desk", ("unlock", {"cards": [GIVEN]}), tools=[unlock])
    assert is_bound(step_of(bank, lineage, desk, "unlock").fields["cards"][0])
    assert got == [PIN]


def test_an_excluded_parameter_of_an_agent_is_left_out(bank, lineage):
    tool = agent_of("opener").as_tool("unlock", "", parameters=Excluded)
    desk = agent_of("desk", ("unlock", GIVEN), tools=[tool])
    assert step_of(bank, lineage, desk, "unlock").fields == {"owner": "Ada"}


def test_a_tool_with_only_a_schema_keeps_a_digest_of_its_secret(bank, lineage):
    got = []

    async def unlock(_context, text):
        got.append(Typed.model_validate_json(text))

    tool = FunctionTool("unlock", "", Typed.model_json_schema(), unlock)
    desk = agent_of("desk", ("unlock", GIVEN), tools=[tool])
    assert is_bound(step_of(bank, lineage, desk, "unlock").fields)
    assert got == [Typed(**GIVEN)]


@pytest.mark.parametrize("fails", [False, True])
def test_a_secret_that_a_tool_repeats_is_masked(bank, lineage, fails):
    @function_tool
    def unlock(owner: str, pin: SecretStr) -> str:
        if fails:
            raise ValueError(f"not {pin.get_secret_value()}")
        return f"opened with {pin.get_secret_value()}"

    agent = agent_of("clerk", ("unlock", GIVEN), tools=[unlock])
    assert is_bound(step_of(bank, lineage, agent, "unlock").fields)


def test_a_conversation_resumes_and_is_recorded_with_no_secret(bank, lineage):
    @function_tool
    def unlock(owner: str, pin: SecretStr) -> str:
        return f"opened with {pin.get_secret_value()}"

    @function_tool
    def wire(amount: int) -> str:
        return "TX"

    pay = [assistant_message(f"It was {PIN}"), function_call("wire", {"amount": 2000}, call_id="w")]
    turns = [[function_call("unlock", GIVEN, call_id="u")], pay, [assistant_message("done")]]
    run = bank.run(lineage, actor="agent")
    agent = govern(Agent("clerk", model=ScriptedModel(turns), tools=[unlock, wire]), run)
    state = asyncio.run(Runner.run(agent, "go")).to_state()
    bank.approve(*bank.waiting(lineage), actor="boss")
    seen_secrets.forget(lineage)
    items = asyncio.run(Runner.run(agent, state)).to_input_list()
    run.commit("tool", "keep", {"items": items})
    assert PIN in str(items)
    assert PIN not in str([node.fields for node in bank.query(lineage)])


@pytest.mark.parametrize("key", ["pin", "\\u0070in"])
def test_a_long_history_holds_no_secret(bank, lineage, key):
    @function_tool
    def unlock(pin: SecretStr) -> str:
        return "open"

    @function_tool
    def balance(owner: str) -> str:
        return "5"

    def called(name, arguments):
        return [
            {"type": "function_call", "call_id": name, "name": name, "arguments": arguments},
            {"type": "function_call_output", "call_id": name, "output": "done"},
        ]

    talk = [{"role": "user", "content": f"Turn {number}. " * 20} for number in range(20)]
    calls = [*called("balance", '{"owner": "Ada"}'), *called("unlock", f'{{"{key}": "{PIN}"}}')]
    items = [*talk, *calls, {"role": "assistant", "content": f"It was {PIN}."}, *talk]
    run = bank.run(lineage, actor="agent")
    asyncio.run(Runner.run(govern(agent_of("clerk", tools=[unlock, balance]), run), items))
    run.commit("tool", "keep", {"items": items})
    prompt, _, kept = bank.query(lineage)
    for recorded in (prompt.fields["input"], kept.fields["items"]):
        assert PIN not in str(recorded)
        assert recorded[:22] == items[:22] and recorded[25:] == talk
