"""Commands that lay out a partition's replicas, and replace one."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from fednode.cli.help import HelpSection
from fednode.cli.options import Json
from fednode.cli.output import answer, warn_if_git_would_add

app = HelpSection("Federate")
replicas = app.group("replicas", "Run a partition on replicas that tolerate faults and lies.")

Prefix = Annotated[
    str, typer.Option(metavar="PREFIX", help="The partition's name, such as bank.example.")
]


@replicas.command(epilog="Example: fednode replicas init bank --prefix bank.example")
def init(
    home: Annotated[Path, typer.Argument(metavar="HOME", help="The directory to create.")],
    prefix: Prefix,
    count: Annotated[
        int,
        typer.Option(metavar="N", help="How many: 4 tolerate one that is down or lies, 7 two."),
    ] = 4,
    hosts: Annotated[
        list[str] | None,
        typer.Option(
            "--host",
            metavar="HOST",
            help="Where a replica will run, once for each. Default: free ports on localhost.",
        ),
    ] = None,
    algorithm: Annotated[
        str, typer.Option("--hash", metavar="ALG", help="The hash function: sha256 or sha3-512.")
    ] = "sha256",
    as_json: Json = False,
) -> None:
    """Create a replicated partition in a new directory.

    HOME gets the owner's admin key and token, a public identity (identity.json), and a directory
    for each replica. Move each of those to its own machine, and keep no copy.
    """
    from fednode.peer.directory import IDENTITY, KEYS
    from fednode.replication.layout import lay_out

    made = lay_out(home, prefix, count, hosts=hosts or (), algorithm=algorithm)
    warn_if_git_would_add(home / KEYS)
    rows = [
        {"name": one.config.replica.name, "listen": one.config.listen, "api": one.config.api}
        for one in made
    ]
    answer(
        as_json,
        {"partition": prefix, "replicas": rows},
        f"Made {prefix} in {home}, with {len(made)} replicas. Run each:",
        *(f"  fednode serve -C {home / one.path.name}" for one in made),
        f"To federate, share {home / IDENTITY}.",
    )
