"""What a node, a tool or a task is given beside its arguments. An approval binds that too."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

from langchain_core.runnables import (
    Runnable,
    RunnableLambda,
    RunnableParallel,
    RunnableSequence,
    RunnableWithFallbacks,
)
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore
from pydantic import BaseModel

from fednode.graph.fields.argument_types import RECEIVER, Receiver, check_not_reserved, receiver_of
from fednode.graph.fields.json_forms import Former, Hidden
from fednode.graph.fields.object_state import is_of_framework, package_of
from fednode.integrations.langgraph.internals import context_in, is_function, own, users_keys

# The history can be very long, and LangGraph counts the steps anew on resuming.
_UNBOUND_STATE = ("messages", "remaining_steps", "is_last_step")
_NO_INPUT = ("run_manager", "callbacks")

# By function, since reading a signature takes longer than most of a step.
_ASKED_FOR: WeakKeyDictionary[FunctionType, set[str]] = WeakKeyDictionary()


def with_receiver(fields: Mapping[str, Any], receiver: Receiver | None) -> dict[str, Any]:
    check_not_reserved(fields, RECEIVER)
    return {**fields} if receiver is None else {**fields, RECEIVER: receiver}


def receiver_for(
    code: Any, config: Mapping[str, Any] | None, injected: Mapping[str, Any] | None = None
) -> Receiver | None:
    """`injected` are the arguments of a tool that are not among its fields."""
    held: list[Any] = []
    asked: set[str] = set()
    for function, receiver in _parts(code):
        asked |= _asked_for_by(function)
        is_own = receiver is not None and not is_of_framework(type(receiver))
        if is_own and not any(receiver is one for one in held):
            held.append(receiver)
    given: dict[str, Any] = {}
    if "config" in asked:
        given["config"] = users_keys(config)
    if "context" in asked:
        given["context"] = context_in(config)
    for name, value in (injected or {}).items():
        if isinstance(value, ToolRuntime):
            given[name] = [users_keys(value.config), value.context, _as_stored(value.state)]
        elif name not in _NO_INPUT and not isinstance(value, BaseStore):
            given[name] = _as_stored(value)
    return Receiver(*held, given=given) if held or given else None


def _parts(code: Any) -> Iterator[tuple[Any, Any]]:
    """Each function that it runs, and each object that holds state for one."""
    inner: Collection[Any] = ()
    if code is None:
        return
    if not isinstance(code, Runnable):
        yield code, receiver_of(code)
    elif is_function(code) or isinstance(code, RunnableLambda):
        # Beside a `func`, LangGraph's `afunc` only runs it in a thread.
        func, afunc = getattr(code, "func", None), getattr(code, "afunc", None)
        inner = [func, None if func and getattr(afunc, "__wrapped__", None) is func else afunc]
    elif isinstance(code, ToolNode | Pregel):
        # Their calls and nodes are steps themselves.
        return
    elif package_of(type(code)) == "fednode":
        inner = [vars(code)["_bound"]]
    elif isinstance(code, BaseTool):
        inner = [own(code, "func"), own(code, "coroutine")]
        if type(code) not in (StructuredTool, Tool):
            # A copy that has been given its arguments runs the original's code.
            original = getattr(own(code, "_run"), "__self__", code)
            yield from ((own(code, name), original) for name in ("_run", "_arun"))
    elif isinstance(code, RunnableBindingBase):
        inner = [code.bound]
        if fixed := {**users_keys(code.config), **code.kwargs}:
            yield None, fixed
    elif isinstance(code, RunnableWithFallbacks):
        inner = list(code.runnables)
    elif isinstance(code, RunnableSequence):
        inner = code.steps
    elif isinstance(code, RunnableParallel):
        inner = code.steps__.values()
    else:
        yield code.invoke, code
    for one in inner:
        yield from _parts(one)


def _asked_for_by(code: Any) -> set[str]:
    function = code.__func__ if type(code) is MethodType else code
    if type(function) is not FunctionType:
        return _read_from(code)
    if (asked := _ASKED_FOR.get(function)) is None:
        asked = _ASKED_FOR[function] = _read_from(code)
    return asked


def _read_from(function: Any) -> set[str]:
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return set()
    body = inspect.unwrap(getattr(function, "func", function))
    code = getattr(body, "__code__", None) or getattr(type(body).__call__, "__code__", None)
    names = {*parameters, *getattr(code, "co_names", ())}
    is_typed = any("RunnableConfig" in str(one.annotation) for one in parameters.values())
    asked = set()
    if is_typed or "config" in parameters or names & {"get_config", "ensure_config"}:
        asked.add("config")
    if "runtime" in parameters or "get_runtime" in names:
        asked.add("context")
    return asked


def _as_stored(state: Any) -> Any:
    """By its form if it has one, since a checkpoint rebuilds it with other classes."""
    if isinstance(state, BaseModel) or (is_dataclass(state) and hasattr(state, "__dict__")):
        state = vars(state)
    if isinstance(state, Mapping):
        state = {key: state[key] for key in sorted(state, key=str) if key not in _UNBOUND_STATE}
    with suppress(TypeError, ValueError):
        return Former(loose=True).form(Hidden(state))[0].unkeyed
    return state
