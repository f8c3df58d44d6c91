"""The gate before a tool or a model that a node calls by itself."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp

from fednode.errors import FednodeError
from fednode.graph import kinds
from fednode.graph.node import Node, Refused
from fednode.integrations.langgraph.scope import Scope
from fednode.integrations.langgraph.values import state_fields
from fednode.integrations.langgraph.work import RUNNING, record_outcome
from fednode.integrations.plain import plain
from fednode.sdk.resuming import RESULT_FIELD, describe


class CallGate(BaseCallbackHandler):
    # LangChain swallows a handler's error without this flag, and an async handler's even with it.
    raise_error = True
    ignore_chain = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self) -> None:
        self._open: dict[UUID, tuple[Scope, Node]] = {}

    def on_tool_start(
        self, serialized: dict[str, Any], input_str: str, *, run_id: UUID, **kwargs: Any
    ) -> None:
        work, name = RUNNING.get(), serialized["name"]
        if work is not None and work.admitted_tool == name:
            work.admitted_tool = None
            return
        given = kwargs.get("inputs")
        fields = state_fields(input_str if given is None else given, None, "input")
        self._begin(run_id, kinds.TOOL, name, fields)

    def on_chat_model_start(
        self, serialized: dict[str, Any], messages: list[list[Any]], *, run_id: UUID, **_: Any
    ) -> None:
        self._begin(run_id, kinds.PROMPT, serialized["name"], {"messages": plain(messages[0])})

    def on_llm_start(
        self, serialized: dict[str, Any], prompts: list[str], *, run_id: UUID, **_: Any
    ) -> None:
        self._begin(run_id, kinds.PROMPT, serialized["name"], {"prompt": prompts[0]})

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        self._end(run_id, "ok", {RESULT_FIELD: plain(getattr(output, "content", output))})

    def on_llm_end(self, response: Any, *, run_id: UUID, **_: Any) -> None:
        answers = [getattr(one, "message", one.text) for one in response.generations[0]]
        self._end(run_id, "ok", {RESULT_FIELD: plain(answers[0] if len(answers) == 1 else answers)})

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if isinstance(error, GraphBubbleUp):
            self._end(run_id, "interrupted", {})
        elif isinstance(error, Exception):
            self._end(run_id, "failed", describe(error))
        else:
            self._open.pop(run_id, None)

    on_llm_error = on_tool_error

    def _begin(self, run_id: UUID, kind: str, name: str, fields: dict[str, Any]) -> None:
        if (work := RUNNING.get()) is None:
            return
        scope = work.inner_scope()
        parents = work.ends.now() or work.entry
        # A retry wrapper must not ask again, and a fallback must not hide a wait for approval.
        if (asked := repr((name, fields))) in work.refused:
            raise work.refused[asked]
        try:
            step = scope.attempts(kind, name, fields, parents, work.stem_for(name)).admit()
        except Refused as refused:
            work.refused[asked] = refused
            if work.answers.waits(refused):
                work.waiting.append(refused)
            raise
        scope.reached(step)
        self._open[run_id] = (scope, step)

    def _end(self, run_id: UUID, status: str, fields: dict[str, Any]) -> None:
        if opened := self._open.pop(run_id, None):
            try:
                record_outcome(*opened, status, fields)
            except FednodeError as error:
                # The node may catch it, and go on with a result that is not on record.
                if work := RUNNING.get():
                    work.failure = error
                raise


# With a default, every call in the process meets the gate, which acts only in a governed node.
register_configure_hook(ContextVar("fednode_call_gate", default=CallGate()), inheritable=True)  # noqa: B039
