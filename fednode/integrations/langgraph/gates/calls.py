"""The gate before a tool or a model that a node calls by itself."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from functools import partial
from itertools import repeat
from operator import is_not, methodcaller
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler, manager
from langchain_core.messages import ToolMessage
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp

from fednode.errors import FednodeError, Ungovernable
from fednode.graph import kinds
from fednode.graph.fields.argument_types import Receiver
from fednode.graph.fields.histories import places
from fednode.graph.fields.values import encode_fields
from fednode.graph.node import Node, Refused
from fednode.integrations.common import call_values
from fednode.integrations.langgraph.gates import hosted
from fednode.integrations.langgraph.gates.threads import site_of_call
from fednode.integrations.langgraph.recording import masks
from fednode.integrations.langgraph.recording.attempts import MODEL_FIELD, TaskAttempts
from fednode.integrations.langgraph.recording.open_steps import RUNNING, CallSite, record_outcome
from fednode.integrations.langgraph.recording.receivers import with_receiver
from fednode.integrations.langgraph.recording.values import commanded_fields
from fednode.sdk.concurrency import admitting, if_abandoned, in_thread
from fednode.sdk.run.outcomes import describe
from fednode.sdk.run.results.restoring import RESULT_FIELD
from fednode.v1 import node_pb2 as pb


class _Open(NamedTuple):
    site: CallSite
    step: Node
    # The hosted tools that a model is offered.
    hosted: Collection[str]


class InRun(NamedTuple):
    """A tool whose `run` has begun, and where it was called."""

    name: str
    site: CallSite | None
    arguments: Mapping[str, Any] | None
    receiver: Callable[[], Receiver | None]


IN_RUN: ContextVar[InRun | None] = ContextVar("fednode_tool_run", default=None)


class CallGate(BaseCallbackHandler):
    # LangChain swallows a handler's error without this flag, and an async handler's even with it.
    raise_error = True
    # So that an async call awaits `_handle` itself, and not a task that could be cancelled unrun.
    run_inline = True
    ignore_chain = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self) -> None:
        self._open: dict[UUID, _Open] = {}

    def on_tool_start(
        self, serialized: dict[str, Any], input_str: str, *, run_id: UUID, **kwargs: Any
    ) -> None:
        name, given, receiver = serialized["name"], kwargs.get("inputs"), None
        if (run := IN_RUN.get()) and run.name == name and run.site is RUNNING.get():
            given, receiver = run.arguments, run.receiver
        self.start_tool(run_id, name, {"input": input_str} if given is None else given, receiver)

    def start_tool(
        self,
        run_id: UUID,
        name: str,
        given: Mapping[str, Any],
        receiver: Callable[[], Receiver | None] | None,
    ) -> None:
        site = site_of_call(name)
        if site is not None and not site.take_admission(name, lambda: encoded(given)):
            fields = masks.bound_calls(call_values.arguments(given, typed=site.scope.binds_types))
            fields = with_receiver(fields, receiver() if receiver else None)
            self._open[run_id] = _Open(site, _admit(site, kinds.TOOL, name, fields), ())
            if_abandoned(partial(self._withdraw, run_id))

    def on_chat_model_start(
        self, serialized: dict[str, Any], messages: list[list[Any]], *, run_id: UUID, **kwargs: Any
    ) -> None:
        self._prompt(run_id, serialized["name"], {"messages": _as_sent(messages[0])}, kwargs)

    def on_llm_start(
        self, serialized: dict[str, Any], prompts: list[str], *, run_id: UUID, **kwargs: Any
    ) -> None:
        self._prompt(run_id, serialized["name"], {"prompt": prompts[0]}, kwargs)

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        if opened := self._open.pop(run_id, None):
            failed = isinstance(output, ToolMessage) and output.status == "error"
            fields = commanded_fields(output, opened.site.scope.settings.state_keys)
            if fields is None:
                fields = {RESULT_FIELD: masks.result(getattr(output, "content", output))}
            _end(opened, "failed" if failed else "ok", fields)

    def on_llm_end(self, response: Any, *, run_id: UUID, **_: Any) -> None:
        if opened := self._open.pop(run_id, None):
            answers = [getattr(one, "message", one.text) for one in response.generations[0]]
            used = hosted.used(answers)
            fields = {RESULT_FIELD: masks.result(answers[0] if len(answers) == 1 else answers)}
            _end(opened._replace(hosted={*opened.hosted, *used}), "ok", fields)
            # An answer may have another name for an offered tool, so only a surprise counts.
            _check_hosted(opened.site, () if opened.hosted else used)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        opened = self._open.pop(run_id, None)
        if opened and isinstance(error, GraphBubbleUp):
            _end(opened, "interrupted", {})
        elif opened and isinstance(error, Exception):
            _end(opened, "failed", describe(error))

    on_llm_error = on_tool_error

    def _prompt(
        self, run_id: UUID, name: str, given: dict[str, Any], call: Mapping[str, Any]
    ) -> None:
        if (site := site_of_call(name)) is None:
            return
        parameters = call.get("invocation_params") or {}
        masks.learn_offered(parameters)
        offered = hosted.offered_in_call(call, given.get("messages", ()))
        _check_hosted(site, offered)
        fields = masks.masked(call_values.with_history(given))
        models = [parameters.get(key) for key in hosted.MODEL_KEYS]
        models.append((call.get("metadata") or {}).get("ls_model_name"))
        if model := next((one for one in models if one and isinstance(one, str)), None):
            fields[MODEL_FIELD] = model
        self._open[run_id] = _Open(site, _admit(site, kinds.PROMPT, name, fields), offered)
        if_abandoned(partial(self._withdraw, run_id))

    def _withdraw(self, run_id: UUID) -> None:
        _end(self._open.pop(run_id)._replace(hosted=()), "interrupted", {})

    def is_open(self, run_id: UUID) -> bool:
        return run_id in self._open


def encoded(arguments: Mapping[str, Any]) -> list[pb.Field]:
    """Python takes 1, 1.0 and True for the same, and a rule may not."""
    return encode_fields(call_values.arguments(arguments))


def _as_sent(messages: list[Any]) -> list[Any]:
    """A tool's artifact may be any object, and no model is sent it."""
    sent = list(messages)
    artifacts = map(methodcaller("get", "artifact"), map(vars, sent))
    for at in places(map(is_not, artifacts, repeat(None))):
        if isinstance(sent[at], ToolMessage):
            sent[at] = sent[at].model_copy(update={"artifact": None})
    return sent


