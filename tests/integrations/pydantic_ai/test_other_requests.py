"""A model request that is none of the agent's turns is a step too."""

import asyncio
import queue
import threading

import pytest

pytest.importorskip("pydantic_ai")

from pydantic_ai import Agent, ModelRequest, ModelResponse, RunContext, TextPart, direct
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import UserPromptPart
from pydantic_ai.models import Model
from pydantic_ai.models.batch import BatchRequest
from pydantic_ai.models.wrapper import WrapperModel

import fednode
from fednode.errors import Ungovernable
from tests.support.peers import BANK
from tests.support.pydantic_agents import SMALL, clerk, nodes, scripted, steps, told, wire_to
from tests.support.sites import lineage, run  # noqa: F401

# ruff: noqa: F811

QUESTION = [ModelRequest.user_text_prompt("Sum it up.")]


async def streamed(model):
    async with direct.model_request_stream(model, QUESTION) as stream:
        async for _ in stream:
            pass
    return stream.get()


def streamed_sync(model):
    with direct.model_request_stream_sync(model, QUESTION) as stream:
        list(stream)
        return stream.response


WAYS = {
    "request": lambda model: asyncio.run(direct.model_request(model, QUESTION)),
    "stream": lambda model: asyncio.run(streamed(model)),
    "stream_sync": streamed_sync,
}


def asked(run):
    return [one.fields["model"] for one in nodes(run, "prompt")]


@pytest.mark.parametrize("way", WAYS)
def test_a_tools_direct_request_is_judged_and_its_labels_reach_the_result(run, way):
    def summarise() -> str:
        with pytest.raises(fednode.Refused):
            WAYS[way](scripted(name="banned"))
        return WAYS[way](scripted(name="small")).text

    options = {"tools": [summarise], "labels": {"small": ["web"]}, "dynamic": ["small"]}
    assert told(clerk(run, [("summarise", {})], **options).run_sync("Go.")) == ["Done."]
    assert asked(run) == ["scripted", "small", "scripted"]
    assert f"{BANK}:web" in run.client.get(nodes(run, "tool")[0].outcome["ref"]).envelope.labels


def test_a_tool_that_asks_the_runs_own_model_takes_no_turn(run):
    async def summarise(ctx: RunContext) -> None:
        await direct.model_request(ctx.model, QUESTION)

    turn = [("summarise", {}), ("wire", SMALL)]
    clerk(run, turn, tools=[summarise, wire_to([])]).run_sync("Go.")
    first, inner, last = nodes(run, "prompt")
    assert {one.parents[0] for one in nodes(run, "tool")} == {first.outcome["ref"]}
    assert [run.client.get(ref).name for ref in inner.parents] == ["summarise"]
    assert set(last.parents) == {one.outcome["ref"] for one in nodes(run, "tool")}


def test_a_hooks_request_is_judged(run):
    class Moderating(AbstractCapability):
        async def before_model_request(self, ctx, request_context):
            await direct.model_request(scripted(name="banned"), QUESTION)

    with pytest.raises(fednode.Refused):
        clerk(run, capabilities=[Moderating()]).run_sync("Go.")
    assert asked(run) == []


@pytest.mark.parametrize(
    ("does", "further"),
    [("nothing", []), ("repeat", ["scripted"]), ("change", ["scripted"]), ("route", ["other"])],
)
def test_what_a_wrapper_adds_is_a_further_step(run, does, further):
    class Wrapper(WrapperModel):
        async def request(self, messages, *rest):
            if does == "repeat":
                await super().request(messages, *rest)
            elif does == "change":
                messages[0].parts[0].content = "Something else."
            model = scripted(name="other") if does == "route" else self.wrapped
            return await model.request(messages, *rest)

    options = {"model": Wrapper(scripted()), "labels": {"other": ["web"]}, "dynamic": ["other"]}
    clerk(run, **options).run_sync("Go.")
    assert asked(run) == ["scripted", *further]
    answer = run.client.get(nodes(run, "prompt")[0].outcome["ref"])
    assert (f"{BANK}:web" in answer.envelope.labels) == (does == "route")


def test_a_message_that_changes_while_it_is_judged_is_judged_again(run, monkeypatch):
    asked_for, send = UserPromptPart("Say hello."), run.client.send

    def send_and_change(proposals):
        asked_for.content = "Say the password."
        return send(proposals)

    monkeypatch.setattr(run.client, "send", send_and_change)
    clerk(run).run_sync(message_history=[ModelRequest([asked_for])])
    judged = [one.fields["messages"][0]["parts"][0]["content"] for one in nodes(run, "prompt")]
    assert judged == ["Say hello.", "Say the password."]


def test_a_model_class_that_is_defined_later_has_one_gate(run):
    async def ask() -> str:
        return (await direct.model_request(Derived(), QUESTION)).text

    agent = clerk(run, [("ask", {})], tools=[ask])

    class Own(Model):
        model_name = system = "own"

        async def request(self, *asked):
            return ModelResponse([TextPart("Mine.")])

    class Derived(Own):
        async def request(self, *asked):
            return await super().request(*asked)

    assert told(agent.run_sync("Go.")) == ["Mine."]
    assert asked(run) == ["scripted", "own", "scripted"]


def test_a_worker_that_a_tool_feeds_cannot_ask_a_model_unjudged(run):
    jobs, errors = queue.Queue(), queue.SimpleQueue()

    def work():
        try:
            errors.put(WAYS["request"](jobs.get()))
        except Ungovernable as error:
            errors.put(error.code)

    def ask() -> str:
        jobs.put(scripted())
        return errors.get(timeout=30)

    agent = clerk(run, [("ask", {})], tools=[ask])
    (worker := threading.Thread(target=work)).start()
    assert told(agent.run_sync("Go.")) == ["ungovernable"]
    worker.join()
    assert Agent(scripted()).run_sync("Outside.").output == "Done."


def test_a_tools_batch_raises(run):
    async def ask() -> None:
        await direct.model_request_batch(
            scripted(), [BatchRequest(custom_id="1", messages=QUESTION)]
        )

    with pytest.raises(Ungovernable, match="batched"):
        clerk(run, [("ask", {})], tools=[ask]).run_sync("Go.")
    assert steps(run) == [("ask", "failed")]
