"""Reads a `szl.governed-graph/v1` plan contract.

Invariant: a parsed contract is normalised and acyclic, and each edge names one of its nodes.
The format's "anchors" are outside evidence, such as a test run or a receipt. They have nothing
to do with a log's signed anchors, so their class is `Evidence`.
"""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any

from fednode.errors import InvalidInput

SCHEMA = "szl.governed-graph/v1"
ROLES = (
    "scope",
    "planner",
    "worker",
    "reducer",
    "verifier",
    "governance",
    "human_gate",
    "synthesizer",
    "loop",
    "publisher",
)
AUTHORITIES = ("READ_ONLY", "PROPOSE", "WRITE_GOVERNED", "HUMAN")
EVIDENCE_TYPES = ("test", "source", "human", "runtime", "receipt")
MAX_ITEMS = 64


@dataclass(frozen=True)
class PlanNode:
    id: str
    label: str
    role: str
    authority: str
    depends_on: tuple[str, ...]
    control_after: tuple[str, ...]
    consumes: tuple[str, ...]
    produces: tuple[str, ...]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    resources: tuple[str, ...]
    verifier_for: tuple[str, ...]
    fresh_context: bool
    side_effecting: bool
    max_iterations: int | None
    exit_conditions: tuple[str, ...]

    @property
    def parents(self) -> tuple[str, ...]:
        return self.depends_on + self.control_after

    def takes_from(self, parent: PlanNode) -> tuple[str, ...]:
        """The artifact keys that this node consumes and `parent` produces."""
        return tuple(key for key in self.consumes if key in parent.produces)


@dataclass(frozen=True)
class Evidence:
    """An entry of a plan's `anchors`: something outside the run that backs these nodes."""

    id: str
    type: str
    nodes: tuple[str, ...]
    required: bool
    description: str


@dataclass(frozen=True)
class Budget:
    max_nodes: int
    max_parallel: int
    max_depth: int
    max_total_iterations: int


