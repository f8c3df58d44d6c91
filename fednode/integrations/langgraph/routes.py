"""A graph's declared routes, as a topology."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

from langgraph.constants import END, START
from langgraph.graph.state import CompiledStateGraph


@dataclass(frozen=True)
class Routes:
    """What `routes` returns."""

    # In the CAGE form. Its terminal node is LangGraph's `__end__`.
    topology: dict[str, Any]
    # The nodes that do not declare where they lead. The topology lets them lead anywhere.
    unknown: list[str]
    # For each barrier, the nodes that it waits for.
    barriers: list[tuple[list[str], str]]
    subgraphs: dict[str, Routes]


def routes(graph: CompiledStateGraph[Any, Any, Any, Any]) -> Routes:
    """A graph's declared routes, as a topology.

    Read from the builder, because `get_graph` draws an undeclared route as going to the end.
    """
    builder = graph.builder
    names = [*builder.nodes, END]
    barriers = sorted((list(sources), target) for sources, target in builder.waiting_edges)
    leads: dict[str, set[str]] = {name: set() for name in (START, *builder.nodes)}
    unknown = set()
    for sources, target in [*(([a], b) for a, b in builder.edges), *barriers]:
        for source in sources:
            leads[source].add(target)
    for source, branches in builder.branches.items():
        for branch in branches.values():
            leads[source].update((branch.ends or {}).values())
            if not branch.ends:
                unknown.add(source)
    for name, spec in builder.nodes.items():
        leads[name].update(spec.ends or ())
        # With no edge at all, a node either ends its lane or jumps, and nothing tells which.
        if not spec.ends and (not leads[name] or _returns_command(spec.runnable)):
            unknown.add(name)
        if spec.error_handler_node:
            leads[name].add(spec.error_handler_node)
    edges = {
        name: [source for source in builder.nodes if source in unknown or name in leads[source]]
        for name in names
    }
    subgraphs = {
        name: routes(spec.runnable)
        for name, spec in builder.nodes.items()
        if isinstance(spec.runnable, CompiledStateGraph)
    }
    topology = {"nodes": names, "parentEdges": edges, "terminalNode": END}
    return Routes(topology, sorted(unknown), barriers, subgraphs)


def _returns_command(runnable: Any) -> bool:
    function = getattr(runnable, "func", None) or getattr(runnable, "afunc", None)
    return "Command" in str(inspect.get_annotations(function).get("return")) if function else False
