"""Commands that put a coding agent behind the gate."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fednode.cli.help import HelpSection
from fednode.cli.options import HERE, Directory, IgnoredDirectory, Json, TokenFile, reach
from fednode.cli.output import answer, warn, warn_if_git_would_add
from fednode.errors import FednodeError, InvalidInput
from fednode.integrations.hooks.hosts import HOSTS, Host
from fednode.integrations.hooks.options import MOST_SECONDS, TIMEOUT_SECONDS, HookOptions

if TYPE_CHECKING:
    from fednode.integrations.hooks.api import Send
    from fednode.sdk.peer import Peer

_LET_GO_SECONDS = 1

app = HelpSection("Record and govern")
hook = app.group("hook", "Judge and record each step of a coding agent.")

HostName = Annotated[str, typer.Argument(metavar="HOST", help=f"One of: {', '.join(HOSTS)}.")]
ForUser = Annotated[
    bool,
    typer.Option("--user", help="Your own settings, for every project, and not this folder's."),
]
Under = Annotated[
    str | None,
    typer.Option(
        "--lineage",
        metavar="L",
        help="Each conversation is the run L/HOST/ID. Default: the token's lineage, or the prefix.",
    ),
]
Wait = Annotated[
    float,
    typer.Option(
        metavar="SECONDS", min=0, max=MOST_SECONDS, help="Hold a call this long for an approval."
    ),
]
Timeout = Annotated[
    float,
    typer.Option(
        metavar="SECONDS", min=0, max=MOST_SECONDS, help="Block if no decision comes in this time."
    ),
]


@contextmanager
def slow_way(directory: str, token: str | None) -> Iterator[tuple[str, Send]]:
    """For a peer that has no JSON port, or is not served."""
    from fednode.web.json_api import routes

    with ExitStack() as holding:

        def reached() -> Peer:
            return holding.enter_context(reach(Path(directory), Path(token) if token else None))

        peer = reached()

        def send(method: str, target: str, body: bytes) -> tuple[int, bytes]:
            nonlocal peer
            if token is None and target.startswith("/v1/approvals/"):
                # The approver has to open the directory too, so the wait is spent outside it.
                holding.close()
                time.sleep(_LET_GO_SECONDS)
                peer, target = reached(), f"{target.partition('?')[0]}?wait=0"
            return routes.answer(peer, method, target, body)

        yield peer.partition, send


@hook.command(epilog="Example: fednode hook install claude-code --token agent.token")
def install(
    host: HostName,
    user: ForUser = False,
    lineage: Under = None,
    wait: Wait = 0,
    timeout: Timeout = TIMEOUT_SECONDS,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Add the hook to a coding agent's settings, and keep what is there."""
    from fednode.integrations.hooks.setup import installing
    from fednode.integrations.hooks.setup.settings_file import SettingsFile, settings_path

    known = _host(host)
    if not (timeout > 0 and wait >= 0):
        raise InvalidInput(
            "the hook would block every call", remedy="Give --timeout more than 0 seconds."
        )
    options = HookOptions(known, str(directory), _text(token), lineage, wait, timeout)
    runs, entries = installing.check_peer(options, slow_way), installing.entries_for(options)
    file = SettingsFile(known, settings_path(known, user=user))
    changed = [*map(str, installing.install(file, entries))]
    warnings = [*_lack_of_policy(directory, token), *installing.warnings_for(options, file)]
    answer(
        as_json,
        {"settings": str(file.path), "changed": changed, "lineage": runs, "warnings": warnings},
        _changes(changed) or f"{file.path} has the hook already.",
        f"Each new conversation of {known.title} is a run under {runs}.",
        f"To undo: fednode hook uninstall {host}{' --user' * user}",
    )
    for warning in warnings:
        warn(f"warning: {warning}")
    if token:
        warn_if_git_would_add(token)


def _lack_of_policy(directory: Path, token: Path | None) -> Iterator[str]:
    # The JSON API does not say, and its port may be the only one in reach.
    with suppress(FednodeError), reach(directory, token) as peer:
        status = peer.status()
        if not (status["policy"] or status["needs_policy"]):
            yield (
                f"{peer.partition} has no policy, so every call is admitted. `fednode hook policy` "
                "prints one to give to `fednode policy set`."
            )


@hook.command(epilog="Example: fednode hook uninstall claude-code")
def uninstall(
    host: HostName, user: ForUser = False, _: IgnoredDirectory = HERE, as_json: Json = False
) -> None:
    """Take the hook out of a coding agent's settings."""
    from fednode.integrations.hooks.setup import installing
    from fednode.integrations.hooks.setup.settings_file import SettingsFile, settings_path

    path = settings_path(known := _host(host), user=user)
    changed = [*map(str, installing.uninstall(SettingsFile(known, path)))]
    answer(
        as_json,
        {"settings": str(path), "changed": changed},
        _changes(changed) or f"{path} has no hook of fednode's.",
    )


@hook.command(epilog="Example: fednode hook policy")
def policy(_: IgnoredDirectory = HERE) -> None:
    """Print a starter policy for coding agents."""
    from fednode.integrations.hooks.setup.installing import starter_policy

    print(starter_policy(), end="")


def _changes(files: list[str]) -> str:
    return f"Updated {' and '.join(files)}." if files else ""


def _text(path: Path | None) -> str | None:
    return None if path is None else str(path)


def _host(name: str) -> Host:
    if name not in HOSTS:
        raise InvalidInput(f"{name!r} is not a host", remedy=f"Use one of: {', '.join(HOSTS)}.")
    return HOSTS[name]


def _answer_event(
    context: typer.Context,
    lineage: Under = None,
    wait: Wait = 0,
    timeout: Timeout = TIMEOUT_SECONDS,
    directory: Directory = HERE,
    token: TokenFile = None,
) -> None:
    """Declares the options for the help. The program's entry point runs a hook without Typer."""
    from fednode.integrations.hooks.process import run_hook

    host = HOSTS[context.command.name or ""]
    options = HookOptions(host, str(directory), _text(token), lineage, wait, timeout)
    run_hook(options.arguments(), slow_way)


for _one in HOSTS.values():
    hook.command(
        _one.name,
        help=f"Answer one event that {_one.title} writes to standard input. Exit 2 blocks it.",
        epilog=f"Example: fednode hook {_one.name} --token agent.token",
    )(_answer_event)
