"""One run of a governed agent, and the options that govern it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import Agent, RunContext
from pydantic_ai.toolsets import FunctionToolset, ToolsetTool

from fednode.errors import Ungovernable
from fednode.graph.node import Refused
from fednode.integrations.common import hosted_tools
from fednode.integrations.pydantic_ai import internals, secrets
from fednode.integrations.pydantic_ai.conversation import AgentConversation
from fednode.integrations.pydantic_ai.messages import Transcriber
from fednode.sdk.run.run import Run


@dataclass(frozen=True)
class AgentTerms:
    """What `govern` was told."""

    run: Run | None
    labels: Mapping[str, frozenset[str]]
    ungated: frozenset[str]
    # The names in `labels` that the agent itself must account for.
    expected: frozenset[str] = frozenset()
    # The tools whose parameters have been seen.
    known_tools: set[str] = field(default_factory=set)

    def around(self, inner: AgentTerms | None) -> AgentTerms:
        """For an agent that runs inside one with these terms."""
        if inner is None:
            return AgentTerms(None, self.labels, self.ungated, known_tools=self.known_tools)
        names = self.labels.keys() | inner.labels.keys()
        labels = {one: frozenset(self.labels_of(one) + inner.labels_of(one)) for one in names}
        ungated = self.ungated | inner.ungated
        return AgentTerms(inner.run, labels, ungated, inner.expected, inner.known_tools)

    def labels_of(self, *names: str) -> list[str]:
        return sorted({label for name in names for label in self.labels.get(name, ())})

    def check_allowed(self, without_gate: Mapping[str, str]) -> None:
        hosted_tools.check_allowed(without_gate, self.ungated)


class AgentVisit:
    def __init__(
        self,
        agent: Agent[Any, Any],
        terms: AgentTerms,
        conversation: AgentConversation,
        output_type: Any,
    ) -> None:
        self.name = agent.name or "agent"
        self.terms = terms
        self.conversation = conversation
        # The refusals for which the run is about to pause, by their calls' ids.
        self.waiting: dict[str | None, Refused] = {}
        # The tools for which the program gave a result that no step has.
        self.supplied: set[str] = set()
        self.has_gates = False
        self.output_context: RunContext[Any] | None = None
        self._output_secrets: list[secrets.JsonSchema] = []
        self._unmatched = set(terms.expected) - terms.ungated - {self.name}
        self._unmatched -= set(_function_names(output_type or agent.output_type))

    def learn_tools(self, tools: Mapping[str, ToolsetTool[Any]]) -> None:
        for name, tool in tools.items():
            # A bridge's arguments are those of any tool, and so stay unknown.
            if not internals.is_bridge(name):
                secrets.learn(name, tool.args_validator, tool.tool_def.parameters_json_schema)
                self.terms.known_tools.add(name)
                self._unmatched.discard(name)

    def check_not_durable(self, capabilities: Iterable[Any]) -> None:
        if internals.is_durable(capabilities):
            raise Ungovernable(f"{self.name!r} runs in a durable workflow, which has no gate")

    def before_request(self, context: RunContext[Any], models: Iterable[str]) -> None:
        self._unmatched -= set(models)
        if (manager := context.tool_manager) is not None:
            # These include the output tools, which no capability's toolset wraps.
            self.learn_tools(manager.tools or {})
            if self._unmatched:
                manager.toolset.apply(self._match_hidden_tools)
        if self._unmatched:
            raise Ungovernable(
                f"labels= names {min(self._unmatched)!r}, which is no tool, agent or model",
                remedy="Correct the name. If only a sub-agent or a later turn has it, list it in "
                "`dynamic=` too.",
            )

    def learn_output(self, agent_run: Any) -> None:
        for validator, offered in internals.text_outputs(agent_run):
            self._output_secrets += secrets.schemas_with_secrets(validator, offered)

    def transcriber(self) -> Transcriber:
        lineage = self.conversation.run.lineage
        return Transcriber(lineage, self.terms.known_tools, self._output_secrets)

    def _match_hidden_tools(self, toolset: object) -> None:
        """A `prepare` function may keep one from the first request."""
        if isinstance(toolset, FunctionToolset):
            self._unmatched -= {
                name
                for name, tool in toolset.tools.items()
                if tool.prepare is not None or toolset.id == internals.AGENTS_OWN_TOOLS
            }


VISIT: ContextVar[AgentVisit | None] = ContextVar("fednode_pydantic_visit", default=None)


def _function_names(output: Any) -> Iterator[str]:
    if isinstance(output, list | tuple):
        for one in output:
            yield from _function_names(one)
    elif callable(output):
        yield getattr(output, "__name__", "")
    elif output is not None:
        # A marker, such as `ToolOutput`.
        for held in ("output", "outputs", "output_function"):
            yield from _function_names(getattr(output, held, None))
