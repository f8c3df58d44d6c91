"""What a function returned, as its outcome's fields."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fednode.errors import LimitExceeded
from fednode.graph.fields.json_forms import Former, Shape, safe_repr
from fednode.graph.fields.values import TYPES_FIELD, Unencodable, encode_fields, is_plain
from fednode.sdk.client import seen_secrets
from fednode.sdk.run.results.restoring import RESULT_FIELD
from fednode.sdk.run.step import Step


class ErrorResult(Exception):
    """The failure of a step whose function returned an error."""


def output_result(step: Step, result: Any, **notes: object) -> bool:
    """True if its types are on record too. `notes` go with them, for a program that resumes."""
    form, shape = (result, None) if is_plain(result) else formed(result)
    if isinstance(form, Unencodable):
        former = Former(loose=True)
        with suppress(Exception):
            former.form(result)
        seen_secrets.remember(step.node.lineage, former.secret_texts)
    output_form(step, form, shape, notes)
    return shape is not None


def formed(value: Any) -> tuple[Any, Shape]:
    """A value with a secret, or with no form, is recorded as text that shows no secret."""
    former = Former(loose=True)
    try:
        form, shape = former.form(value)
    except Exception:  # The value's own code may fail too, and the effect has happened.
        return Unencodable(safe_repr(value)), None
    return (Unencodable(safe_repr(value)), None) if former.has_secret else (form, shape)


def output_form(step: Step, form: Any, shape: Shape, notes: Mapping[str, object]) -> None:
    types = {"shape": shape, **notes} if shape else notes
    try:
        fields = {RESULT_FIELD: form, TYPES_FIELD: types} if types else {RESULT_FIELD: form}
        step.output_encoded(encode_fields(fields, lenient=True))
    except LimitExceeded:
        # The effect has happened, so the step must not be recorded as failed.
        step.output({RESULT_FIELD: too_large(form)})


def too_large(value: object) -> Unencodable:
    return Unencodable(f"<a {type(value).__name__} too large to store>")


def error_in(result: Any) -> ErrorResult | None:
    """For an MCP result with `isError`, or a tool's message with the status `error`."""
    parts = result if isinstance(result, dict) else getattr(result, "__dict__", None)
    if not isinstance(parts, dict):
        return None
    is_flagged = parts.get("isError") is True or (
        parts.get("is_error") is True and "content" in parts
    )
    status = parts.get("status") if "tool_call_id" in parts else None
    if not is_flagged and not (isinstance(status, str) and status == "error"):
        return None
    # The result says how, and a second copy of that would have to be erased too.
    return ErrorResult("the result reports an error")
