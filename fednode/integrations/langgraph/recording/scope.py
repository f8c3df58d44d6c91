"""Where one use of a graph is recorded, and what it follows."""

from __future__ import annotations

import hashlib
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fednode.errors import FednodeError, NoRun
from fednode.graph.fields.values import hide_figures
from fednode.graph.names import check_lineage
from fednode.graph.node import Node
from fednode.graph.proposal import Proposal
from fednode.integrations.langgraph.pauses.approvals import Answers
from fednode.integrations.langgraph.recording.attempts import TaskAttempts
from fednode.integrations.langgraph.recording.notes import Sources, labels_of
from fednode.sdk.client.client import Client
from fednode.sdk.run import ambient
from fednode.sdk.run.cursor import Ends
from fednode.sdk.run.run import Run

# Its key in a config. LangGraph keeps a key that starts like this out of checkpoints and traces.
SCOPE = "__fednode_scope"


@dataclass(frozen=True)
class Settings:
    """The arguments of `govern`."""

    client: Client
    lineage: str | None
    actor: str | None
    zone: str | None
    labels: Mapping[str, Iterable[str]]
    state_keys: frozenset[str] | None
    ungated: frozenset[str] = frozenset()
    # The names that `labels` may have.
    names: frozenset[str] = frozenset()

    def inside(self, outer: Settings) -> Settings:
        """For a graph that runs in another. It keeps what either `govern` asked for."""
        keys = [one for one in (self.state_keys, outer.state_keys) if one is not None]
        return replace(
            self,
            labels={
                name: sorted({*self.labels.get(name, ()), *outer.labels.get(name, ())})
                for name in {*self.labels, *outer.labels}
            },
            state_keys=frozenset.intersection(*keys) if keys else None,
            ungated=self.ungated | outer.ungated,
        )


@dataclass(frozen=True)
class GraphScope:
    settings: Settings
    lineage: str
    actor: str | None
    entry: Sources = field(default_factory=dict)
    # Tells whatever encloses the graph of each step and outcome in it.
    reached: Callable[[Node], None] = lambda _node: None
    # By task, each admitted node that has not ended, and the ends of what it has done.
    unfinished: dict[str, tuple[Node, Ends]] = field(default_factory=dict)
    # By step, the results of tools, for a graph with no checkpointer.
    results: dict[str, Any] = field(default_factory=dict)
    apart: IsolatedNode | None = None
    # The run has earlier steps. It is looked up only for a graph with a node that is kept apart.
    has_past: bool = False
    # In a turn that the first release began, what the outermost node waited for.
    first_release: Answers | None = None

    @property
    def is_apart(self) -> bool:
        return self.apart is not None and self.apart.holds

    @property
    def binds_types(self) -> bool:
        """The first release recorded no classes, and its approvals must still work."""
        return self.first_release is None

    def in_turn(self, lineage: str) -> GraphScope:
        """A turn that is resumed inside another run must still find what it has done."""
        return self if lineage in ("", self.lineage) else replace(self, lineage=lineage)

    def note(self, node: Node) -> None:
        """Of each step and outcome that is made here."""
        if self.apart is not None:
            self.apart.see(node)
        self.reached(node)

    def attempts(
        self,
        kind: str,
        name: str,
        fields: Mapping[str, Any],
        parents: Sources,
        stem: str = "",
        *,
        narrow: bool = False,
        framework: bool = False,
        labels: Iterable[str] = (),
    ) -> TaskAttempts:
        """`framework` is for a step that is LangGraph's own, and no call of a tool."""
        settings = self.settings
        proposal = Proposal(
            kind,
            self.lineage,
            name,
            list(parents),
            fields,
            actor=self.actor,
            zone=None if parents else settings.zone,
            labels=(*settings.labels.get(name, ()), *labels),
            run_labels=not (narrow or self.is_apart),
        ).encode()
        proposal.framework = framework
        if framework:
            hide_figures(proposal.fields)
        return TaskAttempts(
            settings.client, proposal, stem, labels_of(parents), not self.binds_types
        )


class IsolatedNode:
    """A node with a narrower `input_schema`, which the labels of its run do not reach.

    The steps inside it are kept apart too, until one of them gains a label. From then on they
    take their run's labels, since only the peer sees every task and thread.
    """

    def __init__(self, labels: Iterable[str], outer: IsolatedNode | None) -> None:
        self._labels = frozenset(labels)
        self._outer = outer
        self.holds = True

    def see(self, node: Node) -> None:
        if not self._labels.issuperset(node.header.envelope.labels):
            self.holds = False
        if self._outer is not None:
            self._outer.see(node)


def outermost_scope(settings: Settings, configurable: Mapping[str, Any]) -> GraphScope:
    if settings.lineage is None:
        try:
            return _within(settings, ambient.current_run("the graph"))
        except NoRun:
            pass
    prefix = settings.lineage or f"{settings.client.partition}/langgraph"
    thread = str(configurable.get("thread_id") or uuid.uuid4())
    return GraphScope(settings, _lineage_of(prefix, thread), settings.actor)


def _lineage_of(prefix: str, thread: str) -> str:
    try:
        if "/" not in thread and not thread.startswith("_"):
            return check_lineage(f"{prefix}/{thread}")
    except FednodeError:
        pass
    return f"{prefix}/{hashlib.sha256(thread.encode(errors='surrogatepass')).hexdigest()}"


def _within(settings: Settings, run: Run) -> GraphScope:
    start, report = run.cursor.branch()
    entry = {ref: run.client.get(ref).envelope.labels for ref in start.last}
    ends = Ends(entry)

    def reached(node: Node) -> None:
        with ends.lock:
            ends.add(node)
            report(tuple(ends.now()))

    return GraphScope(settings, run.lineage, settings.actor or run.actor, entry, reached)
