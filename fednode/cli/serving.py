"""Commands that make a peer, run it and let others in."""

from __future__ import annotations

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from fednode.cli import health
from fednode.cli.options import HERE, Directory, Json, Out, TokenFile, group, reach
from fednode.cli.output import answer, plain
from fednode.errors import InvalidInput

app = group()
tokens = group("Tokens for agents, approvers and operators.")
app.add_typer(health.app)
app.add_typer(tokens, name="token")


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
    from fednode.daemon.directory import IDENTITY, init_directory
    from fednode.store.urls import check_store_url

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
    from fednode.daemon.serve import serve as run
    from fednode.integrations.otlp import receiver

    if anchor_every is not None and not 0 < anchor_every < float("inf"):
        raise InvalidInput("--anchor-every must be a number of seconds above 0")
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainLog("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])

    def announce(partition: str, listen: str, api: str) -> None:
        ready = {"ready": True, "partition": partition, "listen": listen, "api": api}
        answer(as_json, ready, f"ready {partition} peers={listen} api={api}")
        sys.stdout.flush()

    run(directory, announce, anchor_every, [receiver.run], standby=standby)


@app.command(epilog="Example: fednode status -C bank")
def status(directory: Directory = HERE, token: TokenFile = None, as_json: Json = False) -> None:
    """Show the size of the log, and how the other peers stand."""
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
    width = max((len(other["partition"]) for other in now["peers"]), default=0)
    lines += (
        f"  {other['partition']:<{width}}  {other['state']:<12}  {other['size']:,} entries"
        + (f"  ({other['detail']})" if other["detail"] else "")
        for other in now["peers"]
    )
    lines += (f"  {sink['name']}: {sink['problem'] or 'ok'}" for sink in now["sinks"])
    answer(as_json, now, *lines)


@tokens.command(
    "create",
    epilog="Example: fednode token create --scope agent --actor treasury --out agent.token",
)
def create_token(
    scope: Annotated[str, typer.Option(metavar="agent|approver|operator", help="What it may do.")],
    actor: Annotated[str, typer.Option(metavar="A", help="The name that its holder acts under.")],
    out: Out,
    lineage: Annotated[
        str | None, typer.Option(metavar="L", help="Confine it to this prefix.")
    ] = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Write one file with the peer's address, its certificate and a secret."""
    with reach(directory, token) as peer:
        peer.create_token(scope, actor, lineage=lineage, out=out)
    made = {"file": str(out), "scope": scope, "actor": actor, "lineage": lineage}
    answer(as_json, made, f"Wrote {out}, for {actor} as {scope}. Keep it secret.")


class _PlainLog(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return plain(super().formatMessage(record))
