"""Commands that serve the JSON API, hooks and the console of a partition on replicas."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from fednode.cli.help import HelpSection
from fednode.cli.options import HERE, Json
from fednode.cli.output import answer, warn

app = HelpSection("Run a peer")
gateway = app.group("gateway", "Serve the JSON API, hooks and console of a replicated partition.")

GatewayFolder = Annotated[
    Path, typer.Option("-C", metavar="DIR", envvar="FEDNODE_DIR", help="The gateway's directory.")
]


@gateway.command(epilog="Example: fednode gateway init gateway --token reader.token")
def init(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The directory to create.")],
    token: Annotated[
        Path,
        typer.Option(metavar="FILE", help="A reader's token, of which the gateway keeps a copy."),
    ],
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="Where it listens. Default: a free port on localhost."
        ),
    ] = None,
    advertise: Annotated[
        str | None,
        typer.Option(
            metavar="HOST",
            help="The host name that clients connect to, if it is not the one listened on.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Create a gateway in a new directory.

    It gets its settings (gateway.toml), a token and a TLS certificate.
    """
    from fednode.partition.auth.caller import READER
    from fednode.replication.gateway.directory import GatewayDirectory

    made = GatewayDirectory.create(directory, token, listen, advertise)
    prefix, url = made.config.prefix, made.web_access().url
    if (scope := made.token().scope) != READER:
        warn(f"The gateway now holds a token of scope {scope}. A {READER}'s is all that it needs.")
    answer(
        as_json,
        {"partition": prefix, "url": url},
        f"Made a gateway to {prefix} in {directory}, at {url}.",
        f"Run it with `fednode gateway serve -C {directory}`.",
        f"Lead each token to it with `fednode gateway add TOKEN -C {directory}`.",
    )


@gateway.command(epilog="Example: fednode gateway serve -C gateway")
def serve(directory: GatewayFolder = HERE, as_json: Json = False) -> None:
    """Run the gateway.

    It prints a line that starts with `ready` once it takes requests. On SIGTERM or Ctrl-C it
    finishes the open requests and exits 0.
    """
    from fednode.daemon import logs
    from fednode.replication.gateway.directory import GatewayDirectory
    from fednode.replication.gateway.serve import serve as run

    loaded = GatewayDirectory.load(directory)
    config = loaded.config
    logs.configure(config.log_format, config.log_level)

    def announce(url: str) -> None:
        ready = {"ready": True, "partition": config.prefix, "url": url}
        answer(as_json, ready, f"ready {config.prefix} url={url}")
        sys.stdout.flush()

    run(loaded, announce)


@gateway.command(epilog="Example: fednode gateway add agent.token -C gateway")
def add(
    token: Annotated[Path, typer.Argument(metavar="TOKEN", help="The token file to change.")],
    directory: GatewayFolder = HERE,
    as_json: Json = False,
) -> None:
    """Write the gateway's address and certificate into a token file.

    Its holder then shows the gateway their secret, so use only a gateway that they rely on.
    """
    from fednode.replication.gateway.directory import GatewayDirectory

    url = GatewayDirectory.load(directory).add(token).url
    answer(as_json, {"file": str(token), "url": url}, f"{token} now leads to {url}.")
