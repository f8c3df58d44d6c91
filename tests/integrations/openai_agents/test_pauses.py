"""A call that waits for an approval pauses the runner, which resumes from its state and the log."""

import asyncio
import json
import os
import subprocess
import sys
from decimal import Decimal

import pytest

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
pytest.importorskip("agents")

from agents import Agent, Runner, RunState, function_tool
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from pydantic import SecretStr

import fednode
from fednode.daemon.local import LocalFederation
from fednode.graph.names import delegated_lineage
from fednode.integrations.openai_agents import govern
from tests.integrations.openai_agents.test_gates import Payments
from tests.support.peers import BANK
from tests.support.sites import lineage  # noqa: F401
from tests.test_docs import ROOT

POLICY = """
[[rule]]
name = "large-wires"
when = 'node.name == "wire"'
require = 'fields.amount <= 1000 || approved'
reason = "A large wire needs an approval."

[[rule]]
name = "huge-wires"
when = 'node.name == "wire"'
require = 'fields.amount < 1000000 || approved'
approvals = 2
"""
SHAPES = ["plain", "hand-off", "as-tool", "hand-off in as-tool", "as-tool in as-tool"]
SHAPES += ["hand-off in hand-off", "hand-off in as-tool in hand-off"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with LocalFederation(tmp_path_factory.mktemp("pauses"), [BANK]) as peers:
        peers.start(BANK)
        yield peers[BANK]


@pytest.fixture(scope="module")
def bank(home):
    with fednode.connect(home) as bank:
        bank.set_policy(POLICY)
        yield bank


def agent_of(name, *turns, **options):
    """Its model goes by its input, so that a new process finds its place."""

    def answer(asked):
        answered = {item.get("call_id") for item in asked.input}
        for turn, calls in enumerate(turns):
            ids = [f"{name}-{turn}-{place}" for place in range(len(calls))]
            if ids[0] not in answered:
                return [
                    function_call(tool, given, call_id=id)
                    for id, (tool, given) in zip(ids, calls, strict=True)
                ]
        return [assistant_message("done")]

    return Agent(name, model=ScriptedModel([ModelStep.respond(answer)] * 9), **options)


def wires(*amounts):
    return [("wire", {"amount": amount}) for amount in amounts]


class Desk:
    """Unless it is `kept`, each use has a new run and new agents, as a new process has."""

    def __init__(self, bank, lineage, shape, *turns, kept=False, streams=False):  # noqa: F811
        self.bank, self.lineage, self.shape, self.turns = bank, lineage, shape, turns
        self.kept, self.streams, self.agent, self.sent = kept, streams, None, []
        self.labels = {"read": ["pii"]}

    def build(self):
        @function_tool
        def wire(amount: int) -> str:
            self.sent.append(amount)
            return "TX"

        @function_tool
        def read() -> str:
            return "Ada"

        agent = agent_of("payer", *self.turns, tools=[wire, read])
        for level, how in enumerate(self.shape.split(" in ")):
            name = f"boss{level}"
            if how == "hand-off":
                agent = agent_of(name, [(f"transfer_to_{agent.name}", {})], handoffs=[agent])
            elif how == "as-tool":
                ask = agent.as_tool(f"ask{level}", "Ask.")
                agent = agent_of(name, [(ask.name, {"input": "pay"})], tools=[ask])
        return agent

    def go(self, saved=None, decide=lambda state, item: state.approve(item)):
        if self.agent is None or not self.kept:
            self.run = self.bank.run(self.lineage, actor="agent")
            self.agent = govern(self.build(), self.run, labels=self.labels)

        async def work():
            given = saved or "go"
            if saved is not None:
                if isinstance(saved, str):
                    given = await RunState.from_string(self.agent, saved)
                for item in given.get_interruptions():
                    decide(given, item)
            if not self.streams:
                return await Runner.run(self.agent, given)
            result = Runner.run_streamed(self.agent, given)
            async for _ in result.stream_events():
                pass
            return result

        self.result = asyncio.run(work())
        if not self.result.interruptions:
            return None
        return self.result.to_state() if self.kept else self.result.to_state().to_string()

    def lineages(self):
        found = [self.lineage]
        for one in found:
            orders = (n for n in self.bank.query(one, kind="delegation") if n.lineage == one)
            found += [delegated_lineage(BANK, order.header.ref.id) for order in orders]
        return found

    def nodes(self, kind):
        found = self.lineages()
        return [n for n in self.bank.query(kind=kind) if n.lineage in found]

    def approve(self, amount):
        waiting = (n for n in self.bank.waiting() if n.lineage in self.lineages())
        (refusal,) = (n for n in waiting if n.fields["amount"] == amount)
        self.bank.approve(refusal, actor="boss")


def has_pii(node):
    return f"{BANK}:pii" in node.envelope.labels


@pytest.mark.parametrize("how", [{}, {"kept": True}, {"streams": True}], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_calls_that_wait_pause_and_each_runs_once(bank, lineage, shape, how):  # noqa: F811
    desk = Desk(bank, lineage, shape, [("read", {})], wires(5, 2000, 3000), **how)
    saved = desk.go()
    assert [item.tool_name for item in desk.result.interruptions] == ["wire", "wire"]
    saved = desk.go(saved)  # Approved only in the framework.
    assert (desk.sent, len(desk.result.interruptions)) == ([5], 2)
    desk.approve(3000)
    saved = desk.go(saved)
    assert (desk.sent, len(desk.result.interruptions)) == ([5, 3000], 1)
    desk.approve(2000)
    assert desk.go(saved) is None
    assert (desk.sent, desk.result.final_output) == ([5, 3000, 2000], "done")
    assert len(desk.nodes("refusal")) == 2
    steps = desk.nodes("tool") + desk.nodes("prompt") + desk.nodes("delegation")
    assert {node.outcome["status"] for node in steps} == {"ok"}
    paid = [node for node in desk.nodes("tool") if node.name == "wire"]
    last = [node for node in desk.nodes("prompt") if node.name == "payer"][-1]
    assert {node.outcome["ref"] for node in paid} <= set(last.parents)
    assert {node.actor for node in [*paid, last]} == {"payer" if "hand" in shape else "agent"}
    assert {node.lineage for node in [*paid, last]} == {desk.lineages()[-1]}
    assert has_pii(last)


@pytest.mark.parametrize("shape", SHAPES[:3])
def test_the_peers_approval_is_enough_and_an_old_state_repeats_nothing(bank, lineage, shape):  # noqa: F811
    desk = Desk(bank, lineage, shape, wires(2000), wires(7))
    saved = desk.go()
    desk.approve(2000)
    assert desk.go(saved, decide=lambda *_: None) is None
    with pytest.raises(fednode.errors.AlreadyRecorded):
        desk.go(saved)
    assert desk.sent == [2000, 7]


def test_a_call_that_ran_before_a_crash_gives_its_recorded_result(bank, lineage):  # noqa: F811
    desk = Desk(bank, lineage, "plain", wires(2000, 3000))
    saved = desk.go()
    desk.approve(2000)
    desk.go(saved)  # Its state is lost.
    desk.approve(3000)
    assert (desk.go(saved), desk.sent) == (None, [2000, 3000])


@pytest.mark.parametrize("shape", SHAPES[:3])
def test_a_rejected_call_goes_to_the_model(bank, lineage, shape):  # noqa: F811
    desk = Desk(bank, lineage, shape, wires(2000))
    desk.go(desk.go(), decide=lambda state, item: state.reject(item, rejection_message="Not now."))
    assert (desk.sent, desk.result.final_output) == ([], "done")
    assert any("Not now." in str(node.fields) for node in desk.nodes("prompt"))
    (denial,), (refusal,) = desk.nodes("denial"), desk.nodes("refusal")
    assert (denial.parents, denial.fields) == ([refusal.ref], {"note": "Not now."})
    assert refusal not in bank.waiting()


@pytest.mark.parametrize("shape", SHAPES[:3])
def test_a_denied_call_goes_to_the_model_and_so_does_its_repeat(bank, lineage, shape):  # noqa: F811
    desk = Desk(bank, lineage, shape, wires(2000), wires(2000))
    saved = desk.go()
    bank.deny(*desk.nodes("refusal"), actor="cfo", note="Who?")
    assert (desk.go(saved), desk.sent, desk.result.final_output) == (None, [], "done")
    assert max(str(one.fields).count("Denied by cfo: Who?") for one in desk.nodes("prompt")) == 2
    assert not set(bank.waiting()) & set(desk.nodes("refusal"))


def test_an_agents_token_rejects_one_call_while_another_waits(bank, lineage, tmp_path):  # noqa: F811
    def reject_first(state, item):
        if "2000" in item.arguments:
            state.reject(item)

    bank.create_token("agent", "agent", out=tmp_path / "token")
    with fednode.connect(tmp_path / "token") as agent:
        desk = Desk(agent, lineage, "plain", wires(2000, 3000), streams=True)
        assert desk.go(desk.go(), decide=reject_first)
        assert [one.fields["amount"] for one in agent.waiting(lineage)] == [3000]
        assert [(one.actor, one.fields) for one in desk.nodes("denial")] == [("agent", {})]


def test_the_runner_pauses_on_one_refusal_until_it_has_two_approvals(bank, lineage):  # noqa: F811
    desk = Desk(bank, lineage, "plain", wires(10**6))
    saved = desk.go()
    bank.approve(*desk.nodes("refusal"), actor="cfo")
    assert (saved := desk.go(desk.go(saved)))
    bank.approve(*desk.nodes("refusal"), actor="risk")
    assert (desk.go(saved), desk.sent, len(desk.nodes("refusal"))) == (None, [10**6], 1)


@pytest.mark.parametrize("shape", SHAPES[1:])
def test_a_label_holds_while_the_runner_is_paused(bank, lineage, shape):  # noqa: F811
    desk = Desk(bank, lineage, shape, [("read", {})], wires(2000))
    saved = desk.go()
    assert not any(order.outcome for order in desk.nodes("delegation"))
    assert has_pii(bank.run(lineage).commit("tool", "mail"))
    assert has_pii(desk.run.commit("tool", "post"))
    desk.approve(2000)
    assert (desk.go(saved), desk.sent, desk.nodes("divergence")) == (None, [2000], [])


@pytest.mark.parametrize("shape", ["hand-off", SHAPES[-1]])
def test_a_label_gained_in_the_pause_needs_a_new_approval(bank, lineage, shape):  # noqa: F811
    desk = Desk(bank, lineage, shape, wires(2000))
    saved = desk.go()
    desk.approve(2000)
    desk.run.commit("tool", "browse", labels=["pii"])
    saved = desk.go(desk.go(saved))
    assert (desk.sent, [has_pii(node) for node in desk.nodes("refusal")]) == ([], [False, True])
    desk.approve(2000)
    assert (desk.go(saved), desk.sent) == (None, [2000])


def test_the_next_conversation_follows_a_resumed_one(bank, lineage):  # noqa: F811
    desk = Desk(bank, lineage, "hand-off", [("read", {})], wires(2000))
    saved = desk.go()
    desk.approve(2000)
    desk.go(saved)
    asyncio.run(Runner.run(desk.agent, "again"))
    assert has_pii(next(n for n in desk.nodes("prompt") if "again" in str(n.fields["input"])))


def test_a_state_resumes_only_governed_and_in_its_own_run(bank, lineage):  # noqa: F811
    desk = Desk(bank, lineage, "plain", wires(2000))
    saved = desk.go()
    ungoverned = asyncio.run(RunState.from_string(desk.build(), saved))
    with pytest.raises(fednode.errors.Ungovernable, match="not governed"):
        asyncio.run(Runner.run(desk.agent, ungoverned))
    desk.lineage += "-other"
    with pytest.raises(fednode.errors.Ungovernable, match="no model call"):
        desk.go(saved)
    assert desk.sent == []


def test_an_approval_binds_a_secret_and_a_decimal(bank, lineage):  # noqa: F811
    sent = []

    @function_tool
    def wire(amount: Decimal, account: SecretStr) -> Decimal:
        sent.append((amount, account.get_secret_value()))
        return amount

    given = [("9.50", "DE-1"), ("2000.10", "DE-2"), ("2000.10", "DE-3")]
    calls = [("wire", {"amount": amount, "account": account}) for amount, account in given]
    agent = govern(agent_of("payer", calls, tools=[wire]), bank.run(lineage, actor="agent"))
    state = asyncio.run(Runner.run(agent, "go")).to_state()
    first, second = bank.waiting(lineage)
    assert first.fields["account"] != second.fields["account"]
    bank.approve(first, actor="boss")
    assert len(asyncio.run(Runner.run(agent, state)).interruptions) == 1
    assert [str(amount) for amount, _ in sent] == ["9.50", "2000.10"]
    assert "DE-" not in str([node.fields for node in bank.query(lineage)])


@pytest.mark.parametrize("asks_too", [False, True])
def test_an_mcp_tool_pauses_whether_or_not_the_framework_asks_too(bank, lineage, asks_too):  # noqa: F811
    server = Payments()
    options = {"mcp_servers": [server], "mcp_config": {"tool_needs_approval": asks_too}}
    desk = Desk(bank, lineage, "plain")
    desk.labels = None
    desk.build = lambda: agent_of("payer", wires(2000), **options)
    saved = desk.go(desk.go())
    assert (server.calls, len(desk.nodes("refusal"))) == ([], 1)
    desk.approve(2000)
    assert (desk.go(saved), server.calls) == (None, [{"amount": 2000}])


def test_a_state_resumes_in_a_new_process(home, bank, lineage):  # noqa: F811
    desk = Desk(bank, lineage, SHAPES[-1], wires(5, 2000))
    saved = desk.go()
    desk.approve(2000)
    program = f"""
import sys, fednode
from tests.integrations.openai_agents.test_pauses import Desk, wires
with fednode.connect({str(home)!r}) as bank:
    desk = Desk(bank, {lineage!r}, {desk.shape!r}, wires(5, 2000))
    assert desk.go(sys.stdin.read()) is None
print(desk.sent)
"""
    output = subprocess.check_output(
        [sys.executable, "-c", program], input=saved.encode(), cwd=ROOT
    )
    assert (desk.sent, json.loads(output)) == ([5], [2000])


def test_an_agent_that_lacks_a_tool_does_not_record_its_secret(bank, lineage):  # noqa: F811
    @function_tool
    def unlock(pin: SecretStr) -> str:
        return "open"

    first = govern(agent_of("opener", [("unlock", {"pin": "hunter2"})], tools=[unlock]))
    with bank.run(lineage, actor="agent"):
        items = asyncio.run(Runner.run(first, "go")).to_input_list()
        asyncio.run(Runner.run(govern(agent_of("summary")), items))
    stored = str([node.fields for node in bank.query(lineage)])
    assert "hunter2" not in stored
    assert "<may hold a secret>" in stored


@pytest.mark.parametrize("shape", SHAPES[:3])
def test_a_state_that_names_no_answer_is_searched_for(bank, lineage, shape):  # noqa: F811
    desk = Desk(bank, lineage, shape, wires(2000))
    saved = desk.go()
    assert "fednode_answer" in saved
    desk.approve(2000)
    assert (desk.go(saved.replace("fednode_answer", "unknown")), desk.sent) == (None, [2000])


def test_a_state_that_went_on_under_a_hand_off_is_not_resumed_again(bank, lineage):  # noqa: F811
    desk = Desk(bank, lineage, "plain", [*wires(2000), ("transfer_to_clerk", {})])
    payer = desk.build()
    payer.handoffs = [agent_of("clerk", wires(7), tools=payer.tools)]
    desk.build = lambda: payer
    saved = desk.go()
    desk.approve(2000)
    assert desk.go(saved) is None
    with pytest.raises(fednode.errors.AlreadyRecorded):
        desk.go(saved)
    assert desk.sent == [2000, 7]


@pytest.mark.parametrize("shape", ["hand-off", "hand-off in as-tool in hand-off"])
def test_under_a_token_each_agent_acts_as_its_actor(bank, lineage, tmp_path, shape):  # noqa: F811
    bank.create_token("agent", "agent", out=tmp_path / "token")
    with fednode.connect(tmp_path / "token") as own:
        desk = Desk(own, lineage, shape, [("read", {})], wires(2000))
        saved = desk.go()
        desk.bank = bank
        desk.approve(2000)
        desk.bank = own
        assert (desk.go(saved), desk.sent) == (None, [2000])
        assert {one.outcome["status"] for one in desk.nodes("delegation")} == {"ok"}
        assert ("payer", "agent") in {(one.name, one.actor) for one in desk.nodes("prompt")}
        assert has_pii(own.run(lineage).commit("tool", "later"))


def test_a_token_for_one_lineage_begins_no_hand_off(bank, lineage, tmp_path):  # noqa: F811
    bank.create_token("agent", "agent", lineage=lineage, out=tmp_path / "token")
    with fednode.connect(tmp_path / "token") as own:
        with pytest.raises(fednode.errors.Ungovernable, match="this token is for"):
            Desk(own, lineage, "hand-off", wires(1)).go()
        assert Desk(own, f"{lineage}/tool", "as-tool", wires(1)).go() is None
    assert list(bank.query(lineage, kind="delegation")) == []
