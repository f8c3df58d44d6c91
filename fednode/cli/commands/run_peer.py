"""Commands that create a peer, run it, and let agents and people in."""

from __future__ import annotations

import logging
import os
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from fednode.cli.help import HelpSection
from fednode.cli.options import HERE, By, Directory, IgnoredDirectory, Json, Out, TokenFile, reach
from fednode.cli.output import (
    EXIT_FAILED,
    EXIT_INVALID,
    answer,
    emit,
    say,
    warn,
    warn_if_git_would_add,
)
from fednode.cli.signals import unwind_on_signals
from fednode.errors import FednodeError, InvalidInput
from fednode.files import is_replica

app = HelpSection("Run a peer")
tokens = app.group("token", "Create, list and revoke access tokens for agents and people.")
evaluator = app.group("evaluator", "Evaluate policy rules in a separate service.")

_log = logging.getLogger(__name__)
_LONGEST_TIMEOUT = 3600


@app.command(epilog="Example: fednode demo --dir out")
def demo(
    directory: Annotated[
        Path, typer.Option("--dir", metavar="DIR", help="Where to leave the auditor's files.")
    ] = Path("fednode-demo"),
    in_console: Annotated[
        bool,
        typer.Option(
            "--console", help="Instead, leave a wire waiting for you to approve in the web console."
        ),
    ] = False,
    replicas: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Run the bank on 4, 7 or more replicas, and kill one on the way."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a complete example: a payment is refused, approved and audited.

    It starts three temporary peers on this machine, and leaves a bundle, the manifest that verifies
    it and an HTML report in DIR.
    """
    from fednode.cli.demo import tell, wait_in_console
    from fednode.peer.config import Config
    from fednode.peer.config_variables import settings_of

    if in_console and replicas is not None:
        raise InvalidInput("--console does not go with --replicas", remedy="Give one of them.")
    # These are meant for a real peer, and could lead the demo to its store.
    for setting in settings_of(Config):
        os.environ.pop(setting.variable, None)

    def narrate(line: str) -> None:
        say(line, file=sys.stderr if as_json else sys.stdout)
        sys.stdout.flush()

    # Unwinding is what stops the peers.
    unwind_on_signals()
    if in_console:
        wait_in_console(narrate, lambda url: answer(as_json, {"url": url}, f"     {url}"))
        return
    result = tell(directory, narrate, replicas)
    if as_json:
        emit(result)


@app.command(epilog="Example: fednode init bank --prefix bank.example")
def init(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The directory to create.")],
    prefix: Annotated[
        str,
        typer.Option(
            metavar="PREFIX",
            help="The partition's name, such as bank.example. Its lineages all start with this.",
        ),
    ],
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Where other peers connect. Default: a free port on localhost.",
        ),
    ] = None,
    api: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Where agents and auditors connect. Default: a free port on localhost.",
        ),
    ] = None,
    web: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Where the JSON API and the console listen, or '' for neither. Default: a free "
            "port on localhost.",
        ),
    ] = None,
    advertise: Annotated[
        str | None,
        typer.Option(
            metavar="HOST",
            help="The host name that others connect to, if it is not the one listened on.",
        ),
    ] = None,
    algorithm: Annotated[
        str, typer.Option("--hash", metavar="ALG", help="The hash function: sha256 or sha3-512.")
    ] = "sha256",
    store: Annotated[
        str | None,
        typer.Option(metavar="URL", help="A PostgreSQL URL. Default: a SQLite file in DIR."),
    ] = None,
    admin_key: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The admin.key of another of your peers, so that both count as one member.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Create a peer in a new directory.

    It gets its settings (fednode.toml), private keys, a public identity (identity.json) and a
    manifest in which it is the only member.
    """
    from fednode.peer.directory import IDENTITY, KEYS, init_directory
    from fednode.store.sql.urls import check_store_url

    check_store_url(store or "")
    config = init_directory(
        directory,
        prefix,
        listen=listen,
        api=api,
        web=web,
        advertise=advertise,
        algorithm=algorithm,
        store=store,
        admin_key=admin_key,
    ).config
    warn_if_git_would_add(directory / KEYS)
    answer(
        as_json,
        {"partition": prefix, "listen": config.listen, "api": config.api, "web": config.web.listen},
        f"Made {prefix} in {directory}: peers on {config.listen}, agents on {config.api}"
        + (f", the JSON API on {config.web.listen}." if config.web.listen else "."),
        f"Run it with `fednode serve -C {directory}`. To federate, share {directory / IDENTITY}.",
    )


@app.command(epilog="Example: fednode serve -C bank")
def serve(
    anchor_every: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", help="How often to anchor the log. Default: as in fednode.toml."
        ),
    ] = None,
    standby: Annotated[
        bool,
        typer.Option(
            "--standby",
            help="For failover on PostgreSQL: wait until the active peer stops, then take over.",
        ),
    ] = False,
    directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Run the peer as a server.

    It prints a line that starts with `ready` once it takes requests. On SIGTERM or Ctrl-C it
    finishes the open requests, makes a last anchor and exits 0.
    """
    from fednode.daemon import logs
    from fednode.daemon.serve import serve as run
    from fednode.peer.directory import PeerDirectory, refuse_replicas

    if anchor_every is not None and not 0 < anchor_every < float("inf"):
        raise InvalidInput("--anchor-every must be a number of seconds above 0")
    if standby:
        refuse_replicas(directory, "has no standby", "The other replicas carry on when one stops.")
    loaded = PeerDirectory.load(directory)
    config = loaded.config
    logs.configure(config.log_format, config.log_level)

    def announce(partition: str, listen: str, api: str) -> None:
        ready = {"ready": True, "partition": partition, "listen": listen, "api": api}
        answer(as_json, ready, f"ready {partition} peers={listen} api={api}")
        sys.stdout.flush()

    try:
        if config.replica.name:
            from fednode.replication.serve import serve as run_replica

            run_replica(loaded, announce, anchor_every)
        else:
            run(directory, announce, anchor_every, standby=standby)
    except FednodeError as error:
        if config.log_format != "json":
            raise
        # Why the peer stopped is the line that a collector most needs to parse.
        _log.error("%s", error, extra={"facts": {"code": error.code, "remedy": error.remedy}})
        raise typer.Exit(EXIT_FAILED) from None


@app.command(epilog="Example: fednode console --token treasurer.token")
def console(
    actor: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Your name, for the record. Default: your token's actor, or else operator.",
        ),
    ] = None,
    https: Annotated[
        bool,
        typer.Option(
            "--https", help="For a browser on another machine, or outside the peer's container."
        ),
    ] = False,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Print a link that signs you in to the web console.

    The link works once, for a few minutes. The browser that opens it has your rights, so keep it to
    yourself. The peer must be served.
    """
    from fednode.cli.console_link import console_link

    link = console_link(directory, token, actor, https=https)
    # Standard output has only the link, for scripts.
    answer(as_json, link._asdict(), link.url)
    if not as_json:
        warn(
            f"Open it within {link.seconds // 60} minutes. It signs one browser in as "
            f"{link.actor}, with the rights of the {link.scope}."
        )


