"""Every key that the SDK and the integrations make or read.

A lineage has at most one node for each key, which is how a second run finds the first run's steps.
Stored runs must resume, so no spelling here may ever change. docs/design/resuming.md has the
grammar.
"""

from __future__ import annotations

import hashlib
import re
import secrets

from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.node import Node
from fednode.graph.proposal import MAX_KEY_CHARS
from fednode.graph.user_input import is_meant_as_ref

BINDING, CLOSE = "~binding", "~close"

_INSIDE, _ADDED = ">", "+"
_COUNTED = re.compile(r".*#[0-9]+", re.DOTALL)
_OUTERMOST = re.compile(r"[^~>][^>]*#[0-9]+(/[0-9]+)?(/retry|/again)*")
_REPEAT = re.compile("/[0-9]+$")
_TASK, _TASK_BLOCK = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}[#>]", r"[0-9a-f]{16}\.[0-9]+>"
_OF_A_TASK = re.compile(f"{_TASK}|{_TASK_BLOCK}")
_BY_LANGGRAPH = re.compile(f"{_TASK}|{_TASK_BLOCK}(call|wrapped):")
_LATER_ATTEMPTS = re.compile("(/retry|/again)+$")
# From the first ending of a pair to the second lie a step's own key, its repeats and its attempts.
ATTEMPT_RANGES = (("", ""), ("/0", "/:"), ("/again", "/again0"), ("/retry", "/retry0"))


def _valid(stem: str, suffix: str = "") -> str:
    """A stem that is too long, or that would be read as a ref, gives way to its hash."""
    if len(stem) + len(suffix) > MAX_KEY_CHARS or is_meant_as_ref(stem):
        stem = f"~{hashlib.sha256(stem.encode()).hexdigest()}"
    return stem + suffix


def for_resending() -> str:
    """For a proposal that has none, so that sending it twice stores it once."""
    return f"~{secrets.token_urlsafe(16)}"


# A program's steps.


def inside(block: str, name: str) -> str:
    return f"{block}{_INSIDE}{name}"


def is_inside(key: str | None) -> bool:
    return _INSIDE in (key or "")


def counted(name: str, occurrence: int) -> str:
    return _valid(name, f"#{occurrence}")


def is_counted(key: str | None) -> bool:
    return _COUNTED.fullmatch(key or "") is not None


def without_count(key: str | None) -> str:
    return (key or "").rpartition("#")[0]


def is_outermost(key: str | None) -> bool:
    """It is certain that the SDK made it, for a step in no block. A hashed key could be any."""
    return _OUTERMOST.fullmatch(key or "") is not None


def branch_from(recorded: Header) -> str:
    """The prefix of every key after a divergence from that step."""
    return f"{recorded.ref.id.hex()[:12]}:"


def on_branch(branch: str, key: str) -> str:
    return _valid(branch + key)


def added(key: str) -> str:
    """Sets apart the first step of a program that adds to a run, from one that began it."""
    return _valid(_ADDED + key)


def is_added(key: str) -> bool:
    return key.startswith(_ADDED)


def repeat(key: str, number: int) -> str:
    """The program's own `number`th call of a step that was refused."""
    return key if number == 1 else _valid(key, f"/{number}")


def without_repeat(key: str) -> str:
    return _REPEAT.sub("", key)


def next_attempt(attempt: Node, key: str) -> str:
    """What a later run of the program commits in place of the attempt that has `key`."""
    return _valid(key, "/retry" if attempt.header.core.refusal.approvable else "/again")


def first_attempt(key: str) -> str:
    return _LATER_ATTEMPTS.sub("", key)


# Nodes about another node.


def _about(subject: Node, what: str) -> str:
    return _valid(f"{_short_id(subject)}/{what}")


def _short_id(node: Node) -> str:
    return node.header.ref.id[:8].hex()


def outcome(step: Node) -> str:
    return _about(step, kinds.OUTCOME)


def divergence(recorded: Node, name: str) -> str:
    return _about(recorded, f"{kinds.DIVERGENCE}/{name}")


# Plans. The record says whose turn it is, so a step's key only has to be new.


def plan_step(id: str) -> str:
    return _valid(f"{id}/{secrets.token_hex(8)}")


def plan_request(request_id: str) -> str:
    return _valid(f"request/{request_id}")


# LangGraph. These are stems, whose attempts are `counted`. A task's stem is its LangGraph id.


def task_block(first: Node, failures: int) -> str:
    """The block of a task's inner steps, which is new after each failure."""
    return f"{_short_id(first)}.{failures}"


def is_in_task(key: str | None, first: Node, task_id: str) -> bool:
    """It is certain that the step was made inside the task that has this first attempt."""
    return (key or "").startswith((f"{_short_id(first)}.", inside(task_id, "")))


def is_of_a_task(key: str | None) -> bool:
    """It is an attempt at some task, or was made inside one."""
    return _OF_A_TASK.match(key or "") is not None


def is_by_langgraph(key: str | None) -> bool:
    """It is an attempt at a task or a call, and no step that the program made through a run."""
    return _BY_LANGGRAPH.match(key or "") is not None


def calls_of(block: str, name: str) -> str:
    """The prefix of a model's or a tool's calls, which are `numbered`."""
    return inside(block, f"call:{name}:")


def wrapped_calls_of(block: str, name: str) -> str:
    """The same, for a `ToolNode` that a function invokes."""
    return inside(block, f"wrapped:{name}:")


def numbered(prefix: str, number: int) -> str:
    return _valid(f"{prefix}{number}")


def tool_calls_of(task_id: str, name: str, call_id: object) -> str:
    """The calls in a tool node that share a name and an id. `nth` tells them apart."""
    return inside(task_id, f"{name}:{call_id!r}")


def nth(stem: str, number: int) -> str:
    return f"{stem}:{number}"


def random_stem() -> str:
    """For what no second run repeats, such as an edit of the state."""
    return secrets.token_hex(16)


# OpenAI Agents, whose steps are named after the model's answer that led to them.


def prompt_after(answer: Node, tries: int) -> str:
    return _about(answer, f"next/{tries}")


def prompts_after(answer: Node) -> str:
    """What `without_tries` leaves of each of them."""
    return _about(answer, "next")


def without_tries(key: str | None) -> str:
    return (key or "").rpartition("/")[0]


def call_in(answer: Node, place: int) -> str:
    return _about(answer, f"call/{place}")


def place_in(answer: Node, key: str) -> int | None:
    """Which of the answer's calls this is an attempt at. None for a step inside one."""
    _, found, rest = key.partition(_about(answer, "call/"))
    return int(rest.partition("/")[0]) if found and not is_inside(key) else None


def carried_labels(order: Node, labels_and_parents: list[str]) -> str:
    digest = hashlib.sha256(repr(labels_and_parents).encode()).hexdigest()[:16]
    return _about(order, f"carry-labels/{digest}")


def is_carried_labels(order: Node, key: str | None) -> bool:
    return (key or "").startswith(_about(order, "carry-labels"))


def carried_labels_outcome(key: str) -> str:
    return f"{key}/{kinds.OUTCOME}"


# Imported traces.

CAGE_BUNDLE = "cage:bundle"


def cage_step(number: int) -> str:
    return f"cage:step:{number}"


def span(span_id: str) -> str:
    return f"otel:{span_id}"


def imported_record(span_id: str, number: int) -> str:
    """The span id of a log record that an import made a child. They count from 1."""
    return f"{span_id}:log:{number}"


def span_outcome(span_id: str) -> str:
    return f"{span(span_id)}:end"


def call_in_span(span_id: str, place: int) -> str:
    """Stands for the span id of a call that only the answer in that span shows."""
    return f"{span_id}:call:{place}"


def is_call_in_span(span_id: str) -> bool:
    return ":call:" in span_id


def span_in(key: str) -> str:
    return key.removeprefix(span(""))
