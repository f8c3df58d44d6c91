"""What a file of traces held, and what became of it."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fednode.graph import kinds
from fednode.graph.node import Node
from fednode.partition.trace_flow.data_flow import MappedSpan


@dataclass
class ImportSummary:
    """It counts the file's spans, whether or not they were stored before."""

    runs: list[str] = field(default_factory=list)
    new_nodes: int = 0
    spans: int = 0
    prompts: int = 0
    # Each by name.
    tools: Counter[str] = field(default_factory=Counter)
    failed: Counter[str] = field(default_factory=Counter)
    # Among the tools: those that have no span.
    calls_from_messages: int = 0
    # Log records that joined a new span, and that became the child of a stored one.
    records_joined: int = 0
    records_as_children: int = 0
    # Spans that stay as they are.
    already_stored: int = 0
    earlier_mapping: int = 0
    erased: int = 0
    skipped: Counter[str] = field(default_factory=Counter)

    def count(self, spans: Sequence[MappedSpan]) -> None:
        """One trace's. A wrapper that only shares a call's failure is no other failure."""
        failed = {one.id: one for one in spans if _has_failed(one)}
        around = {one.parent for one in failed.values()}
        calls = {one.id for one in failed.values() if not one.pair.proposals[0].framework}
        # A framework and the model's own client may each make a span for one call.
        around_prompts = {one.parent for one in spans if one.pair.proposals[0].kind == kinds.PROMPT}
        around_own_call = {(one.parent, _call_in(one)) for one in spans}
        for span in spans:
            step = span.pair.proposals[0]
            if step.kind == kinds.PROMPT:
                is_outer = span.id in around_prompts
            else:
                is_outer = bool(call := _call_in(span)) and (span.id, call) in around_own_call
            if step.kind == kinds.PROMPT:
                self.prompts += not is_outer
            elif not (step.framework or is_outer):
                self.tools[step.name] += 1
            is_shared = (step.framework or is_outer) and (span.id in around or span.parent in calls)
            if span.id in failed and not is_shared:
                self.failed[step.name] += 1

    def count_stored_call(self, step: Node) -> None:
        self.calls_from_messages += 1
        self.tools[step.name] += 1
        if step.outcome and step.outcome["status"] == "failed":
            self.failed[step.name] += 1

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"runs": len(self.runs), "failures": self.failed.total()}


def _call_in(span: MappedSpan) -> tuple[str, bytes] | None:
    """A tool's name, with its call's id or else its arguments."""
    step = span.pair.proposals[0]
    known = (one.value for one in step.fields if one.name in ("call_id", "input"))
    value = next(known, None) if step.kind == kinds.TOOL and not step.framework else None
    return None if value is None else (step.name, value)


def _has_failed(span: MappedSpan) -> bool:
    status: str = json.loads(span.pair.proposals[1].record)["status"]
    return status == "failed"
