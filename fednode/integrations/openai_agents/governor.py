"""Makes a governed copy of an agent, and of every agent that it can reach."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, cast

from agents import Agent, FunctionTool, Handoff, RunContextWrapper, Tool, handoff
from agents.sandbox import SandboxAgent

from fednode.errors import InvalidInput, Ungovernable
from fednode.graph.proposal import texts_of
from fednode.integrations.openai_agents import hosted, internals, runner
from fednode.integrations.openai_agents.gates import Gates, Hooks
from fednode.sdk.run.run import Run

A = TypeVar("A", bound=Agent[Any])


def govern(
    agent: A,
    run: Run | None = None,
    *,
    labels: Mapping[str, Iterable[str]] | None = None,
    ungated: Iterable[str] = (),
) -> A:
    """Returns a governed copy of an agent.

    With no `run`, each use takes the enclosing one. `labels` go on the steps of those names.
    `ungated` names tools that may run with no gate.
    """
    if run is not None and not isinstance(run, Run):
        raise InvalidInput(f"expected a run, not {run!r:.60}", remedy="Pass `peer.run(...)`.")
    if labels is not None and not isinstance(labels, Mapping):
        raise InvalidInput('labels are given by name, as in {"read_customer": ["pii"]}')
    internals.check_version()
    runner.install()
    by_name = {name: list(texts_of("labels", given)) for name, given in (labels or {}).items()}
    governor = _Governor(Gates(run, by_name, set(texts_of("ungated", ungated))))
    governed = governor.agent(agent)
    governor.find_labelled()
    return cast("A", governed)


class _Governed:
    """Mixed into the agent's own class, so that a clone or a changed agent stays governed."""

    _governor: _Governor

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "hooks" and not isinstance(value, Hooks):
            value = Hooks(self._governor.gates, value)
        elif name == "handoffs":
            value = [self._governor.handoff(one) for one in value]
        elif name == "tools":
            # A `RunState` that is read back looks here for the agents behind tools.
            value = [self._governor.with_governed_agent(one) for one in value]
        super().__setattr__(name, value)

    def _fednode_adopt(self, agent: Agent[Any]) -> Agent[Any]:
        """Governs an agent that a tool, a hook or a guardrail of this one runs."""
        return _Governor(self._governor.gates, adopts=True).agent(agent)

    async def get_all_tools(self, run_context: RunContextWrapper[Any]) -> list[Tool]:
        """The framework asks before every model call, and the answer includes MCP tools."""
        self._governor.check(cast("Agent[Any]", self))
        runner.govern_inner_runs(self._fednode_adopt)
        await self._governor.find_labelled_in_servers(run_context)
        tools = await cast("Agent[Any]", super()).get_all_tools(run_context)
        return [self._governor.tool(tool) for tool in tools]


class _Governor:
    def __init__(self, gates: Gates, *, adopts: bool = False) -> None:
        self.gates = gates
        self._adopts = adopts
        # The names in `labels=` that only an MCP server can still account for.
        self._unmatched: set[str] = set()
        # By id. Each original is kept, so that its id is not used again.
        self._agents: dict[int, tuple[Agent[Any], Agent[Any]]] = {}
        self._handoffs: dict[int, Handoff[Any, Any]] = {}

    def agent(self, original: Any) -> Agent[Any]:
        if not isinstance(original, Agent):
            raise InvalidInput(f"expected an agents.Agent, not {original!r:.60}")
        if isinstance(original, _Governed):
            if original._governor is self or self._adopts:
                return original
            raise InvalidInput(
                f"{original.name!r} is already governed", remedy="Govern the first agent only."
            )
        if isinstance(original, SandboxAgent):
            raise Ungovernable(f"{original.name!r} is a sandbox agent, whose tools have no gate")
        if id(original) not in self._agents:
            kind = type(original)
            mixed = type(kind.__name__, (_Governed, kind), {"_governor": self})
            governed: Agent[Any] = object.__new__(mixed)
            vars(governed).update(vars(copy.copy(original)))
            self._agents[id(original)] = original, governed
            governed.tools = original.tools
            governed.hooks, governed.handoffs = original.hooks, original.handoffs
            self.check(governed)
            for tool in governed.tools:
                self.tool(tool)
        return self._agents[id(original)][1]

    def check(self, agent: Agent[Any]) -> None:
        self.gates.check_allowed(hosted.without_gate(agent, hosted.model_of(agent)))
        if any(id(one) not in self._handoffs for one in agent.handoffs):
            raise Ungovernable(
                f"a hand-off was appended to {agent.name!r} after it was governed",
                remedy="Assign `agent.handoffs = [...]`, or add it before `govern`.",
            )

    def find_labelled(self) -> None:
        self._unmatched = set(self.gates.labels)
        reached = [governed for _, governed in self._agents.values()]
        for agent in reached:
            model = hosted.model_of(agent)
            self._unmatched -= {agent.name, model, *hosted.without_gate(agent, model)}
            self._unmatched -= {getattr(tool, "qualified_name", "") for tool in agent.tools}
        self._unmatched -= {one.tool_name for one in self._handoffs.values()}
        if not any(agent.mcp_servers for agent in reached):
            self._check_matched()

    async def find_labelled_in_servers(self, context: RunContextWrapper[Any]) -> None:
        for _, agent in list(self._agents.values()):
            if self._unmatched and agent.mcp_servers:
                self._unmatched -= {tool.name for tool in await agent.get_mcp_tools(context)}
        self._check_matched()

    def with_governed_agent(self, tool: Tool) -> Tool:
        inner = internals.agent_behind(tool) if isinstance(tool, FunctionTool) else None
        if inner is None or (governed := self.agent(inner)) is inner:
            return tool
        return internals.running(cast("FunctionTool", tool), governed)

    def tool(self, tool: Tool) -> Tool:
        tool = self.with_governed_agent(tool)
        if not isinstance(tool, FunctionTool):
            self.gates.check_allowed({tool.name: f"the {type(tool).__name__} {tool.name!r}"})
            return tool
        return self.gates.tool(tool)

    def handoff(self, given: Any) -> Handoff[Any, Any]:
        if id(given) in self._handoffs:
            return self._handoffs[id(given)]
        original = given if isinstance(given, Handoff) else handoff(given)
        gated = self.gates.handoff(original, self.agent)
        self._handoffs[id(gated)] = gated
        return gated

    def _check_matched(self) -> None:
        if self._unmatched:
            raise Ungovernable(
                f"labels= names {min(self._unmatched)!r}, which is no tool, agent or model",
                remedy="Correct the name. As it is, no step would get those labels.",
            )
