"""The command that runs an evaluator apart from its peers."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from fednode.cli.options import Json, group
from fednode.cli.output import answer

app = group()
evaluator = group("An evaluator that runs apart from its peers.")
app.add_typer(evaluator, name="evaluator")


@evaluator.command(epilog="Example: fednode evaluator serve --dir evaluator")
def serve(
    directory: Annotated[
        Path, typer.Option("--dir", metavar="DIR", help="Where it keeps its key and credential.")
    ] = Path("evaluator"),
    listen: Annotated[
        str | None,
        typer.Option(metavar="H:P", help="Default: as last time, or a free loopback port."),
    ] = None,
    advertise: Annotated[
        str | None, typer.Option(metavar="HOST", help="The host that peers dial.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Evaluate predicates for peers, until SIGTERM or Ctrl-C."""
    from fednode.daemon.services.evaluator import serve_evaluator

    def announce(address: str, credential: Path) -> None:
        ready = {"ready": True, "listen": address, "credential": str(credential)}
        answer(as_json, ready, f"ready evaluator listen={address} credential={credential}")
        sys.stdout.flush()

    serve_evaluator(directory, announce, listen=listen, advertise=advertise)
