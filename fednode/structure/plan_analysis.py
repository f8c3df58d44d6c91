"""Decides whether a plan is ready, and in what order it would run. This authorises nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from graphlib import TopologicalSorter
from itertools import combinations
from typing import Any

from fednode.structure.contract import Contract
from fednode.structure.plan.strict import Problem, contested, strict_problems

READY = "READY_TO_ORCHESTRATE"
REVISE = "REVISE"
JOINING_ROLES = ("reducer", "synthesizer")
WRITING_AUTHORITIES = ("WRITE_GOVERNED", "HUMAN")

Ids = tuple[str, ...]


@dataclass(frozen=True, order=True)
class PlanFinding:
    code: str
    nodes: Ids
    message: str


@dataclass(frozen=True)
class FanIn:
    """Of a joining node's `expected` data parents, it takes an artifact from `received`."""

    node: str
    expected: int
    received: int
    missing: Ids


@dataclass(frozen=True)
class Analysis:
    contract: Contract
    strict: bool
    blockers: tuple[PlanFinding, ...]
    advisories: tuple[PlanFinding, ...]
    layers: tuple[Ids, ...]
    batches: tuple[Ids, ...]
    critical_path: Ids
    terminals: Ids
    fan_in: tuple[FanIn, ...]

    @property
    def ready(self) -> bool:
        return not self.blockers

    @property
    def decision(self) -> str:
        return READY if self.ready else REVISE

    def to_json(self) -> dict[str, Any]:
        def rows(findings: tuple[PlanFinding, ...], severity: str) -> list[dict[str, Any]]:
            return [
                {**asdict(one), "nodes": list(one.nodes), "severity": severity} for one in findings
            ]

        return {
            "decision": self.decision,
            "plan_id": self.contract.plan_id,
            "contract_digest": self.contract.digest,
            "strict": self.strict,
            "blockers": rows(self.blockers, "blocker"),
            "advisories": rows(self.advisories, "advisory"),
            "layers": [list(layer) for layer in self.layers],
            "batches": [list(batch) for batch in self.batches],
            "critical_path": list(self.critical_path),
            "terminals": list(self.terminals),
            "fan_in": [{**asdict(one), "missing": list(one.missing)} for one in self.fan_in],
            "edges": [
                {"from": parent, "to": node.id, "kind": kind}
                for node in self.contract.nodes
                for kind, parents in (("data", node.depends_on), ("control", node.control_after))
                for parent in parents
            ],
            "contract": self.contract.to_json(),
            "execution": {"authorized": False},
        }


def analyse(contract: Contract, *, strict: bool = False) -> Analysis:
    depths = _depths(contract)
    layers = tuple(
        tuple(sorted(name for name in depths if depths[name] == depth))
        for depth in range(max(depths.values()) + 1)
    )
    width = contract.budget.max_parallel
    terminals = tuple(sorted(set(depths).difference(*(node.parents for node in contract.nodes))))
    fan_in = tuple(_fan_in(contract))
    blockers = [
        *_budget_problems(contract, len(layers)),
        *_input_problems(contract, fan_in),
        *_conflicts(contract, layers),
        *_verifier_problems(contract),
        *_evidence_problems(contract, terminals),
        *_effect_problems(contract),
        *(strict_problems(contract, layers, terminals) if strict else ()),
    ]
    return Analysis(
        contract=contract,
        strict=strict,
        blockers=_findings(blockers),
        advisories=_findings(_advice(contract)),
        layers=layers,
        batches=tuple(
            layer[start : start + width]
            for layer in layers
            for start in range(0, len(layer), width)
        ),
        critical_path=_critical_path(contract, depths),
        terminals=terminals,
        fan_in=fan_in,
    )


def _findings(problems: Iterable[Problem]) -> tuple[PlanFinding, ...]:
    return tuple(
        sorted(PlanFinding(code, tuple(sorted(set(nodes))), text) for code, nodes, text in problems)
    )


def _depths(contract: Contract) -> dict[str, int]:
    parents = {node.id: node.parents for node in contract.nodes}
    depths: dict[str, int] = {}
    for name in TopologicalSorter(parents).static_order():
        depths[name] = max((depths[parent] + 1 for parent in parents[name]), default=0)
    return depths


def _critical_path(contract: Contract, depths: dict[str, int]) -> Ids:
    path: list[str] = []
    candidates = tuple(depths)
    while candidates:
        path.append(max(candidates, key=lambda name: (depths[name], name)))
        candidates = contract.node(path[-1]).parents
    return tuple(reversed(path))


def _fan_in(contract: Contract) -> Iterator[FanIn]:
    for node in contract.nodes:
        if node.role in JOINING_ROLES:
            missing = sorted(p for p in node.depends_on if not node.takes_from(contract.node(p)))
            expected = len(node.depends_on)
            yield FanIn(node.id, expected, expected - len(missing), tuple(missing))


