"""What a graph can call, found by following what its nodes refer to. Nothing is run."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from inspect import getattr_static
from itertools import chain, islice
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from langchain_core.language_models import BaseLanguageModel
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.tools import BaseTool
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore

from fednode.errors import Ungovernable
from fednode.integrations.langgraph.gates import hosted
from fednode.integrations.langgraph.internals import own, task_name, wrappers_of
from fednode.integrations.langgraph.recording import masks
from fednode.sdk.client.client import Client

# A node may refer to any amount of data.
_MOST_OBJECTS = 100_000
_MOST_ITEMS = 2_000
_LIBRARIES = ("langchain", "langgraph", "langsmith", "deepagents", "pydantic", "fednode.")
# In the closure of the model node of LangChain's `create_agent`.
_AGENT_TOOLS = "default_tools"


@dataclass
class Survey:
    # Of the nodes, and of whatever else can be labelled.
    names: set[str] = field(default_factory=set)
    hosted: set[str] = field(default_factory=set)
    stores: list[BaseStore] = field(default_factory=list)
    tools: list[BaseTool] = field(default_factory=list)
    # Each `wrap_tool_call`.
    wrappers: list[Any] = field(default_factory=list)


def survey(graph: Any) -> Survey:
    found = Survey()
    _walk(graph, partial(_parts, found=found))
    return found


def check_middleware(found: Survey) -> None:
    """A tool's function that is not reached through the tool meets no gate."""
    reached = _walk(found.wrappers, _held_by_middleware)
    for tool in found.tools:
        for code in (own(tool, "func"), own(tool, "coroutine")):
            function = code.__func__ if type(code) is MethodType else code
            is_own = type(function) is FunctionType and not _is_library(function.__module__)
            if is_own and id(function) in reached:
                raise Ungovernable(
                    f"middleware refers to {function.__qualname__}, the function of the tool "
                    f"{tool.name!r}, and could call it with no step",
                    remedy="Have it call the tool, as in `tool.invoke(arguments)`.",
                )


def _walk(start: Any, parts_of: Callable[[Any], list[Any]]) -> dict[object, Any]:
    queue = deque([start])
    # Holds each object, so that its id is not used again.
    seen: dict[object, Any] = {id(start): start}
    while queue and len(seen) < _MOST_OBJECTS:
        for part in parts_of(queue.popleft()):
            # A method is made anew at each look-up.
            is_method = type(part) is MethodType
            key = (id(part.__self__), id(part.__func__)) if is_method else id(part)
            if key not in seen and type(part) not in (str, bytes, int, float):
                seen[key] = part
                queue.append(part)
    return seen


def _held_by_middleware(one: Any) -> list[Any]:
    """Not what only a library's object holds, nor a method that the middleware does not name."""
    kind = type(one)
    if kind is FunctionType:
        return [*_closure(one).values(), one.__defaults__, one.__kwdefaults__, *_globals(one)]
    if kind is MethodType and type(one.__func__) is FunctionType:
        named = set(_names(one.__func__.__code__))
        found = (getattr_static(one.__self__, name, None) for name in named)
        return [one.__func__, *(_bound(part, one.__self__) for part in found)]
    if issubclass(kind, type | BaseTool) or str(kind.__module__).startswith(_LIBRARIES):
        return []
    return [_bound(getattr_static(kind, "__call__", None), one), *_members(one)]


def _bound(part: Any, owner: Any) -> Any:
    return MethodType(part, owner) if type(part) is FunctionType else part


def _parts(one: Any, found: Survey) -> list[Any]:
    # Not `isinstance`, which asks a lazy proxy for its class.
    is_a = partial(issubclass, type(one))
    if is_a(Pregel):
        found.names.update(one.nodes)
        parts = (part for node in one.nodes.values() for part in (node.bound, *node.writers))
        # A graph that is governed already has had its own survey.
        if settings := getattr(one, "fednode_settings", None):
            found.names |= settings.names
            return []
        return [one.store, *parts]
    if is_a(BaseLanguageModel):
        found.names.add(one.get_name())
        found.hosted |= hosted.offered(dict(one))
        return []
    if is_a(BaseStore):
        found.stores.append(one)
        return []
    if is_a(BaseTool):
        found.names.add(one.name)
        found.tools.append(one)
        masks.learn(one)
    elif is_a(ToolNode):
        found.wrappers += wrappers_of(one)
    elif name := task_name(one):
        found.names.add(name)
    elif is_a(RunnableBindingBase):
        found.hosted |= hosted.offered(one.kwargs)
    elif is_a(FunctionType):
        closure = _closure(one)
        if one.__module__ == "langchain.agents.factory":
            found.hosted |= hosted.offered({"tools": closure.get(_AGENT_TOOLS)})
        return [*closure.values(), one.__defaults__, one.__kwdefaults__, *_globals(one)]
    return _members(one)


def _members(one: Any) -> list[Any]:
    kind = type(one)
    if issubclass(kind, dict):
        return list(islice(dict.values(one), _MOST_ITEMS))
    if issubclass(kind, list | tuple | set | frozenset):
        return list(islice(one, _MOST_ITEMS))
    if kind is MethodType:
        return [one.__self__, one.__func__]
    if kind is partial:
        return [one.func, one.args, one.keywords]
    if kind in (staticmethod, classmethod):
        return [one.__func__]
    if issubclass(kind, type):
        return [] if _is_library(one.__module__) else [*vars(one).values(), *one.__bases__]
    is_standard = _package(kind.__module__) in sys.stdlib_module_names
    if issubclass(kind, Client | BaseCheckpointSaver) or (
        is_standard and kind is not SimpleNamespace
    ):
        return []
    with suppress(AttributeError):
        return [kind, *object.__getattribute__(one, "__dict__").values()]
    return [kind]


def _closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            values[name] = cell.cell_contents
    return values


def _globals(function: FunctionType) -> list[Any]:
    if _is_library(function.__globals__.get("__name__")):
        return []
    names, spaces, values = set(_names(function.__code__)), [function.__globals__], []
    for space in spaces:
        for value in (space[name] for name in names & space.keys()):
            if type(value) is not ModuleType:
                values.append(value)
            elif not _is_library(value.__name__) and all(vars(value) is not s for s in spaces):
                spaces.append(vars(value))
    return values


def _names(code: CodeType) -> Iterator[str]:
    inner = (_names(one) for one in code.co_consts if isinstance(one, CodeType))
    return chain(code.co_names, *inner)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_library(module: object) -> bool:
    return _package(module) in sys.stdlib_module_names or str(module).startswith(_LIBRARIES)
