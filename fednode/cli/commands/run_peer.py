"""Commands that create a peer, run it, and let agents and people in."""

from __future__ import annotations

import logging
import os
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from fednode.cli.help import Section
from fednode.cli.options import HERE, By, Directory, Json, Out, TokenFile, reach
from fednode.cli.output import EXIT_FAILED, EXIT_INVALID, answer, emit, say, warn
from fednode.cli.signals import unwind_on_signals
from fednode.errors import FednodeError, InvalidInput

app = Section("Run a peer")
tokens = app.group("token", "Tokens for agents, approvers and operators.")
evaluator = app.group("evaluator", "An evaluator that runs apart from its peers.")

_log = logging.getLogger(__name__)
_LONGEST_TIMEOUT = 3600


@app.command(epilog="Example: fednode demo --dir out")
def demo(
    directory: Annotated[
        Path, typer.Option("--dir", metavar="DIR", help="Where to leave the auditor's files.")
    ] = Path("fednode-demo"),
    as_json: Json = False,
) -> None:
    """Tell the whole story on real processes: two companies, one wire, one file to audit."""
    from fednode.cli.demo import tell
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
        problem = _health_problem(directory, token, timeout)
    except FednodeError as error:
        problem = str(error)
    line = f"unhealthy: {problem}" if problem else "healthy"
    answer(as_json, {"healthy": not problem, "problem": problem}, line)
    raise typer.Exit(EXIT_INVALID if problem else 0)


def _health_problem(directory: Path, token: Path | None, timeout: float) -> str:
    """Never opens the directory: a probe that took its lock could keep the peer from starting."""
    from fednode.rpc.client import Connection
    from fednode.rpc.credentials import OWNER_TOKEN, AccessToken, read_credential

    peer = read_credential(token or directory / OWNER_TOKEN, AccessToken)
    with closing(Connection(peer.partition, peer.address, peer.certificate.encode())) as connection:
        ailment = connection.ailment(timeout)
    return ailment and f"{peer.partition} is not ready for agents: {ailment}"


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
    expires: Annotated[
        str | None,
        typer.Option(
            metavar="T", help="A time, or a span such as 90d. Default: never, or with your token."
        ),
    ] = None,
    by: By = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Write one file with the peer's address, its certificate and a secret."""
    from fednode.graph.user_input import typed_lineage
    from fednode.sdk.client.nearest_lineage import probably_meant

    lineage = lineage and typed_lineage(lineage)
    with reach(directory, token) as peer:
        token_id = peer.create_token(scope, actor, lineage=lineage, expires=expires, out=out, by=by)
        # Only a warning: a token is often made before its first run.
        if meant := probably_meant(peer, lineage):
            warn(f"No run is under {lineage} yet. Did you mean {meant}?")
    made = {"file": str(out), "id": token_id, "scope": scope, "actor": actor, "lineage": lineage}
    answer(as_json, made, f"Wrote {out}, for {actor} as {scope}. Keep it secret. Id: {token_id}")


@tokens.command("list", epilog="Example: fednode token list -C bank")
def list_tokens(
    directory: Directory = HERE, token: TokenFile = None, as_json: Json = False
) -> None:
    """List the tokens, oldest first, and whether each is live, expired or revoked."""
    with reach(directory, token) as peer:
        for row in peer.tokens():
            answer(
                as_json,
                row,
                f"{row['id']}  {row['state']:<7}  {row['created']}  {row['scope']:<8}  "
                f"{row['lineage']}  {row['actor']}"
                + (f"  until {row['expires']}" if row["expires"] else ""),
            )


@tokens.command("revoke", epilog="Example: fednode token revoke 5f1c09ab33d2e671 -C bank")
def revoke_token(
    token_id: Annotated[str, typer.Argument(metavar="ID", help="From `fednode token list`.")],
    by: By = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """End a token now."""
    with reach(directory, token) as peer:
        row = peer.revoke_token(token_id, by=by)
    answer(as_json, row, f"Revoked {row['id']}, of {row['actor']} as {row['scope']}.")


@evaluator.command("serve", epilog="Example: fednode evaluator serve --dir evaluator")
def run_evaluator(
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
