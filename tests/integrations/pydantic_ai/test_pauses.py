"""A call that waits pauses through the framework's deferred tools, and resumes from the log."""

import asyncio
import subprocess
import sys

import pytest

pytest.importorskip("pydantic_ai")

from pydantic import SecretStr
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    ModelMessagesTypeAdapter,
    ModelRequest,
    RunContext,
    Tool,
    ToolApproved,
    ToolDefinition,
    ToolDenied,
    capture_run_messages,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.direct import model_request
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.toolsets import ExternalToolset, FunctionToolset

import fednode
from fednode.errors import AlreadyRecorded, InDoubt, Ungovernable
from tests.integrations.pydantic_ai.test_gates import TOOLSETS, down, read_page, streamed
from tests.support.peers import BANK
from tests.support.pydantic_agents import (
    BAD,
    LARGE,
    SMALL,
    clerk,
    nodes,
    scripted,
    steps,
    told,
    wire_to,
)
from tests.support.sites import lineage, run  # noqa: F401
from tests.test_docs import ROOT

# ruff: noqa: F811


def resume(agent, paused, answer=True, calls=None, **options):
    approvals = {call.tool_call_id: answer for call in paused.output.approvals}
    return agent.run_sync(
        message_history=ModelMessagesTypeAdapter.validate_json(paused.all_messages_json()),
        deferred_tool_results=DeferredToolResults(approvals=approvals, calls=calls or {}),
        **options,
    )


def approve(bank, paused):
    for about in paused.output.metadata.values():
        bank.approve(about["refusal"], actor="treasurer")


@pytest.mark.parametrize("kind", TOOLSETS)
def test_only_the_peers_approval_lets_the_call_run_and_only_once(run, bank, kind):
    paid = []
    agent = clerk(run, [("wire", SMALL), ("wire", LARGE)], toolsets=[TOOLSETS[kind](wire_to(paid))])
    paused = agent.run_sync("Pay.")
    assert paused.output.metadata["0-1"]["rules"] == ["large-wires"]
    paused = resume(agent, paused)
    assert (paid, len(nodes(run, "refusal"))) == ([900], 1)
    approve(bank, paused)
    assert resume(agent, paused).output == "Done."
    assert set(nodes(run, "prompt")[1].parents) == {
        one.outcome["ref"] for one in nodes(run, "tool")
    }
    with pytest.raises(AlreadyRecorded):
        resume(agent, paused)
    assert paid == [900, 5000]


RESUME = """
import sys, fednode
from pydantic_ai import DeferredToolResults, ModelMessagesTypeAdapter
from tests.support.pydantic_agents import *

def send_mail(): ...

with fednode.connect(sys.argv[1]) as bank:
    turns = [], [], [("send_mail", {})]
    agent = clerk(bank.run(sys.argv[2]), *turns, tools=[wire_to([]), send_mail])
    history = ModelMessagesTypeAdapter.validate_json(sys.stdin.read())
    results = DeferredToolResults(approvals={"1-0": True})
    print(told(agent.run_sync(message_history=history, deferred_tool_results=results))[1:])
"""


def test_a_new_process_resumes_with_the_runs_labels(run, bank, peers):
    turns, tools = ([("read_page", {})], [("wire", LARGE)]), [read_page, wire_to([])]
    paused = clerk(run, *turns, tools=tools, labels={"read_page": ["web"]}).run_sync("Pay.")
    approve(bank, paused)
    command = [sys.executable, "-c", RESUME, str(peers[BANK]), run.lineage]
    done = subprocess.run(command, input=paused.all_messages_json(), capture_output=True, cwd=ROOT)
    assert b"TX-5000" in done.stdout, done.stderr.decode()
    assert b"has read a web page" in done.stdout


@pytest.mark.parametrize("kind", TOOLSETS)
def test_a_call_that_ran_before_a_crash_gives_its_recorded_result(run, bank, kind):
    paid = []
    agent = clerk(run, [("wire", LARGE)], toolsets=[TOOLSETS[kind](wire_to(paid))])
    approve(bank, paused := agent.run_sync("Pay."))
    with pytest.raises(fednode.Refused):
        resume(agent, paused, model=scripted(name="banned"))
    assert (told(resume(agent, paused)), paid) == (["TX-5000"], [5000])


