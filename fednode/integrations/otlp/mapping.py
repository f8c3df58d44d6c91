"""A span as an observed step and its outcome.

Nesting is not data flow. So a step's edge to the enclosing span goes to that span's step, never to
its outcome, takes no field, and is named for what it is by a label, which no disclosure withholds.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

from fednode.errors import LimitExceeded
from fednode.graph import kinds
from fednode.graph.fields.values import check_new_fields
from fednode.graph.names import MAX_NAME_CHARS
from fednode.graph.proposal import Proposal
from fednode.integrations.otlp.attributes import unpacked
from fednode.integrations.otlp.conventions import SpanRule
from fednode.integrations.otlp.reading import Reading
from fednode.integrations.otlp.spans import LogRecord, Span, filled
from fednode.sdk.run import keys
from fednode.v1 import api_pb2 as api

# Raise it with each release that maps spans otherwise. The first release stored none.
VERSION = 2

_UNFIT_FOR_A_NAME = re.compile("[\0\ud800-\udfff]")
_EVENT_NAME = re.compile(r"[\w.:-]{1,100}", re.ASCII)
# A shorter text is in a name by chance. A name may hold only the start of a longer one.
_LEAST_QUOTE_CHARS, _MOST_QUOTE_CHARS = 8, 20


def run_of(span: Span, lineage: str) -> str:
    return f"{lineage}/{span.trace}"


def proposals_for(span: Span, lineage: str, actor: str | None) -> api.CommitRequest:
    """The step, which `placed` has yet to tie to its parent, and the outcome."""
    return _mapped(span, lineage, actor, None)


def late_child(record: LogRecord, id: str, lineage: str, actor: str | None) -> api.CommitRequest:
    """The same for a record that came after its span. It tells of that call, and is no other."""
    name = record.name if _EVENT_NAME.fullmatch(record.name) else "log record"
    ids, times = (record.trace, id, record.span), (record.time, record.time)
    span = Span(*ids, name, *times, "unset", "", {}, [], record.context, (record,))
    return _mapped(span, lineage, actor, SpanRule("record"))


def _mapped(
    span: Span, lineage: str, actor: str | None, rule: SpanRule | None
) -> api.CommitRequest:
    # Texts that each fit once unpacked may hold too many values together. As text they do not.
    with suppress(LimitExceeded):
        return _pair(span, Reading(span, unpacked, rule), lineage, actor)
    return _pair(span, Reading(span, lambda text: text, rule), lineage, actor)


def _pair(span: Span, reading: Reading, lineage: str, actor: str | None) -> api.CommitRequest:
    context = dict(span.context)
    later = filled(dropped=context.pop("dropped", None), failed_part=span.failed_part)
    identity = {"name": span.name, "role": reading.role, "trace_id": span.trace, "span_id": span.id}
    identity |= filled(parent_span_id=span.parent, started=_time(span.start), mapping=VERSION)
    inputs = reading.step | {"span": identity | context}
    outputs = reading.outcome | {"span": {"status": span.status, "ended": _time(span.end)} | later}
    if span.message:
        is_error = reading.failed and outputs.get("error", span.message) == span.message
        outputs["error" if is_error else "note"] = span.message
    run, key, name = run_of(span, lineage), keys.span(span.id), _name(span, reading)
    kind = kinds.PROMPT if reading.role == "model" else kinds.TOOL
    step = Proposal(kind, run, name, (), inputs, key, actor, observed=True).encode()
    step.framework = reading.role not in ("model", "tool")
    outcome = Proposal(
        kinds.OUTCOME,
        run,
        name,
        [key],
        outputs,
        keys.span_outcome(span.id),
        actor,
        record={"status": "failed" if reading.failed else "ok"},
        observed=True,
    )
    pair = api.CommitRequest(proposals=[step, outcome.encode()])
    for proposal in pair.proposals:
        check_new_fields(list(proposal.fields))
    return pair


def _name(span: Span, reading: Reading) -> str:
    """The field `span` has the exact name. A header, which no erasure reaches, takes less."""
    name = reading.name or span.name
    if not name.strip():
        return "unnamed span"
    if not reading.name and not _EVENT_NAME.fullmatch(name):
        sides = (reading.step, reading.outcome)
        said = [side.get(field) for side in sides for field in ("input", "output", "messages")]
        if any(text[:_MOST_QUOTE_CHARS] in name for text in _texts(said)):
            return f"{reading.role} span"
    return _UNFIT_FOR_A_NAME.sub("\ufffd", name[:MAX_NAME_CHARS])


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str) and len(text := value.strip()) >= _LEAST_QUOTE_CHARS:
        yield text
    elif isinstance(value, dict):
        yield from _texts(
            [one for key, one in value.items() if key not in ("role", "type", "name")]
        )
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)


def _time(nanoseconds: int) -> str:
    seconds, fraction = divmod(nanoseconds, 10**9)
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}.{fraction:09}Z"
