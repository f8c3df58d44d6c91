"""What a second run of a program makes of a step that is already on record."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from fednode.errors import Erased, InDoubt, NotResumable, StepFailed
from fednode.graph import kinds
from fednode.graph.fields.values import TYPES_FIELD, Unencodable, decode_value
from fednode.graph.names import is_under, qualify
from fednode.graph.node import Node
from fednode.graph.proposal import held_labels
from fednode.sdk.client.client import Client, as_needed, ask
from fednode.sdk.client.secret_fields import SECRET_SHAPE
from fednode.sdk.run.reviving import Reviver, as_annotated, imported, return_annotation

RESULT_FIELD = "result"
# Of the nodes that descend from a step in doubt.
MOST_TRACED = 100

_MOST_ERROR_CHARS = 65_536
# The SDK's key for a step that is in no block. A long one is hashed, and then starts with "~".
_OUTERMOST_KEY = re.compile(r"[^~>][^>]*#[0-9]+(/[0-9]+)?(/retry|/again)*")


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


def labels_inside(client: Client, step: Node) -> tuple[list[Node], list[str]]:
    """Parents and labels for the outcome of a step that never ended.

    Steps inside it may have fed its result, so their labels must reach that. One with a key of its
    own may also be later work, which nothing on record tells apart.
    """
    labels, sources = set(step.envelope.labels), []
    gains = [
        node
        for node in ask(client, lineage=step.lineage, label_gains=True, headers_only=True)
        if (node.index or 0) > (step.index or 0) and not labels.issuperset(node.envelope.labels)
    ]
    if not gains:
        return [], []

    def cite(node: Node, wanted: Iterable[str]) -> None:
        if not labels.issuperset(wanted):
            labels.update(node.envelope.labels)
            sources.append(node)

    below = ask(client, descendants_of=step.ref, limit=MOST_TRACED + 1, headers_only=True)
    for node in reversed(below):
        is_here = node.kind in kinds.STEPS and is_under(node.lineage, step.lineage)
        if is_here and not _OUTERMOST_KEY.fullmatch(node.key or ""):
            end = node if node.outcome is None else client.get(node.outcome["ref"])
            cite(end, end.envelope.labels)
    if len(below) <= MOST_TRACED:
        return sources, []
    # Any later gain may be inside it. A parent could change its zone, so it is cited only for
    # another partition's label, which cannot be declared.
    own = qualify(step.partition, "")
    for node in gains:
        cite(node, (label for label in node.envelope.labels if not label.startswith(own)))
    lacking = {label for node in gains for label in node.envelope.labels} - labels
    return sources, held_labels(label.removeprefix(own) for label in lacking)


def begins_with_counted_step(client: Client, step: Node) -> bool:
    """Whether a first step inside it is on record under a key that the SDK made."""
    children = as_needed(
        client, lineage=step.lineage, one_run=True, headers_only=True, children_of=step.ref
    )
    return any(one.header.judged.kind in kinds.STEPS and ">" in (one.key or "") for one in children)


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
