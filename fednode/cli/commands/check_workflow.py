"""Commands that check a plan or a topology in a file, with no peer."""

from __future__ import annotations

from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fednode.cli.help import HelpSection
from fednode.cli.options import HERE, IgnoredDirectory, Json
from fednode.cli.output import EXIT_INVALID, answer, count
from fednode.errors import InvalidInput

if TYPE_CHECKING:
    from fednode.structure.plan_analysis import Analysis

app = HelpSection("Check a workflow")
plan = app.group("plan", "Check a plan of steps before it runs.")
topology = app.group("topology", "Check a run against the graph of steps that it may take.")


class Drawing(StrEnum):
    MERMAID = "mermaid"
    DOT = "dot"


@plan.command("check", epilog="Example: fednode plan check plan.json --strict")
def check_plan(
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="The plan: JSON in the format szl.governed-graph/v1."),
    ],
    strict: Annotated[
        bool,
        typer.Option("--strict", help="Also reject plans for risks that the format itself allows."),
    ] = False,
    draw: Annotated[
        Drawing | None,
        typer.Option(
            help="Print the plan as a diagram. With --json it is under the key `drawing`."
        ),
    ] = None,
    _directory: IgnoredDirectory = HERE,
    as_json: Json = False,
) -> None:
    """Check that a plan is ready to run, and show its order of steps.

    Exits 1 if it is not ready. This authorises nothing: the policy still judges each step.
    """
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
        Path,
        typer.Argument(
            metavar="BUNDLE",
            help="A CAGE bundle, or a JSON object with the keys `bundle` and `topology`.",
        ),
    ],
    topology_file: Annotated[
        Path | None,
        typer.Option(
            "--topology", metavar="FILE", help="The topology. It overrides one in BUNDLE."
        ),
    ] = None,
    _directory: IgnoredDirectory = HERE,
    as_json: Json = False,
) -> None:
    """Check a CAGE bundle, and that its run follows a topology.

    A CAGE bundle is a JSON record of one run. A topology says which step may follow which. With no
    topology, only the bundle itself is checked. Exits 1 if it is invalid.
    """
    from fednode.structure.topology import cage
    from fednode.structure.topology.cage import read_document

    bundle, declared = cage.split(read_document(file))
    if topology_file is not None:
        # The caller's topology wins over one that came with the bundle.
        declared = read_document(topology_file)
        if declared is None:
            raise InvalidInput(f"{topology_file} contains null, not a topology")
    problems = cage.check_bundle(bundle, declared)
    if problems:
        more = " or more" if len(problems) == cage.MAX_PROBLEMS else ""
        verdict = f"invalid: {count(len(problems), 'error')}{more}"
    else:
        verdict = "valid" + (", with no topology to check against" if declared is None else "")
    report = {"valid": not problems, "errors": [problem._asdict() for problem in problems]}
    answer(as_json, report, verdict, *(f"  {problem}" for problem in problems))
    raise typer.Exit(EXIT_INVALID if problems else 0)
