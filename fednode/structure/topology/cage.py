"""Reads and checks a CAGE bundle, the record of one run, alone or against its topology."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from graphlib import CycleError, TopologicalSorter
from itertools import chain, islice
from typing import Any, NoReturn, cast

from fednode.errors import BadFile, InvalidInput, LimitExceeded
from fednode.files import StrPath, read_text, within_memory
from fednode.graph.limits.json_values import check_file_values
from fednode.structure.topology.json_checks import Problem, is_name, key_problems, quoted
from fednode.structure.topology.topology import (
    ILLEGAL_EDGE,
    UNKNOWN_NODE,
    UNRESOLVABLE_CYCLE,
    Contraction,
    Predecessors,
    Topology,
    topology_problems,
    why_illegal,
)

MAX_FILE_BYTES = 128 * 2**20
MAX_PROBLEMS = 1_000
MAX_EDGES_FOLLOWED = 5_000_000
MAX_STEPS = 200_000
MAX_PARENT_LINKS = 1_000_000
TERMINAL_PATHS = ("happy_path", "cbf_block", "loop_breaker", "nemo_block", "unknown")

Json = Mapping[str, Any]

_BLOCKS = ("BLOCK", "BLOCKED")
_LEGACY_LOOP = {"evaluator", "explainer"}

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


def read_document(path: StrPath) -> Any:
    """A bundle's or a topology's JSON. It refuses what two parsers could read differently."""
    try:
        with within_memory(path):
            text = read_text(path, MAX_FILE_BYTES)
            check_file_values(text, "a CAGE file")
            return json.loads(text, object_pairs_hook=_distinct, parse_constant=_not_json)
    except (ValueError, RecursionError) as error:
        why = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise BadFile(
            f"{path} cannot be read as JSON: {why}", remedy="Correct that part of the file."
        ) from error


def split(document: object) -> tuple[object, object | None]:
    """A file holds a bundle, or an object with a bundle and perhaps its topology."""
    if not isinstance(document, dict) or "bundle" not in document:
        return document, None
    # A misspelt key would otherwise pass the bundle with no topology check.
    if "topology" not in document and len(document) > 1:
        other = next(key for key in document if key != "bundle")
        raise InvalidInput(
            f'the file has the key {quoted(other)} beside "bundle", and no "topology"',
            remedy='Name the topology "topology", or set that key to null.',
        )
    return document["bundle"], document.get("topology")


def check_bundle(bundle: object, topology: object | None = None) -> list[Problem]:
    """The first MAX_PROBLEMS problems. One of schema hides those of the later phases."""
    malformed = chain(
        schema_problems(bundle), () if topology is None else topology_problems(topology)
    )
    if problems := list(islice(malformed, MAX_PROBLEMS)):
        return problems
    sound = cast("Json", bundle)
    index: dict[str, int] = {}
    for at, step in enumerate(sound["steps"]):
        index.setdefault(step["stepId"], at)
    found = chain(
        _causal_problems(sound, index),
        () if topology is None else _executed_problems(sound, index, cast("Json", topology)),
    )
    return list(islice(found, MAX_PROBLEMS))


def terminal_path(steps: Sequence[Json], topology: Json | None = None) -> str:
    """The first rung of the ladder that any step matches."""
    names = {step["nodeName"] for step in steps}
    signals = [step.get("signals", {}) for step in steps]
    if topology is not None:
        if not names <= set(topology["nodes"]):
            return "unknown"
        if topology["terminalNode"] in names:
            return "happy_path"
    if any(s.get("cbf_verdict") in _BLOCKS or s.get("safetyStatus") == "BLOCKED" for s in signals):
        return "cbf_block"
    if any(map(_breaks_loop, steps)) or (topology is not None and names >= _LEGACY_LOOP):
        return "loop_breaker"
    if any(s.get("nemo_verdict") in _BLOCKS for s in signals) or len(steps) <= 2:
        return "nemo_block"
    return "unknown"


def _breaks_loop(step: Json) -> bool:
    signals = step.get("signals", {})
    count = signals.get("loopCount")
    return (
        signals.get("iteration_limit_reached") is True
        or step.get("metadata", {}).get("loop_breaker") is True
        or (isinstance(count, int | float) and count >= 3)
    )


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


def _causal_problems(bundle: Json, index: Mapping[str, int]) -> Iterator[Problem]:
    steps = bundle["steps"]
    times = [_time(step["timestampUtc"]) for step in steps]
    points_ahead = False
    for at, step in enumerate(steps):
        if (first := index[step["stepId"]]) != at:
            message = f"step {first} has the same id"
            yield Problem("DUPLICATE_STEP_ID", f"bundle.steps[{at}].stepId", message)
        seen = set()
        for place, parent in enumerate(step["parentStepIds"]):
            path, there = _edge_path(at, place), index.get(parent)
            if parent in seen:
                yield Problem("DUPLICATE_PARENT", path, f"{parent} is listed twice")
                continue
            seen.add(parent)
            if there is None:
                yield Problem("MISSING_PARENT", path, f"no step has the id {parent}")
                continue
            if parent == step["stepId"]:
                yield Problem("SELF_PARENT", path, "the step lists itself")
            if there >= at:
                points_ahead = True
                yield Problem("FUTURE_PARENT", path, f"step {there} does not come before it")
            if times[there] > times[at]:
                yield Problem("TIMESTAMP_INVERSION", path, f"its parent, step {there}, is later")
    if points_ahead:
        try:
            TopologicalSorter({step["stepId"]: step["parentStepIds"] for step in steps}).prepare()
        except CycleError:
            yield Problem("CAUSAL_CYCLE", "bundle.steps", "the parent links form a loop")
    if _time(bundle["completedAt"]) < _time(bundle["startedAt"]):
        yield Problem("COMPLETED_BEFORE_START", "bundle.completedAt", "it precedes startedAt")


def _executed_problems(bundle: Json, index: Mapping[str, int], declared: Json) -> Iterator[Problem]:
    steps, topology = bundle["steps"], Topology.parse(declared)
    recorded = {step["nodeName"] for step in steps}
    contraction = Contraction(topology)
    reaches: dict[str, Predecessors] = {}
    followed = 0
    for at, step in enumerate(steps):
        name = step["nodeName"]
        if name not in topology.nodes:
            message = f"{quoted(name)} is not in the topology"
            yield Problem(UNKNOWN_NODE, f"bundle.steps[{at}].nodeName", message)
        if (reach := reaches.get(name)) is None:
            reach = reaches[name] = contraction.reach(name, recorded)
            if (followed := followed + reach.edges_followed) > MAX_EDGES_FOLLOWED:
                raise LimitExceeded(f"contraction follows at most {MAX_EDGES_FOLLOWED:,} edges")
        if reach.unresolvable:
            message = f"a loop before {quoted(name)} has no recorded step"
            yield Problem(UNRESOLVABLE_CYCLE, f"bundle.steps[{at}]", message)
        for place, parent in enumerate(step["parentStepIds"]):
            parent_name = steps[index[parent]]["nodeName"] if parent in index else parent
            if not contraction.allows(reach, parent_name, parent):
                message = why_illegal(reach, name, parent_name)
                yield Problem(ILLEGAL_EDGE, _edge_path(at, place), message)
        if contraction.add(name, step["stepId"]):
            reaches.clear()
    claimed, derived = bundle["terminalPath"], terminal_path(steps, declared)
    if recorded <= topology.nodes and claimed != derived:
        message = f"it is {claimed}, and the steps give {derived}"
        yield Problem("TERMINAL_PATH_MISMATCH", "bundle.terminalPath", message)


def _time(checked: str) -> tuple[int, str]:
    return cast("tuple[int, str]", instant(checked))


def _edge_path(step: int, place: int) -> str:
    return f"bundle.steps[{step}].parentStepIds[{place}]"


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {key!r:.80} twice")
    return value


def _not_json(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a JSON number")
