"""A receiver's secrets, and the headers that Standard Webhooks makes with them."""

from __future__ import annotations

import base64
import hmac
import os
import secrets
from contextlib import suppress
from pathlib import Path

from fednode.errors import BadFile, InvalidInput
from fednode.file_writing import write_file
from fednode.files import read_text
from fednode.peer.directory import KEYS
from fednode.peer.webhook_config import ReceiverConfig

_PREFIX = "whsec_"
_KEY_BYTES = range(24, 65)
_MOST_BYTES = 2**16


def given_text(file: Path, variable: str) -> str:
    """From the variable, if one is named."""
    if not variable:
        return read_text(file, _MOST_BYTES).strip()
    if text := os.environ.get(variable, "").strip():
        return text
    raise InvalidInput(f"{variable} is not set", remedy="Set it where the peer runs.")


def secret_path(base: Path, receiver: ReceiverConfig) -> Path:
    return base / (receiver.secret_file or f"{KEYS}/webhook-{receiver.name}.secret")


def read_keys(base: Path, receiver: ReceiverConfig) -> list[bytes]:
    """The newest first."""
    path, variable = secret_path(base, receiver), receiver.secret_variable
    if not variable and not os.path.lexists(path):
        raise BadFile(
            f"it has no secret in {path}", remedy=f"Run `fednode webhook secret {receiver.name}`."
        )
    with suppress(ValueError):
        keys = [_decode(word) for word in given_text(path, variable).split()]
        if keys and all(len(key) in _KEY_BYTES for key in keys):
            return keys
    raise InvalidInput(
        f"{variable or path} does not hold webhook secrets",
        remedy=f"Each is {_PREFIX} and 24 to 64 bytes in base64, on a line of its own.",
    )


def new_key() -> bytes:
    return secrets.token_bytes(32)


def write_keys(path: Path, keys: list[bytes]) -> None:
    lines = (_PREFIX.encode() + base64.b64encode(key) + b"\n" for key in keys)
    write_file(path, b"".join(lines), private=True)


def signed_headers(id: str, seconds: int, body: bytes, keys: list[bytes]) -> dict[str, str]:
    signed = f"{id}.{seconds}.".encode() + body
    signatures = (base64.b64encode(hmac.digest(key, signed, "sha256")).decode() for key in keys)
    return {
        "webhook-id": id,
        "webhook-timestamp": str(seconds),
        "webhook-signature": " ".join(f"v1,{one}" for one in signatures),
    }


def _decode(secret: str) -> bytes:
    digits = secret.removeprefix(_PREFIX).rstrip("=")
    return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
