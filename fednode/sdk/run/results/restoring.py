"""What a recorded outcome gives a second run of the program: its value, or its error."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from fednode.errors import Erased, NotResumable, StepFailed
from fednode.graph.fields.values import TYPES_FIELD, Unencodable, decode_value
from fednode.graph.node import Node
from fednode.sdk.client.secret_fields import SECRET_SHAPE
from fednode.sdk.run.results.reviving import Reviver, as_annotated, imported, return_annotation

RESULT_FIELD = "result"


def result_of(outcome: Node, function: object = None) -> Any:
    """Returns or raises what the step did. `function` is the step's, for its annotation."""
    value = recorded_value(outcome, function)
    if (failure := failure_of(outcome)) is not None:
        raise failure
    return value


def notes_of(outcome: Node) -> dict[str, Any]:
    """What the first run noted of its result, beside the value."""
    for field in outcome.encoded_fields:
        if field.name == TYPES_FIELD and not field.commitment:
            notes = decode_value(field)
            return notes if isinstance(notes, dict) else {"shape": ["what was not recorded"]}
    return {}


def recorded_value(outcome: Node, function: object = None) -> Any:
    if outcome.erased:
        raise Erased(f"{outcome.erased[0]!r} of {outcome.ref} was erased, so it cannot be resumed")
    fields, notes = outcome.fields, notes_of(outcome)
    if outcome.record["status"] != "ok" and not notes:
        return None
    is_result = notes or fields.keys() == {RESULT_FIELD}
    result = fields.get(RESULT_FIELD) if is_result else fields or None
    if isinstance(result, Unencodable):
        raise NotResumable(f"only the repr of the result is on record, in {outcome.ref}")
    if "shape" not in notes:
        is_given = outcome.record["resolved"]
        return as_annotated(result, return_annotation(function)) if is_given else result
    if notes["shape"] == SECRET_SHAPE:
        raise NotResumable(f"the result in {outcome.ref} held a secret, which is never stored")
    try:
        return Reviver(return_annotation(function)).revive(result, notes["shape"])
    except Exception as error:  # The class's own code may fail too.
        raise NotResumable(
            f"the result in {outcome.ref} cannot be given its type: {error}",
            remedy="Import its class, as the first run had it, before the step.",
        ) from None


def failure_of(outcome: Node) -> StepFailed | None:
    """None also for a failure that the function returned, and did not raise."""
    if outcome.record["status"] == "ok" or notes_of(outcome).get("returned"):
        return None
    fields = outcome.fields
    return _failure(outcome, str(fields.get("error", "")), str(fields.get("error_type", "")))


def _failure(outcome: Node, error: str, error_type: str) -> StepFailed:
    """It is also of the first error's type, so that the program's handlers catch it again."""
    original = imported(error_type)
    kind: Any = StepFailed
    if isinstance(original, type) and issubclass(original, Exception):
        with suppress(TypeError):
            mixed: Any = type(StepFailed.__name__, (StepFailed, original), {})
            mixed.__new__(mixed)
            kind = mixed
    failure: StepFailed = kind.__new__(kind)
    failure.args = (error,)
    failure.error, failure.error_type = error, error_type
    failure.add_note(f"This is the recorded failure of {outcome.name!r}: {outcome.ref}")
    return failure
