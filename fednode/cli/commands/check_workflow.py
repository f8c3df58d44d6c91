"""Commands that check a plan or a topology in a file, with no peer."""

from __future__ import annotations

from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fednode.cli.help import Section
from fednode.cli.options import HERE, Directory, Json
from fednode.cli.output import EXIT_INVALID, answer, count
from fednode.errors import InvalidInput

if TYPE_CHECKING:
    from fednode.structure.plan_analysis import Analysis

app = Section("Check a workflow")
plan = app.group("plan", "Check a plan before it runs.")
topology = app.group("topology", "Check runs against declared topologies.")


class Drawing(StrEnum):
    MERMAID = "mermaid"
    DOT = "dot"


@plan.command("check", epilog="Example: fednode plan check plan.json --strict")
def check_plan(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A szl.governed-graph/v1 contract.")],
    strict: Annotated[
        bool, typer.Option("--strict", help="Also block on the gaps that the format leaves.")
    ] = False,
    draw: Annotated[
        Drawing | None, typer.Option(help="Print a drawing; with --json, under the key drawing.")
    ] = None,
    _directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Say whether a plan is ready, and exit 1 if not. This authorises nothing."""
    from fednode.files import read_json
    from fednode.report.exports.plan_drawing import DRAWINGS
    from fednode.structure.contract import parse_contract
    from fednode.structure.plan_analysis import analyse

    document = read_json(file, object)
    try:
        contract = parse_contract(document)
    except InvalidInput as error:
        raise error.at(str(file)) from error
    analysis = analyse(contract, strict=strict)
    if draw is None:
        answer(as_json, analysis.to_json(), *_plan_lines(analysis))
    else:
        drawing = list(DRAWINGS[draw](analysis))
        answer(as_json, {**analysis.to_json(), "drawing": "\n".join(drawing)}, *drawing)
    raise typer.Exit(0 if analysis.ready else EXIT_INVALID)


def _plan_lines(analysis: Analysis) -> Iterator[str]:
    contract = analysis.contract
    size = f"{count(len(contract.nodes), 'node')} in {count(len(analysis.layers), 'layer')}"
    yield f"{analysis.decision}: {contract.graph_id} ({contract.plan_id}), {size}"
    yield f"  digest: {contract.digest}"
    for title, findings in (("blocker", analysis.blockers), ("advisory", analysis.advisories)):
        for finding in findings:
            where = f" ({', '.join(finding.nodes)})" if finding.nodes else ""
            yield f"  {title} [{finding.code}]: {finding.message}{where}"
    layer_of = {name: number for number, layer in enumerate(analysis.layers) for name in layer}
    for number, batch in enumerate(analysis.batches):
        yield f"  batch {number}, layer {layer_of[batch[0]]}: {', '.join(batch)}"
    yield f"  critical path: {' -> '.join(analysis.critical_path)}"
    for join in analysis.fan_in:
        yield f"  fan-in: {join.node} takes from {join.received} of {join.expected}"
    yield "Checking a plan authorises nothing."


@topology.command(
    "check", epilog="Example: fednode topology check run.json --topology topology.json"
)
def check_topology(
    file: Annotated[
        Path, typer.Argument(metavar="BUNDLE", help='A CAGE bundle, or {"bundle", "topology"}.')
    ],
    topology_file: Annotated[
        Path | None, typer.Option("--topology", metavar="FILE", help="The topology to hold it to.")
    ] = None,
    _directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Check a CAGE bundle, and its edges if there is a topology. Exits 1 if it is invalid."""
    from fednode.structure.topology import cage
    from fednode.structure.topology.cage import read_document

    bundle, declared = cage.split(read_document(file))
    if topology_file is not None:
        # The caller's topology wins over one that came with the bundle.
        declared = read_document(topology_file)
        if declared is None:
            raise InvalidInput(f"{topology_file} holds null, not a topology")
    problems = cage.check_bundle(bundle, declared)
    if problems:
        more = " or more" if len(problems) == cage.MAX_PROBLEMS else ""
        verdict = f"invalid: {count(len(problems), 'error')}{more}"
    else:
        verdict = "valid" + (", with no topology to check against" if declared is None else "")
    report = {"valid": not problems, "errors": [problem._asdict() for problem in problems]}
    answer(as_json, report, verdict, *(f"  {problem}" for problem in problems))
    raise typer.Exit(EXIT_INVALID if problems else 0)
