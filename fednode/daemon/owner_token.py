"""The token by which whoever can read a peer's directory reaches the peer that serves it."""

from __future__ import annotations

from pathlib import Path

from fednode.daemon.peer import OpenPeer
from fednode.files import write_file
from fednode.partition.caller import OWNER
from fednode.rpc.credentials import Token, read_credential

OWNER_TOKEN = "owner.token"

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


def owner_secret(peer: OpenPeer) -> str:
    """It outlives a restart, so that connected programs carry on."""
    path = peer.directory.path / OWNER_TOKEN
    if path.exists():
        return read_credential(path, Token).secret
    return peer.member.partition.access.new_secret()


def write_owner_token(peer: OpenPeer, secret: str, address: str) -> Path:
    directory = peer.directory
    host, _, port = address.rpartition(":")
    token = Token(
        partition=directory.config.prefix,
        address=f"{_LOOPBACK.get(host, host)}:{port}",
        certificate=peer.tls_identity()[1].decode(),
        secret=secret,
        scope=OWNER,
    )
    write_file(directory.path / OWNER_TOKEN, token.to_bytes(), private=True)
    return directory.path / OWNER_TOKEN
