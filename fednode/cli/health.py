"""The probe for containers and service managers."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from fednode.cli.options import HERE, Directory, Json, TokenFile, group
from fednode.cli.output import EXIT_INVALID, answer
from fednode.errors import FednodeError, InvalidInput

_LONGEST_TIMEOUT = 3600

app = group()


@app.command(epilog="Example: fednode health -C bank")
def health(
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait.")] = 5.0,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Probe a served peer. Exits 1, and says why, if a commit would fail."""
    if not 0 < timeout <= _LONGEST_TIMEOUT:
        raise InvalidInput(f"--timeout must be above 0 and at most {_LONGEST_TIMEOUT:,} seconds")
    try:
        problem = _problem(directory, token, timeout)
    except FednodeError as error:
        problem = str(error)
    line = f"unhealthy: {problem}" if problem else "healthy"
    answer(as_json, {"healthy": not problem, "problem": problem}, line)
    raise typer.Exit(EXIT_INVALID if problem else 0)


def _problem(directory: Path, token: Path | None, timeout: float) -> str:
    """Never opens the directory: a probe that took its lock could keep the peer from starting."""
    from fednode.peer.owner_token import OWNER_TOKEN
    from fednode.rpc.client import Connection
    from fednode.rpc.credentials import AccessToken, read_credential

    peer = read_credential(token or directory / OWNER_TOKEN, AccessToken)
    with closing(Connection(peer.partition, peer.address, peer.certificate.encode())) as connection:
        ailment = connection.ailment(timeout)
    return ailment and f"{peer.partition} is not ready for agents: {ailment}"
