"""`fednode topology check`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from fednode.cli.options import HERE, Directory, Json, group
from fednode.cli.output import EXIT_INVALID, answer, count
from fednode.errors import InvalidInput

app = group()
topology = group("Check runs against declared topologies.")
app.add_typer(topology, name="topology")


@topology.command(epilog="Example: fednode topology check run.json --topology topology.json")
def check(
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
