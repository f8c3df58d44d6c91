"""The command that stands between an MCP client and an MCP server."""

from __future__ import annotations

import gc
import logging
from contextlib import closing
from functools import partial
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
    upstream: Annotated[
        str | None,
        typer.Option(metavar="URL", help="A server of streamable HTTP, instead of a command."),
    ] = None,
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="With --upstream: where clients reach the proxy."),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A Host or Origin to accept besides loopback. The proxy checks no caller, so "
            "whoever reaches it acts with its token. Repeatable.",
        ),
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
    if bool(command) == bool(upstream or listen or allow_host) or not (
        command or (upstream and listen)
    ):
        raise InvalidInput(
            "name one server",
            remedy="Give its command after `--`, or else both --upstream and --listen.",
        )
    import trio

    from fednode.graph.names import check_lineage
    from fednode.integrations.proxy.child import Child
    from fednode.integrations.proxy.gate import ProxySettings
    from fednode.integrations.proxy.peer_access import PeerAccess
    from fednode.sdk.client.answers import seconds_of

    logging.basicConfig(format="fednode proxy: %(message)s")
    # Before the peer is reached, which starts threads.
    child = Child(command) if command else None
    with closing(PeerAccess(directory, token)) as peer:
        # This also finds a wrong directory before any client depends on it.
        default_run = peer.default_run()
        run = check_lineage(lineage or default_run)
        settings = partial(ProxySettings, peer, actor=actor, wait=seconds_of("--wait", wait))
        if command and child:
            from fednode.integrations.proxy import over_stdio

            # A full collection would spend most of its time on the loaded modules.
            gc.freeze()
            named = settings(server or PurePath(command[0]).name)
            raise typer.Exit(trio.run(over_stdio.serve, named, run, child))

        from fednode.integrations.proxy.http import listener
        from fednode.integrations.proxy.http.upstream import Upstream
        from fednode.trust.addresses import Address

        behind, hosts = Upstream(upstream or ""), {host.lower() for host in allow_host or ()}
        entrance = listener.Entrance(Address.parse(listen or ""), hosts, run, bool(lineage))
        announce = partial(print, f"ready proxy url=http://{listen}/mcp run={run}", flush=True)
        trio.run(listener.serve, settings(server or behind.url.host), behind, entrance, announce)