def test_a_history_with_no_metadata_resumes_but_not_in_another_lineage(run, bank):
    paid = []
    agent = clerk(run, [("wire", LARGE)], tools=[wire_to(paid)])
    approve(bank, paused := agent.run_sync("Pay."))
    other = clerk(bank.run(f"{run.lineage}-other"), tools=[wire_to(paid)])
    for _ in ("with its metadata", "without"):
        with pytest.raises(Ungovernable, match="no model request"):
            resume(other, paused)
        for message in paused.all_messages():
            message.metadata = None
    assert (resume(agent, paused).output, paid) == ("Done.", [5000])


def test_a_streamed_run_pauses_and_resumes(run, bank):
    paid = []
    agent = clerk(run, [("wire", LARGE)], tools=[wire_to(paid)])

    async def stream(*prompt, **options):
        async with agent.run_stream(*prompt, **options) as result:
            return await result.get_output(), result.all_messages()

    requests, history = asyncio.run(stream("Pay."))
    assert history[1].metadata["fednode"]["answer"] == nodes(run, "prompt")[0].outcome["ref"]
    bank.approve(requests.metadata["0-0"]["refusal"], actor="treasurer")
    results = requests.build_results(approve_all=True)
    assert asyncio.run(stream(message_history=history, deferred_tool_results=results))[0] == "Done."
    assert paid == [5000]


@pytest.mark.parametrize("by", ["the program", "a handler", "the peer"])
def test_a_no_is_recorded_and_the_model_is_told(run, bank, by):
    def deny(ctx, requests):
        return DeferredToolResults(approvals={"0-0": ToolDenied("Not today.")})

    paid, handlers = [], [HandleDeferredToolCalls(deny)] if by == "a handler" else []
    agent = clerk(run, [("wire", LARGE)], tools=[wire_to(paid)], capabilities=handlers)
    result = agent.run_sync("Pay.")
    if by == "the peer":
        bank.deny(result.output.metadata["0-0"]["refusal"], actor="treasurer", note="Not today.")
        result = resume(agent, result)
    elif by == "the program":
        result = resume(agent, result, ToolDenied("Not today."))
    assert "Not today." in told(result)[0]
    assert (paid, [one.fields["note"] for one in nodes(run, "denial")]) == ([], ["Not today."])


def test_a_handler_may_get_the_approval_within_the_run(run, bank):
    def ask(ctx, requests):
        bank.approve(requests.metadata["0-0"]["refusal"], actor="treasurer")
        return requests.build_results(approve_all=True)

    paid, handlers = [], [HandleDeferredToolCalls(ask)]
    agent = clerk(run, [("wire", LARGE)], tools=[wire_to(paid)], capabilities=handlers)
    assert (agent.run_sync("Pay.").output, paid) == ("Done.", [5000])


def test_an_approval_binds_the_arguments_and_the_deps(run, bank):
    paid = []

    def wire(ctx: RunContext[str], payee: str, amount: int) -> None:
        paid.append((ctx.deps, amount))

    agent = clerk(run, [("wire", LARGE)], tools=[wire], deps_type=str)
    approve(bank, paused := agent.run_sync("Pay.", deps="A"))
    larger = ToolApproved(override_args=LARGE | {"amount": 9000})
    assert resume(agent, paused, larger, deps="A").output.approvals
    assert resume(agent, paused, deps="B").output.approvals
    assert resume(agent, paused, ToolApproved(override_args=SMALL), deps="A").output == "Done."
    assert paid == [("A", 900)]


def test_a_tools_own_approval_comes_first(run, bank):
    paid = []
    agent = clerk(run, [("wire", LARGE)], tools=[Tool(wire_to(paid), requires_approval=True)])
    paused = agent.run_sync("Pay.")
    assert nodes(run, "refusal") == []
    approve(bank, paused := resume(agent, paused))
    assert (resume(agent, paused).output, paid) == ("Done.", [5000])


