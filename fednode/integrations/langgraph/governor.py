"""`govern`: a copy of a compiled graph, with a gate around each node."""

from __future__ import annotations

import copy
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import cache, partial, wraps
from typing import Any, Self, TypeVar, cast

from langchain_core.runnables import RunnableConfig, RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase
from langgraph.channels import EphemeralValue
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.constants import START
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

from fednode.errors import InvalidInput, Ungovernable
from fednode.graph.names import check_lineage
from fednode.graph.proposal import texts_of
from fednode.integrations.common.background import note_caller
from fednode.integrations.common.queues import check_job, follow_queues
from fednode.integrations.common.threads import follow_threads
from fednode.integrations.langgraph import internals
from fednode.integrations.langgraph.gates import calls, hosted, stores  # noqa: F401 - `calls` registers itself
from fednode.integrations.langgraph.gates.entrypoints import (
    KeepsItsRun,
    gated_entrypoint,
    is_entrypoint,
)
from fednode.integrations.langgraph.gates.nodes import NodeGate, NodePlace, NoteWriter
from fednode.integrations.langgraph.gates.reducers import guarded
from fednode.integrations.langgraph.gates.retry_policies import sparing_refusals
from fednode.integrations.langgraph.gates.routers import gated_writer
from fednode.integrations.langgraph.gates.state_edits import (
    EDIT,
    admitted_command,
    is_edit,
    record_unwritten,
    unwritten,
)
from fednode.integrations.langgraph.gates.tasks import AskingOnce
from fednode.integrations.langgraph.gates.threads import carried
from fednode.integrations.langgraph.gates.tool_code import follow_runs
from fednode.integrations.langgraph.gates.tool_node import gate_inner_wrappers, gated_tools
from fednode.integrations.langgraph.recording.notes import (
    CHANNEL,
    GraphNotes,
    NotesChannel,
    saved_notes,
)
from fednode.integrations.langgraph.recording.open_steps import RUNNING
from fednode.integrations.langgraph.recording.scope import (
    SCOPE,
    GraphScope,
    Settings,
    outermost_scope,
)
from fednode.integrations.langgraph.survey import check_middleware, survey
from fednode.sdk.client.client import Client, holds_runs
from fednode.sdk.concurrency import in_thread

G = TypeVar("G", bound=Pregel[Any, Any, Any, Any])


def govern(
    graph: G,
    peer: Client,
    *,
    lineage: str | None = None,
    actor: str | None = None,
    zone: str | None = None,
    labels: Mapping[str, Iterable[str]] | None = None,
    state_keys: Iterable[str] | None = None,
    ungated: Iterable[str] = (),
    dynamic: Iterable[str] = (),
) -> G:
    """Returns a governed copy of a graph.

    Each thread is recorded under `lineage`. With none, the graph joins the enclosing run.
    """
    internals.check_names()
    if not isinstance(peer, Client):
        raise InvalidInput(f"expected a peer from fednode.connect or open, not {peer!r:.60}")
    if labels is not None and not isinstance(labels, Mapping):
        raise InvalidInput('labels are given by name, as in {"read_customer": ["pii"]}')
    found, allowed = survey(graph), frozenset(texts_of("ungated", ungated))
    names = {*found.names, *texts_of("dynamic", dynamic)}
    settings = Settings(
        peer,
        None if lineage is None else check_lineage(lineage),
        actor,
        zone,
        {name: texts_of(f"the labels of {name!r}", on) for name, on in (labels or {}).items()},
        None if state_keys is None else frozenset(texts_of("state_keys", state_keys)),
        allowed,
        frozenset({*names, *allowed, EDIT, stores.READ} - {START}),
    )
    governed = _governed(graph, settings)
    hosted.check_allowed(found.hosted, settings.ungated)
    _check_labelled(settings)
    check_middleware(found)
    for store in found.stores:
        stores.watch(store)
    follow_threads(carried)
    follow_queues()
    hosted.follow_models()
    follow_runs()
    gate_inner_wrappers()
    _govern_inner_graphs()
    return cast("G", governed)


def _check_labelled(settings: Settings) -> None:
    """A label under a mistyped name would be on no step."""
    names = settings.names
    for name in settings.labels:
        if name not in names:
            nearest = "".join(
                f" Did you mean {one!r}?" for one in get_close_matches(str(name), names, 1)
            )
            raise Ungovernable(
                f"`labels` names {name!r}, which is no node, tool or model of the graph",
                remedy=f"If the graph gets it only as it runs, add dynamic=[{name!r}].{nearest}",
            )


