"""Commands that make a peer, run it and let others in."""

from __future__ import annotations

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from fednode.cli import health, tokens
from fednode.cli.options import HERE, Directory, Json, TokenFile, group, reach
from fednode.cli.output import EXIT_FAILED, EXIT_INVALID, answer
from fednode.errors import FednodeError, InvalidInput

app = group()
app.add_typer(health.app)
app.add_typer(tokens.app, name="token")

_log = logging.getLogger(__name__)


@app.command(epilog="Example: fednode init bank --prefix bank.example")
def init(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="Where the peer keeps its files.")
    ],
    prefix: Annotated[str, typer.Option(metavar="P", help="The lineages that it owns.")],
    listen: Annotated[
        str | None,
        typer.Option(metavar="H:P", help="For other peers. Default: a free loopback port."),
    ] = None,
    api: Annotated[
        str | None, typer.Option(metavar="H:P", help="For agents and auditors. Default: likewise.")
    ] = None,
    advertise: Annotated[
        str | None, typer.Option(metavar="HOST", help="The host that others dial.")
    ] = None,
    algorithm: Annotated[
        str, typer.Option("--hash", metavar="ALG", help="sha256 or sha3-512.")
    ] = "sha256",
    store: Annotated[
        str | None, typer.Option(metavar="URL", help="postgresql://... Default: SQLite, in DIR.")
    ] = None,
    admin_key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Belong to the member that holds this key.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Make a peer: its settings, its keys, its identity and a one-member manifest."""
    from fednode.peer.directory import IDENTITY, init_directory
    from fednode.store.sql.urls import check_store_url

    check_store_url(store or "")
    config = init_directory(
        directory,
        prefix,
        listen=listen,
        api=api,
        advertise=advertise,
        algorithm=algorithm,
        store=store,
        admin_key=admin_key,
    ).config
    answer(
        as_json,
        {"partition": prefix, "listen": config.listen, "api": config.api},
        f"Made {prefix} in {directory}: peers on {config.listen}, agents on {config.api}.",
        f"Run it with `fednode serve -C {directory}`. To federate, share {directory / IDENTITY}.",
    )


@app.command(epilog="Example: fednode serve -C bank")
def serve(
    anchor_every: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Default: as in fednode.toml.")
    ] = None,
    standby: Annotated[
        bool, typer.Option("--standby", help="Wait until no other peer writes to the store.")
    ] = False,
    directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Run the peer, until SIGTERM or Ctrl-C."""
    from fednode.daemon import logs
    from fednode.daemon.serve import serve as run
    from fednode.peer.directory import PeerDirectory

    if anchor_every is not None and not 0 < anchor_every < float("inf"):
        raise InvalidInput("--anchor-every must be a number of seconds above 0")
    config = PeerDirectory.load(directory).config
    logs.configure(config.log_format, config.log_level)

    def announce(partition: str, listen: str, api: str) -> None:
        ready = {"ready": True, "partition": partition, "listen": listen, "api": api}
        answer(as_json, ready, f"ready {partition} peers={listen} api={api}")
        sys.stdout.flush()

    try:
        run(directory, announce, anchor_every, standby=standby)
    except FednodeError as error:
        if config.log_format != "json":
            raise
        # Why the peer stopped is the line that a collector most needs to parse.
        _log.error("%s", error, extra={"facts": {"code": error.code, "remedy": error.remedy}})
        raise typer.Exit(EXIT_FAILED) from None


@app.command(epilog="Example: fednode status -C bank")
def status(directory: Directory = HERE, token: TokenFile = None, as_json: Json = False) -> None:
    """Show how the peers stand. Exits 1 while this one has a problem, such as no quorum."""
    with reach(directory, token) as peer:
        now = peer.status()
    lines = [
        (
            f"{now['partition']}: {now['size']:,} entries, anchored to {now['anchored_size']:,}, "
            f"witnessed to {now['witnessed_size']:,}; manifest version {now['manifest_version']}"
        ),
        (
            f"generation {now['generation']}: {now['quorum']} of {now['witnesses']} witnesses must "
            f"cosign, and up to {now['tolerated_liars']} may lie"
        ),
        f"policy: {now['policy'] or 'none'}",
    ]
    if now["waiting"]:
        lines.append(f"approvals: {now['waiting']:,} waiting")
    if now["queued"] or now["running"]:
        lines.append(
            f"queued steps: {now['queued']:,} unclaimed, of which {now['overdue']:,} overdue; "
            f"{now['running']:,} claimed and running"
        )
    if now["frozen"]:
        lines.append(f"FROZEN: {now['frozen_because']}")
        lines.append(
            "  Stop every copy of this peer. Then serve the newest, or run `fednode recover`."
        )
    if now["unconfirmed"]:
        lines.append(f"UNCONFIRMED: {now['unconfirmed']}")
        lines.append("  It serves no token, grant or other peer. Run `fednode confirm`.")
    if now["needs_policy"]:
        lines.append("NO POLICY: every step is refused. Run `fednode policy set FILE`.")
    lines += (f"WARNING: {warning}" for warning in now["warnings"])
    width = max((len(other["partition"]) for other in now["peers"]), default=0)
    lines += (
        f"  {other['partition']:<{width}}  {other['state']:<12}  {other['size']:,} entries"
        + (f"  ({other['detail']})" if other["detail"] else "")
        for other in now["peers"]
    )
    lines += (f"  {sink['name']}: {sink['problem'] or 'ok'}" for sink in now["sinks"])
    lines += (f"PROBLEM: {problem}" for problem in now["problems"])
    answer(as_json, now, *lines)
    # A peer of the first release names no problems.
    forked = any(other["state"] == "forked" for other in now["peers"])
    if now["problems"] or now["frozen"] or forked:
        raise typer.Exit(EXIT_INVALID)
