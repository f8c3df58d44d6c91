"""Finds in the log the turn at which a `RunState` paused."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

from fednode.errors import AlreadyRecorded, Ungovernable
from fednode.graph import kinds
from fednode.graph.node import Node
from fednode.sdk.keys import key_about
from fednode.sdk.resuming import RESULT_FIELD
from fednode.sdk.run import Run


class Call(NamedTuple):
    id: str
    name: str | None
    arguments: Any


class Turn(NamedTuple):
    answer: Node
    # The outcomes of the calls that have run, by the place of each call.
    ends: dict[int, tuple[str, ...]]
    # How many prompts have tried to follow it.
    tries: int
    # Those of the run's prompts and hand-offs.
    used_keys: set[str]


def calls_in(output: Any) -> list[Call]:
    return [
        Call(item["call_id"], item.get("name"), item.get("arguments"))
        for item in (output if isinstance(output, list) else ())
        if isinstance(item, dict) and item.get("call_id")
    ]


def next_key(answer: Node, tries: int) -> str:
    return key_about(answer, f"next/{tries}")


def turn_of(run: Run, calls: Sequence[Call], first_input: Any) -> Turn:
    found = run.client.query(run.lineage, headers_only=True)
    nodes = {node.key or "": node for node in found if node.lineage == run.lineage}
    answer = _answer(run, list(nodes.values()), calls, first_input)
    for tries in count():
        if (following := nodes.get(next_key(answer, tries))) is None:
            break
        if following.outcome and following.outcome["status"] == "ok":
            raise AlreadyRecorded(
                f"this state was resumed before, and went on with {following.ref}",
                remedy="Resume the state of the latest pause.",
            )
    ends: dict[int, tuple[str, ...]] = {}
    stem = key_about(answer, "call/")
    for key, node in nodes.items():
        # A `>` marks a step inside a call.
        if stem in key and ">" not in key and node.outcome:
            ends[int(key.partition(stem)[2].partition("/")[0])] = (node.outcome["ref"],)
    ours = (kinds.PROMPT, kinds.DELEGATION)
    used = {key for key, node in nodes.items() if node.header.judged.kind in ours}
    return Turn(answer, ends, tries, used)


def _answer(run: Run, nodes: list[Node], calls: Sequence[Call], first_input: Any) -> Node:
    """The latest that fits. Some providers repeat call ids, so the input is compared too."""
    fitting = []
    for prompt in reversed(nodes):
        if prompt.kind == kinds.PROMPT and prompt.outcome:
            answer = run.client.get(prompt.outcome["ref"])
            if calls_in(answer.fields.get(RESULT_FIELD)) == calls:
                items = run.client.get(prompt).fields.get("input")
                if isinstance(items, list) and items[: len(first_input)] == first_input:
                    return answer
                fitting.append(answer)
    if not fitting:
        raise Ungovernable(
            f"{run.lineage} holds no model call that asked for what this state waits on",
            remedy="Resume a RunState in the lineage that began it.",
        )
    return fitting[0]