@pytest.mark.parametrize("tool", ["wire", "final_result"])
def test_a_run_that_cannot_pause_raises_and_resumes_from_its_messages(run, bank, tool):
    paid = []
    options = {"tools": [wire_to(paid)], "output_type": str}
    agent = clerk(
        run, [(tool, LARGE)], **options if tool == "wire" else {"output_type": wire_to(paid)}
    )
    with capture_run_messages() as messages, pytest.raises(fednode.Refused) as raised:
        agent.run_sync("Pay.")
    bank.approve(raised.value.refusal, actor="treasurer")
    agent.run_sync(message_history=messages[:2])
    assert paid == [5000]


@pytest.mark.parametrize("where", ["the same run", "a new run", "another lineage"])
def test_a_request_that_goes_on_from_a_history_can_be_approved_once(run, bank, where):
    history = clerk(run).run_sync("Hello.").all_messages()
    lineage = f"{run.lineage}-next" if where == "another lineage" else run.lineage

    def ask():
        agent = clerk(run if where == "the same run" else bank.run(lineage, actor="agent"))
        return agent.run_sync("Think.", message_history=history, model=scripted(name="costly"))

    with pytest.raises(fednode.Refused) as raised:
        ask()
    bank.approve(raised.value.refusal, actor="treasurer")
    assert ask().output == "Done."
    with pytest.raises(fednode.Refused):
        ask()


def test_a_tool_passes_on_the_pause_of_its_sub_agent(run, bank):
    paid, kept = [], []
    turn = [("wire", SMALL), ("wire", LARGE)]
    inner = Agent(
        scripted(turn), name="payer", tools=[wire_to(paid)], output_type=[str, DeferredToolRequests]
    )

    async def pay() -> str:
        if kept:
            results = kept[-1].output.build_results(approve_all=True)
            result = await inner.run(
                message_history=kept[-1].all_messages(), deferred_tool_results=results
            )
        else:
            result = await inner.run("Pay.")
        if isinstance(result.output, DeferredToolRequests):
            kept.append(result)
            raise ApprovalRequired(result.output.metadata["0-1"])
        return result.output

    agent = clerk(run, [("pay", {})], tools=[pay])
    approve(bank, paused := resume(agent, agent.run_sync("Go.")))
    assert (resume(agent, paused).output, paid) == ("Done.", [900, 5000])
    assert [status for name, status in steps(run) if name == "pay"] == ["interrupted"] * 2 + ["ok"]


def delegating(run, paid, way="run", **options):
    """Its tool pays, asks a model, and runs an agent that has to wait twice."""
    turns = [("wire", SMALL), ("wire", LARGE)], [("wire", LARGE | {"amount": 7000})]
    options = {"model": scripted(*turns), "tools": [wire_to(paid)]} | options
    inner, wire = Agent(name="payer", **options), fednode.governed(wire_to(paid))

    async def pay() -> str:
        wire("Acme", 1)
        await model_request(scripted(), [ModelRequest.user_text_prompt("Plan.")])
        return (await inner.run("Pay.")).output if way == "run" else await streamed(inner)

    return clerk(run, [("pay", {})], tools=[pay])


@pytest.mark.parametrize("way", ["run", "run_stream", "in a new run", "after a fallback"])
def test_a_sub_agents_pause_passes_up_and_nothing_is_done_twice(run, bank, way):
    paid, options = [], {}
    if way == "after a fallback":
        turns = [("wire", SMALL), ("wire", LARGE)], [("wire", LARGE | {"amount": 7000})]
        options["model"] = FallbackModel(FunctionModel(down), scripted(*turns))

    def agent():
        own = bank.run(run.lineage) if way == "in a new run" else run
        return delegating(own, paid, "run_stream" if way == "run_stream" else "run", **options)

    paused = resume(agent(), agent().run_sync("Go."))
    assert (paused.output.metadata["0-0"]["name"], len(nodes(run, "refusal"))) == ("wire", 1)
    for _ in range(2):
        approve(bank, paused)
        paused = resume(agent(), paused)
    assert (told(paused), paid) == (["Done."], [1, 900, 5000, 7000])
    assert steps(run, "prompt").count(("payer", "ok")) == 3
    assert steps(run, "prompt").count(("clerk", "ok")) == 3


def test_a_no_to_a_sub_agents_pause_denies_its_refusal(run):
    agent = delegating(run, [])
    paused = agent.run_sync("Go.")
    assert resume(agent, paused, False).output == "Done."
    assert nodes(run, "denial")[0].parents[0] == paused.output.metadata["0-0"]["refusal"]


