"""A step whose block runs only once it is admitted, and whose result is recorded after."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

from fednode.errors import AlreadyRecorded, Closed, FednodeError, InvalidInput, LimitExceeded
from fednode.graph import kinds
from fednode.graph.fields.values import RESERVED_PREFIX, check_new_fields, encode_fields
from fednode.graph.node import Node
from fednode.graph.proposal import Proposal, held_labels
from fednode.sdk.argument_checks import fields_of
from fednode.sdk.concurrency import (
    Errand,
    admitted,
    admitting,
    awaitable,
    if_abandoned,
    in_thread,
    is_exposed,
    wait_for,
)
from fednode.sdk.run.comparison import begins_with_counted_step
from fednode.sdk.run.cursor import Cursor, Ends, Position, on_our_behalf
from fednode.sdk.run.outcomes import describe, outcome_for, send_outcome
from fednode.sdk.run.recorder import Recorder
from fednode.sdk.run.resume import Action
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb

if TYPE_CHECKING:
    from fednode.sdk.run.patience import StepPatience

T = TypeVar("T")


class Pauses(Protocol):
    """For a framework that stops to ask a person by raising, and then runs the code again."""

    def asked(self, error: BaseException) -> Mapping[str, Any] | None:
        """The fields of an interrupted outcome, or None if the error is no such pause."""

    def skip(self, attempts: Sequence[Node]) -> None:
        """Told of the earlier attempts at a step that will not run, and so will not ask."""


PAUSES: ContextVar[Pauses | None] = ContextVar("fednode_pauses", default=None)


class Step:
    """Admitted when its `with` block starts. Afterwards, `outcome` is its result's node."""

    def __init__(
        self, recorder: Recorder, proposal: Proposal, patience: StepPatience | None = None
    ) -> None:
        self._recorder = recorder
        self._patience = patience
        self._proposal = proposal
        self._node: Node | None = None
        self._outputs: dict[str, pb.Field] = {}
        self._labels: list[str] = []
        self._inner = Ends()
        self._running = False
        self.outcome: Node | None = None

    @property
    def node(self) -> Node:
        """The admitted node."""
        if self._node is None:
            raise InvalidInput("the step has not been admitted", remedy="Enter it with `with`.")
        return self._node

    @property
    def ref(self) -> str:
        """That node's ref.

        Passing the `Step` itself as a parent names its result instead.
        """
        return self.node.ref

    @property
    def fields(self) -> dict[str, Any]:
        """Its inputs, as stored."""
        return self.node.fields

    @property
    def parent_ref(self) -> str:
        return (self.outcome or self.node).ref

    @property
    def cursor(self) -> Cursor:
        return self._recorder.cursor

    @property
    def outside(self) -> Position:
        """Where its caller stands while it has begun and not ended."""
        return self._before._replace(last=self._entered, replaying=False)

    def arguments_now(self) -> list[pb.Field] | None:
        """Its fields as the program's own objects now give them, if they can be stored."""
        try:
            return encode_fields(self._proposal.fields or {})
        except FednodeError:
            return None

    def output(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Adds fields to the outcome.

        The outcome is committed when the block ends.
        """
        self._check_running()
        fields = encode_fields(fields_of(values, named), lenient=True)
        if reserved := [one.name for one in fields if one.name.startswith(RESERVED_PREFIX)]:
            raise InvalidInput(f"the field {reserved[0]!r} has a reserved name")
        self.output_encoded(fields)

    def label(self, *labels: str) -> None:
        """Labels the result and its descendants.

        It waits until the peer has stored the labels.
        """
        self._check_running()
        self._labels = held_labels([*self._labels, *labels])
        request = api.LabelResultRequest(step=self.ref, labels=held_labels(labels))
        self._recorder.client.endpoint.call(request, api.LabelResultResponse)

    alabel = awaitable(label, shielded=True)

    def begin(self) -> bool:
        """True if the work may now run. False if it ran before, and `outcome` is its result."""
        begin = partial(admitted, self._begin, self._withdraw_unentered)
        return begin() if self._patience is None else self._patience.bear(begin)

    async def abegin(self) -> bool:
        return await self._admitting(self.begin)

    async def _admitting(self, admit: Callable[[], T]) -> T:
        begin = partial(admitting, admit, self._withdraw_unentered)
        return await (begin() if self._patience is None else self._patience.abear(begin))

    def end(self, error: BaseException | None = None) -> None:
        if error is not None and not self.cursor.origin.is_here:
            # A child that was forked inside the block is leaving. The step is its parent's.
            return
        if is_exposed():
            with on_our_behalf() as context:
                wait_for(Errand(partial(self._end, error), context), must_run=True)
        else:
            self._end(error)

    def _begin(self) -> bool:
        if self._node is not None:
            raise InvalidInput("a step runs once", remedy="Call `run.step` again for another.")
        cursor = self._recorder.cursor
        self._before = cursor.get()
        node, stem = self._admit()
        self._node, self._entered = node, cursor.get().last
        if self.outcome is not None:
            # A result that had inner steps descends from all that went before it.
            waited = () if len(self.outcome.parents) > 1 else self._entered[1:]
            cursor.move_to(self.outcome, waited, replaying=True)
            return False
        self._running = True
        cursor.set(cursor.get()._replace(inside=stem, blocks=(*self._before.blocks, self._inner)))
        return True

    def _withdraw(self) -> None:
        """Its caller went away before the block began, so the next try may run it."""
        self._running = False
        self._recorder.set_aside(self._attempt, self._before)
        if not self._attempt.committed.replayed:
            self._send_outcome("interrupted", [])

    def _withdraw_unentered(self) -> None:
        """Its caller went away, perhaps before `_begin`. Only a claim holds anything by then."""

    def _end(self, error: BaseException | None) -> None:
        self._running = False
        cursor = self._recorder.cursor
        cursor.set(cursor.get()._replace(inside=self._before.inside, blocks=self._before.blocks))
        pauses = PAUSES.get()
        if error is None:
            self._record("ok")
        elif pauses is not None and (asked := pauses.asked(error)) is not None:
            with suppress(LimitExceeded):
                self.output_encoded(encode_fields(asked, lenient=True))
            self._record("interrupted")
        else:
            try:
                self._record_error(error)
            except FednodeError as failure:
                error.add_note(f"fednode could not record this failure of {self.ref}: {failure}")

    def _record_error(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            # Outputs that leave no room for the error must not cost the step its outcome.
            with suppress(LimitExceeded):
                self.output_encoded(encode_fields(describe(error), lenient=True))
            self._record("failed")
        elif self._labels:
            # Nobody knows whether a cancelled step took effect, so no outcome can hold its labels.
            note = Proposal(
                kinds.DIVERGENCE,
                self._recorder.lineage,
                self.node.name,
                parents=[self.ref],
                fields={"how": "cancelled"},
                actor=self._proposal.actor,
                labels=self._labels,
            )
            self._recorder.client.send([note.encode()])

    def give_back(self) -> None:
        """For a recorded step that cannot be resumed: a retry loop must not make it a new one."""
        self._recorder.give_back(self._attempt, self._before)

    def __enter__(self) -> Self:
        if not self.begin():
            self.give_back()
            raise AlreadyRecorded(
                f"{self.node.name!r} has already run in {self.node.lineage}, as {self.ref}",
                remedy="A `with` block cannot be skipped. Use `run.call` or `@run.recorded` to "
                "resume, or a new lineage for a new run.",
            )
        return self

    def __exit__(
        self, _kind: object, error: BaseException | None, _trace: TracebackType | None
    ) -> None:
        self.end(error)

    async def __aenter__(self) -> Self:
        return await self._admitting(self.__enter__)

    async def __aexit__(
        self, _kind: object, error: BaseException | None, _trace: TracebackType | None
    ) -> None:
        await in_thread(partial(self.end, error), shielded=True)

    def _admit(self) -> tuple[Node, str]:
        """The admitted node, and the key under which the steps inside it are counted."""
        self._attempt = attempt = self._recorder.attempt(self._proposal, self._patience)
        node, self.outcome = attempt.committed.node, attempt.decision.outcome
        if attempt.decision.action is Action.RUN:
            if_abandoned(self._withdraw)
            self._rejoin_inner_steps(node, attempt.superseded)
        elif pauses := PAUSES.get():
            pauses.skip(attempt.superseded)
        return node, attempt.call.reservation.stem

    def _rejoin_inner_steps(self, retry: Node, superseded: Sequence[Node]) -> None:
        """A retry resumes the steps inside an earlier attempt, and repeats none of them."""
        cursor = self._recorder.cursor
        if superseded:
            self._recorder.superseded[retry.ref] = {earlier.ref for earlier in superseded}
        for earlier in superseded:
            if begins_with_counted_step(self._recorder.client, earlier):
                cursor.move_to(earlier, cursor.get().last[1:], replaying=True)
                return

    def output_encoded(self, fields: list[pb.Field]) -> None:
        outputs = self._outputs | {field.name: field for field in fields}
        check_new_fields(list(outputs.values()))
        self._outputs = outputs

    def _record(self, status: str) -> None:
        # Steps inside the block may have fed its result, so their labels must reach it.
        last = self._recorder.cursor.parents()
        labelled = (ref for ref, labels in self._inner.now().items() if labels)
        inner = dict.fromkeys((*(() if last == self._entered else last), *sorted(labelled)))
        self.outcome = self._send_outcome(status, list(inner))
        self._recorder.cursor.move_to(self.outcome, last[1:] if last == self._entered else ())

    def _send_outcome(self, status: str, inner: list[str]) -> Node:
        actor, fields = self._proposal.actor, (one for _, one in sorted(self._outputs.items()))
        outcome = outcome_for(self.node, status, also=inner, actor=actor, labels=self._labels)
        return send_outcome(self._recorder.client, outcome, fields)

    def _check_running(self) -> None:
        self.cursor.check_process()
        if not self._running:
            raise Closed("the step is not running", remedy="Call this inside its `with` block.")