@app.command(epilog="Example: fednode status -C bank")
def status(directory: Directory = HERE, token: TokenFile = None, as_json: Json = False) -> None:
    """Show the state of this peer's log, policy and fellow peers.

    Exits 1 if there is a problem, such as a frozen peer, a fork, or too few witnesses for a quorum.
    """
    now = _status(directory, token)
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
    lines += (
        f"{one['name']}: {one['state']}"
        + (f", height {one['height']:,}, {one['size']:,} entries" if one["height"] else "")
        + (f"  ({one['detail']})" if one["detail"] else "")
        for one in now.get("replicas", ())
    )
    if now["waiting"]:
        lines.append(f"approvals: {now['waiting']:,} waiting")
    if now["queued"] or now["running"]:
        lines.append(
            f"queued steps: {now['queued']:,} unclaimed, of which {now['overdue']:,} overdue; "
            f"{now['running']:,} claimed and running"
        )
    if now["frozen"]:
        lines.append(f"FROZEN: {now['frozen_because']}")
    if now["unconfirmed"]:
        lines.append(f"UNCONFIRMED: {now['unconfirmed']}")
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
    steps = ((one["code"], one["next_step"], *one["commands"]) for one in now["concerns"])
    for code, words, *commands in dict.fromkeys(steps):
        lines += (f"NEXT ({code}): {words}", *(f"  {command}" for command in commands))
    answer(as_json, now, *lines)
    # A peer of the first release names no problems.
    forked = any(other["state"] == "forked" for other in now["peers"])
    if now["problems"] or now["frozen"] or forked:
        raise typer.Exit(EXIT_INVALID)


