"""The checks that the plan format leaves out. They only ever add blockers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations

from fednode.structure.contract import Contract, PlanNode

GATE_ROLES = ("human_gate", "governance", "verifier")

# A code, the nodes concerned, and a message.
Problem = tuple[str, Iterable[str], str]
Ancestors = Mapping[str, set[str]]


def contested(one: PlanNode, other: PlanNode) -> list[str]:
    """The names that make it unsafe for these two to run at once."""
    return sorted(
        set(one.writes).intersection(other.reads + other.writes)
        | set(other.writes).intersection(one.reads)
        | set(one.resources).intersection(other.resources)
    )


def strict_problems(
    contract: Contract, layers: Sequence[Sequence[str]], terminals: Iterable[str]
) -> Iterator[Problem]:
    ancestors: dict[str, set[str]] = {}
    for layer in layers:
        for name in layer:
            parents = contract.node(name).parents
            ancestors[name] = set(parents).union(*(ancestors[parent] for parent in parents))
    yield from _unordered_conflicts(contract, layers, ancestors)
    yield from _evidence_problems(contract, terminals, ancestors)
    for node in contract.nodes:
        yield from _effect_problems(contract, node, ancestors)
        yield from _ambiguous_inputs(contract, node)
        if node.verifier_for and node.role != "verifier":
            text = f"verifier_for is not checked on the role {node.role}; use the role verifier"
            yield "VERIFIER_FOR_ON_NON_VERIFIER", [node.id], text


def _unordered_conflicts(
    contract: Contract, layers: Sequence[Sequence[str]], ancestors: Ancestors
) -> Iterator[Problem]:
    # Pairs within one layer are already HIDDEN_RESOURCE_EDGE.
    for earlier, later in combinations(layers, 2):
        for one in earlier:
            for other in later:
                shared = contested(contract.node(one), contract.node(other))
                if shared and one not in ancestors[other]:
                    text = f"no path orders them, and they contend for {', '.join(shared)}"
                    yield "UNORDERED_RESOURCE_CONFLICT", [one, other], text


def _evidence_problems(
    contract: Contract, terminals: Iterable[str], ancestors: Ancestors
) -> Iterator[Problem]:
    truths = [one for one in contract.anchors if one.required and one.type != "receipt"]
    for evidence in truths:
        if not evidence.nodes:
            yield "EVIDENCE_LISTS_NO_NODE", [], f"the outside evidence {evidence.id} backs no node"
    backed = {name for evidence in truths for name in evidence.nodes}
    for name in terminals:
        if name not in backed and backed.isdisjoint(ancestors[name]):
            text = "no required evidence other than a receipt lists this terminal or an ancestor"
            yield "TERMINAL_WITHOUT_TRUTH", [name], text


def _effect_problems(contract: Contract, node: PlanNode, ancestors: Ancestors) -> Iterator[Problem]:
    if node.writes and not node.side_effecting:
        text = f"it writes {', '.join(node.writes)}, so it needs side_effecting true"
        yield "UNDECLARED_EFFECT", [node.id], text
    gated = any(contract.node(name).role in GATE_ROLES for name in ancestors[node.id])
    if node.side_effecting and not gated:
        text = "an effect must come after a human_gate, governance or verifier node"
        yield "EFFECT_NOT_GATED", [node.id], text


def _ambiguous_inputs(contract: Contract, node: PlanNode) -> Iterator[Problem]:
    for key in node.consumes:
        makers = [name for name in node.depends_on if key in contract.node(name).produces]
        if len(makers) > 1:
            text = f"{node.id} gets {key} from {len(makers)} data parents; give each its own key"
            yield "AMBIGUOUS_PRODUCER", [node.id, *makers], text