def _admit(site: CallSite, kind: str, name: str, fields: dict[str, Any]) -> Node:
    scope = site.inner_scope()
    attempts = scope.attempts(kind, name, fields, site.ends.now() or site.entry)
    # A retry wrapper must not ask again, and a fallback must not hide a wait for approval.
    if site.refused and (earlier := site.refused.get(_asked(attempts))):
        raise earlier
    try:
        step = site.admit_call(attempts)
    except Refused as refused:
        site.refused[_asked(attempts)] = refused
        if site.answers.waits(refused):
            site.waiting.append(refused)
        raise
    scope.note(step)
    return step


def _asked(attempts: TaskAttempts) -> tuple[bytes, ...]:
    call = attempts.masked()
    return call.name.encode(), *(field.SerializeToString() for field in call.fields)


def _check_hosted(site: CallSite, names: Collection[str]) -> None:
    try:
        hosted.check_allowed(names, site.scope.settings.ungated)
    except Ungovernable as error:
        site.failure = error
        raise


def _end(opened: _Open, status: str, fields: dict[str, Any]) -> None:
    scope = opened.site.inner_scope()
    labels = {label for name in opened.hosted for label in scope.settings.labels.get(name, ())}
    try:
        record_outcome(scope, opened.step, status, fields, labels=sorted(labels))
    except FednodeError as error:
        # The node may catch it, and go on with a result that is not on record.
        opened.site.failure = error
        raise


async def _handle(handler: Any, event: str, ignored: str | None, *args: Any, **kwargs: Any) -> None:
    """LangChain would give the gate to an executor, whose queued work a cancellation drops."""
    if handler is GATE and event in _STARTS:
        await admitting(partial(getattr(GATE, event), *args, **kwargs))
    elif handler is GATE and event in _ENDS and GATE.is_open(kwargs["run_id"]):
        await in_thread(partial(getattr(GATE, event), *args, **kwargs), shielded=True)
    else:
        await _handle_as_usual(handler, event, ignored, *args, **kwargs)


_STARTS = ("on_tool_start", "on_chat_model_start", "on_llm_start")
_ENDS = ("on_tool_end", "on_tool_error", "on_llm_end", "on_llm_error")
_handle_as_usual = manager._ahandle_event_for_handler
manager._ahandle_event_for_handler = _handle  # type: ignore[assignment]

GATE = CallGate()
# With a default, every call in the process meets the gate, which acts only in a governed node.
register_configure_hook(ContextVar("fednode_call_gate", default=GATE), inheritable=True)
