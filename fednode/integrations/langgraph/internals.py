"""Every private name of LangGraph that the gate rests on."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, MutableSequence
from contextlib import AbstractContextManager, suppress
from functools import cache, partial
from importlib import import_module
from importlib.metadata import version
from itertools import count
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command

from fednode.errors import Ungovernable
from fednode.integrations.langgraph.recording import masks
from fednode.integrations.langgraph.recording.tool_arguments import (
    as_text,
    masked,
    with_excluded_masked,
    without_secrets,
)
from fednode.sdk.concurrency import in_thread

SENDS = "__pregel_tasks"
PREVIOUS = "__previous__"
_RESUME = "__resume__"
_INTERRUPT = "__interrupt__"
_WRITE = "__pregel_send"
_READ = "__pregel_read"
_TASK_ID = "__pregel_task_id"
_SCRATCHPAD = "__pregel_scratchpad"
_RESUME_MAP = "__pregel_resume_map"
_NODE_ERROR = "__pregel_node_error"
_PUSH = "__pregel_push"
_CHECKPOINTER = "__pregel_checkpointer"
_RUNTIME = "__pregel_runtime"
_NO_IS_OLD = "__fednode_no_is_old"
_CONSTANTS = {
    "TASKS": SENDS,
    "PUSH": _PUSH,
    "PREVIOUS": PREVIOUS,
    "RESUME": _RESUME,
    "INTERRUPT": _INTERRUPT,
    "CONFIG_KEY_CHECKPOINTER": _CHECKPOINTER,
    "CONFIG_KEY_RUNTIME": _RUNTIME,
    "CONFIG_KEY_SEND": _WRITE,
    "CONFIG_KEY_READ": _READ,
    "CONFIG_KEY_TASK_ID": _TASK_ID,
    "CONFIG_KEY_SCRATCHPAD": _SCRATCHPAD,
    "CONFIG_KEY_RESUME_MAP": _RESUME_MAP,
    "CONFIG_KEY_NODE_ERROR": _NODE_ERROR,
}
_OWN_KEYS = (
    "thread_id",
    "checkpoint_id",
    "checkpoint_ns",
    "checkpoint_map",
    "run_id",
    "langgraph_request_id",
)
# The modules through which a `@task` is scheduled.
_SCHEDULERS = ("langgraph.func", "langgraph.pregel._call")
_NAMES = {
    **{module: ["_call_with_options"] for module in _SCHEDULERS},
    "langgraph.pregel._retry": ["_should_retry_on"],
    "langgraph.pregel._read": ["PregelNode.copy"],
    "langgraph._internal._runnable": ["RunnableCallable"],
    "langgraph._internal._config": ["ensure_config"],
    "langgraph._internal._scratchpad": ["PregelScratchpad.get_null_resume"],
    "langgraph.types": ["Command._update_as_tuples", "_interrupt_id"],
    "langgraph.graph._branch": ["BranchSpec._route", "BranchSpec._aroute"],
    "langgraph.prebuilt": [
        "ToolNode._execute_tool_sync",
        "ToolNode._execute_tool_async",
        "ToolNode._func",
        "ToolNode._afunc",
        "ToolNode._parse_input",
        "ToolNode._run_one",
        "ToolNode._arun_one",
        "ToolNode._inject_tool_args",
    ],
    "langchain_core.language_models": ["BaseLanguageModel._get_ls_params_with_defaults"],
    "langchain_core.tools": [
        "BaseTool._parse_input",
        "BaseTool._run",
        "BaseTool._arun",
        "BaseTool._filter_injected_args",
    ],
}


def unsupported(problem: str) -> Ungovernable:
    return Ungovernable(
        f"langgraph {version('langgraph')} cannot be governed: {problem}",
        remedy="Install langgraph 1.3, or a later fednode.",
    )


def check_names() -> None:
    for name, value in _CONSTANTS.items():
        if _find("langgraph._internal._constants", name) != value:
            raise unsupported(f"its {name} has changed")
    for module, names in _NAMES.items():
        for name in names:
            _find(module, name)


def _find(module: str, path: str) -> Any:
    try:
        found: Any = import_module(module)
        for part in path.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError):
        raise unsupported(f"it has no {module}.{path}") from None
    return found


def intercept_tasks(schedule: Callable[..., Any]) -> None:
    """`schedule` is given the original and its arguments. `check_names` reports a missing one."""
    for module in _SCHEDULERS:
        with suppress(Ungovernable):
            original = _find(module, "_call_with_options")
            vars(import_module(module))["_call_with_options"] = partial(schedule, original)


def would_retry(policy: Any, error: Exception) -> bool:
    return bool(_find("langgraph.pregel._retry", "_should_retry_on")(policy, error))


def merged_configurable(*configs: RunnableConfig | None) -> dict[str, Any]:
    return dict(_find("langgraph._internal._config", "ensure_config")(*configs)["configurable"])


def for_resuming(given: Any, config: RunnableConfig | None) -> RunnableConfig | None:
    """A checkpoint keeps a resume's `False`, and LangGraph offers it again at each later resume."""
    if given is not None and not isinstance(given, Command):
        return config
    answer = None if given is None else given.resume
    if answer is None and _SCRATCHPAD in merged_configurable(config):
        # It is the graph around this one that was resumed.
        return config
    config = config or {}
    own = {**config.get("configurable", {}), _NO_IS_OLD: answer is not False}
    return {**config, "configurable": own}


