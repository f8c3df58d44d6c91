"""Commands that replace and encrypt a peer's keys."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from fednode.cli.options import HERE, Directory, Json, group
from fednode.cli.output import answer

app = group()
keys = group("The private keys of a peer or an evaluator.")
app.add_typer(keys, name="key")

_PINNED = (
    "Tokens and grants pin the old certificate, so they stop working then. Make new ones, or "
    "put the new `certificate` from identity.json in each file."
)


@keys.command(epilog="Example: fednode key rotate log -C bank")
def rotate(
    role: Annotated[str, typer.Argument(metavar="KEY", help="log, witness, admin or tls.")],
    admin_key: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Take the key that another peer of this member staged."),
    ] = None,
    directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Stage a new key. The peer keeps the old one until it joins a manifest that lists the new."""
    from fednode.cli.federating import next_steps
    from fednode.peer.admin.rotation import TLS, stage_key
    from fednode.peer.directory import IDENTITY, PeerDirectory

    fresh = stage_key(PeerDirectory.load(directory), role, admin_key)
    answer(
        as_json,
        {"key": role, "new": fresh, "identity": str(directory / IDENTITY)},
        f"Staged a new {role} key." if fresh else f"A new {role} key was staged already.",
        *next_steps(directory),
        *([_PINNED] if role == TLS else []),
    )


@keys.command(epilog="Example: fednode key encrypt -C bank")
def encrypt(
    new_passphrase_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Default: $FEDNODE_PASSPHRASE_FILE, else it asks."),
    ] = None,
    directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Encrypt the keys of a stopped peer or evaluator with a passphrase, or change it."""
    from fednode.peer.admin.key_encryption import encrypt_keys, key_owner
    from fednode.peer.keys import read_passphrase

    new = None if new_passphrase_file is None else read_passphrase(new_passphrase_file)
    names = encrypt_keys(key_owner(directory), new)
    answer(
        as_json,
        {"encrypted": names},
        f"Encrypted {', '.join(names) or 'nothing'}.",
        "A lost passphrase cannot be recovered. Backups hold the keys as they were before.",
    )


@keys.command(epilog="Example: fednode key decrypt -C bank")
def decrypt(directory: Directory = HERE, as_json: Json = False) -> None:
    """Store the keys of a stopped peer or evaluator with no passphrase."""
    from fednode.peer.admin.key_encryption import decrypt_keys, key_owner

    names = decrypt_keys(key_owner(directory))
    done = f"Decrypted {', '.join(names)}." if names else "No key was encrypted."
    answer(as_json, {"decrypted": names}, done)
