"""A view in the formats of other tools. A format is one function, listed in `FORMATS`."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Callable, Iterator

from fednode.errors import InvalidInput, NotFound
from fednode.graph import kinds
from fednode.graph.names import is_reserved
from fednode.report.exports.diagram_labels import LABEL_WIDTH, dot_label, mermaid_label
from fednode.report.exports.prov_json import prov_document
from fednode.report.exports.spreadsheet import csv_lines
from fednode.report.exports.step_table import step_table
from fednode.report.graph_view import GraphView, Item, listing, party_of, quoted, title_of

_FILLS = {kinds.REFUSAL: "#fde0dd", kinds.APPROVAL: "#d9f0f7"}
_DOT_NESTING = " [style=dotted, dir=none, label=encloses]"


def csv(view: GraphView) -> Iterator[str]:
    return csv_lines(step_table(view))


def jsonl(view: GraphView) -> Iterator[str]:
    return map(json.dumps, view.rows.values())


def prov(view: GraphView) -> Iterator[str]:
    yield json.dumps(prov_document(view), indent=1)


def mermaid(view: GraphView) -> Iterator[str]:
    def label(*lines: str) -> str:
        return mermaid_label(lines)

    yield "flowchart TD"
    if view.report is not None:
        yield f"  verdict[{label(f'Bundle: {view.report.verdict}')}]"
    for number, (party, items) in enumerate(_by_party(view).items()):
        yield f"  subgraph party{number}[{label(party)}]"
        for item in items:
            style = f":::{item.row['kind']}" if item.row["kind"] in _FILLS else ""
            yield f"    {_id(view, item.ref)}[{label(*_label(view, item))}]{style}"
        yield "  end"
    for ref in _cut(view):
        yield f"  {_id(view, ref)}([{label(*_cut_label(view, ref))}])"
    for parent, child, cut, nests in _edges(view):
        arrow = "-. encloses .-" if nests else "-.->" if cut else "-->"
        yield f"  {parent} {arrow} {child}"
    for kind, fill in _FILLS.items():
        yield f"  classDef {kind} fill:{fill},color:#000"


def dot(view: GraphView) -> Iterator[str]:
    def label(*lines: str) -> str:
        return dot_label(lines)

    yield "digraph fednode {"
    yield "  node [shape=box];"
    if view.report is not None:
        yield f"  {label(f'Bundle: {view.report.verdict}')}; labelloc=t;"
    for number, (party, items) in enumerate(_by_party(view).items()):
        yield f"  subgraph cluster_{number} {{"
        yield f"    {label(party)};"
        for item in items:
            fill = _FILLS.get(item.row["kind"])
            style = f', style=filled, fillcolor="{fill}"' if fill else ""
            yield f"    {_id(view, item.ref)} [{label(*_label(view, item))}{style}];"
        yield "  }"
    for ref in _cut(view):
        yield f"  {_id(view, ref)} [{label(*_cut_label(view, ref))}, style=dashed];"
    for parent, child, cut, nests in _edges(view):
        style = _DOT_NESTING if nests else " [style=dashed]" if cut else ""
        yield f"  {parent} -> {child}{style};"
    yield "}"


FORMATS: dict[str, Callable[[GraphView], Iterator[str]]] = {
    "csv": csv,
    "mermaid": mermaid,
    "dot": dot,
    "jsonl": jsonl,
    "prov": prov,
}
# These contain exactly one run.
CAGE_FORMATS = ("cage", "cage-topology")


def cage(view: GraphView, format: str, run: str | None) -> tuple[str, list[str]]:
    """The text, and warnings. With no `run`, the view must have only one."""
    # They load the SDK, which no other format needs.
    from fednode.integrations.cage import is_head
    from fednode.integrations.cage_export import export_run

    nodes = view.nodes.values()
    runs = sorted({node.lineage for node in nodes if not is_reserved(node.lineage)})
    if run is None and len(runs) == 1:
        run = runs[0]
    if run is None or run not in runs:
        raise InvalidInput(
            f"a CAGE bundle contains one run, and those here are: {listing(runs) or 'none'}",
            remedy="Give one as the target or, for a bundle's file, with --run.",
        )
    # An import states its own length. Any other run could have been cut short.
    imported = any(node.lineage == run and node.seq == 0 and is_head(node) for node in nodes)
    if view.report is not None and run not in view.report.runs and not imported:
        raise InvalidInput(
            f"the bundle does not prove that it contains all of {run}",
            remedy="Disclose the whole run.",
        )
    exported = export_run(nodes, run)
    text = exported.bundle if format == "cage" else exported.topology
    if text is None:
        raise NotFound(f"{run} has no topology", remedy="Export the bundle alone: --format cage.")
    return text + "\n", exported.warnings


def _id(view: GraphView, ref: str) -> str:
    # An edge names its parent's party, and nothing vouches for that in a cut edge.
    return f"{'n' if ref in view.nodes else 'cut'}{view.short(ref)}"


def _by_party(view: GraphView) -> dict[str, list[Item]]:
    parties: dict[str, list[Item]] = {}
    for item in view.items:
        parties.setdefault(party_of(item.ref), []).append(item)
    return parties


def _label(view: GraphView, item: Item) -> list[str]:
    row = item.row
    facts = [view.short(item.ref)]
    facts += (
        f"{word} {quoted(row[key])}"
        for word, key in (("by", "actor"), ("zone", "zone"))
        if row[key]
    )
    lines = [title_of(row), item.state, ", ".join(facts), *view.notes(item)]
    return [part for line in lines for part in textwrap.wrap(line, LABEL_WIDTH)]


def _cut(view: GraphView) -> list[str]:
    return list(dict.fromkeys(ref for item in view.items for ref in item.cut))


def _cut_label(view: GraphView, ref: str) -> list[str]:
    return [f"{party_of(ref)}@{view.short(ref)}", "not shown"]


def _edges(view: GraphView) -> Iterator[tuple[str, str, bool, bool]]:
    """Both ends, whether the edge is cut, and whether it is only a span's nesting."""
    for item in view.items:
        for parent in (*item.parents, *item.cut):
            ends = _id(view, parent), _id(view, item.ref)
            yield *ends, parent not in view.nodes, item.is_inside(parent)