def updates_of(command: Any) -> list[tuple[str, Any]]:
    return list(command._update_as_tuples())


def task_name(one: Any) -> str | None:
    """None unless `@task` made it."""
    if type(one) is not _find("langgraph.func", "_TaskFunction"):
        return None
    return getattr(one, "__name__", None) or type(one.func).__name__


def is_function(runnable: Any) -> bool:
    """What `add_node` makes of a function."""
    return type(runnable) is _function_class()


@cache
def _function_class() -> Any:
    return _find("langgraph._internal._runnable", "RunnableCallable")


def users_keys(config: Mapping[str, Any] | None) -> dict[str, Any]:
    """Of `configurable`, without those that LangGraph or its server sets for each run."""
    given = (config or {}).get("configurable") or {}
    return {
        key: given[key]
        for key in sorted(given, key=str)
        if key not in _OWN_KEYS
        and not str(key).startswith(("__pregel_", "__fednode_"))
        and not (str(key).startswith("__") and str(key).endswith("__"))
    }


def context_in(config: Mapping[str, Any] | None) -> Any:
    return getattr(((config or {}).get("configurable") or {}).get(_RUNTIME), "context", None)


def is_router(writer: Any) -> bool:
    function = getattr(getattr(writer, "func", None), "__func__", None)
    return function is _find("langgraph.graph._branch", "BranchSpec._route")


def wrappers_of(tools: ToolNode) -> list[Any]:
    return [one for one in (tools._wrap_tool_call, tools._awrap_tool_call) if one is not None]


def has_ungated_wrapper(tools: ToolNode) -> bool:
    return "_run_one" not in vars(tools) and bool(wrappers_of(tools))


def with_gated_tools(
    tools: ToolNode, *, execute: Any, aexecute: Any, wrap: Any, awrap: Any, on_calls: Any
) -> ToolNode:
    """Each `execute` is given the original and its arguments, inside any `wrap_tool_call`.

    Each `wrap` is given the same of that wrapper. `on_calls` is given the model's calls, and
    returns a context manager for each.
    """
    gated: Any = copy.copy(tools)
    kind: Any = type(tools)

    def parse(given: Any) -> Any:
        calls, form = kind._parse_input(gated, given)
        return [
            _Call(call, around) for call, around in zip(calls, on_calls(calls), strict=True)
        ], form

    def run_one(call: _Call, *rest: Any) -> Any:
        with call.around:
            return kind._run_one(gated, dict(call), *rest)

    async def arun_one(call: _Call, *rest: Any) -> Any:
        if gated._wrap_tool_call is not None and gated._awrap_tool_call is None:
            # LangGraph would block its event loop with it, and the gate may need that loop.
            return await in_thread(partial(run_one, call, *rest))
        with call.around:
            return await kind._arun_one(gated, dict(call), *rest)

    gated._parse_input, gated._run_one, gated._arun_one = parse, run_one, arun_one
    gated._execute_tool_sync = partial(execute, gated, gated._execute_tool_sync)
    gated._execute_tool_async = partial(aexecute, gated, gated._execute_tool_async)
    if gated._wrap_tool_call is not None:
        gated._wrap_tool_call = partial(wrap, gated, gated._wrap_tool_call)
    if gated._awrap_tool_call is not None:
        gated._awrap_tool_call = partial(awrap, gated, gated._awrap_tool_call)
    gated.func, gated.afunc = gated._func, gated._afunc
    return gated  # type: ignore[no-any-return]


