"""Checks a CAGE bundle, the record of one run, alone or against its topology."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import chain, islice
from typing import Any, cast

from fednode.errors import InvalidInput, LimitExceeded
from fednode.structure.cage_schema import instant, schema_problems
from fednode.structure.contraction import (
    ILLEGAL_EDGE,
    UNKNOWN_NODE,
    UNRESOLVABLE_CYCLE,
    Contraction,
    Reach,
    why_illegal,
)
from fednode.structure.shapes import Problem, quoted
from fednode.structure.topology import Topology, topology_problems

__all__ = ["MAX_FILE_BYTES", "Problem", "check_bundle", "split", "terminal_path"]

MAX_FILE_BYTES = 128 * 2**20
MAX_PROBLEMS = 1_000
MAX_EDGES_FOLLOWED = 5_000_000

Json = Mapping[str, Any]

_BLOCKS = ("BLOCK", "BLOCKED")
_LEGACY_LOOP = {"evaluator", "explainer"}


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
    reaches: dict[str, Reach] = {}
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
