import asyncio
import os
import time

import pytest

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
pytest.importorskip("agents")

from agents import Agent, ModelSettings, RunConfig, Runner, WebSearchTool, function_tool
from agents.mcp import MCPServer
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from mcp.types import CallToolResult, TextContent, Tool

import fednode
from fednode.daemon.local import LocalFederation
from fednode.integrations.openai_agents import govern
from tests.support.peers import BANK
from tests.support.sites import POLICY, lineage, rejected  # noqa: F401
from tests.test_docs import ROOT, follow

RULES = """
[[rule]]
name = "closed"
when = 'node.name in ["banned", "transfer_to_banned"]'
require = 'false'
reason = "Not this one."
"""
DONE = [assistant_message("done")]


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    root = tmp_path_factory.mktemp("agents")
    with LocalFederation(root, [BANK]) as peers, fednode.open(peers[BANK]) as bank:
        bank.set_policy(POLICY + RULES)
        yield bank


@pytest.fixture
def run(bank, lineage):  # noqa: F811
    return bank.run(lineage, actor="agent")


@pytest.fixture
def sent():
    return []


@pytest.fixture
def wire(sent):
    @function_tool
    def wire(amount: int, memo: str = "none") -> str:
        sent.append(amount)
        return "TX-1"

    return wire


@function_tool
async def read() -> str:
    return "Ada"


def call(name, number=1, **arguments):
    return function_call(name, arguments, call_id=f"{name}-{number}")


def scripted(name, *turns, **options):
    return Agent(name, model=ScriptedModel([*turns, DONE]), **options)


def nodes(run, kind):
    return list(run.client.query(run.lineage, kind=kind))


def has_pii(node):
    return "pii" in str(node.envelope.labels)


def plainly(agent):
    return asyncio.run(Runner.run(agent, "go"))


def streamed(agent):
    async def consume():
        result = Runner.run_streamed(agent, "go")
        async for _ in result.stream_events():
            pass
        return result

    return asyncio.run(consume())


@pytest.fixture(params=[plainly, streamed, lambda agent: Runner.run_sync(agent, "go")])
def start(request):
    return request.param


def test_parallel_tools_have_true_parents(run, wire, sent, start):
    turn = [call("read"), call("wire", amount="900"), call("wire", 2, amount=5000)]
    agent = scripted("Pay clerk", turn, tools=[read, wire])
    result = start(govern(agent, run, labels={"read": ["pii"]}))
    assert (result.final_output, sent) == ("done", [900])
    assert "A wire is at most 1,000." in str(result.to_input_list())
    first, second = nodes(run, "prompt")
    tools = {node.name: node for node in nodes(run, "tool")}
    assert tools["wire"].fields == {"amount": 900, "memo": "none"}
    assert not has_pii(tools["wire"])
    for node in [*tools.values(), *nodes(run, "refusal")]:
        assert node.parents == [first.outcome["ref"]]
    assert set(second.parents) == {node.outcome["ref"] for node in tools.values()}
    assert has_pii(second)
    assert run.last == [second.outcome["ref"]]


def test_a_slow_policy_is_waited_for(bank, run, wire, sent, monkeypatch, start):
    send = bank.send

    def slowly(proposals):
        answer = send(proposals)
        time.sleep(0.3 if proposals[0].kind == "tool" else 0)
        return answer

    monkeypatch.setattr(bank, "send", slowly)
    start(govern(scripted("clerk", [call("wire", amount=5000)], tools=[wire]), run))
    assert (sent, len(nodes(run, "refusal"))) == ([], 1)


def test_nothing_runs_with_the_peer_down(tmp_path, wire, sent, start):
    with LocalFederation(tmp_path, [BANK]) as peers:
        peers.start(BANK)
        with fednode.connect(peers[BANK]) as bank:
            bank.set_policy(POLICY)

            def stop_peer(*_):
                peers.stop(BANK)
                return False

            async def needs_approval(*_):
                return stop_peer()

            wire.needs_approval = needs_approval
            turn = [call("wire", amount=1, memo="m")]
            agent = govern(scripted("clerk", turn, tools=[wire]), bank.run(f"{BANK}/down"))
            with pytest.raises(fednode.errors.Unreachable):
                start(agent)
    assert sent == []


def test_a_refused_prompt_reaches_no_model(run, start):
    asked = []
    model = ScriptedModel([ModelStep.respond(asked.append)])
    agent = govern(scripted("banned"), run).clone(hooks=None)
    with pytest.raises(fednode.Refused):
        asyncio.run(Runner.run(agent, "go", run_config=RunConfig(model=model)))
    with pytest.raises(fednode.Refused):
        start(agent.clone(model=model))
    assert asked == []


def test_a_hand_off_is_a_delegation(bank, run, wire, sent, start):
    payer = scripted("Pay clerk", [call("read"), call("wire", amount=5000)], tools=[read, wire])
    turns = [call("transfer_to_banned")], [call("transfer_to_pay_clerk")]
    triage = scripted("triage", *turns, handoffs=[scripted("banned"), payer])
    payer.handoffs.append(triage)
    assert start(govern(triage, run, labels={"read": ["pii"]})).final_output == "done"
    (order,) = nodes(run, "delegation")
    assert [node.name for node in nodes(run, "refusal")] == ["transfer_to_banned"]
    (refusal,) = bank.query(kind="refusal", descendants_of=order)
    assert (refusal.actor, sent, order.outcome["status"]) == ("Pay clerk", [], "ok")
    assert run.last[-1] == order.outcome["ref"]
    assert has_pii(run.commit("tool", "after"))


