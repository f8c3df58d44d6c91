"""What a second run of a program makes of a step that is already on record."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

from fednode.errors import Erased, InDoubt, NotResumable, StepFailed
from fednode.graph import kinds
from fednode.graph.node import Node
from fednode.graph.values import Unencodable
from fednode.sdk.client import Client

RESULT_FIELD = "result"

_MOST_ERROR_CHARS = 65_536


def describe(error: BaseException) -> dict[str, str]:
    """The fields of a failed outcome."""
    if isinstance(error, StepFailed):
        return {"error": error.error, "error_type": error.error_type}
    try:
        message = str(error)[:_MOST_ERROR_CHARS]
    except Exception:  # The error's own code failed, and the failure must still be recorded.
        message = ""
    kind = type(error)
    module = "" if kind.__module__ == "builtins" else f"{kind.__module__}:"
    return {"error": message, "error_type": module + kind.__qualname__}


def in_doubt(step: Node) -> InDoubt:
    return InDoubt(
        f"{step.name!r} was admitted as {step.ref} and has no outcome, so it may have taken effect",
        remedy=f"Find out, then run `fednode resolve {step.ref}` with --ok, --failed or --retry.",
    )


def inner_steps(client: Client, step: Node) -> list[Node]:
    """The steps and refusals made inside a step that never ended. Their keys say so."""
    return [
        node
        for node in client.query(step.lineage, descendants_of=step)
        if node.header.judged.kind in kinds.STEPS and ">" in (node.key or "")
    ]


def result_of(outcome: Node) -> Any:
    """Returns or raises what the step did."""
    if outcome.erased:
        raise Erased(f"{outcome.erased[0]!r} of {outcome.ref} was erased, so it cannot be resumed")
    fields = outcome.fields
    if outcome.record["status"] != "ok":
        raise _failure(outcome, str(fields.get("error", "")), str(fields.get("error_type", "")))
    result = fields[RESULT_FIELD] if fields.keys() == {RESULT_FIELD} else fields or None
    if isinstance(result, Unencodable):
        raise NotResumable(f"only the repr of the result is on record, in {outcome.ref}")
    return result


def _failure(outcome: Node, error: str, error_type: str) -> StepFailed:
    """It is also of the first error's type, so that the program's handlers catch it again."""
    module, _, path = error_type.rpartition(":")
    # Only what the program has already imported: a recorded name must not make it load code.
    original: Any = sys.modules.get(module or "builtins")
    for part in path.split("."):
        original = getattr(original, "__dict__", {}).get(part)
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
