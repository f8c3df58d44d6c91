"""An admitted node or tool call while it runs, and the steps that are made inside it."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import Any

from fednode.errors import FednodeError, InvalidInput, LimitExceeded, NoRun
from fednode.graph import kinds
from fednode.graph.node import Node, Refused
from fednode.graph.values import (
    RESERVED_PREFIX,
    TYPES_FIELD,
    Unencodable,
    check_new_fields,
    encode_fields,
)
from fednode.integrations.langgraph.approvals import Answers
from fednode.integrations.langgraph.notes import Sources
from fednode.integrations.langgraph.scope import Scope, Settings
from fednode.partition.proposal import Proposal
from fednode.sdk import ambient
from fednode.sdk.client import Client, Committed
from fednode.sdk.cursor import Position
from fednode.sdk.ends import Ends
from fednode.sdk.keys import key_about
from fednode.sdk.resuming import RESULT_FIELD, describe
from fednode.sdk.run import Run
from fednode.sdk.trail import Trail
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb

RUNNING: ContextVar[Work | None] = ContextVar("fednode_langgraph_work", default=None)


def current_run() -> Run:
    """Inside a governed node or tool: a run whose steps are recorded within that step."""
    work = RUNNING.get()
    if work is None:
        raise NoRun("current_run was called outside a governed node")
    return work.run


class Work:
    def __init__(
        self, scope: Scope, step: Node, task_id: str, answers: Answers, earlier: Sequence[Node] = ()
    ) -> None:
        """`earlier` are the admitted attempts that had the same input."""
        self.scope = scope
        self.step = step
        self.task_id = task_id
        self.answers = answers
        # Inner steps follow the first attempt, so that a later one finds them and their approvals.
        anchor = earlier[0] if earlier else step
        self.entry: Sources = {anchor.ref: list(anchor.header.envelope.labels)}
        self.ends = Ends()
        self._earlier = earlier
        # Tool calls that wait for an approval, and a failure that a `ToolNode` might hide.
        self.waiting: list[Refused] = []
        self.failure: FednodeError | None = None
        # By name and fields, the refusals of the calls that it made itself.
        self.refused: dict[str, Refused] = {}
        # The name of a tool that is about to start, and that is admitted already.
        self.admitted_tool: str | None = None
        self._lock = threading.Lock()
        self._calls: Counter[str] = Counter()
        # A retry repeats the inner steps, where the return from an interrupt resumes them.
        failures = sum(status_of(attempt) == "failed" for attempt in earlier)
        self._stem = f"{anchor.header.ref.id[:8].hex()}.{failures}"
        self.run = Run(Trail(_Watched(self), scope.lineage, scope.actor, None, ()))
        scope.reached(step)

    @contextmanager
    def running(self) -> Iterator[None]:
        token = RUNNING.set(self)
        self.run.cursor.start_at(Position(tuple(self.entry), self._stem))
        try:
            with ambient.within(self.run):
                yield
        finally:
            RUNNING.reset(token)

    def inner_scope(self, settings: Settings | None = None) -> Scope:
        return replace(
            self.scope,
            settings=settings or self.scope.settings,
            entry=self.entry | self.ends.now(),
            reached=self.ends.add,
        )

    def stem_for(self, name: str) -> str:
        with self._lock:
            self._calls[name] += 1
            return f"{self._stem}>call:{name}:{self._calls[name]}"

    def end(self, status: str, fields: Mapping[str, Any]) -> Node:
        if self._earlier:
            self._add_earlier_work(self.ends)
        return record_outcome(self.scope, self.step, status, fields, list(self.ends.now()))

    def fail(self, error: Exception) -> Node | None:
        try:
            return self.end("failed", describe(error))
        except FednodeError as failure:
            error.add_note(f"fednode could not record this failure of {self.step.ref}: {failure}")
            return None

    @cached_property
    def earlier_ends(self) -> Sources:
        """What earlier attempts did. LangGraph hands back their tasks' results past the gate."""
        ends = Ends()
        if self._earlier:
            self._add_earlier_work(ends)
        return ends.now()

    def _add_earlier_work(self, ends: Ends) -> None:
        """What ended inside an earlier attempt, perhaps in another process, feeds this one too."""
        client, attempts = self.scope.settings.client, {one.ref for one in self._earlier}
        for node in client.query(self.scope.lineage, descendants_of=self._earlier[0]):
            if node.kind != kinds.OUTCOME or node.parents[0] not in attempts:
                ends.add(node)


def status_of(step: Node) -> str | None:
    return None if step.outcome is None else str(step.outcome["status"])


def record_outcome(
    scope: Scope, step: Node, status: str, fields: Mapping[str, Any], inner: Sequence[str] = ()
) -> Node:
    outcome = Proposal(
        kinds.OUTCOME,
        scope.lineage,
        step.name,
        [step.ref, *inner],
        key=key_about(step, kinds.OUTCOME),
        actor=scope.actor,
        record={"status": status},
    ).encode()
    outcome.fields.extend(_outputs(fields))
    node = scope.settings.client.send([outcome])[0].node
    scope.reached(node)
    return node


def _outputs(fields: Mapping[str, Any]) -> list[pb.Field]:
    """The effect has happened, so no result may cost a step its outcome."""
    own = {TYPES_FIELD} if fields.keys() == {RESULT_FIELD, TYPES_FIELD} else set()
    for shape in (fields, {RESULT_FIELD: fields}):
        with suppress(InvalidInput, LimitExceeded):
            encoded = encode_fields(shape, lenient=True)
            check_new_fields(encoded)
            if not any(name.startswith(RESERVED_PREFIX) for name in shape.keys() - own):
                return encoded
    return encode_fields({RESULT_FIELD: Unencodable("<a result too large to store>")})


class _Watched(Client):
    """Whatever is committed through the run, in any thread, becomes a parent of the outcome."""

    def __init__(self, work: Work) -> None:
        super().__init__(work.scope.settings.client.endpoint)
        self._ends = work.ends

    def send(self, proposals: Sequence[api.Proposal]) -> list[Committed]:
        receipts = super().send(proposals)
        for receipt in receipts:
            self._ends.add(receipt.node)
        return receipts