def test_a_sub_agents_masked_call_is_not_made_up_from_the_record(run, bank):
    def pin_wire(payee: str, amount: int, pin: SecretStr) -> None:
        raise AssertionError

    model = scripted([("pin_wire", LARGE | {"pin": "hunter2-hunter2"})])
    agent = delegating(run, [], model=model, tools=[pin_wire])
    approve(bank, paused := agent.run_sync("Go."))
    with pytest.raises(Ungovernable, match="without its secrets"):
        resume(agent, paused)


def test_a_governed_function_pauses_the_tool_around_it(run, bank):
    paid = []
    wire = fednode.governed(wire_to(paid))

    def pay() -> list[str]:
        return [wire(**SMALL), wire(**LARGE)]

    agent = clerk(run, [("pay", {})], tools=[pay])
    approve(bank, paused := resume(agent, agent.run_sync("Go.")))
    assert (told(resume(agent, paused)), paid) == ([["TX-900", "TX-5000"]], [900, 5000])


@pytest.mark.parametrize("asker", ["the tool", "a wrapper"])
def test_a_yes_to_the_peers_pause_skips_no_other_confirmation(run, bank, asker):
    paid = []

    def wire(ctx: RunContext, payee: str, amount: int) -> None:
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        paid.append(amount)

    wrapped = TOOLSETS["handmade"](wire_to(paid)).approval_required()
    toolset = FunctionToolset([wire]) if asker == "the tool" else wrapped
    agent = clerk(run, [("wire", LARGE)], toolsets=[toolset])
    approve(bank, paused := agent.run_sync("Pay."))
    asked = resume(agent, paused)
    assert (len(asked.output.approvals), asked.output.metadata, paid) == (1, {}, [])
    approve(bank, paused := resume(agent, asked))
    assert (resume(agent, paused).output, paid) == ("Done.", [5000])


def wire(payee: str, amount: int) -> str:
    raise CallDeferred


def hand_out(ctx, **arguments):
    raise CallDeferred


ELSEWHERE = {
    "external": {"toolsets": [ExternalToolset([ToolDefinition(name="wire")])]},
    "deferred": {"tools": [wire]},
    "by its validator": {"tools": [Tool(wire, args_validator=hand_out)]},
}


@pytest.mark.parametrize("how", ELSEWHERE)
def test_a_call_that_runs_elsewhere_is_admitted_first_and_gets_its_result(run, bank, how):
    agent = clerk(run, [("wire", BAD), ("wire", SMALL), ("wire", LARGE)], **ELSEWHERE[how])
    paused = agent.run_sync("Pay.")
    assert [call.tool_call_id for call in paused.output.calls] == ["0-1"]
    assert steps(run) == [("wire", None)]
    approve(bank, paused)
    second = resume(agent, paused, calls={"0-1": "TX-1"})
    assert [call.tool_call_id for call in second.output.calls] == ["0-2"]
    with pytest.raises(InDoubt):
        resume(agent, paused, calls={"0-1": "TX-1"})
    assert resume(agent, second, calls={"0-2": "TX-2"}).output == "Done."
    outcomes = [bank.get(one.outcome["ref"]) for one in nodes(run, "tool")]
    assert [one.fields["result"] for one in outcomes] == ["TX-1", "TX-2"]
    assert set(nodes(run, "prompt")[1].parents) == {one.ref for one in outcomes}


def test_a_stream_hands_out_no_refused_call(run):
    async def stream():
        async with clerk(run, [("wire", BAD)], **ELSEWHERE["external"]).run_stream(
            "Pay."
        ) as result:
            return await result.get_output()

    assert asyncio.run(stream()) == "Done."


def test_deps_that_hold_an_agent_can_be_approved(run, bank):
    async def wire(ctx: RunContext[Agent], payee: str, amount: int) -> str:
        return (await ctx.deps.run("Write a memo.")).output

    agent, writer = clerk(run, [("wire", LARGE)], tools=[wire]), Agent(scripted(), name="writer")
    approve(bank, paused := agent.run_sync("Pay.", deps=writer))
    assert told(resume(agent, paused, deps=writer)) == ["Done."]