def _status(directory: Path, token: Path | None) -> dict[str, Any]:
    if token is None and is_replica(directory):
        from fednode.peer.directory import PeerDirectory
        from fednode.replication.monitoring.from_directory import status_in
        from fednode.sdk.client.admin import plain_status

        return plain_status(status_in(PeerDirectory.load(directory)))
    with reach(directory, token) as peer:
        return peer.status()


@app.command(epilog="Example: fednode health -C bank")
def health(
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long to wait for an answer.")
    ] = 5.0,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Check that a running peer can record steps.

    This is a readiness probe for containers and service managers. It exits 1, and says why, if a
    step could not be recorded now.
    """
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

    if token is None and is_replica(directory):
        from fednode.peer.directory import PeerDirectory
        from fednode.trust.addresses import Address

        own = PeerDirectory.load(directory)
        name, pinned = own.config.replica.name, own.tls_certificate_pem()
        address = str(Address.parse(own.config.api).for_this_machine)
    else:
        peer = read_credential(token or directory / OWNER_TOKEN, AccessToken)
        name, address, pinned = peer.partition, peer.address, peer.certificate.encode()
        if peer.replicas:
            from fednode.replication.client.health import ailment_of

            ailment = ailment_of(peer, timeout)
            return ailment and f"{name} is not ready for agents: {ailment}"
    with closing(Connection(name, address, pinned)) as connection:
        ailment = connection.ailment(timeout)
    return ailment and f"{name} is not ready for agents: {ailment}"


@tokens.command(
    "create",
    epilog="Example: fednode token create --scope agent --actor treasury --out agent.token",
)
def create_token(
    scope: Annotated[
        str,
        typer.Option(
            metavar="agent|approver|operator|reader",
            help="What it may do: record steps, approve refused steps, administer, or only read.",
        ),
    ],
    actor: Annotated[
        str,
        typer.Option(metavar="NAME", help="The name under which its user's actions are recorded."),
    ],
    out: Out,
    lineage: Annotated[
        str | None, typer.Option(metavar="LINEAGE", help="Limit it to the runs under this lineage.")
    ] = None,
    expires: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="A time, or a duration such as 90d. Default: never, or when your own token "
            "expires.",
        ),
    ] = None,
    role: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="For an approver: a role that rules can ask for. Repeatable."
        ),
    ] = None,
    by: By = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Create a token, and write it to a file.

    The file has all that a client needs to connect: the peer's address, its TLS certificate and a
    secret. Keep it private.
    """
    from fednode.graph.user_input import typed_lineage
    from fednode.rpc.credentials import AccessToken, read_credential
    from fednode.sdk.client.nearest_lineage import probably_meant

    lineage = lineage and typed_lineage(lineage)
    with reach(directory, token) as peer:
        token_id = peer.create_token(
            scope, actor, lineage=lineage, expires=expires, roles=role or (), out=out, by=by
        )
        # Only a warning: a token is often made before its first run.
        if meant := probably_meant(peer, lineage):
            warn(f"No run is under {lineage} yet. Did you mean {meant}?")
    if (written := read_credential(out, AccessToken)).replicas:
        warn(f"For the JSON API, hooks or the console, run `fednode gateway add {out} -C DIR`.")
    elif not written.url:
        warn(
            "This token has no `url`, since the peer serves no JSON API. To open one, set "
            "`listen` under [web] in fednode.toml, restart the peer and create the token again."
        )
    warn_if_git_would_add(out)
    made = {"file": str(out), "id": token_id, "scope": scope, "actor": actor, "lineage": lineage}
    answer(as_json, made, f"Wrote {out}, for {actor} as {scope}. Keep it secret. Id: {token_id}")


