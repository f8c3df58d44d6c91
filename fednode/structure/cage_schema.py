"""The shape of a CAGE bundle and of its steps."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from fednode.errors import LimitExceeded
from fednode.structure.shapes import Problem, is_name, key_problems, quoted

MAX_STEPS = 200_000
MAX_PARENT_LINKS = 1_000_000
TERMINAL_PATHS = ("happy_path", "cbf_block", "loop_breaker", "nemo_block", "unknown")

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)
_UUID_4 = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}", re.I)
_HASH = re.compile(r"[0-9a-f]{64}")
_TIME = re.compile(
    r"(\d{4}-\d\d-\d\dT\d\d:\d\d):([0-5]\d|60)(?:\.(\d+))?(Z|[+-]\d\d:[0-5]\d)", re.I | re.A
)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def instant(value: object) -> tuple[int, str] | None:
    """An RFC 3339 time as seconds and the digits after the point, which sort as times do."""
    if not isinstance(value, str) or not (found := _TIME.fullmatch(value)):
        return None
    minute, second, fraction, offset = found.groups()
    try:
        start = datetime.fromisoformat((minute + offset).upper())
    except ValueError:
        return None
    return (start - _EPOCH) // timedelta(seconds=1) + int(second), (fraction or "").rstrip("0")


def _matches(pattern: re.Pattern[str]) -> Callable[[object], object]:
    return lambda value: isinstance(value, str) and pattern.fullmatch(value)


def _is_duration(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


# By key: the test, the code, and what was expected.
_Fields = Mapping[str, tuple[Callable[[Any], object], str, str]]

_is_step_id = _matches(_UUID_4)
_A_TIME = (instant, "INVALID_TIMESTAMP", "an RFC 3339 time with its offset")
_A_NAME = (is_name, "INVALID_FIELD", "text that is not empty")
_AN_OBJECT = (lambda value: isinstance(value, dict), "INVALID_FIELD", "an object")
_BUNDLE: _Fields = {
    "bundleId": (_matches(_UUID), "INVALID_UUID", "a UUID"),
    "threadId": _A_NAME,
    "steps": (lambda value: isinstance(value, list) and value, "INVALID_FIELD", "one step or more"),
    "startedAt": _A_TIME,
    "completedAt": _A_TIME,
    "terminalPath": (
        TERMINAL_PATHS.__contains__,
        "INVALID_TERMINAL_PATH",
        f"one of {', '.join(TERMINAL_PATHS)}",
    ),
}
_STEP: _Fields = {
    "stepId": (_is_step_id, "INVALID_UUID", "a version 4 UUID"),
    "nodeName": _A_NAME,
    "parentStepIds": (lambda value: isinstance(value, list), "INVALID_PARENT_IDS", "a list"),
    "timestampUtc": _A_TIME,
    "durationMs": (_is_duration, "INVALID_FIELD", "a number, 0 or more"),
    "signals": _AN_OBJECT,
    "metadata": _AN_OBJECT,
    "stateHash": (_matches(_HASH), "INVALID_STATE_HASH", "64 lower-case hex digits"),
}


def schema_problems(bundle: object) -> Iterator[Problem]:
    yield from _object_problems(bundle, "bundle", _BUNDLE)
    steps = bundle.get("steps") if isinstance(bundle, dict) else None
    if not isinstance(steps, list):
        return
    if len(steps) > MAX_STEPS:
        raise LimitExceeded(f"a CAGE bundle has at most {MAX_STEPS:,} steps")
    links = 0
    for at, step in enumerate(steps):
        path = f"bundle.steps[{at}]"
        yield from _object_problems(step, path, _STEP)
        parents = step.get("parentStepIds") if isinstance(step, dict) else None
        if not isinstance(parents, list):
            continue
        if (links := links + len(parents)) > MAX_PARENT_LINKS:
            raise LimitExceeded(f"a CAGE bundle has at most {MAX_PARENT_LINKS:,} parent links")
        for place, parent in enumerate(parents):
            if not _is_step_id(parent):
                message = f"expected a version 4 UUID, not {quoted(parent)}"
                yield Problem("INVALID_PARENT_IDS", f"{path}.parentStepIds[{place}]", message)


def _object_problems(value: object, path: str, fields: _Fields) -> Iterator[Problem]:
    if not isinstance(value, dict):
        yield Problem("INVALID_FIELD", path, f"expected an object, not {quoted(value)}")
        return
    yield from key_problems(value, path, fields)
    for key, (holds, code, expected) in fields.items():
        if key in value and not holds(value[key]):
            yield Problem(code, f"{path}.{key}", f"expected {expected}, not {quoted(value[key])}")