@cache
def _govern_inner_graphs() -> None:
    """A graph that a governed node or tool calls, such as a sub-agent, is governed by that."""

    def governing(name: str) -> Any:
        stream = getattr(Pregel, name)

        @wraps(stream)
        def call(graph: Any, input: Any, config: Any = None, **kwargs: Any) -> Any:
            site = RUNNING.get()
            if site is None or isinstance(graph, GovernedGraph):
                # Any graph may have a governed one as a node.
                return stream(graph, input, internals.for_resuming(input, config), **kwargs)
            return getattr(_governed(graph, site.scope.settings), name)(input, config, **kwargs)

        return call

    for name in ("stream", "astream"):
        setattr(Pregel, name, governing(name))


class GovernedGraph(Pregel[Any, Any, Any, Any]):
    fednode_settings: Settings

    def copy(self, update: dict[str, Any] | None = None) -> Self:
        copied = super().copy(update)
        copied.fednode_settings = self.fednode_settings
        return copied

    def stream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        def chunks() -> Iterator[Any]:
            _note_outermost_caller()
            scope, given = self._scope(config), input
            if is_edit(input):
                given = admitted_command(scope, input, self._notes(config))
            yield from super(GovernedGraph, self).stream(given, _with(config, scope), **kwargs)

        return chunks()

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        _note_outermost_caller()
        scope = await in_thread(partial(self._scope, config))
        if is_edit(input):
            input = await in_thread(
                partial(admitted_command, scope, input, await self._anotes(config))
            )
        chunks: Any = super().astream(input, _with(config, scope), **kwargs)
        try:
            async for chunk in chunks:
                yield chunk
        finally:
            await chunks.aclose()

    # These two stream in a pool's threads, which would not show who called.
    def batch(self, *args: Any, **kwargs: Any) -> Any:
        _note_outermost_caller()
        return super().batch(*args, **kwargs)

    def batch_as_completed(self, *args: Any, **kwargs: Any) -> Any:
        _note_outermost_caller()
        return super().batch_as_completed(*args, **kwargs)

    def bulk_update_state(self, config: RunnableConfig, supersteps: Any) -> RunnableConfig:
        if updates := self._own_unwritten(supersteps):
            record_unwritten(self._scope(config), updates, self._notes(config))
        return super().bulk_update_state(config, supersteps)

    async def abulk_update_state(self, config: RunnableConfig, supersteps: Any) -> RunnableConfig:
        if updates := self._own_unwritten(supersteps):
            notes = await self._anotes(config)
            await in_thread(lambda: record_unwritten(self._scope(config), updates, notes))
        return await super().abulk_update_state(config, supersteps)

    def _own_unwritten(self, supersteps: Any) -> list[Sequence[Any]]:
        """The graph that holds the checkpointer records them, also for its subgraphs."""
        return unwritten(supersteps) if isinstance(self.checkpointer, BaseCheckpointSaver) else []

    def _notes(self, config: RunnableConfig | None) -> GraphNotes:
        saver, where = self.checkpointer, self._where(config)
        return saved_notes(
            saver.get_tuple(where) if isinstance(saver, BaseCheckpointSaver) else None
        )

    async def _anotes(self, config: RunnableConfig | None) -> GraphNotes:
        saver, where = self.checkpointer, self._where(config)
        has_saver = isinstance(saver, BaseCheckpointSaver)
        return saved_notes(await cast("Any", saver).aget_tuple(where) if has_saver else None)

    def _where(self, config: RunnableConfig | None) -> RunnableConfig:
        return {"configurable": internals.merged_configurable(self.config, config)}

    def _scope(self, config: RunnableConfig | None) -> GraphScope:
        settings, work = self.fednode_settings, RUNNING.get()
        if work is not None:
            check_job("a graph")
            return work.inner_scope(settings)
        scope = outermost_scope(settings, self._where(config)["configurable"])
        gates = (node.bound for node in self.nodes.values() if isinstance(node.bound, NodeGate))
        if all(gate.place.narrowed_to is None for gate in gates):
            return scope
        return replace(scope, has_past=holds_runs(settings.client, scope.lineage))


class GovernedStateGraph(GovernedGraph, CompiledStateGraph[Any, Any, Any, Any]):
    pass


