import asyncio
import contextvars
import os
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext

import pytest

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
pytest.importorskip("agents")

from agents import (
    Agent,
    GuardrailFunctionOutput,
    InputGuardrail,
    MaxTurnsExceeded,
    ModelSettings,
    RunConfig,
    Runner,
    WebSearchTool,
    function_tool,
)
from agents.mcp import MCPServer
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from mcp.types import CallToolResult, TextContent, Tool
from openai.types.responses import ResponseFunctionWebSearch
from pydantic import BaseModel

import fednode
from fednode.daemon.local import LocalFederation
from fednode.integrations.openai_agents import govern, ungoverned
from fednode.sdk.run import ambient
from tests.support.peers import BANK, VENDOR
from tests.support.sites import POLICY, lineage, rejected  # noqa: F401
from tests.test_agent_docs import first_peer
from tests.test_docs import ROOT, follow

RULES = """
[[rule]]
name = "closed"
when = 'node.name in ["banned", "transfer_to_banned"]'
require = 'false'
reason = "Not this one."

[[rule]]
name = "models"
when = 'node.kind == "prompt" && "model" in fields'
require = 'fields.model != "far-away"'
reason = "Not that model."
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
    result = start(govern(scripted("Pay clerk", turn, tools=[read, wire]), run))
    assert (result.final_output, sent) == ("done", [900])
    assert "A wire is at most 1,000." in str(result.to_input_list())
    first, second = nodes(run, "prompt")
    tools = {node.name: node for node in nodes(run, "tool")}
    assert tools["wire"].fields == {"amount": 900, "memo": "none"}
    for node in [*tools.values(), *nodes(run, "refusal")]:
        assert node.parents == [first.outcome["ref"]]
    assert set(second.parents) == {node.outcome["ref"] for node in tools.values()}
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
    assert "A wire is at most 1,000." in str(prompts[2].fields["input"])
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


class Payments(MCPServer):
    name = "payments"
    connect = cleanup = list_prompts = get_prompt = None

    def __init__(self):
        super().__init__()
        self.calls = []

    async def list_tools(self, *_, **__):
        properties = {
            "amount": {"type": "integer"},
            "terms": {"anyOf": [{"$ref": "#/$defs/Terms"}, {"type": "null"}], "default": None},
        }
        terms = {
            "type": "object",
            "properties": {"rush": {"type": "boolean"}, "days": {"default": 3}},
        }
        schema = {"type": "object", "properties": properties, "$defs": {"Terms": terms}}
        return [Tool(name="wire", inputSchema=schema)]

    async def call_tool(self, tool_name, arguments, meta=None):
        self.calls.append(arguments)
        content = [TextContent(type="text", text="TX-1")]
        return CallToolResult(content=content, isError=arguments["amount"] == 13)


def test_mcp_tools_are_gated(run, start):
    server, turn = Payments(), [call("wire", amount=5000), call("wire", 2, amount=5)]
    start(govern(scripted("clerk", turn, mcp_servers=[server]), run, labels={"wire": ["pii"]}))
    assert (server.calls, len(nodes(run, "refusal"))) == ([{"amount": 5}], 1)
    assert [(has_pii(n), n.outcome["status"]) for n in nodes(run, "tool")] == [(True, "ok")]


def test_an_mcp_tool_is_judged_with_its_schemas_types_and_defaults(run):
    server = Payments()
    turn = [call("wire", amount="7", terms='{"rush": "yes"}'), call("wire", 2, amount="lots")]
    plainly(govern(scripted("clerk", turn, mcp_servers=[server]), run))
    (step,) = nodes(run, "tool")
    assert server.calls == [step.fields] == [{"amount": 7, "terms": {"rush": True, "days": 3}}]


def test_an_agent_as_a_tool_is_judged_with_its_validated_parameters(run):
    class Order(BaseModel):
        amount: int
        rush: bool = False

    ask = scripted("inner").as_tool("ask", "Ask.", parameters=Order)
    plainly(govern(scripted("outer", [call("ask", amount="7")], tools=[ask]), run))
    assert nodes(run, "tool")[0].fields == {"amount": 7, "rush": False}


def test_an_error_in_a_result_is_a_failure(run):
    @function_tool
    def relay() -> CallToolResult:
        return CallToolResult(content=[], isError=True)

    turn = [call("wire", amount=13), call("relay")]
    result = plainly(govern(scripted("clerk", turn, tools=[relay], mcp_servers=[Payments()]), run))
    assert [node.outcome["status"] for node in nodes(run, "tool")] == ["failed", "failed"]
    assert "TX-1" in str(result.to_input_list())


def test_labels_that_name_nothing_are_refused(bank, run):
    with rejected(bank, "ungovernable", "raed"):
        govern(scripted("clerk", tools=[read]), run, labels={"raed": ["pii"]})
    agent = govern(scripted("clerk", mcp_servers=[Payments()]), run, labels={"wier": ["pii"]})
    with rejected(bank, "ungovernable", "wier"):
        plainly(agent)


@pytest.mark.parametrize("name", ["clerk", "ScriptedModel", "web_search"])
def test_a_prompt_has_the_labels_of_its_agent_model_and_ungated_tools(run, name):
    agent = scripted("clerk", tools=[WebSearchTool()])
    plainly(govern(agent, run, labels={name: ["pii"]}, ungated=["web_search"]))
    assert has_pii(nodes(run, "prompt")[0])


def test_rules_see_the_model_that_is_really_called(run):
    agent, other = govern(scripted("clerk"), run), ScriptedModel([DONE])
    other.model = "far-away"
    with pytest.raises(fednode.Refused, match="Not that model"):
        asyncio.run(Runner.run(agent, "go", run_config=RunConfig(model=other)))
    plainly(agent)
    assert nodes(run, "prompt")[0].fields["model"] == "ScriptedModel"


def test_a_label_outlives_a_runner_that_fails_after_a_hand_off(bank, run, start):
    def fail(_):
        raise ValueError("overloaded")

    reader = scripted("reader", [call("read")], ModelStep.respond(fail), tools=[read])
    triage = scripted("triage", [call("transfer_to_reader")], handoffs=[reader])
    with pytest.raises(ValueError, match="overloaded"):
        start(govern(triage, run, labels={"read": ["pii"]}))
    (order,) = nodes(run, "delegation")
    *_, last = bank.query(kind="prompt", descendants_of=order)
    assert last.outcome["status"] == order.outcome["status"] == "failed"
    assert has_pii(bank.run(run.lineage).commit("tool", "mail"))


def test_nested_hand_offs_are_answered_with_the_final_output(bank, run, start):
    middle = scripted("middle", [call("transfer_to_payer")], handoffs=[scripted("payer")])
    start(govern(scripted("triage", [call("transfer_to_middle")], handoffs=[middle]), run))
    (order,) = nodes(run, "delegation")
    replies = bank.query(kind="reply", descendants_of=order)
    assert [(node.actor, node.fields) for node in replies] == [
        ("payer", {"result": "done"}),
        ("middle", {"result": "done"}),
    ]
    assert bank.get(order.outcome["ref"]).fields == {"result": "done"}


@pytest.mark.parametrize("streams", [False, True])
def test_a_hand_off_fails_when_the_turns_run_out(run, streams):
    reader = scripted("reader", [call("read")], tools=[read])
    triage = scripted("triage", [call("transfer_to_reader")], handoffs=[reader])
    agent = govern(triage, run, labels={"read": ["pii"]})

    async def work():
        if not streams:
            await Runner.run(agent, "go", max_turns=2)
        async for _ in Runner.run_streamed(agent, "go", max_turns=2).stream_events():
            pass

    with pytest.raises(MaxTurnsExceeded):
        asyncio.run(work())
    assert nodes(run, "delegation")[0].outcome["status"] == "failed"
    assert has_pii(run.commit("tool", "mail"))


@pytest.mark.parametrize("waits", [False, True])
def test_a_label_outlives_a_cancelled_hand_off(bank, run, waits):
    async def work():
        reached = asyncio.Event()

        @function_tool
        async def hang() -> None:
            reached.set()
            await asyncio.Event().wait()

        reader = scripted("reader", [call("read")], [call("hang")], tools=[read, hang])
        middle = scripted("middle", [call("transfer_to_reader")], handoffs=[reader])
        triage = scripted("triage", [call("transfer_to_middle")], handoffs=[middle])
        task = asyncio.create_task(Runner.run(govern(triage, run, labels={"read": ["pii"]}), "go"))
        await reached.wait()
        task.cancel()
        if waits:
            await asyncio.wait([task])
        return (bank.run(run.lineage) if waits else run).commit("tool", "mail")

    assert has_pii(asyncio.run(work()))
    assert nodes(run, "delegation")[0].outcome is None


def test_a_label_holds_where_the_step_that_carries_it_is_refused(bank, run, wire, start):
    wire.needs_approval = True
    payer = scripted("payer", [call("read")], [call("wire", amount=5)], tools=[read, wire])
    triage = scripted("triage", [call("transfer_to_payer")], handoffs=[payer])
    with bank.accept(run.delegate("work", delegate="worker")) as job:
        bank.set_policy(POLICY + RULES.replace('"banned",', '"banned", "carry-labels",'))
        try:
            with pytest.raises(fednode.Refused, match="carry-labels"):
                start(govern(triage, labels={"read": ["pii"]}))
            # As in another process, which knows only what is on record.
            assert has_pii(bank.accept(job.request, actor="worker").commit("tool", "mail"))
        finally:
            bank.set_policy(POLICY + RULES)
    assert [node.name for node in nodes(job, "refusal")] == ["carry-labels"]


@pytest.mark.parametrize("gains", ["delegate", "delegator"])
def test_another_partitions_label_crosses_an_open_hand_off(tmp_path, wire, gains):
    def ask_vendor(run):
        order = run.delegate("screen", to=VENDOR, scope=["look"])
        job = vendor.accept(order)
        job.commit("tool", "look", labels=["pii"])
        run.receive(job.reply())

    @function_tool
    def screen() -> None:
        if gains == "delegate":
            ask_vendor(ambient.current_run("screen"))
        else:
            contextvars.Context().run(ask_vendor, run)

    wire.needs_approval = True
    payer = scripted("payer", [call("screen")], [call("wire", amount=5)], tools=[screen, wire])
    middle = scripted("middle", [call("transfer_to_payer")], handoffs=[payer])
    triage = scripted("triage", [call("transfer_to_middle")], handoffs=[middle])
    with ExitStack() as stack:
        peers = stack.enter_context(LocalFederation(tmp_path, [BANK, VENDOR]))
        peers.start()
        bank, vendor = (stack.enter_context(fednode.connect(peers[one])) for one in (BANK, VENDOR))
        run = bank.run(f"{BANK}/pay", actor="agent")
        assert plainly(govern(triage, run)).interruptions
        *_, prompt = bank.query(kind="prompt")
        assert has_pii(prompt)
        assert has_pii(bank.run(run.lineage).commit("tool", "mail"))


def test_the_label_of_a_cancelled_step_crosses_an_open_hand_off(bank, run, wire):
    @function_tool
    def peek() -> None:
        job = bank.accept(nodes(run, "delegation")[0], actor="payer")
        with pytest.raises(asyncio.CancelledError), job.step("tool", "inner") as step:
            step.label("pii")
            raise asyncio.CancelledError

    wire.needs_approval = True
    # In one turn, so that no later step of the delegate has the label.
    payer = scripted("payer", [call("peek"), call("wire", amount=5)], tools=[peek, wire])
    triage = scripted("triage", [call("transfer_to_payer")], handoffs=[payer])
    assert plainly(govern(triage, run)).interruptions
    assert has_pii(bank.run(run.lineage).commit("tool", "mail"))


def test_a_hand_off_under_a_delegation_delegates_onward(bank, run):
    job = bank.accept(run.delegate("work", delegate="worker"))
    triage = scripted("triage", [call("transfer_to_payer")], handoffs=[scripted("payer")])
    with job:
        plainly(govern(triage))
    prompts = bank.query(kind="prompt", descendants_of=job.request)
    assert [node.actor for node in prompts] == ["worker", "payer"]


def test_an_agent_that_a_tool_or_a_guardrail_runs_is_governed(run, wire, sent, start):
    async def errand(name):
        await Runner.run(scripted(name, [call("wire", amount=5000)], tools=[wire]), "go")

    @function_tool
    async def delegate() -> None:
        await errand("helper")

    async def screen(*_):
        await errand("screener")
        return GuardrailFunctionOutput(None, False)

    guardrails = [InputGuardrail(screen)]
    agent = scripted("clerk", [call("delegate")], tools=[delegate], input_guardrails=guardrails)
    start(govern(agent, run))
    assert (sent, len(nodes(run, "refusal"))) == ([], 2)
    asyncio.run(errand("outside"))
    assert sent == [5000]


@pytest.mark.parametrize("how", ["thread", "pool", "carry", "queue", "ungoverned"])
def test_an_agent_that_a_tool_runs_in_another_thread(run, wire, sent, start, how):
    orders, results = queue.Queue(), queue.Queue()

    def errand():
        try:
            plainly(scripted("helper", [call("wire", amount=5000)], tools=[wire]))
            results.put("ran")
        except fednode.errors.Ungovernable as error:
            results.put(error.code)

    @function_tool
    async def delegate() -> str:
        if how == "thread":
            threading.Thread(target=errand).start()
        elif how == "pool":
            pool.submit(errand)
        else:
            orders.put(fednode.carry(errand) if how == "carry" else errand)
        seen.append(await asyncio.to_thread(results.get, timeout=30))
        return "ok"

    seen = []
    with ThreadPoolExecutor(2) as pool:
        with ungoverned() if how == "ungoverned" else nullcontext():
            pool.submit(lambda: orders.get(timeout=30)())  # noqa: PLW0108
        start(govern(scripted("clerk", [call("delegate")], tools=[delegate]), run))
        orders.put(lambda: None)
    expected = {"queue": (["ungovernable"], [], 0), "ungoverned": (["ran"], [5000], 0)}
    assert (seen, sent, len(nodes(run, "refusal"))) == expected.get(how, (["ran"], [], 1))


def test_sync_tools_may_share_a_pool(bank, lineage, sent, start):  # noqa: F811
    pool = queue.Queue()
    pool.put(5)

    @fednode.governed(name="send")
    def send(amount):
        sent.append(amount)

    @function_tool
    def pay() -> str:
        amount = pool.get(timeout=30)
        send(amount)
        pool.put(amount)
        return "ok"

    for name in "ab":
        run = bank.run(lineage + name, actor="agent")
        start(govern(scripted("clerk", [call("pay")], tools=[pay]), run))
    assert sent == [5, 5]


def test_a_queued_job_that_starts_after_the_runner(run, wire, sent, start):
    orders = queue.Queue()

    @function_tool
    async def delegate() -> str:
        orders.put(5000)
        return "ok"

    def work():
        plainly(scripted("helper", [call("wire", amount=orders.get_nowait())], tools=[wire]))

    start(govern(scripted("clerk", [call("delegate")], tools=[delegate]), run))
    with ThreadPoolExecutor(1) as pool:
        assert "reader of a queue" in str(pool.submit(work).exception())
    assert sent == []


def test_a_background_thread_takes_no_job_by_another_channel(run, wire, sent, start):
    orders = queue.SimpleQueue()

    def work():
        plainly(scripted("helper", [call("wire", amount=orders.get(timeout=60))], tools=[wire]))

    left = []

    @function_tool
    async def delegate() -> str:
        left.append(5000)
        return "ok"

    clerk = govern(scripted("clerk", [call("delegate")], tools=[delegate]), run)
    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        start(clerk)
        orders.put(left.pop())
        assert working.exception().code == "ungovernable"
    assert sent == []


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"extra_body": {"search_parameters": {"mode": "on"}}}, "search_parameters"),
        ({"extra_args": {"extra_body": {"plugins": [{"id": "web"}]}}}, "plugins"),
        ({"extra_args": {"mcp_servers": [{"name": "crm"}]}}, "mcp_servers"),
    ],
)
def test_another_providers_switch_is_refused(bank, run, settings, name):
    agent = scripted("clerk", model_settings=ModelSettings(**settings))
    with rejected(bank, "ungovernable", name):
        govern(agent, run)
    assert plainly(govern(agent, run, ungated=[name])).final_output == "done"


def test_a_hosted_tool_in_the_input_is_refused(bank, run):
    added = {"type": "additional_tools", "role": "developer", "tools": [{"type": "web_search"}]}
    with rejected(bank, "ungovernable", "the input offers"):
        asyncio.run(Runner.run(govern(scripted("clerk"), run), [added]))


def test_hosted_tools_of_a_run_config_or_a_model_are_refused(bank, run):
    config = RunConfig(model_settings=ModelSettings(extra_args={"web_search_options": {}}))
    with rejected(bank, "ungovernable", "web_search_options"):
        asyncio.run(Runner.run(govern(scripted("clerk"), run), "go", run_config=config))
    with rejected(bank, "ungovernable", "built into"):
        govern(Agent("clerk", model="gpt-4o-search-preview"), run)
    search = ResponseFunctionWebSearch(
        id="1", action={"type": "search", "query": "q"}, status="completed", type="web_search_call"
    )
    with pytest.raises(fednode.errors.Ungovernable, match="has used"):
        plainly(govern(scripted("clerk", [search, *DONE]), run))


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
    page = (ROOT / "docs/how-to/agents/openai-agents.md").read_text().partition("\n## ")[0]
    assert follow(first_peer() + page, tmp_path).startswith("verified")
    with fednode.open(tmp_path / "bank") as bank:
        assert [node.name for node in bank.query(kind="refusal")] == ["wire"]


def test_a_tool_at_work_is_no_background_thread(bank, run, start):
    """Whether its LangChain call runs must not depend on which of two tools ends first."""
    pytest.importorskip("langgraph")
    from langchain_core.tools import tool

    from fednode.integrations import langgraph
    from tests.support.graphs import build

    langgraph.govern(build("a", a=lambda state: None).compile(), bank)
    began, found = threading.Event(), []

    @tool
    def search() -> str:
        """Searches."""
        return "found"

    @function_tool
    def quick() -> str:
        assert began.wait(60)
        return "ok"

    @function_tool
    def slow() -> str:
        began.set()
        deadline = time.monotonic() + 60
        while all(node.name != "quick" for node in nodes(run, "outcome")):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        found.append(search.invoke({}))
        return "ok"

    start(govern(scripted("clerk", [call("slow"), call("quick")], tools=[slow, quick]), run))
    assert found == ["found"]