@dataclass(frozen=True)
class Contract:
    schema: str
    graph_id: str
    goal: str
    external_inputs: tuple[str, ...]
    nodes: tuple[PlanNode, ...]
    anchors: tuple[Evidence, ...]
    budget: Budget

    def node(self, node_id: str) -> PlanNode:
        if node_id not in self._by_id:
            raise InvalidInput(f"the plan {self.graph_id!r} has no node {node_id!r:.80}")
        return self._by_id[node_id]

    @cached_property
    def digest(self) -> str:
        # The format fixes this serialisation, which is not RFC 8785: non-ASCII is escaped.
        text = json.dumps(asdict(self), sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(text.encode("ascii")).hexdigest()

    @property
    def plan_id(self) -> str:
        """A name of 80 bits, for people. Bind to `digest`."""
        return f"ggp-{self.digest[:20]}"

    def to_json(self) -> dict[str, Any]:
        document: dict[str, Any] = json.loads(json.dumps(asdict(self)))
        return document

    @cached_property
    def _by_id(self) -> dict[str, PlanNode]:
        return {node.id: node for node in self.nodes}


def parse_contract(document: object) -> Contract:
    """Normalises decoded JSON, or raises InvalidInput that names the place."""
    if not isinstance(document, dict):
        raise InvalidInput(
            f"$: must be an object: the plan's JSON as a dict, not a {type(document).__name__}",
            remedy="A plan is one JSON object. In Python, read its file with json.loads.",
        )
    top = _Object(document, "$", Contract)
    contract = Contract(
        schema=_one_of(top.get("schema"), "$.schema", (SCHEMA,)),
        graph_id=top.text("graph_id", 128),
        goal=top.text("goal", 2048),
        external_inputs=top.names("external_inputs"),
        nodes=tuple(_node(one) for one in top.objects("nodes", PlanNode, least=1)),
        anchors=tuple(_evidence(one) for one in top.objects("anchors", Evidence, least=0)),
        budget=_budget(_Object(top.get("budget", {}), "$.budget", Budget)),
    )
    _refuse_repeats((node.id for node in contract.nodes), "$.nodes", "the id ")
    _refuse_repeats((evidence.id for evidence in contract.anchors), "$.anchors", "the id ")
    _check_references(contract)
    try:
        TopologicalSorter({node.id: node.parents for node in contract.nodes}).prepare()
    except CycleError as error:
        raise InvalidInput(
            f"$.nodes: the edges form a cycle: {' -> '.join(error.args[1])}",
            remedy="Remove one of those edges. To repeat work, use one node with the role loop.",
        ) from error
    return contract


def _node(given: _Object) -> PlanNode:
    node_id = given.text("id", 64)
    uncapped = given.values.get("max_iterations") is None
    return PlanNode(
        id=node_id,
        label=given.text("label", 128, node_id),
        role=_one_of(given.text("role", 64), given.place("role"), ROLES),
        authority=_one_of(
            given.get("authority", "READ_ONLY"), given.place("authority"), AUTHORITIES
        ),
        depends_on=given.names("depends_on"),
        control_after=given.names("control_after"),
        consumes=given.names("consumes"),
        produces=given.names("produces"),
        reads=given.names("reads"),
        writes=given.names("writes"),
        resources=given.names("resources"),
        verifier_for=given.names("verifier_for"),
        fresh_context=given.flag("fresh_context", default=False),
        side_effecting=given.flag("side_effecting", default=False),
        max_iterations=None if uncapped else given.number("max_iterations", top=32),
        exit_conditions=given.names("exit_conditions"),
    )


def _evidence(given: _Object) -> Evidence:
    evidence_id = given.text("id", 64)
    return Evidence(
        id=evidence_id,
        type=_one_of(given.text("type", 64), given.place("type"), EVIDENCE_TYPES),
        nodes=given.names("nodes"),
        required=given.flag("required", default=True),
        description=given.text("description", 256, evidence_id),
    )


def _budget(given: _Object) -> Budget:
    return Budget(
        max_nodes=given.number("max_nodes", default=32, top=64),
        max_parallel=given.number("max_parallel", default=6, top=16),
        max_depth=given.number("max_depth", default=12, top=32),
        max_total_iterations=given.number("max_total_iterations", default=48, top=256),
    )


def _check_references(contract: Contract) -> None:
    known = {node.id for node in contract.nodes}

    def require_known(names: tuple[str, ...], place: str) -> None:
        for name in names:
            if name not in known:
                raise _malformed(place, f"no node has the id {name!r}")

    for index, node in enumerate(contract.nodes):
        place = f"$.nodes[{index}]"
        if node.id in node.parents:
            raise _malformed(place, f"{node.id!r} depends on itself")
        require_known(node.depends_on, f"{place}.depends_on")
        require_known(node.control_after, f"{place}.control_after")
        if both := set(node.depends_on) & set(node.control_after):
            raise _malformed(place, f"{min(both)!r} is in both depends_on and control_after")
        # The format ignores verifier_for on other roles; a strict analysis reports it.
        if node.role == "verifier":
            require_known(node.verifier_for, f"{place}.verifier_for")
    for index, evidence in enumerate(contract.anchors):
        require_known(evidence.nodes, f"$.anchors[{index}].nodes")


class _Object:
    """A JSON object that may hold only the fields of `shape`."""

    def __init__(self, value: object, place: str, shape: type[Any]) -> None:
        if not isinstance(value, dict):
            raise _malformed(place, "must be an object")
        allowed = [field.name for field in fields(shape)]
        for key in value:
            if key not in allowed:
                raise _malformed(place, f"unknown key {key!r:.80}; use {', '.join(allowed)}")
        self.values: dict[str, object] = value
        self._place = place

    def place(self, key: str) -> str:
        return f"{self._place}.{key}"

    def get(self, key: str, default: object = None) -> object:
        """A key with no default is required."""
        if default is None and key not in self.values:
            raise _malformed(self.place(key), "is required")
        return self.values.get(key, default)

    def text(self, key: str, longest: int, default: str | None = None) -> str:
        return _text(self.get(key, default), self.place(key), longest)

    def flag(self, key: str, *, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise _malformed(self.place(key), "must be true or false")
        return value

    def number(self, key: str, *, top: int, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 1 <= value <= top:
            raise _malformed(self.place(key), f"must be an integer from 1 to {top}")
        return value

    def names(self, key: str) -> tuple[str, ...]:
        if self.values.get(key) is None:
            return ()
        names = tuple(_text(item, place, 128) for item, place in self._items(key, 0))
        _refuse_repeats(names, self.place(key))
        return names

    def objects(self, key: str, shape: type[Any], *, least: int) -> list[_Object]:
        return [_Object(item, place, shape) for item, place in self._items(key, least)]

    def _items(self, key: str, least: int) -> list[tuple[object, str]]:
        value = self.get(key, None if least else [])
        if not isinstance(value, list) or not least <= len(value) <= MAX_ITEMS:
            raise _malformed(self.place(key), f"must be a list of {least} to {MAX_ITEMS} items")
        return [(item, f"{self.place(key)}[{index}]") for index, item in enumerate(value)]


def _text(value: object, place: str, longest: int) -> str:
    if not isinstance(value, str):
        raise _malformed(place, "must be text")
    trimmed = value.strip()
    if not 1 <= len(trimmed) <= longest:
        raise _malformed(place, f"must have 1 to {longest:,} characters once trimmed")
    return trimmed


def _one_of(value: object, place: str, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise _malformed(place, f"must be {' or '.join(choices)}")
    return value


def _refuse_repeats(names: Iterable[str], place: str, noun: str = "") -> None:
    for name, times in Counter(names).items():
        if times > 1:
            raise _malformed(place, f"{noun}{name!r} appears more than once")


def _malformed(place: str, problem: str) -> InvalidInput:
    return InvalidInput(
        f"{place}: {problem}",
        remedy="Correct that part of the plan; docs/reference/policy-workflows.md has its fields.",
    )
