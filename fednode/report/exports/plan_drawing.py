"""A checked plan as Mermaid or Graphviz. Its authors' text appears only in escaped labels."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterable, Iterator

from fednode.report.exports.diagram_labels import LABEL_WIDTH, dot_label, mermaid_label
from fednode.structure.contract import Evidence, PlanNode
from fednode.structure.plan_analysis import Analysis
from fednode.text import printable

_BLOCKED_FILL = "#fde0dd"


def mermaid(analysis: Analysis) -> Iterator[str]:
    def label(lines: Iterable[str]) -> str:
        return mermaid_label(_wrap(lines))

    yield "flowchart TD"
    yield f"  verdict[{label(_title(analysis))}]"
    for number, node in enumerate(analysis.contract.nodes):
        style = ":::blocked" if _blockers(analysis, node) else ""
        yield f"  n{number}[{label(_node_lines(analysis, node))}]{style}"
    for number, evidence in enumerate(analysis.contract.anchors):
        yield f"  e{number}([{label(_evidence_lines(evidence))}])"
    for source, target, style, text in _edges(analysis):
        arrow = {"solid": "-->", "dashed": "-.->", "dotted": "-.-"}[style]
        yield f"  {source} {arrow}{f'|{label([text])}|' if text else ''} {target}"
    yield f"  classDef blocked fill:{_BLOCKED_FILL},color:#000"


def dot(analysis: Analysis) -> Iterator[str]:
    def label(lines: Iterable[str]) -> str:
        return dot_label(_wrap(lines))

    yield "digraph plan {"
    yield "  node [shape=box];"
    yield f"  {label(_title(analysis))}; labelloc=t;"
    for number, node in enumerate(analysis.contract.nodes):
        fill = f', style=filled, fillcolor="{_BLOCKED_FILL}"' if _blockers(analysis, node) else ""
        yield f"  n{number} [{label(_node_lines(analysis, node))}{fill}];"
    for number, evidence in enumerate(analysis.contract.anchors):
        yield f"  e{number} [{label(_evidence_lines(evidence))}, style=rounded];"
    for source, target, style, text in _edges(analysis):
        head = ", arrowhead=none" if style == "dotted" else ""
        yield f"  {source} -> {target} [{label([text])}, style={style}{head}];"
    yield "}"


DRAWINGS: dict[str, Callable[[Analysis], Iterator[str]]] = {"mermaid": mermaid, "dot": dot}


def _wrap(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        yield from textwrap.wrap(printable(line), LABEL_WIDTH)


def _title(analysis: Analysis) -> list[str]:
    contract = analysis.contract
    verdict = f"{analysis.decision} {contract.plan_id}"
    return [f"Plan {contract.graph_id}", verdict, "Checking a plan authorises nothing."]


def _blockers(analysis: Analysis, node: PlanNode) -> list[str]:
    return sorted({finding.code for finding in analysis.blockers if node.id in finding.nodes})


def _node_lines(analysis: Analysis, node: PlanNode) -> list[str]:
    facts = [node.role]
    if node.role == "loop" and node.max_iterations:
        facts.append(f"at most {node.max_iterations}")
    if node.side_effecting:
        facts.append("effect")
    label = [] if node.label == node.id else [node.label]
    return [*label, f"{node.id} ({', '.join(facts)})", *_blockers(analysis, node)]


def _evidence_lines(evidence: Evidence) -> list[str]:
    return [evidence.id, f"{'required' if evidence.required else 'optional'} {evidence.type}"]


def _edges(analysis: Analysis) -> Iterator[tuple[str, str, str, str]]:
    """Each edge's two ends, line style and label."""
    contract = analysis.contract
    ids = {node.id: f"n{number}" for number, node in enumerate(contract.nodes)}
    for node in contract.nodes:
        for parent in node.depends_on:
            carried = ", ".join(node.takes_from(contract.node(parent)))
            yield ids[parent], ids[node.id], "solid", carried
        for parent in node.control_after:
            yield ids[parent], ids[node.id], "dashed", ""
    for number, evidence in enumerate(contract.anchors):
        for name in evidence.nodes:
            yield ids[name], f"e{number}", "dotted", ""
