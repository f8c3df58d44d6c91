"""Makes a governed copy of an agent, and of every agent that it can reach."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, cast

from agents import Agent, FunctionTool, Handoff, RunContextWrapper, Tool, handoff
from agents.sandbox import SandboxAgent

from fednode.errors import InvalidInput, Ungovernable
from fednode.integrations.openai_agents import internals
from fednode.integrations.openai_agents.gates import Gates, Hooks
from fednode.partition.proposal import texts_of
from fednode.sdk.run import Run

A = TypeVar("A", bound=Agent[Any])

# Raw request keys by which a provider runs tools of its own.
_HOSTED_SETTINGS = {"tools", "prompt", "web_search_options"}


def govern(
    agent: A,
    run: Run | None = None,
    *,
    labels: Mapping[str, Iterable[str]] | None = None,
    ungated: Iterable[str] = (),
) -> A:
    """Returns a copy to use as before. With no `run`, each use takes the enclosing one.

    `labels` go on the steps of those names. `ungated` names tools that may run with no gate.
    """
    if run is not None and not isinstance(run, Run):
        raise InvalidInput(f"expected a run, not {run!r:.60}", remedy="Pass `peer.run(...)`.")
    if labels is not None and not isinstance(labels, Mapping):
        raise InvalidInput('labels are given by name, as in {"read_customer": ["pii"]}')
    internals.check_version()
    by_name = {name: list(texts_of("labels", given)) for name, given in (labels or {}).items()}
    governor = _Governor(Gates(run, by_name), set(texts_of("ungated", ungated)))
    return cast("A", governor.agent(agent))


class _Governed:
    """Mixed into the agent's own class, so that a clone or a changed agent stays governed."""

    _governor: _Governor

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "hooks" and not isinstance(value, Hooks):
            value = Hooks(self._governor.gates, value)
        elif name == "handoffs":
            value = [self._governor.handoff(one) for one in value]
        super().__setattr__(name, value)

    async def get_all_tools(self, run_context: RunContextWrapper[Any]) -> list[Tool]:
        """The framework asks before every model call, and the answer includes MCP tools."""
        self._governor.check(cast("Agent[Any]", self))
        tools = await cast("Agent[Any]", super()).get_all_tools(run_context)
        return [self._governor.tool(tool) for tool in tools]


class _Governor:
    def __init__(self, gates: Gates, ungated: set[str]) -> None:
        self.gates = gates
        self._ungated = ungated
        # By id. Each original is kept, so that its id is not used again.
        self._agents: dict[int, tuple[Agent[Any], Agent[Any]]] = {}
        self._handoffs: dict[int, Handoff[Any, Any]] = {}

    def agent(self, original: Any) -> Agent[Any]:
        if not isinstance(original, Agent):
            raise InvalidInput(f"expected an agents.Agent, not {original!r:.60}")
        if isinstance(original, _Governed):
            if original._governor is self:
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
            governed.tools = list(original.tools)
            governed.hooks, governed.handoffs = original.hooks, original.handoffs
            self.check(governed)
            for tool in governed.tools:
                self.tool(tool)
        return self._agents[id(original)][1]

    def check(self, agent: Agent[Any]) -> None:
        if agent.prompt is not None:
            self._check_allowed("prompt", "a stored prompt, which may bring hosted tools")
        for extra in (agent.model_settings.extra_body, agent.model_settings.extra_args):
            if isinstance(extra, Mapping) and (hosted := extra.keys() & _HOSTED_SETTINGS):
                for setting in sorted(hosted):
                    self._check_allowed(setting, f"the model setting {setting!r}")
        if any(id(one) not in self._handoffs for one in agent.handoffs):
            raise Ungovernable(
                f"a hand-off was appended to {agent.name!r} after it was governed",
                remedy="Assign `agent.handoffs = [...]`, or add it before `govern`.",
            )

    def tool(self, tool: Tool) -> Tool:
        if not isinstance(tool, FunctionTool):
            self._check_allowed(tool.name, f"the {type(tool).__name__} {tool.name!r}")
            return tool
        if (inner := internals.agent_behind(tool)) is not None:
            tool = internals.running(tool, self.agent(inner))
        return self.gates.tool(tool)

    def handoff(self, given: Any) -> Handoff[Any, Any]:
        if id(given) in self._handoffs:
            return self._handoffs[id(given)]
        original = given if isinstance(given, Handoff) else handoff(given)
        gated = self.gates.handoff(original, self.agent)
        self._handoffs[id(gated)] = gated
        return gated

    def _check_allowed(self, name: str, what: str) -> None:
        if name not in self._ungated:
            raise Ungovernable(
                f"fednode cannot gate {what}",
                remedy=f"Remove it, or let it run with no gate: govern(..., ungated=[{name!r}]).",
            )
