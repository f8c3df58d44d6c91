"""The `import` command."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from fednode.cli.options import HERE, Directory, Json, TokenFile, group, reach
from fednode.cli.output import EXIT_INVALID, answer, count

app = group()


@app.command("import", epilog="Example: fednode import run.json --lineage bank.example/cage/run-1")
def import_(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A CAGE bundle, or OTLP JSON.")],
    lineage: Annotated[
        str,
        typer.Option(
            "--lineage", metavar="LINEAGE", help="The new run, or the prefix of each trace's."
        ),
    ],
    topology: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Check a bundle against this, and keep both."),
    ] = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Take in another system's record as observed nodes. Exits 1 if it is invalid."""
    from fednode.integrations.cage import InvalidCageBundle
    from fednode.integrations.importing import import_file

    try:
        with reach(directory, token) as peer:
            imported = import_file(peer, file, lineage, topology=topology)
    except InvalidCageBundle as invalid:
        rows = [{"code": p.code, "path": p.path, "message": p.message} for p in invalid.problems]
        answer(
            as_json,
            {"valid": False, "problems": rows},
            f"invalid: {count(len(rows), 'problem')}. Nothing was imported.",
            *(f"  {p.code} at {p.path}: {p.message}" for p in invalid.problems),
        )
        raise typer.Exit(EXIT_INVALID) from None
    nodes = count(len(imported.nodes), "observed node")
    answer(
        as_json,
        {
            "valid": True,
            "lineage": lineage,
            "nodes": len(imported.nodes),
            "replayed": imported.replayed,
        },
        f"{lineage} already holds these {nodes}. Nothing changed."
        if imported.replayed
        else f"Imported {nodes} into {lineage}.",
    )
