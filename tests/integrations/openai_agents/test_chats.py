"""A chat goes on in a run that is opened for each turn, as a web handler's is."""

import asyncio
import os
from functools import partial

import pytest

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
pytest.importorskip("agents")

from agents import Agent, Runner, function_tool, tool_namespace
from agents.testing import ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseReasoningItem
from pydantic import SecretStr

import fednode
from fednode.daemon.local import LocalFederation
from fednode.errors import AlreadyRecorded, Erased
from fednode.integrations.openai_agents import govern
from fednode.sdk.client import seen_secrets
from tests.support.peers import BANK
from tests.support.sites import lineage  # noqa: F401

# ruff: noqa: F811

PIN = "hunter2"
POLICY = """
[[rule]]
name = "asks"
when = 'node.kind == "prompt" && fields.instructions == "Careful."'
require = "approved"
"""
EXAMPLES = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    with fednode.open(LocalFederation(tmp_path_factory.mktemp("bank"), [BANK])[BANK]) as peer:
        peer.set_policy(POLICY)
        yield peer


@function_tool
def browse() -> str:
    return "A page."


@function_tool
def unlock(pin: SecretStr) -> str:
    return "Open."


def turn(bank, lineage, history, *answers, name="clerk", ask="Go on.", **options):
    """As a new process would take it."""
    seen_secrets.forget(lineage)
    model = ScriptedModel(answers or [[assistant_message("Done.")]])
    agent = Agent(name, model=model, tools=[browse, unlock], **options)
    governed = govern(agent, bank.run(lineage, actor="agent"), labels={"browse": ["web"]})
    given = [*history, {"role": "user", "content": ask}]
    return asyncio.run(Runner.run(governed, given)).to_input_list()


def calling(tool, given, *beside):
    return [*beside, function_call(tool, given, call_id=tool)], [assistant_message("Done.")]


def test_each_turn_follows_the_last_and_has_its_labels(bank, lineage):
    history = turn(bank, lineage, [], *calling("browse", {}))
    for name in ("clerk", "other", "other", "clerk"):
        last = [*bank.query(lineage)][-1]
        history = turn(bank, lineage, history, name=name)
        prompt = [*bank.query(lineage, kind="prompt")][-1]
        assert (prompt.parents, prompt.envelope.labels) == ([last.ref], [f"{BANK}:web"])
    assert not [*bank.query(lineage, kind="divergence")]


@pytest.mark.parametrize("history", [[], EXAMPLES], ids=["alone", "with examples"])
def test_a_script_that_is_started_again_runs_nothing_twice(bank, lineage, history):
    turn(bank, lineage, history)
    with pytest.raises(AlreadyRecorded):
        turn(bank, lineage, history)
    with pytest.raises(fednode.Diverged):
        turn(bank, lineage, history, instructions="It is later now.")


def test_a_later_turn_that_was_refused_goes_on_once_it_is_approved(bank, lineage):
    history = turn(bank, lineage, [])
    for _ in range(2):
        with pytest.raises(fednode.Refused):
            turn(bank, lineage, history, instructions="Careful.")
    bank.approve(*bank.waiting(lineage), actor="boss")
    assert len(turn(bank, lineage, history, instructions="Careful.")) == 4


def test_a_history_brings_its_tools_labels_to_a_new_run(bank, lineage):
    turn(bank, f"{lineage}/2", turn(bank, f"{lineage}/1", [], *calling("browse", {})))
    (prompt,) = bank.query(f"{lineage}/2", kind="prompt")
    assert prompt.envelope.labels == [f"{BANK}:web"]


@pytest.mark.parametrize("way", ["same run", "new run", "call trimmed"])
def test_a_secret_stays_masked_in_a_new_process(bank, lineage, way):
    summary = [{"type": "summary_text", "text": f"I will use {PIN}"}]
    thought = ResponseReasoningItem(id="r", type="reasoning", summary=summary)
    repeat = [assistant_message(f"It is {PIN}, yes, {PIN}.")]
    history = turn(bank, f"{lineage}/1", [], *calling("unlock", {"pin": PIN}, thought))
    history = turn(bank, f"{lineage}/1", history, repeat)
    history = history[-2:] if way == "call trimmed" else history
    run = f"{lineage}/{2 if way == 'new run' else 1}"
    assert str(turn(bank, run, history, [assistant_message(f"Still {PIN}")])).count(PIN) >= 3
    assert PIN not in str([node.fields for node in bank.query(lineage)])


@pytest.mark.parametrize("way", ["marked later", "erased"])
def test_a_script_runs_nothing_twice_when_its_input_reads_otherwise_now(bank, lineage, way):
    script = partial(turn, bank, lineage, EXAMPLES, ask=f"Unlock it with {PIN}.")
    script(*calling("unlock", {"pin": PIN}))
    if way == "erased":
        bank.erase(next(bank.query(lineage)).ref, fields=["input"])
    with pytest.raises(Erased if way == "erased" else AlreadyRecorded):
        script(*calling("unlock", {"pin": PIN}))
    assert len([*bank.query(lineage, kind="tool")]) == 1


def test_a_history_with_more_secrets_than_a_run_remembers_shows_none(bank, lineage):
    history = []
    for number in range(10):
        pin = f"{PIN}{number}" * 1000
        history += [
            function_call("unlock", {"pin": pin}, call_id=f"{number}").model_dump(),
            {"type": "function_call_output", "call_id": f"{number}", "output": f"{pin} fits."},
        ]
    turn(bank, lineage, history)
    assert str([node.fields for node in bank.query(lineage)]).count(PIN) == 0


def test_a_history_brings_the_labels_of_a_tool_in_a_namespace(bank, lineage):
    call = function_call("browse", {}, call_id="1").model_dump() | {"namespace": "net"}
    history = [call, {"type": "function_call_output", "call_id": "1", "output": "A page."}]
    tools = tool_namespace(name="net", description="The web.", tools=[browse])
    agent = Agent("clerk", model=ScriptedModel([[assistant_message("Done.")]]), tools=tools)
    asyncio.run(
        Runner.run(govern(agent, bank.run(lineage), labels={"net.browse": ["web"]}), history)
    )
    assert next(bank.query(lineage)).envelope.labels == [f"{BANK}:web"]
