"""Values, reads and verdicts between a peer and its evaluator.

Invariant: a value arrives as it left, and a reply of the wrong shape is never a verdict.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from fednode.admission.engines.base import (
    MAX_DETAIL_CHARS,
    VARIABLES,
    BadPredicate,
    MissingEngine,
    Reads,
    Verdict,
)
from fednode.errors import InvalidInput, Malformed
from fednode.graph.fields.json_forms import DECIMAL_MARK, read_number, to_text
from fednode.graph.kinds import ABSENT, BUDGET, ERROR
from fednode.text import printable
from fednode.v1 import evaluator_pb2 as pb

_Reply = pb.EvaluateResponse
_VERDICTS = {
    _Reply.VERDICT_HOLDS: Verdict(True),
    _Reply.VERDICT_FAILS: Verdict(False),
    _Reply.VERDICT_ERROR: Verdict(False, ERROR),
    _Reply.VERDICT_BUDGET: Verdict(False, BUDGET),
    _Reply.VERDICT_ABSENT: Verdict(False, ABSENT),
}
_NUMBERS = {verdict: number for number, verdict in _VERDICTS.items()}
_ENGINE = re.compile(r"[!-~]{1,64}/[!-~]{1,64}")


class Compiled(NamedTuple):
    engine: str
    reads: Reads


def encode_input(variables: Mapping[str, object]) -> pb.PredicateInput:
    """JSON, since Protocol Buffers nest only 100 deep and a field may nest 200."""
    # Drawn after the values were chosen, so none of them can pose as a blob.
    encoded = pb.PredicateInput(marker=secrets.token_hex(16))

    def plain(value: object) -> object:
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, bytes | bytearray):
            encoded.blobs.append(bytes(value))
            return {encoded.marker: len(encoded.blobs) - 1}
        if isinstance(value, Decimal):
            return encoded.marker + to_text(value)
        raise TypeError(f"it holds a {type(value).__name__}")

    try:
        text = json.dumps(variables, ensure_ascii=False, separators=(",", ":"), default=plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"the input cannot be sent: {error}") from None
    # A decimal goes as the number that it is stored as.
    text = re.sub(f'"{encoded.marker}([^"]+)"', r"\1", text) if DECIMAL_MARK in text else text
    encoded.json = text.encode(errors="surrogatepass")
    return encoded


def decode_input(encoded: pb.PredicateInput) -> dict[str, object]:
    marker, blobs = encoded.marker, encoded.blobs

    def restore(found: dict[str, Any]) -> object:
        return blobs[found[marker]] if marker in found else found

    try:
        text = encoded.json.decode(errors="surrogatepass")
        variables = json.loads(
            text, object_hook=restore if blobs else None, parse_float=read_number
        )
    except (ValueError, TypeError, IndexError, RecursionError):
        variables = None
    if not isinstance(variables, dict):
        raise InvalidInput("the input is not a JSON object of variables")
    return variables


def encode_compiled(engine: str, reads: Reads) -> pb.CompiledPredicate:
    fields, state, totals = (
        None if names is None else pb.PredicateReads.Names(names=sorted(names))
        for names in (reads.fields, reads.state, reads.totals)
    )
    return pb.CompiledPredicate(
        engine=engine,
        reads=pb.PredicateReads(
            variables=sorted(reads.variables), fields=fields, state=state, totals=totals
        ),
    )


def decode_compiled(compiled: pb.CompiledPredicate) -> Compiled:
    reads = compiled.reads
    if not _ENGINE.fullmatch(compiled.engine):
        raise Malformed("the evaluator's answer names no engine")
    if not compiled.HasField("reads") or not set(reads.variables) <= set(VARIABLES):
        raise Malformed("the evaluator's answer does not say which of our variables it reads")
    fields = frozenset(reads.fields.names) if reads.HasField("fields") else None
    state = frozenset(reads.state.names) if reads.HasField("state") else None
    totals = frozenset(reads.totals.names) if reads.HasField("totals") else None
    return Compiled(compiled.engine, Reads(frozenset(reads.variables), fields, state, totals))


def encode_fault(error: BadPredicate) -> pb.CompileFault:
    return pb.CompileFault(
        message=shown(str(error)),
        remedy=shown(error.remedy),
        line=error.line,
        missing_engine=isinstance(error, MissingEngine),
    )


def decode_fault(fault: pb.CompileFault) -> BadPredicate:
    if not fault.message or not fault.line:
        raise Malformed("the evaluator's answer does not say what is wrong with the source")
    message, remedy = shown(fault.message), shown(fault.remedy) or None
    if fault.missing_engine:
        return MissingEngine(f"at the evaluator, {message}", remedy=remedy, line=fault.line)
    return BadPredicate(message, remedy=remedy, line=fault.line)


def encode_verdict(verdict: Verdict, compiled: pb.CompiledPredicate) -> pb.EvaluateResponse:
    return _Reply(
        verdict=_NUMBERS[verdict._replace(detail="")],
        detail=shown(verdict.detail) if verdict.cause else "",
        compiled=compiled,
    )


def decode_verdict(reply: pb.EvaluateResponse) -> Verdict:
    verdict = _VERDICTS.get(reply.verdict)
    if verdict is None or (reply.detail and not verdict.cause):
        raise Malformed("the evaluator's answer is not a verdict")
    return verdict._replace(detail=shown(reply.detail))


def shown(text: str) -> str:
    # An engine's own detail fits, even with each of its characters escaped.
    return printable(text[: 10 * MAX_DETAIL_CHARS])