def _budget_problems(contract: Contract, depth: int) -> Iterator[Problem]:
    budget, everyone = contract.budget, [node.id for node in contract.nodes]
    if len(everyone) > budget.max_nodes:
        text = f"the plan has {len(everyone)} nodes, and max_nodes is {budget.max_nodes}"
        yield "NODE_BUDGET_EXCEEDED", everyone, text
    if depth > budget.max_depth:
        text = f"the plan has {depth} layers, and max_depth is {budget.max_depth}"
        yield "DEPTH_BUDGET_EXCEEDED", everyone, text
    loops, passes = [node for node in contract.nodes if node.role == "loop"], 0
    for loop in loops:
        if loop.max_iterations is None or not loop.exit_conditions:
            yield "UNBOUNDED_LOOP", [loop.id], "a loop needs max_iterations and an exit condition"
        else:
            passes += loop.max_iterations
    if passes > budget.max_total_iterations:
        text = (
            f"loops may run {passes} times; max_total_iterations is {budget.max_total_iterations}"
        )
        yield "ITERATION_BUDGET_EXCEEDED", [loop.id for loop in loops], text


def _input_problems(contract: Contract, fan_in: Iterable[FanIn]) -> Iterator[Problem]:
    for node in contract.nodes:
        made = (contract.node(parent).produces for parent in node.depends_on)
        if lacking := sorted(set(node.consumes).difference(contract.external_inputs, *made)):
            text = f"no external input or direct data parent supplies {', '.join(lacking)}"
            yield "INPUT_CONTRACT_GAP", [node.id], text
    for join in fan_in:
        if join.expected > 1 and join.missing:
            taken = f"{join.node} takes from {join.received} of its {join.expected} data parents"
            text = f"{taken}, and nothing from {', '.join(join.missing)}"
            yield "FAN_IN_INCOMPLETE", [join.node, *contract.node(join.node).depends_on], text


def _conflicts(contract: Contract, layers: Iterable[Ids]) -> Iterator[Problem]:
    for layer in layers:
        for one, other in combinations(layer, 2):
            if shared := contested(contract.node(one), contract.node(other)):
                text = f"they share a layer and contend for {', '.join(shared)}; order them"
                yield "HIDDEN_RESOURCE_EDGE", [one, other], text


def _verifier_problems(contract: Contract) -> Iterator[Problem]:
    for node in contract.nodes:
        if node.role != "verifier":
            continue
        if not node.fresh_context:
            yield "VERIFIER_CONTEXT_NOT_FRESH", [node.id], "a verifier needs fresh_context true"
        if not node.verifier_for:
            yield "VERIFIER_TARGET_MISSING", [node.id], "a verifier needs a target in verifier_for"
        for target in node.verifier_for:
            if target not in node.depends_on or not node.takes_from(contract.node(target)):
                text = f"{node.id} must depend on {target}, and consume one of its artifacts"
                yield "VERIFIER_ARTIFACT_NOT_BOUND", [node.id, target], text


def _evidence_problems(contract: Contract, terminals: Ids) -> Iterator[Problem]:
    required = [evidence for evidence in contract.anchors if evidence.required]
    if all(evidence.type == "receipt" for evidence in required):
        text = "the plan requires no outside evidence of the type test, source, human or runtime"
        yield "EXTERNAL_TRUTH_ANCHOR_MISSING", terminals, text
    if bare := set(terminals).difference(*(evidence.nodes for evidence in required)):
        yield (
            "TERMINAL_NOT_ANCHORED",
            bare,
            "a terminal must be listed by required outside evidence",
        )


def _effect_problems(contract: Contract) -> Iterator[Problem]:
    receipts = [one for one in contract.anchors if one.required and one.type == "receipt"]
    for node in contract.nodes:
        if not node.side_effecting:
            continue
        if node.authority not in WRITING_AUTHORITIES:
            text = f"an effect needs the authority WRITE_GOVERNED or HUMAN, not {node.authority}"
            yield "WRITE_AUTHORITY_MISSING", [node.id], text
        if not any(node.id in receipt.nodes for receipt in receipts):
            text = "an effect must be listed by required outside evidence of the type receipt"
            yield "WRITE_RECEIPT_ANCHOR_MISSING", [node.id], text


def _advice(contract: Contract) -> Iterator[Problem]:
    for node in contract.nodes:
        for parent in node.depends_on:
            if not node.takes_from(contract.node(parent)):
                text = f"{node.id} consumes nothing from {parent}; for order, use control_after"
                yield "FAKE_DATA_EDGE", [parent, node.id], text
        if node.role != "loop" and (node.max_iterations is not None or node.exit_conditions):
            text = f"max_iterations and exit_conditions mean nothing on the role {node.role}"
            yield "LOOP_FIELDS_ON_NON_LOOP", [node.id], text