def withdrawals(
    saved: Iterable[tuple[str, str, Any]], answered: Collection[str]
) -> dict[str, list[tuple[str, Any]]]:
    """By task, the writes after which LangGraph no longer takes these interrupts for pending."""
    return {
        owner: [(_INTERRUPT, tuple(one for one in asked if one.id not in answered))]
        for owner, channel, asked in saved
        if channel == _INTERRUPT and any(one.id in answered for one in asked)
    }


class _Call(dict[str, Any]):
    def __init__(self, call: dict[str, Any], around: AbstractContextManager[None]) -> None:
        super().__init__(call)
        self.around = around


def pinned(
    tools: Any, request: ToolCallRequest
) -> tuple[ToolCallRequest, dict[str, Any], dict[str, Any]]:
    """Validates the arguments once.

    Returns a request whose tool gets just those, the model's arguments, and the injected ones.
    """
    call, tool = request.tool_call, request.tool
    if tool is None:
        return request, masks.bound(call["name"], call["args"]), {}
    injected = tools._inject_tool_args(call, request.runtime, tool)["args"]
    hidden = {name for name in injected if injected[name] is not call["args"].get(name, tool)}
    added = {name: injected[name] for name in hidden}
    double, shown = validated(tool, injected, call["id"])
    if shown is None:
        shown = masks.bound(tool.name, masked(tool, call["args"]))
    hidden |= {name for name, value in shown.items() if value is call["id"]} - set(call["args"])
    fields = {name: value for name, value in shown.items() if name not in hidden}
    return request.override(tool=double), fields, added


def own(tool: Any, name: str) -> Any:
    """One of a tool's functions, with no gate before it."""
    try:
        return object.__getattribute__(tool, name)
    except AttributeError:
        return None


def validated(tool: Any, given: Any, call_id: str | None) -> tuple[Any, dict[str, Any] | None]:
    """A tool that gets just these arguments, and the arguments if they are valid."""
    masks.learn(tool)
    try:
        parsed: Any = tool._parse_input(copy.copy(given), call_id)
        shown = (
            with_excluded_masked(tool, parsed)
            if isinstance(parsed, dict)
            else as_text(tool, parsed)
        )
        if isinstance(tool.args_schema, dict):
            # A JSON schema turns no value into a secret.
            shown = masks.bound(tool.name, shown)
    except Exception as error:  # The tool's own handling of it comes after the gate.
        parsed, shown = without_secrets(tool, error), None

    def parse(*_: object, **__: object) -> Any:
        if isinstance(parsed, Exception):
            raise parsed
        return parsed

    double = copy.copy(tool)
    # The original does the work, so a tool that keeps state keeps it.
    vars(double).update(_parse_input=parse, _run=own(tool, "_run"), _arun=own(tool, "_arun"))
    return double, shown


