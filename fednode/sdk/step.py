"""A step whose block runs only once it is admitted, and whose result is recorded after."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Any, Self

from fednode.errors import (
    AlreadyRecorded,
    Closed,
    FednodeError,
    InDoubt,
    InvalidInput,
    LimitExceeded,
)
from fednode.graph import kinds
from fednode.graph.node import Node
from fednode.graph.values import RESERVED_PREFIX, check_body_size, encode_fields
from fednode.partition.draft import name_set
from fednode.partition.proposal import Proposal
from fednode.sdk.arguments import fields_of
from fednode.sdk.attempts import derived_key
from fednode.sdk.awaiting import in_thread
from fednode.sdk.trail import Trail
from fednode.v1 import node_pb2 as pb

_MOST_ERROR_CHARS = 65_536


class Step:
    def __init__(self, trail: Trail, proposal: Proposal) -> None:
        self._trail = trail
        self._proposal = proposal
        self._node: Node | None = None
        self._outputs: dict[str, pb.Field] = {}
        self._labels: list[str] = []
        self._running = False
        self.outcome: Node | None = None

    @property
    def node(self) -> Node:
        if self._node is None:
            raise InvalidInput("the step has not been admitted", remedy="Enter it with `with`.")
        return self._node

    @property
    def ref(self) -> str:
        """The step itself. Passing the `Step` as a parent names its result instead."""
        return self.node.ref

    @property
    def parent_ref(self) -> str:
        return (self.outcome or self.node).ref

    def output(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Adds fields to the outcome, which is committed when the block ends."""
        self._check_running()
        fields = encode_fields(fields_of(values, named), lenient=True)
        if reserved := [one.name for one in fields if one.name.startswith(RESERVED_PREFIX)]:
            raise InvalidInput(f"the field {reserved[0]!r} has a reserved name")
        self._add_outputs(fields)

    def label(self, *labels: str) -> None:
        """Labels the result, and so everything that descends from it."""
        self._check_running()
        self._labels = name_set("a label", [*self._labels, *labels])

    def __enter__(self) -> Self:
        if self._node is not None:
            raise InvalidInput("a step runs once", remedy="Call `run.step` again for another.")
        cursor = self._trail.cursor
        self._before = cursor.get()
        attempt = self._trail.attempt(self._proposal)
        node = attempt.committed.node
        if attempt.committed.replayed and not self._proposal.idempotent:
            cursor.set(self._before)
            raise _met_again(self._trail.client.get(node))
        self._node, self._key, self._running = node, attempt.key, True
        self._entered = cursor.get().last
        cursor.set(cursor.get()._replace(inside=attempt.stem))
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._running = False
        cursor = self._trail.cursor
        last = cursor.get().last
        cursor.set(self._before._replace(last=last))
        if error is None:
            self._record("ok", last)
        # After a cancellation or an interrupt, nobody knows whether the step took effect.
        elif isinstance(error, Exception):
            # Outputs that leave no room for the error must not cost the step its outcome.
            with suppress(LimitExceeded):
                self._add_outputs(encode_fields(describe(error), lenient=True))
            try:
                self._record("failed", last)
            except FednodeError as failure:
                error.add_note(f"fednode could not record this failure of {self.ref}: {failure}")

    async def __aenter__(self) -> Self:
        return await in_thread(self.__enter__)

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        await in_thread(partial(self.__exit__, kind, error, trace), shielded=True)

    def _add_outputs(self, fields: list[pb.Field]) -> None:
        outputs = self._outputs | {field.name: field for field in fields}
        check_body_size(list(outputs.values()))
        self._outputs = outputs

    def _record(self, status: str, last: tuple[str, ...]) -> None:
        # Steps inside the block may have fed its result, so their labels must reach it.
        inner = () if last == self._entered else last
        outcome = Proposal(
            kinds.OUTCOME,
            self._trail.lineage,
            self.node.name,
            parents=[self.ref, *inner],
            key=derived_key(self._key, "/outcome"),
            actor=self.node.actor,
            labels=self._labels,
            record={"status": status},
        ).encode()
        outcome.fields.extend(field for _, field in sorted(self._outputs.items()))
        self.outcome = self._trail.client.send([outcome])[0].node
        self._trail.cursor.move_to(self.outcome.ref, *(() if inner else last[1:]))

    def _check_running(self) -> None:
        if not self._running:
            raise Closed("the step is not running", remedy="Call this inside its `with` block.")


def describe(error: BaseException) -> dict[str, str]:
    try:
        message = str(error)[:_MOST_ERROR_CHARS]
    except Exception:  # The error's own code failed, and the failure must still be recorded.
        message = ""
    return {"error": message, "error_type": type(error).__qualname__}


def _met_again(step: Node) -> FednodeError:
    if step.outcome is None:
        return InDoubt(f"{step.name!r} was admitted as {step.ref}, and has no outcome")
    return AlreadyRecorded(
        f"{step.name!r} has already run in {step.lineage}, as {step.ref}",
        remedy="Use a new lineage for a new run.",
    )
