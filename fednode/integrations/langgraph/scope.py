"""Where one use of a graph is recorded, and what it follows."""

from __future__ import annotations

import hashlib
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fednode.errors import FednodeError, NoRun
from fednode.graph.names import check_lineage
from fednode.graph.node import Node
from fednode.integrations.langgraph.attempts import Attempts
from fednode.integrations.langgraph.notes import Sources, labels_of
from fednode.partition.proposal import Proposal
from fednode.sdk import ambient
from fednode.sdk.client import Client
from fednode.sdk.ends import Ends
from fednode.sdk.run import Run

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


@dataclass(frozen=True)
class Scope:
    settings: Settings
    lineage: str
    actor: str | None
    entry: Sources = field(default_factory=dict)
    # Tells whatever encloses the graph of each step and outcome in it.
    reached: Callable[[Node], None] = lambda _node: None
    # By task, each admitted node that has not ended, and the ends of what it has done.
    unfinished: dict[str, tuple[Node, Ends]] = field(default_factory=dict)

    def attempts(
        self, kind: str, name: str, fields: Mapping[str, Any], parents: Sources, stem: str
    ) -> Attempts:
        settings = self.settings
        proposal = Proposal(
            kind,
            self.lineage,
            name,
            list(parents),
            fields,
            actor=self.actor,
            zone=None if parents else settings.zone,
            labels=settings.labels.get(name),
            run_labels=True,
        )
        return Attempts(settings.client, proposal.encode(), stem, labels_of(parents))


def outermost_scope(settings: Settings, configurable: Mapping[str, Any]) -> Scope:
    if settings.lineage is None:
        try:
            return _within(settings, ambient.current_run("the graph"))
        except NoRun:
            pass
    prefix = settings.lineage or f"{settings.client.partition}/langgraph"
    thread = str(configurable.get("thread_id") or uuid.uuid4())
    return Scope(settings, _lineage_of(prefix, thread), settings.actor)


def _lineage_of(prefix: str, thread: str) -> str:
    try:
        if "/" not in thread and not thread.startswith("_"):
            return check_lineage(f"{prefix}/{thread}")
    except FednodeError:
        pass
    return f"{prefix}/{hashlib.sha256(thread.encode(errors='surrogatepass')).hexdigest()}"


def _within(settings: Settings, run: Run) -> Scope:
    start, report = run.cursor.branch()
    entry = {ref: run.client.get(ref).envelope.labels for ref in start.last}
    ends = Ends(entry)

    def reached(node: Node) -> None:
        with ends.lock:
            ends.add(node)
            report(tuple(ends.now()))

    return Scope(settings, run.lineage, settings.actor or run.actor, entry, reached)