class Task:
    """What LangGraph tells a running node, or its writers."""

    def __init__(self, config: RunnableConfig) -> None:
        self.configurable = config["configurable"]
        self._metadata = config.get("metadata", {})

    @property
    def id(self) -> str:
        return str(self.configurable[_TASK_ID])

    @property
    def node(self) -> str | None:
        return self._metadata.get("langgraph_node")

    @property
    def writes(self) -> MutableSequence[tuple[str, Any]]:
        return self.configurable[_WRITE].__self__  # type: ignore[no-any-return]

    @property
    def send_index(self) -> int | None:
        """Which of the last step's `Send`s this task is."""
        path = self._metadata["langgraph_path"]
        return path[1] if path[0] == _PUSH and isinstance(path[1], int) else None

    @property
    def handles(self) -> tuple[str, BaseException] | None:
        """For an error handler: the node that failed, and its error."""
        failure = self.configurable.get(_NODE_ERROR)
        return None if failure is None else (failure.node, failure.error)

    @property
    def store(self) -> Any:
        return getattr(self.configurable.get(_RUNTIME), "store", None)

    @property
    def checkpoint(self) -> tuple[BaseCheckpointSaver[Any] | None, RunnableConfig]:
        """The checkpointer, if there is one, and the checkpoint that the task starts from."""
        saver = self.configurable.get(_CHECKPOINTER)
        if not isinstance(saver, BaseCheckpointSaver):
            return None, {}
        ids = self.configurable["checkpoint_map"]
        own = ids[self.configurable["checkpoint_ns"].rpartition("|")[0]]
        # For a `@task`, the map also lists each of its callers, with their graph's checkpoint.
        graph = min((space for space in ids if ids[space] == own), key=len)
        at = {"checkpoint_ns": graph, "checkpoint_id": own}
        return saver, {"configurable": {**self.configurable, **at}}

    @property
    def answers(self) -> list[Any]:
        """What `interrupt()` has been given, in this start of the task and the earlier ones."""
        return list(self.configurable[_SCRATCHPAD].resume)

    def next_question(self) -> tuple[int, str]:
        """The position and the id of the first `interrupt()` that has no answer."""
        number = len(self.answers)
        return number, self._question_id(number)

    def _question_id(self, number: int) -> str:
        id_of = _find("langgraph.types", "_interrupt_id")
        return str(id_of(self.configurable["checkpoint_ns"], number))

    def last_asked(self, saved: Iterable[tuple[str, str, Any]]) -> list[Any]:
        return [
            one
            for owner, channel, interrupts in saved
            if (owner, channel) == (self.id, _INTERRUPT)
            for one in interrupts
        ]

    def answers_by_id(self, saved: Iterable[tuple[str, str, Any]]) -> dict[str, Any]:
        """Its answers so far, and those just given to the interrupts that it last raised."""
        asked = [one.id for one in self.last_asked(saved)]
        given = self.configurable.get(_RESUME_MAP) or {}
        if not given and len(asked) == 1 and (answer := self.take_answer()) is not None:
            given = {asked[0]: answer}
        own = {self._question_id(number): one for number, one in enumerate(self.answers)}
        return {one: given[one] for one in asked if one in given} | own

    def answer_from(self, by_id: Mapping[str, Any]) -> None:
        """Its next calls of `interrupt()` are given those of the answers that are theirs."""
        while by_id and (question := self.next_question()[1]) in by_id:
            self.configurable[_SCRATCHPAD].resume.append(by_id[question])

    def skip_question(self, number: int) -> None:
        """The next `interrupt()` takes a later position."""
        pad = self.configurable[_SCRATCHPAD]
        position = max(pad.interrupt_counter(), min(number + 1, len(pad.resume)))
        object.__setattr__(pad, "interrupt_counter", count(position).__next__)

    def read(self, channels: Collection[str]) -> dict[str, Any]:
        """Those of the channels that have a value."""
        read: Callable[..., dict[str, Any]] = self.configurable[_READ]
        return read(list(channels), False)

    def take_answer(self) -> Any:
        """The value of `Command(resume=value)`, so that no `interrupt()` is given it."""
        return self.peek_answer(consume=True)

    def peek_answer(self, *, consume: bool = False) -> Any:
        answer = self.configurable[_SCRATCHPAD].get_null_resume(consume)
        return None if answer is False and self.configurable.get(_NO_IS_OLD) else answer

    @property
    def may_be_told_no(self) -> bool:
        by_id = self.configurable.get(_RESUME_MAP) or {}
        return any(one is False for one in (self.peek_answer(), *by_id.values()))

    def give_up(self, refusal: str) -> None:
        """Withdraws the task's question, and has that saved with the error that it raises."""
        answers = [*self.configurable[_SCRATCHPAD].resume, {"given_up": refusal}]
        self.writes.extend([(_INTERRUPT, ()), (_RESUME, answers)])

    def has_given_up(self, refusal: str) -> bool:
        return {"given_up": refusal} in self.configurable[_SCRATCHPAD].resume

    def answer_to(self, interrupt_id: str) -> Any:
        return (self.configurable.get(_RESUME_MAP) or {}).get(interrupt_id)
