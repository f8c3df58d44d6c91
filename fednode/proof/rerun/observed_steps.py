"""An observed step as a gate would have seen it, had it been asked when the step began.

Invariant: what a trace does not record is closed to a rule, and never just absent.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from functools import cache
from typing import NamedTuple

from fednode.admission.case import Case
from fednode.admission.engines.base import Reads
from fednode.admission.missing_inputs import ClosedValue, not_open
from fednode.admission.policy import Policy
from fednode.errors import FednodeError
from fednode.graph import kinds
from fednode.graph.body import field_named
from fednode.graph.fields.values import (
    FRAMEWORK_FIELD,
    RESERVED_PREFIX,
    decode_value,
    encode_fields,
    without_repeated_keys,
)
from fednode.graph.header import Header
from fednode.graph.limits.allowance import check_values
from fednode.graph.node import FROM_MESSAGES
from fednode.graph.refs import Ref
from fednode.graph.times import SECOND
from fednode.graph.validate import MAX_TIME
from fednode.proof.rerun.bundle_inputs import BundleInputs
from fednode.v1 import node_pb2 as pb

# What rules see as the kind of a span that is neither a prompt nor a tool's call.
WRAPPER = "span"

_INPUT, _MESSAGES, _SPAN = "input", "messages", "span"
_CLOSED = b"closed"
# Stands for arguments that have no names, before a rule that reads every field.
_UNNAMED = "arguments"


class CallShown(NamedTuple):
    """Each part is empty where the trace does not give it."""

    id: bytes
    arguments: str


class ObservedSteps:
    def __init__(self, inputs: BundleInputs, policy: Policy) -> None:
        self._inputs = inputs
        self._read = {name for reads in _reads_of(policy) for name in reads.fields or ()}
        self._reads_all = any(
            reads.fields is None and "fields" in reads.variables for reads in _reads_of(policy)
        )
        self.began = cache(self._began)

    def as_asked(self, header: Header, case: Case) -> Case:
        core, body = copy(case.core), case.body
        core.time = self.began(header.ref)
        if self.is_wrapper(header):
            core.kind = WRAPPER
        elif body is not None and self._is_of_a_trace(header, body):
            body = self._as_sent(core.kind, body)
        return replace(case, core=core, body=body)

    def is_wrapper(self, header: Header) -> bool:
        body = self._inputs.body(header.ref)
        return body is not None and field_named(body, FRAMEWORK_FIELD) is not None

    def call_of(self, header: Header) -> CallShown | None:
        """None if a part of it is withheld."""
        if (body := self._inputs.body(header.ref)) is None:
            return None
        id, input = field_named(body, "call_id"), field_named(body, _INPUT)
        if any(one is not None and one.commitment for one in (id, input)):
            return None
        value = None if input is None or header.core.kind != kinds.TOOL else _arguments(input)
        text = json.dumps(value, sort_keys=True, default=str) if value else ""
        return CallShown(b"" if id is None else id.value, text)

    def reworded(self, header: Header, reason: str) -> str:
        """No disclosure can open a field that was never recorded."""
        if not reason or (body := self._inputs.body(header.ref)) is None:
            return reason
        for name in (*self._read, _INPUT, _MESSAGES, _UNNAMED):
            if (closed := str(not_open(ClosedValue(name)))) in reason:
                source = field_named(body, name)
                if source is None and header.core.kind == kinds.TOOL:
                    source = field_named(body, _INPUT)
                if source is None:
                    return reason.replace(closed, f"the trace does not record its {name!r}")
                if source.commitment:
                    return reason.replace(closed, str(not_open(ClosedValue(source.name))))
                if source.name == _INPUT and _arguments(source) is None:
                    return reason.replace(closed, "its input is JSON that is cut short or broken")
                if source.name == _INPUT != name:
                    return reason.replace(closed, "the trace does not name its arguments")
        return reason

    @staticmethod
    def _is_of_a_trace(header: Header, body: pb.Body) -> bool:
        return field_named(body, _SPAN) is not None or FROM_MESSAGES in header.core.labels

    def _as_sent(self, kind: str, body: pb.Body) -> pb.Body:
        fields = {field.name: field for field in body.fields}
        unknown: Collection[str] = ()
        if kind == kinds.PROMPT:
            unknown = () if fields.keys() & {_MESSAGES, _INPUT} else (_MESSAGES, _INPUT)
        elif _INPUT not in fields or (value := _arguments(fields.pop(_INPUT))) is None:
            unknown = {_INPUT, *self._read}
        else:
            # A gate has each argument as a field, so the rules that were written for one apply.
            named = value[0] if isinstance(value[0], dict) else {}
            if named is not value[0]:
                unknown = {_UNNAMED, *self._read}
            read = named.keys() if self._reads_all else self._read & named.keys()
            given = {name: named[name] for name in read if not name.startswith(RESERVED_PREFIX)}
            given[_INPUT] = value[0]
            try:
                fields |= {field.name: field for field in encode_fields(given)}
            except FednodeError:
                unknown = {*unknown, *given}
        closed = {name: pb.Field(name=name, commitment=_CLOSED) for name in unknown}
        return pb.Body(fields=[field for _, field in sorted((closed | fields).items())])

    def _began(self, ref: Ref) -> int:
        """Zero if it is not shown. A call that has no span began when the model asked for it."""
        if started := self._time_in(ref, _SPAN, "started"):
            return started
        header = self._inputs.header(ref)
        if header is not None and FROM_MESSAGES in header.core.labels and header.parents:
            return self._time_in(header.parents[0], _SPAN, "ended")
        # A CAGE step's.
        return self._time_in(ref, "timestamp")

    def _time_in(self, ref: Ref, name: str, key: str = "") -> int:
        body = self._inputs.body(ref)
        if body is None or (field := field_named(body, name)) is None or field.commitment:
            return 0
        with suppress(LookupError, TypeError, ValueError, OverflowError):
            value = decode_value(field)
            time = datetime.fromisoformat(value[key] if key else value)
            micros = int(time.replace(microsecond=0).timestamp()) * SECOND + time.microsecond
            if time.tzinfo is not None and 0 < micros <= MAX_TIME:
                return micros
        return 0


def _arguments(field: pb.Field) -> tuple[object] | None:
    """None if they cannot be read. JSON is stored as text where a value would lose its spelling."""
    if field.commitment:
        return None
    value = decode_value(field, Decimal)
    if not (isinstance(value, str) and value.lstrip().startswith(("{", "["))):
        return (value,)
    with suppress(ValueError, RecursionError, FednodeError):
        check_values([value.encode(errors="replace")])
        return (json.loads(value, parse_float=Decimal, object_pairs_hook=without_repeated_keys),)
    return None


def _reads_of(policy: Policy) -> Iterator[Reads]:
    expressions = [
        *(one for rule in policy.rules for one in (rule.when, rule.require)),
        *(one for total in policy.totals.values() for one in (total.when, total.add)),
        *(label.when for label in policy.labels),
    ]
    return (one.reads for one in expressions if one is not None)
