"""The `fednode` program."""

from __future__ import annotations

import os
import sys
from typing import Annotated

import typer

from fednode.cli.commands import (
    audit,
    check_workflow,
    federate,
    gateway,
    give_evidence,
    govern,
    handle_incident,
    hook,
    maintain,
    proxy,
    read,
    replicas,
    run_peer,
    totals,
    webhook,
)
from fednode.cli.help import HelpSection
from fednode.cli.output import EXIT_FAILED, EXIT_INVALID, complain
from fednode.errors import FednodeError

# A paragraph that starts with \b keeps its lines.
_ABOUT = """Check each step of an AI agent against a policy before it runs, and keep a
tamper-evident audit trail that other companies can verify.

\b
A peer is this program, as one company runs it. Other terms:
  lineage    The path that names a run, as in bank.example/payments/run-42.
  partition  What one peer owns: the lineages under a prefix, and their log.
  node       One record in the log, such as a step. Its id is called a ref.
  anchor     A signed checkpoint of the log, which witnesses cosign.
  manifest   The signed list of the companies and their keys.
  bundle     A file of chosen nodes and their proofs, to verify offline.
"""

app = HelpSection(summary=_ABOUT, completion=True)
for commands in (
    run_peer,
    webhook,
    gateway,
    federate,
    replicas,
    govern,
    hook,
    totals,
    proxy,
    check_workflow,
    read,
    give_evidence,
    audit,
    maintain,
    handle_incident,
):
    app.add_typer(commands.app)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"fednode {version('fednode')}")
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Declares the options that come before a command."""


def main() -> None:
    # gRPC's own log would repeat, unasked, what our errors already say.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        app(prog_name="fednode")
    except FednodeError as error:
        complain(error)
        sys.exit(EXIT_INVALID if error.code == "refused" else EXIT_FAILED)
    except OSError as error:
        complain(
            FednodeError(str(error), remedy="Check the free disk space and the file's permissions.")
        )
        sys.exit(EXIT_FAILED)
