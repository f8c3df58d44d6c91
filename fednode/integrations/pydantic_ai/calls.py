"""A call of a tool or an output function as a step, wherever its gate stands."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic_ai import ApprovalRequired, CallDeferred, ModelRetry, RunContext, ToolFailed
from pydantic_ai.messages import ToolReturn

from fednode.errors import StepFailed, Ungovernable
from fednode.graph import kinds
from fednode.graph.fields.argument_types import RECEIVER, Receiver, check_not_reserved, receiver_of
from fednode.graph.fields.values import encode_fields
from fednode.graph.node import Node, Refused
from fednode.integrations.common import call_values
from fednode.integrations.common.queues import working_in
from fednode.integrations.pydantic_ai import history, secrets
from fednode.integrations.pydantic_ai.visit import AgentVisit
from fednode.sdk.run import ambient, keys
from fednode.sdk.run.ambient import having
from fednode.sdk.run.results.restoring import result_of
from fednode.sdk.run.results.storing import error_in, output_result
from fednode.sdk.run.step import PAUSES, Step
from fednode.v1 import node_pb2 as pb

Body = Callable[[], Awaitable[Any]]


@dataclass
class EnclosingCall:
    """The step that the calling code is inside."""

    visit: AgentVisit
    name: str
    # Its fields as they were then, since a wrapper may change an argument in place.
    spelt: list[pb.Field]
    # The key under which the steps inside it are counted.
    block: str
    # The inner gates that have let the call through on this admission.
    passed: set[object] = field(default_factory=set)
    # By name, how many conversations have begun inside it.
    begun: Counter[str] = field(default_factory=Counter)

    def next_stem(self, name: str) -> str:
        self.begun[name] += 1
        return keys.numbered(keys.calls_of(self.block, name), self.begun[name])


ADMITTED: ContextVar[EnclosingCall | None] = ContextVar("fednode_pydantic_admitted", default=None)


class NotAdmitted(Exception):
    """Tells this call's own refusal from one that a step inside it has raised."""

    def __init__(self, refused: Refused) -> None:
        super().__init__(refused.refusal.name)
        self.refused = refused

    @property
    def for_model(self) -> str:
        refused = self.refused
        return f"{refused.refusal.name} was refused, and did not run. {refused.for_model}"


def spelt(fields: Mapping[str, Any]) -> list[pb.Field]:
    return encode_fields(fields, lenient=True)


def json_fields(arguments: Mapping[str, Any], schemas: list[secrets.JsonSchema]) -> dict[str, Any]:
    fields = call_values.arguments(secrets.bound(arguments, schemas))
    check_not_reserved(fields, RECEIVER)
    return fields


def function_fields(
    schema: Any, arguments: Mapping[str, Any], context: RunContext[Any]
) -> dict[str, Any]:
    """An approval also binds the function's object, and the `deps` if it can reach them."""
    fields = call_values.arguments(secrets.with_excluded_bound(arguments, schema))
    check_not_reserved(fields, RECEIVER)
    return fields | bound_to(schema.function, {"deps": context.deps} if schema.takes_ctx else {})


def bound_to(function: object, given: Mapping[str, object]) -> dict[str, Any]:
    held = [] if (receiver := receiver_of(function)) is None else [receiver]
    return {RECEIVER: Receiver(*held, given=given)} if held or given else {}


async def as_tool(
    visit: AgentVisit, context: RunContext[Any], name: str, fields: Mapping[str, Any], body: Body
) -> Any:
    """A refusal is the model's to read, or pauses the run."""
    visit.waiting.pop(context.tool_call_id, None)
    try:
        return await as_step(visit, context, name, fields, body)
    except NotAdmitted as error:
        if not (refused := error.refused).approvable:
            raise ToolFailed(error.for_model) from None
    except Refused as inner:
        # A sub-agent or a governed function inside the tool waits, and so the tool does.
        if not (refused := inner).approvable:
            raise
    visit.waiting[context.tool_call_id] = refused
    refusal = refused.refusal
    about = {"refusal": refusal.ref, "name": refusal.name, "reason": refused.for_model}
    raise ApprovalRequired({**about, "rules": list(refused.rules)})


async def as_output(
    visit: AgentVisit, context: RunContext[Any], name: str, fields: Mapping[str, Any], body: Body
) -> Any:
    """The framework cannot pause for an output function."""
    try:
        return await as_step(visit, context, name, fields, body)
    except NotAdmitted as error:
        if error.refused.approvable:
            raise error.refused from None
        raise ModelRetry(error.for_model) from None


async def as_step(
    visit: AgentVisit, context: RunContext[Any], name: str, fields: Mapping[str, Any], body: Body
) -> Any:
    conversation, outer = visit.conversation, ADMITTED.get()
    is_inner = outer is not None and outer.visit is visit
    await conversation.take_up(history.last_response(context.messages))
    run = ambient.current_run(name) if is_inner else conversation.run

    def step_for(key: str | None) -> Step:
        return run.step(kinds.TOOL, name, fields, labels=visit.terms.labels_of(name), key=key)

    with nullcontext() if is_inner else conversation.apart():
        try:
            if is_inner:
                await conversation.admit(step := step_for(None))
            else:
                is_whole = not context.partial_output
                place = conversation.place_of(context.tool_call_id) if is_whole else None
                step = await conversation.admit_call(place, step_for)
        except Refused as refused:
            raise NotAdmitted(refused) from None
        if step.outcome is not None:
            return _recorded_result(step.outcome)
        has_paused, block = False, run.cursor.get().inside
        try:
            with (
                having(ADMITTED, EnclosingCall(visit, name, spelt(fields), block)),
                working_in(run),
            ):
                result = await body()
            output_result(step, _recorded(result))
        except CallDeferred:
            # The step stays open until the program supplies the result.
            raise
        except BaseException as error:
            has_paused = _Pauses().asked(error) is not None
            if has_paused:
                run._recorder.start_over(block)
            if isinstance(error, Ungovernable):
                conversation.failure = error
            with having(PAUSES, _Pauses()):
                await conversation.record(partial(step.end, error))
            raise
        else:
            await conversation.record(partial(step.end, error_in(result)))
            return result
        finally:
            if not is_inner:
                conversation.reached(step, has_paused=has_paused)


def _recorded(result: Any) -> Any:
    """A `ToolReturn` keeps its class, so that a resumed call gives the model the same."""
    return result if isinstance(result, ToolReturn) else call_values.result(result)


def _recorded_result(outcome: Node) -> Any:
    try:
        return result_of(outcome)
    except StepFailed as failure:
        # The framework reads a `message` that the record's error does not have.
        for kind in (ModelRetry, ToolFailed):
            if isinstance(failure, kind):
                raise kind(failure.error) from None
        raise


class _Pauses:
    """A tool that pauses for an approval runs again from its top."""

    def asked(self, error: BaseException) -> Mapping[str, Any] | None:
        if isinstance(error, Refused) and error.approvable:
            return {history.WAITS_FOR: error.refusal.ref}
        return {history.ASKS: "approval"} if isinstance(error, ApprovalRequired) else None

    def skip(self, attempts: Sequence[Node]) -> None:
        pass
