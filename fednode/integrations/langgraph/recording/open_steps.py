"""An admitted node or tool call while it runs, and the steps that are made inside it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import Any

from fednode.errors import FednodeError, InvalidInput, LimitExceeded, NoRun
from fednode.graph import kinds
from fednode.graph.fields.values import (
    RESERVED_PREFIX,
    TYPES_FIELD,
    Unencodable,
    check_new_fields,
    encode_fields,
)
from fednode.graph.node import Node, Refused
from fednode.integrations.common.queues import check_job, working_in
from fednode.integrations.common.ungoverned import OUTSIDE
from fednode.integrations.langgraph.pauses.approvals import WAITING_FIELD, Answers
from fednode.integrations.langgraph.pauses.questions import ANSWERS_FIELD, Questions
from fednode.integrations.langgraph.recording import masks
from fednode.integrations.langgraph.recording.attempts import TaskAttempts
from fednode.integrations.langgraph.recording.earlier_work import EarlierWork, Feed, earlier_work
from fednode.integrations.langgraph.recording.notes import Sources, labels_of
from fednode.integrations.langgraph.recording.scope import GraphScope, IsolatedNode, Settings
from fednode.sdk.client.client import Client, Committed
from fednode.sdk.concurrency import if_abandoned
from fednode.sdk.run import keys
from fednode.sdk.run.cursor import Cursor, Ends, Position
from fednode.sdk.run.outcomes import describe, outcome_for, send_outcome
from fednode.sdk.run.recorder import Recorder
from fednode.sdk.run.results.restoring import RESULT_FIELD
from fednode.sdk.run.run import Run
from fednode.sdk.run.step import PAUSES
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb

RUNNING: ContextVar[CallSite | None] = ContextVar("fednode_langgraph_work", default=None)

_OPEN: list[CallSite] = []


def open_sites() -> list[CallSite]:
    """Those that are running, in any thread."""
    return list(_OPEN)


def current_run() -> Run:
    """A run for steps inside the current node or tool."""
    work = RUNNING.get()
    if work is None:
        raise NoRun("current_run was called outside a governed node")
    check_job("current_run")
    return work.run


class CallSite:
    """Where calls are made for a governed graph: in a step, or in a router."""

    def __init__(self, scope: GraphScope, entry: Sources, stem: str, answers: Answers) -> None:
        self.scope = scope
        self.entry = entry
        self.answers = answers
        self.questions = Questions(answers.task, scope.settings.client)
        self.ends = Ends()
        self._met: set[str] = set()
        self._declared: set[str] = set()
        # Tool calls that wait for an approval, and a failure that a `ToolNode` might hide.
        self.waiting: list[Refused] = []
        self.failure: FednodeError | None = None
        # By name and fields, the refusals of the calls that it made itself.
        self.refused: dict[tuple[bytes, ...], Refused] = {}
        # A tool that is admitted already: its name, and its arguments if they may have changed.
        self.admitted_tool: tuple[str, list[pb.Field] | None] | None = None
        self.has_ended = False
        self._lock = threading.Lock()
        self._calls: dict[str, int] = {}
        self._stem = self.call_stem = stem
        self.cursor = Cursor(())
        self._recorder: Recorder | None = None
        self._run: Callable[[], Run | None] = lambda: None

    @property
    def run(self) -> Run:
        # Held weakly: a cycle would keep each step's input until the collector came by.
        if (run := self._run()) is None:
            self._run = weakref.ref(run := _RunAtSite(self))
        return run

    def recorder(self) -> Recorder:
        with self._lock:
            if self._recorder is None:
                lineage, actor = self.scope.lineage, self.scope.actor
                self._recorder = Recorder(_Watched(self), lineage, actor, None, self.cursor)
            return self._recorder

    @property
    def is_open(self) -> bool:
        return self in _OPEN

    def shares_run_with(self, other: CallSite) -> bool:
        return self.scope.lineage == other.scope.lineage

    @contextmanager
    def running(self) -> Iterator[None]:
        token, pauses = RUNNING.set(self), PAUSES.set(self.questions)
        # What the graph's caller said of itself does not hold for a node's threads and tasks.
        outside = OUTSIDE.set(0)
        self.cursor.start_at(Position(tuple(self.entry), self._stem))
        _OPEN.append(self)
        try:
            with working_in(self.run):
                yield
        finally:
            _OPEN.remove(self)
            OUTSIDE.reset(outside)
            PAUSES.reset(pauses)
            RUNNING.reset(token)

    def sources(self) -> Sources:
        """Between them they carry each label that it has been given, or has gained."""
        return self.entry | self.ends.now()

    def inner_scope(self, settings: Settings | None = None) -> GraphScope:
        """`settings` are those of a governed graph that runs in it."""
        scope = replace(self.scope, entry=self.sources(), reached=self._reached, has_past=False)
        if settings is None:
            return scope
        actor = settings.actor or scope.actor
        return replace(scope, settings=settings.inside(scope.settings), actor=actor)

    def admit_call(self, attempts: TaskAttempts) -> Node:
        """Parallel calls start in any order, so one that waited finds its refusal by its values."""
        client, prefix = attempts.client, keys.calls_of(self.call_stem, attempts.proposal.name)
        refusal = self.answers.claim(
            client, lambda one: _stem_of(one).startswith(prefix) and attempts.is_same(one)
        )
        taken = {_stem_of(one) for one in self.answers.refusals(client)}
        stem = refusal and _stem_of(refusal)
        while not stem or (refusal is None and stem in taken):
            stem = self.next_stem(prefix)
        return replace(attempts, stem=stem).admit()

    def next_stem(self, prefix: str) -> str:
        with self._lock:
            self._calls[prefix] = self._calls.get(prefix, 0) + 1
            return keys.numbered(prefix, self._calls[prefix])

    def take_admission(self, name: str, arguments: Callable[[], list[pb.Field]]) -> bool:
        """True, once, for the call that this step was admitted for."""
        with self._lock:
            tool, admitted = self.admitted_tool or (None, None)
            if self.has_ended or tool != name or (admitted is not None and admitted != arguments()):
                return False
            self.admitted_tool = None
            return True

    def _reached(self, node: Node) -> None:
        self.ends.add(node)
        self._met.add(node.ref)
        self._declared.update(node.header.core.labels)
        # It can no longer feed this outcome, so it feeds the enclosing one.
        if self.has_ended:
            self.scope.reached(node)


def _stem_of(attempt: Node) -> str:
    return keys.without_count(attempt.key)


class OpenStep(CallSite):
    def __init__(
        self,
        scope: GraphScope,
        step: Node,
        task_id: str,
        answers: Answers,
        earlier: Sequence[Node] = (),
    ) -> None:
        """`earlier` are the admitted attempts that had the same input."""
        # Inner steps follow the first attempt, so that a later one finds them and their approvals.
        anchor = earlier[0] if earlier else step
        # A retry repeats the inner steps, where the return from an interrupt resumes them.
        failures = sum(status_of(attempt) == "failed" for attempt in earlier)
        stem = keys.task_block(anchor, failures)
        super().__init__(scope, {anchor.ref: list(anchor.header.envelope.labels)}, stem, answers)
        self.step = step
        self.task_id = task_id
        self._earlier = earlier
        self.tasks_called = 0
        # Several steps may share a LangGraph task. Its answers go in the task's own outcome.
        self.hears_answers = task_id == answers.task.id
        scope.note(step)
        if_abandoned(lambda: self.end("interrupted", {}))

    def keep_apart(self) -> None:
        apart = IsolatedNode(labels_of(self.entry), self.scope.apart)
        self.scope = replace(self.scope, apart=apart)
        apart.see(self.step)
        if self._earlier:
            ends = (one.outcome["ref"] for one in self._earlier if one.outcome)
            work = self._earlier_work()
            for node in (*work.nodes, *work.stand_ins, *map(self.scope.settings.client.get, ends)):
                apart.see(node)

    def end(self, status: str, fields: Mapping[str, Any]) -> Node:
        feed = self._earlier_work().joined_to(self.ends) if self._earlier else Feed({})
        self.has_ended = True
        fields = {**fields, **self.questions.answered()} if self.hears_answers else fields
        inner = [ref for ref in self.ends.now() | feed.parents if ref != self.step.ref]
        return record_outcome(self.scope, self.step, status, fields, inner, feed.labels)

    def pause(self, error: BaseException) -> None:
        self.end("interrupted", self.questions.asked(error) or {})

    def fail(self, error: Exception) -> Node | None:
        try:
            return self.end("failed", describe(error))
        except FednodeError as failure:
            error.add_note(f"fednode could not record this failure of {self.step.ref}: {failure}")
            return None

    def feed_after(self, ends: Sources) -> Feed:
        """For a task. LangGraph hands back the results of earlier attempts' tasks past the gate."""
        earlier, carried = self._earlier_feed, labels_of(ends)
        if not ends:
            return earlier
        lacking = {
            ref: labels
            for ref, labels in earlier.parents.items()
            if not (carried.issuperset(labels) or self.ends.follows(ref))
        }
        return Feed(ends | lacking, [one for one in earlier.labels if one not in self._declared])

    @cached_property
    def _earlier_feed(self) -> Feed:
        return self._earlier_work().joined_to(Ends()) if self._earlier else Feed({})

    def _earlier_work(self) -> EarlierWork:
        """What ended inside an earlier attempt, perhaps in another process, feeds this one too."""
        client = self.scope.settings.client
        return earlier_work(client, self._earlier, self.task_id, self._met, self.tasks_called)


