"""An input that holds a chat's earlier turns, which another process or run may have recorded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import compress, repeat
from operator import itemgetter
from typing import Any

from fednode.integrations.common.further_turns import has_fields, key_of_turn
from fednode.sdk.client.client import in_run
from fednode.sdk.run.run import Run


def key_after_reopening(run: Run, name: str, fields: Mapping[str, Any]) -> str | None:
    """For a runner's first model call. None if it is to be counted, as any step is.

    A run that is opened again counts from its start, where a chat's first turn is on record. A
    program that repeats that turn must meet it, or its tools would run twice.
    """
    items = _dicts_in(fields["input"])
    is_later = "assistant" in map(dict.get, items, repeat("role")) or _tools_called_in(items)
    recorded = run._recorder.next_on_record(name) if is_later else None
    if recorded is None or has_fields(run, recorded, {"input": fields["input"]}):
        return None
    if "input" in run.client.get(recorded).erased:
        # Nothing now says that this is another input.
        return None
    parents = run.cursor.parents() or run._recorder.recorded().last or [recorded.ref]
    return key_of_turn(run, parents[-1], name, fields)


def labels_from_other_runs(run: Run, items: Any, labels: Mapping[str, Sequence[str]]) -> set[str]:
    """Those of the tools that the input has calls to, and this run has not."""
    return {
        label
        for tool in (_tools_called_in(items) & labels.keys() if labels else ())
        if not in_run(run.client, run.lineage, name=tool, limit=1)
        for label in labels[tool]
    }


def _tools_called_in(recorded: Any) -> set[str]:
    """By the names that their steps have."""
    items = _dicts_in(recorded)
    calls = compress(items, map(str.__instancecheck__, map(dict.get, items, repeat("name"))))
    in_spaces = compress(items, map(dict.get, items, repeat("namespace")))
    return {*map(itemgetter("name"), calls)} | {
        f"{call['namespace']}.{call.get('name')}" for call in in_spaces
    }


def _dicts_in(recorded: Any) -> list[Any]:
    return [*filter(dict.__instancecheck__, recorded)] if isinstance(recorded, list) else []
