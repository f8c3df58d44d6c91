"""An `@entrypoint` as a graph of one node, whose state is the function's arguments."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import replace
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.constants import END, START
from langgraph.pregel import Pregel
from langgraph.types import Command

from fednode.errors import Ungovernable
from fednode.integrations.langgraph.gates.nodes import NodePlace
from fednode.integrations.langgraph.internals import PREVIOUS, Task, merged_configurable
from fednode.integrations.langgraph.recording.open_steps import RUNNING
from fednode.integrations.langgraph.recording.scope import SCOPE, Settings

# In a checkpoint's metadata. An entrypoint writes to no channel before its turn ends.
_LINEAGE = "fednode_lineage"


def is_entrypoint(graph: Any) -> bool:
    return (
        type(graph) is Pregel
        and len(graph.nodes) == 1
        and {START, END, PREVIOUS} <= graph.channels.keys()
    )


def gated_entrypoint(
    graph: Any, settings: Settings, gated: Callable[[Any, Any, NodePlace], Any]
) -> dict[str, Any]:
    """Its nodes. `gated` puts the gate around one."""
    ((name, node),) = graph.nodes.items()
    # Only a cache policy uses the cache, and a task's is not known until the task is called.
    if graph.cache is not None or graph.cache_policy is not None:
        raise Ungovernable(
            f"the entrypoint {name!r} has a cache, and a cache hit would skip the gate",
            remedy="Remove `cache` and each `cache_policy`, or cache inside a task.",
        )
    function = node.bound.func or node.bound.afunc
    first, *others = inspect.signature(function).parameters

    def named(given: Any, config: RunnableConfig) -> dict[str, Any]:
        if "previous" not in others:
            return {first: given}
        return {first: given, "previous": Task(config).read([PREVIOUS]).get(PREVIOUS)}

    place = NodePlace(name, settings, [START], None, [PREVIOUS], [START])
    node = gated(node, _Given(lambda arguments, _: arguments[first], node.bound), place)
    return {name: node.copy({"bound": _Given(named, node.bound)})}


class _Given(Runnable[Any, Any]):
    """Changes a runnable's input. A sequence would add a run to traces, and break `interrupt()`."""

    def __init__(self, change: Callable[[Any, Any], Any], bound: Runnable[Any, Any]) -> None:
        self._change = change
        self._bound = bound

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return self._bound.invoke(self._change(input, config), config, **kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await self._bound.ainvoke(self._change(input, config), config, **kwargs)


class KeepsItsRun(Pregel[Any, Any, Any, Any]):
    """A turn that is resumed inside another run must still find its steps and its labels."""

    def stream(self, input: Any, config: Any = None, **kwargs: Any) -> Iterator[Any]:
        saver = self._resumed_from(input)
        saved = saver.get_tuple(self._thread(config)) if saver else None
        return super().stream(input, _in_run_of(saved, config), **kwargs)

    async def astream(self, input: Any, config: Any = None, **kwargs: Any) -> AsyncIterator[Any]:
        saver = self._resumed_from(input)
        saved = await saver.aget_tuple(self._thread(config)) if saver else None
        chunks: Any = super().astream(input, _in_run_of(saved, config), **kwargs)
        try:
            async for chunk in chunks:
                yield chunk
        finally:
            await chunks.aclose()

    def _resumed_from(self, given: Any) -> BaseCheckpointSaver[Any] | None:
        # Inside a step, the enclosing graph has found the run.
        resumes = RUNNING.get() is None and (given is None or isinstance(given, Command))
        saver = self.checkpointer
        return saver if resumes and isinstance(saver, BaseCheckpointSaver) else None

    def _thread(self, config: RunnableConfig) -> RunnableConfig:
        return {"configurable": merged_configurable(self.config, config)}


def _in_run_of(saved: CheckpointTuple | None, config: RunnableConfig) -> RunnableConfig:
    scope = config["configurable"][SCOPE]
    lineage = saved.metadata.get(_LINEAGE, scope.lineage) if saved else scope.lineage
    return {
        **config,
        "configurable": {**config["configurable"], SCOPE: replace(scope, lineage=lineage)},
        "metadata": {**(config.get("metadata") or {}), _LINEAGE: lineage},
    }