class GovernedEntrypoint(GovernedGraph, KeepsItsRun):
    pass


def _note_outermost_caller() -> None:
    if RUNNING.get() is None:
        note_caller()


def _with(config: RunnableConfig | None, scope: GraphScope) -> RunnableConfig:
    config = config or {}
    return {**config, "configurable": {**config.get("configurable", {}), SCOPE: scope}}


def _governed(graph: Any, settings: Settings) -> GovernedGraph:
    if isinstance(graph, GovernedGraph):
        raise InvalidInput("the graph is governed already")
    if is_entrypoint(graph):
        return _governed_entrypoint(graph, settings)
    if type(graph) is not CompiledStateGraph:
        raise Ungovernable(
            f"a {type(graph).__name__} cannot be governed",
            remedy="Pass what StateGraph.compile() returns, or an @entrypoint.",
        )
    governed: Any = copy.copy(graph)
    governed.__class__, governed.fednode_settings = GovernedStateGraph, settings
    keys = frozenset(graph.builder.channels)
    whole = keys & {*graph.builder.schemas[graph.builder.state_schema]}
    triggers = frozenset(trigger for node in graph.nodes.values() for trigger in node.triggers)
    lasting = {name for name in triggers if not isinstance(graph.channels[name], EphemeralValue)}
    state = {key: guarded(graph.channels[key]) for key in keys}
    governed.channels = {**graph.channels, **state, CHANNEL: NotesChannel(lasting)}
    governed.retry_policy = sparing_refusals(graph.retry_policy)
    governed.nodes = {}
    for name, node in graph.nodes.items():
        _check_not_cached(name, node.cache_policy or graph.cache_policy)
        tools = _with_gated_tools(node.bound)
        # A router has a schema of its own, and a tool can ask for the whole state.
        reaches_all = bool(graph.builder.branches.get(name)) or tools is not None
        given = [node.channels] if isinstance(node.channels, str) else node.channels
        is_narrow = name != START and not reaches_all and not whole <= set(given)
        place = NodePlace(
            name, settings, node.triggers, given if is_narrow else None, keys, triggers
        )
        governed.nodes[name] = _gated(node, tools or node.bound, place)
    return cast("GovernedGraph", governed)


def _governed_entrypoint(graph: Any, settings: Settings) -> GovernedGraph:
    governed: Any = copy.copy(graph)
    governed.__class__, governed.fednode_settings = GovernedEntrypoint, settings
    governed.channels = {**graph.channels, CHANNEL: NotesChannel(())}
    governed.retry_policy = sparing_refusals(graph.retry_policy)
    governed.nodes = gated_entrypoint(graph, settings, _gated)
    return cast("GovernedGraph", governed)


def _gated(node: Any, bound: Any, place: NodePlace) -> Any:
    is_graph = isinstance(bound, CompiledStateGraph) or is_entrypoint(bound)
    if is_graph and not isinstance(bound, GovernedGraph):
        bound = _governed(bound, place.settings)
    # LangGraph reads and edits a subgraph's state through these.
    subgraphs = [
        one if isinstance(one, GovernedGraph) else _governed(one, place.settings)
        for one in ([bound] if is_graph and node.subgraphs else node.subgraphs)
    ]
    notes = NoteWriter(place)
    return node.copy(
        {
            "bound": bound if place.name == START else NodeGate(place, AskingOnce(bound)),
            "writers": [*(gated_writer(one, notes.routing) for one in node.writers), notes],
            "subgraphs": subgraphs,
            "retry_policy": node.retry_policy and sparing_refusals(node.retry_policy),
        }
    )


def _with_gated_tools(bound: Any) -> Any:
    """None unless it is a `ToolNode`, perhaps under `with_fallbacks`, `with_config` or the like."""
    for wrapper, part in ((RunnableWithFallbacks, "runnable"), (RunnableBindingBase, "bound")):
        if isinstance(bound, wrapper) and (inner := _with_gated_tools(getattr(bound, part))):
            return bound.model_copy(update={part: inner})
    return gated_tools(bound) if isinstance(bound, ToolNode) else None


def _check_not_cached(name: str, cache_policy: object) -> None:
    if cache_policy is not None and name != START:
        raise Ungovernable(
            f"the node {name!r} has a cache policy, and a cache hit would skip its gate",
            remedy="Remove the cache policy, or cache inside the node.",
        )
