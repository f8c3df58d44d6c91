"""Commands that make a webhook receiver's secret, and try the receiver."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fednode.cli.help import HelpSection
from fednode.cli.options import HERE, Directory, Json
from fednode.cli.output import answer, warn_if_git_would_add
from fednode.errors import BadFile, InvalidInput, NotFound
from fednode.text import choices

if TYPE_CHECKING:
    from fednode.peer.directory import PeerDirectory
    from fednode.peer.webhook_config import ReceiverConfig

app = HelpSection("Run a peer")
webhook = app.group("webhook", "Set up and test the receivers that are told of waiting steps.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="A receiver in fednode.toml.")]


@webhook.command(epilog="Example: fednode webhook secret treasury -C bank")
def secret(name: Name, directory: Directory = HERE, as_json: Json = False) -> None:
    """Make the secret with which a receiver checks its events."""
    from fednode.daemon.services.webhooks.signing import new_key, write_keys

    path = _secret_file(*_receiver(directory, name))
    if os.path.lexists(path):
        raise BadFile(f"{path} exists", remedy=f"To replace it: `fednode webhook rotate {name}`.")
    write_keys(path, [new_key()])
    warn_if_git_would_add(path)
    answer(as_json, {"file": str(path)}, f"Wrote {path}. Give the receiver the secret in it.")


@webhook.command(epilog="Example: fednode webhook rotate treasury -C bank")
def rotate(
    name: Name,
    finish: Annotated[
        bool, typer.Option("--finish", help="Drop every secret but the newest.")
    ] = False,
    directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Add a new secret. Events are signed with the old one too, until --finish."""
    from fednode.daemon.services.webhooks.signing import new_key, read_keys, write_keys

    peer, receiver = _receiver(directory, name)
    path, keys = _secret_file(peer, receiver), read_keys(peer.path, receiver)
    keys = keys[:1] if finish else [new_key(), *keys]
    write_keys(path, keys)
    answer(
        as_json,
        {"file": str(path), "secrets": len(keys)},
        f"{path} now holds only the newest secret."
        if finish
        else f"Give the receiver the first line of {path}, then run this again with --finish.",
    )


@webhook.command("test", epilog="Example: fednode webhook test treasury -C bank")
def send_test(name: Name, directory: Directory = HERE, as_json: Json = False) -> None:
    """Send a receiver one test event, whether or not the peer is running."""
    from fednode.daemon.services.webhooks.events import TEST, WebhookEvent, event_id
    from fednode.daemon.services.webhooks.sending import Endpoint

    peer, receiver = _receiver(directory, name)
    config, now = peer.config, time.time_ns() // 1000
    event = WebhookEvent(event_id(config.prefix, TEST, now), TEST, now, config.prefix)
    web_url = config.web_url(peer.identity().api_address) if config.web.listen else ""
    Endpoint(peer.path, receiver).send(event, web_url)
    answer(as_json, {"id": event.id}, f"{name} took the test event {event.id}.")


def _receiver(directory: Path, name: str) -> tuple[PeerDirectory, ReceiverConfig]:
    from fednode.peer.directory import PeerDirectory

    peer = PeerDirectory.load(directory)
    receivers = {one.name: one for one in peer.config.webhooks.to}
    if name not in receivers:
        raise NotFound(
            f"no webhook receiver is named {name!r:.80}",
            remedy=choices(name, receivers)
            if receivers
            else "Add [[webhooks.to]] to fednode.toml.",
        )
    return peer, receivers[name]


def _secret_file(peer: PeerDirectory, receiver: ReceiverConfig) -> Path:
    from fednode.daemon.services.webhooks.signing import secret_path

    if receiver.secret_variable:
        raise InvalidInput(
            f"the secret of {receiver.name} comes from {receiver.secret_variable}",
            remedy="Set that to whsec_ and 32 random bytes in base64. To rotate, list two.",
        )
    return secret_path(peer.path, receiver)
