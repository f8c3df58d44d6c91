"""The command that stands between an MCP client and an MCP server."""

from __future__ import annotations

import logging
from contextlib import closing
from pathlib import PurePath
from typing import Annotated

import typer

from fednode.cli.help import HelpSection
from fednode.cli.options import HERE, Directory, TokenFile
from fednode.errors import InvalidInput

app = HelpSection("Record and govern")

# Clients give up on a call after 60 seconds.
WAIT_SECONDS = 45.0


@app.command(
    epilog="Example: fednode proxy -C bank --server files -- mcp-server-filesystem docs",
    context_settings={"allow_interspersed_args": False},
)
def proxy(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="COMMAND", help="After --, the command that starts the server."),
    ] = None,
    lineage: Annotated[
        str | None,
        typer.Option(
            metavar="RUN",
            envvar="FEDNODE_LINEAGE",
            help="The run. Proxies that name the same one share its labels. "
            "Default: mcp, under the token's lineage or else the partition.",
        ),
    ] = None,
    server: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="What rules call this server, in fields._mcp_server. "
            "Default: the program's name, or the upstream's host.",
        ),
    ] = None,
    actor: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Who makes the calls. Default: the token's actor."),
    ] = None,
    wait: Annotated[
        float,
        typer.Option(metavar="SECONDS", help="How long a call waits for an approval."),
    ] = WAIT_SECONDS,
    directory: Directory = HERE,
    token: TokenFile = None,
) -> None:
    """Govern an MCP server that you cannot change.

    Each tool call, and each read of a resource or a prompt, is judged before the server gets it.
    Its result is recorded before the client gets it.
    """
    import trio

    from fednode.graph.names import check_lineage
    from fednode.integrations.proxy import over_stdio
    from fednode.integrations.proxy.child import Child
    from fednode.integrations.proxy.gate import Settings
    from fednode.integrations.proxy.peer_access import PeerAccess
    from fednode.sdk.client.answers import seconds_of

    if not command:
        raise InvalidInput("no server is named", remedy="Give its command after `--`.")
    logging.basicConfig(format="fednode proxy: %(message)s")
    wait = seconds_of("--wait", wait)
    child = Child(command)
    with closing(PeerAccess(directory, token)) as peer:
        default_run = peer.default_run()
        settings = Settings(peer, server or PurePath(command[0]).name, actor, wait)
        raise typer.Exit(
            trio.run(over_stdio.serve, settings, check_lineage(lineage or default_run), child)
        )
