"""An approval binds a tool's own object, and the run's context if the tool takes it."""

import asyncio
import os

import pytest

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
pytest.importorskip("agents")

from agents import FunctionTool, RunContextWrapper, Runner, RunState, function_tool

from fednode.integrations.openai_agents import govern
from tests.integrations.openai_agents.test_pauses import agent_of, bank, home, wires  # noqa: F401
from tests.support.sites import lineage  # noqa: F401

SENT = []
SCHEMA = {"type": "object", "properties": {"amount": {"type": "integer"}}}


class Account:
    def __init__(self, iban):
        self.iban = iban

    def wire(self, amount: int) -> str:
        SENT.append(self.iban)
        return "TX"

    __call__ = wire

    async def invoke(self, context, text):
        return self.wire(0)


def wire(context: RunContextWrapper, amount: int) -> str:
    return Account(context.context["account"]).wire(amount)


TOOLS = {
    "method": lambda iban: function_tool(Account(iban).wire),
    "callable": lambda iban: function_tool(Account(iban), name_override="wire"),
    "direct": lambda iban: FunctionTool("wire", "Sends.", SCHEMA, Account(iban).invoke),
    "context": lambda iban: function_tool(wire),
}


@pytest.mark.parametrize("then", "AB")
@pytest.mark.parametrize("how", TOOLS)
def test_an_approval_admits_only_the_account_that_it_was_for(bank, lineage, how, then):  # noqa: F811
    async def go(iban, saved=None):
        agent = agent_of("payer", wires(5, 5000), tools=[TOOLS[how](iban)])
        agent = govern(agent, bank.run(lineage, actor="agent"))
        context = {"account": iban if how == "context" else "-"}
        if saved is None:
            result = await Runner.run(agent, "go", context=context)
        else:
            state = await RunState.from_string(agent, saved, context_override=context)
            result = await Runner.run(agent, state)
        return result.to_state().to_string() if result.interruptions else None

    def approve():
        bank.approve([*bank.query(lineage, kind="refusal")][-1], actor="ada")

    SENT.clear()
    saved = asyncio.run(go("A"))
    approve()
    if then == "B":
        assert (asyncio.run(go("B", saved)) is not None, SENT) == (True, ["A"])
        approve()
    assert (asyncio.run(go(then, saved)), SENT) == (None, ["A", then])