@tokens.command("list", epilog="Example: fednode token list -C bank")
def list_tokens(
    directory: Directory = HERE, token: TokenFile = None, as_json: Json = False
) -> None:
    """List the tokens, and whether each is live, expired or revoked."""
    with reach(directory, token) as peer:
        for row in peer.tokens():
            answer(
                as_json,
                row,
                f"{row['id']}  {row['state']:<7}  {row['created']}  {row['scope']:<8}  "
                f"{row['lineage']}  {row['actor']}"
                + (f"  until {row['expires']}" if row["expires"] else "")
                + (f"  roles: {', '.join(row['roles'])}" if row["roles"] else ""),
            )


@tokens.command("revoke", epilog="Example: fednode token revoke 5f1c09ab33d2e671 -C bank")
def revoke_token(
    token_id: Annotated[
        str, typer.Argument(metavar="ID", help="The token's id, from `fednode token list`.")
    ],
    by: By = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Revoke a token, with immediate effect."""
    with reach(directory, token) as peer:
        row = peer.revoke_token(token_id, by=by)
    answer(as_json, row, f"Revoked {row['id']}, of {row['actor']} as {row['scope']}.")


@tokens.command("refresh", epilog="Example: fednode token refresh agent.token")
def refresh_token(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The token file to rewrite.")],
    directory: IgnoredDirectory = HERE,
    as_json: Json = False,
) -> None:
    """Rewrite a token file with its partition's present replicas.

    Run it after a replica is replaced. The token's secret and rights do not change.
    """
    from fednode.replication.client.refreshing import refresh_token as refresh

    fresh, has_changed = refresh(file)
    names = [one.name for one in fresh.replicas]
    answer(
        as_json,
        {"file": str(file), "changed": has_changed, "replicas": names},
        f"{file} {'now' if has_changed else 'already'} lists {', '.join(names)}.",
    )


@evaluator.command("serve", epilog="Example: fednode evaluator serve --dir evaluator")
def run_evaluator(
    directory: Annotated[
        Path,
        typer.Option(
            "--dir", metavar="DIR", help="Where it keeps its TLS key and credential file."
        ),
    ] = Path("evaluator"),
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Where peers connect. Default: the port used last time, or a free one, on "
            "localhost.",
        ),
    ] = None,
    advertise: Annotated[
        str | None,
        typer.Option(
            metavar="HOST",
            help="The host name that peers connect to, if it is not the one listened on.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Evaluate rules for one or more peers, until SIGTERM or Ctrl-C.

    To use it, set `evaluator` in a peer's fednode.toml to the credential file that it writes in
    DIR.
    """
    from fednode.daemon.services.evaluator import serve_evaluator

    def announce(address: str, credential: Path) -> None:
        ready = {"ready": True, "listen": address, "credential": str(credential)}
        answer(as_json, ready, f"ready evaluator listen={address} credential={credential}")
        sys.stdout.flush()

    serve_evaluator(directory, announce, listen=listen, advertise=advertise)