def test_an_agent_used_as_a_tool_is_governed(run, wire, sent, start):
    inner = scripted("inner", [call("read"), call("wire", amount=5000)], tools=[read, wire])
    outer = scripted("outer", [call("ask", input="hi")], tools=[inner.as_tool("ask", "Ask.")])
    with run:
        start(govern(outer, labels={"read": ["pii"]}))
    prompts = nodes(run, "prompt")
    assert [node.name for node in prompts] == ["outer", "inner", "inner", "outer"]
    assert prompts[1].parents == [nodes(run, "tool")[0].ref]
    assert (sent, has_pii(prompts[-1]), inner.hooks) == ([], True, None)


def test_a_second_conversation_follows_the_first(run):
    agent = govern(
        scripted("clerk", [call("read")], DONE, tools=[read]), run, labels={"read": ["pii"]}
    )
    plainly(agent)
    plainly(agent)
    _, second, third = nodes(run, "prompt")
    assert (third.parents, has_pii(third)) == ([second.outcome["ref"]], True)


def test_an_interrupted_run_carries_on(run, wire, sent):
    wire.needs_approval = True
    agent = govern(scripted("clerk", [call("wire", amount=5)], tools=[wire]), run)
    paused = plainly(agent)
    state = paused.to_state()
    state.approve(paused.interruptions[0])
    assert asyncio.run(Runner.run(agent, state)).final_output == "done"
    assert nodes(run, "tool")[0].parents == [nodes(run, "prompt")[0].outcome["ref"]]
    assert sent == [5]


def test_a_failing_tool_has_a_failed_outcome(run):
    @function_tool
    def broken() -> str:
        raise ValueError("no")

    plainly(govern(scripted("clerk", [call("broken")], tools=[broken]), run))
    assert nodes(run, "tool")[0].outcome["status"] == "failed"


def test_mcp_tools_are_gated(run, sent, start):
    class Server(MCPServer):
        name = "payments"
        connect = cleanup = list_prompts = get_prompt = None

        async def list_tools(self, *_, **__):
            return [Tool(name="wire", inputSchema={"type": "object"})]

        async def call_tool(self, tool_name, arguments, meta=None):
            sent.append(arguments["amount"])
            return CallToolResult(content=[TextContent(type="text", text="TX-1")])

    turn = [call("wire", amount=5000), call("wire", 2, amount=5)]
    start(govern(scripted("clerk", turn, mcp_servers=[Server()]), run))
    assert (sent, len(nodes(run, "refusal"))) == ([5], 1)


def test_what_has_no_gate_is_refused(bank, run):
    agent = scripted("triage", handoffs=[scripted("searcher", tools=[WebSearchTool()])])
    with rejected(bank, "ungovernable", "web_search"):
        govern(agent, run)
    assert plainly(govern(agent, run, ungated=["web_search"])).final_output == "done"
    changed = govern(scripted("clerk"), run)
    changed.tools.append(WebSearchTool())
    with rejected(bank, "ungovernable"):
        plainly(changed)
    raw = ModelSettings(extra_body={"tools": [{"type": "web_search"}]})
    with rejected(bank, "ungovernable", "model setting"):
        govern(scripted("clerk", model_settings=raw), run)
    with rejected(bank, "no-run"):
        plainly(govern(scripted("clerk")))


def test_a_paused_conversation_stays_in_its_own_run(bank, run, wire):
    wire.needs_approval = True
    agent = govern(scripted("clerk", [call("wire", amount=5)], tools=[wire]))
    with run:
        history = plainly(agent).to_input_list()
    history.append({"type": "function_call_output", "call_id": "wire-1", "output": "no"})
    with bank.run(f"{run.lineage}-other") as other:
        asyncio.run(Runner.run(agent, history))
    assert (len(nodes(run, "prompt")), len(nodes(other, "prompt"))) == (1, 1)


def test_conversations_at_once_keep_their_own_parents(run, wire, sent):
    def answer(asked):
        items = asked.input
        return DONE if len(items) > 1 else [call("wire", amount=int(items[0]["content"]))]

    model = ScriptedModel([ModelStep.respond(answer) for _ in range(6)])
    agent = govern(Agent("clerk", model=model, tools=[wire]), run)

    async def together():
        await asyncio.gather(*(Runner.run(agent, amount) for amount in ("1", "2", "5000")))

    asyncio.run(together())
    asked = {n.outcome["ref"]: n.fields["input"][0]["content"] for n in nodes(run, "prompt")}
    assert sorted(sent) == [1, 2]
    assert {asked[n.parents[0]]: n.fields["amount"] for n in nodes(run, "tool")} == {"1": 1, "2": 2}


def test_the_docs_run_as_written(tmp_path):
    page = (ROOT / "docs/openai-agents.md").read_text().partition("\n## ")[0]
    assert follow(page, tmp_path).startswith("verified")
    with fednode.open(tmp_path / "bank") as bank:
        assert [node.name for node in bank.query(kind="refusal")] == ["wire"]