def status_of(step: Node) -> str | None:
    return None if step.outcome is None else str(step.outcome["status"])


def record_outcome(
    scope: GraphScope,
    step: Node,
    status: str,
    fields: Mapping[str, Any],
    inner: Sequence[str] = (),
    labels: Sequence[str] = (),
) -> Node:
    outcome = outcome_for(step, status, also=inner, actor=scope.actor, labels=labels)
    node = send_outcome(scope.settings.client, outcome, _outputs(masks.masked(dict(fields))))
    scope.note(node)
    return node


def _outputs(fields: Mapping[str, Any]) -> list[pb.Field]:
    """The effect has happened, so no result may cost a step its outcome."""
    own = {TYPES_FIELD} if fields.keys() - {ANSWERS_FIELD} == {RESULT_FIELD, TYPES_FIELD} else set()
    for shape in (fields, {RESULT_FIELD: fields}):
        with suppress(InvalidInput, LimitExceeded):
            encoded = encode_fields(shape, lenient=True)
            check_new_fields(encoded)
            if not any(name.startswith(RESERVED_PREFIX) for name in shape.keys() - own):
                return encoded
    return encode_fields({RESULT_FIELD: Unencodable("<a result too large to store>")})


class _RunAtSite(Run):
    """Most nodes and routers make no step through their run, and so need no recorder."""

    def __init__(self, site: CallSite) -> None:
        self._site = site

    @property
    def lineage(self) -> str:
        return self._site.scope.lineage

    @property
    def cursor(self) -> Cursor:
        return self._site.cursor

    @property
    def _recorder(self) -> Recorder:  # type: ignore[override]
        return self._site.recorder()


class _Watched(Client):
    """Whatever is committed through the run, in any thread, becomes a parent of the outcome."""

    def __init__(self, site: CallSite) -> None:
        super().__init__(site.scope.settings.client.endpoint)
        self._site = site

    def send(self, proposals: Sequence[api.Proposal]) -> list[Committed]:
        scope = self._site.inner_scope()
        receipts = super().send([*map(_kept_apart, proposals)] if scope.is_apart else proposals)
        for receipt in receipts:
            scope.note(receipt.node)
        return receipts


def _kept_apart(proposal: api.Proposal) -> api.Proposal:
    apart = api.Proposal()
    apart.CopyFrom(proposal)
    apart.run_labels = False
    return apart


def waited_for(client: Client, attempt: Node) -> list[str]:
    if attempt.kind == kinds.REFUSAL:
        return [attempt.ref] if attempt.record["approvable"] else []
    if attempt.outcome is None or status_of(attempt) != "interrupted":
        return []
    outcome = client.get(attempt.outcome["ref"])
    return list(outcome.fields.get(WAITING_FIELD, ()))
