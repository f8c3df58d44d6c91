"""The `demo` command."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from fednode.cli.options import Json, group
from fednode.cli.output import emit, say
from fednode.cli.signals import unwind_on_signals

app = group()


@app.command(epilog="Example: fednode demo --dir out")
def demo(
    directory: Annotated[
        Path, typer.Option("--dir", metavar="DIR", help="Where to leave the auditor's files.")
    ] = Path("fednode-demo"),
    as_json: Json = False,
) -> None:
    """Tell the whole story on real processes: two companies, one wire, one file to audit."""
    from fednode.cli.story import tell
    from fednode.peer.config import Config
    from fednode.peer.config_variables import settings_of

    # These are meant for a real peer, and could lead the demo to its store.
    for setting in settings_of(Config):
        os.environ.pop(setting.variable, None)

    def narrate(line: str) -> None:
        say(line, file=sys.stderr if as_json else sys.stdout)
        sys.stdout.flush()

    # Unwinding is what stops the peers.
    unwind_on_signals()
    result = tell(directory, narrate)
    if as_json:
        emit(result)
