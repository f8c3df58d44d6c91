"""Bringing a token file's list of replicas up to date."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from fednode.errors import InvalidInput
from fednode.file_writing import write_file
from fednode.replication.client.quorum import Quorum
from fednode.replication.handling import IDENTIFY
from fednode.rpc.credentials import AccessToken, read_credential


def refresh_token(path: Path) -> tuple[AccessToken, bool]:
    """The token, and whether its replicas have changed. Those that it lists say who they are."""
    token = read_credential(path, AccessToken)
    if not token.replicas:
        raise InvalidInput(
            f"{path} is for a single peer, so it has no replicas to refresh",
            remedy="If that peer has moved, ask for a new token.",
        )
    with closing(Quorum(token)) as quorum:
        list(quorum.read(IDENTIFY, b""))
        quorum.learn_roster()
        replicas = tuple(line.listed for line in quorum.lines)
        fresh = replace(token, replicas=replicas, manifest_version=quorum.manifest_version)
    if fresh != token:
        write_file(path, fresh.to_bytes(), private=True)
    return fresh, fresh.replicas != token.replicas
