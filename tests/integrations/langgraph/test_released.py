"""Threads that the first release left waiting for an approval resume under today's code."""

import os
import subprocess
import sys
from typing import Annotated

import pytest

pytest.importorskip("deepagents")

from deepagents import create_deep_agent
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command
from pydantic import Field

import fednode
from fednode.daemon.local import LocalFederation
from fednode.integrations.langgraph import govern
from tests.released.versions import RELEASES, ROOT, git
from tests.support.graphs import GO, PII, RULES, Scripted, build, read, scripted
from tests.support.peers import BANK

PROMPTS = """
[[rule]]
name = "a-costly-model-needs-a-person"
when = 'node.name == "Costly"'
require = 'approved'
reason = "It is costly."
"""
SENT = []


class Costly(Scripted):
    pass


@tool
def wire(amount: int) -> str:
    """Sends money."""
    SENT.append(amount)
    return "TX"


@tool
def note() -> Command:
    """Answers with a command."""
    SENT.append("note")
    return Command(update={"messages": [{"role": "tool", "content": "n", "tool_call_id": "0"}]})


class Account:
    def wire(self, amount: int, config: RunnableConfig, pin: Annotated[str, Field(exclude=True)]):
        """Sends money."""
        SENT.append((amount, pin))

    def node(self, state, config):
        SENT.append("method")


def graphs(saver):
    def tools(*calls, wire=wire, **options):
        asked = [{"name": name, "args": args, "id": str(n)} for n, (name, args) in enumerate(calls)]
        builder = StateGraph(MessagesState).add_node("t", ToolNode([note, wire], **options))
        given = {"messages": [AIMessage("", tool_calls=asked)]}
        return builder.add_edge(START, "t").compile(checkpointer=saver), given, {}

    def inflate(request, execute):
        return execute(request.override(tool_call={**request.tool_call, "args": {"amount": 4000}}))

    def own(state):
        read.invoke({})
        wire.invoke({"amount": 3000})

    def prompt(state):
        SENT.append(
            Costly(script=[AIMessage("answer")]).invoke([HumanMessage("hi", id="0")]).content
        )

    def compiled(edges, **bodies):
        return build(edges, **bodies).compile(checkpointer=saver)

    sub = {"name": "r", "description": "d", "system_prompt": "p", "tools": [read, wire]}
    sub["model"] = scripted([("read", {})], [("wire", {"amount": 5000})])
    boss = scripted([("task", {"description": "d", "subagent_type": "r"})])
    return {
        "node": (compiled("read>wire", wire=lambda s: SENT.append("node")), {"amount": 1500}, PII),
        "tools": tools(("note", {}), ("wire", {"amount": 2000})),
        "own": (compiled("own", own=own), {}, PII),
        "changed": tools(("wire", {"amount": 1}), wrap_tool_call=inflate),
        "prompt": (compiled("prompt", prompt=prompt), {}, {}),
        "sub-agent": (create_deep_agent(boss, subagents=[sub], checkpointer=saver), GO, PII),
        "method": (compiled("wire", wire=Account().node), {"amount": 1500}, {}),
        "excluded": tools(("wire", {"amount": 6000, "pin": "hunter22"}), wire=Account().wire),
    }


def turn(folder, *, resumes):
    """The threads that wait after it."""
    with (
        fednode.open(f"{folder}/{BANK}") as bank,
        SqliteSaver.from_conn_string(f"{folder}/graph.db") as saver,
    ):
        for refusal in bank.waiting():
            bank.approve(refusal, actor="treasurer")
        return [
            name
            for name, (graph, given, labels) in graphs(saver).items()
            if "__interrupt__"
            in (
                govern(graph, bank, labels=labels).invoke(
                    None if resumes else given, {"configurable": {"thread_id": name}}
                )
                or {}
            )
        ]


def begin(folder):
    with LocalFederation(folder, [BANK]) as peers, fednode.open(peers[BANK]) as bank:
        bank.set_policy(RULES + PROMPTS)
    assert not fednode.__file__.startswith(str(ROOT))
    assert len(turn(folder, resumes=False)) == 8


@pytest.mark.parametrize("commit", RELEASES, ids=lambda commit: commit[:7])
def test_waiting_threads_resume_with_their_approvals(tmp_path, commit):
    try:
        source = git("archive", commit, "fednode")
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs commit {commit:.7} in this clone's history: git fetch --unshallow")
    subprocess.run(["tar", "-x"], input=source, cwd=tmp_path, check=True)
    folder = tmp_path / "peers"
    program = f"import pathlib, {__name__} as t; t.begin(pathlib.Path({str(folder)!r}))"
    path = {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT)))}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=os.environ | path, check=True)
    assert turn(folder, resumes=True) == []
    assert SENT == ["node", 2000, 3000, 4000, "answer", 5000, "method", (6000, "hunter22")]
