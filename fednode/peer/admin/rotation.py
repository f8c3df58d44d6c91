"""Changes that a peer announces first, and makes only once its manifest lists them.

Invariant: a new key is on disk before identity.json names it, and an old one is destroyed only
after the joined manifest has retired it. So a crash at any point leaves the listed keys in place.
"""

from __future__ import annotations

import os
import re
import secrets
import tomllib
from contextlib import suppress
from pathlib import Path

import msgspec

from fednode.errors import BadFile, InvalidInput
from fednode.file_writing import sync_directory, write_file
from fednode.files import CONFIG, StrPath, read_json, read_text
from fednode.peer.certificates import new_certificate
from fednode.peer.config import Config
from fednode.peer.directory import (
    ADMIN_KEY,
    IDENTITY,
    KEYS,
    LOG_KEY,
    NEXT,
    NEXT_TLS,
    TLS_CERTIFICATE,
    TLS_KEY,
    WITNESS_KEY,
    PeerDirectory,
    advertised,
    read_signing_key,
)
from fednode.peer.keys import KeyFile, stored_form
from fednode.tlog.keys import VerifierKey
from fednode.tlog.signing import SigningKey
from fednode.trust.addresses import Address
from fednode.trust.certificate import pem_to_der
from fednode.trust.federation import Federation
from fednode.trust.identity import Identity
from fednode.trust.manifest import PartitionEntry

MOVE = "move.json"
TLS = "tls"

_KEY_FILES = {"log": LOG_KEY, "witness": WITNESS_KEY, "admin": ADMIN_KEY}


class Move(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Where to listen, once the manifest lists the other two addresses."""

    listen: str
    api: str
    peer_address: str
    api_address: str


def stage_key(directory: PeerDirectory, role: str, adopt: StrPath | None = None) -> bool:
    """False if a key was staged already. That one stays, since a signed draft may list it."""
    if role != TLS and role not in _KEY_FILES:
        raise InvalidInput(
            f"{role!r:.40} is not a key of a peer", remedy="Use log, witness, admin or tls."
        )
    if adopt is not None and role != "admin":
        raise InvalidInput("only an admin key is shared between peers")
    with directory.locked():
        path = directory.path / (NEXT_TLS if role == TLS else _KEY_FILES[role] + NEXT)
        fresh, identity = not path.exists(), directory.identity()
        seal = directory.seal()
        if role == TLS:
            staged = directory.staged_tls()
            pair = (
                (staged.key(), staged.certificate) if staged else new_certificate(identity.prefix)
            )
            data, announced = (
                stored_form(pair[0], seal) + pair[1],
                {"certificate": pair[1].decode()},
            )
        else:
            old = VerifierKey.parse(getattr(identity, f"{role}_key"))
            key = SigningKey(old.name, secrets.token_bytes(32), old.type)
            if adopt is not None:
                key = _adopted(adopt, old, staged=not fresh)
            elif not fresh:
                key = read_signing_key(path).renamed(old.name)
            data = stored_form(f"{key.encode()}\n".encode(), seal)
            announced = {f"{role}_key": str(key.verifier)}
        write_file(path, data, private=True)
        _announce(directory, identity, **announced)
    return fresh


def stage_move(
    directory: PeerDirectory, listen: str | None, api: str | None, advertise: str | None
) -> Move:
    if listen is None and api is None and advertise is None:
        raise InvalidInput("nothing moves", remedy="Give --listen, --api or --advertise.")
    with directory.locked():
        config, identity = directory.config, directory.identity()
        before = _staged_move(directory) or Move(
            config.listen, config.api, identity.peer_address, identity.api_address
        )
        move = Move(
            before.listen if listen is None else listen,
            before.api if api is None else api,
            _dialled(listen, advertise, before.listen, before.peer_address),
            _dialled(api, advertise, before.api, before.api_address),
        )
        _moved_config(directory, move)
        addresses = {"peer_address": move.peer_address, "api_address": move.api_address}
        msgspec.structs.replace(identity, **addresses).entry()
        write_file(directory.path / MOVE, msgspec.json.encode(move) + b"\n")
        _announce(directory, identity, **addresses)
    return move


def settle(directory: PeerDirectory, joined: Federation) -> PeerDirectory:
    """Makes each staged change that the manifest lists. Returns the directory as it then is."""
    entry = joined.entry(directory.config.prefix)
    if entry is None:
        return directory
    admin = joined.current.members[entry.member].admin_key
    with directory.locked():
        listed = {"log": entry.log_key, "witness": entry.witness_key, "admin": admin}
        for role, name in _KEY_FILES.items():
            staged = directory.path / (name + NEXT)
            if staged.exists() and _is_listed(directory, role, staged, listed[role]):
                os.replace(staged, directory.path / name)
                sync_directory(directory.path / KEYS)
        _settle_tls(directory, entry)
        _follow_admin_key(directory, admin)
        return _settle_move(directory, entry)


def _is_listed(directory: PeerDirectory, role: str, staged: Path, listed: VerifierKey) -> bool:
    """Every command comes by here, so one that is still pending costs no passphrase."""
    if KeyFile.read(staged).is_encrypted:
        announced = VerifierKey.parse(getattr(directory.identity(), f"{role}_key"))
        if announced.public != listed.public:
            return False
    return read_signing_key(staged).verifier.public == listed.public


def _settle_tls(directory: PeerDirectory, entry: PartitionEntry) -> None:
    staged = directory.staged_tls()
    if staged is not None and pem_to_der(staged.certificate) == entry.certificate:
        write_file(directory.path / TLS_KEY, staged.stored, private=True)
        write_file(directory.path / TLS_CERTIFICATE, staged.certificate, private=True)
        (directory.path / NEXT_TLS).unlink()


def _follow_admin_key(directory: PeerDirectory, listed: VerifierKey) -> None:
    """Another peer of this member may have rotated the key that they share."""
    identity = directory.identity()
    if identity.admin_key != str(listed) and not (directory.path / (ADMIN_KEY + NEXT)).exists():
        _announce(directory, identity, admin_key=str(listed))


def _settle_move(directory: PeerDirectory, entry: PartitionEntry) -> PeerDirectory:
    move = _staged_move(directory)
    listed = (entry.peer_address, entry.api_address)
    if move is None or (move.peer_address, move.api_address) != listed:
        return directory
    write_file(directory.path / CONFIG, _moved_config(directory, move).encode(), private=True)
    (directory.path / MOVE).unlink()
    config = msgspec.structs.replace(directory.config, listen=move.listen, api=move.api)
    return PeerDirectory(directory.path, config)


def _staged_move(directory: PeerDirectory) -> Move | None:
    path = directory.path / MOVE
    return read_json(path, Move) if path.exists() else None


def _dialled(listening: str | None, advertise: str | None, before: str, dialled: str) -> str:
    if listening is None:
        return dialled if advertise is None else advertised(before, advertise)
    if advertise is None and dialled != before:
        # A host that was advertised stays.
        advertise = Address.parse(dialled).host
    return advertised(listening, advertise)


def _moved_config(directory: PeerDirectory, move: Move) -> str:
    """The settings with two values replaced, and the operator's comments kept."""
    path = directory.path / CONFIG
    Config(
        prefix=directory.config.prefix, listen=move.listen, api=move.api, web=directory.config.web
    )
    text, values = read_text(path), {"listen": move.listen, "api": move.api}
    before = text
    for key, value in values.items():
        line = rf"""(?m)^([ \t]*{key}[ \t]*=[ \t]*)(["']).*?\2"""
        text = re.sub(line, rf'\1"{value}"', text, count=1)
    with suppress(tomllib.TOMLDecodeError):
        if tomllib.loads(text) == tomllib.loads(before) | values:
            return text
    raise BadFile(
        f"cannot change the addresses in {path}",
        remedy='Write each on a line of its own, as in listen = "host:port".',
    )


def _adopted(path: StrPath, old: VerifierKey, *, staged: bool) -> SigningKey:
    key = read_signing_key(path)
    if staged:
        raise InvalidInput(
            "a new admin key is staged already", remedy="Join a manifest that lists it first."
        )
    if (key.name, key.type) != (old.name, old.type):
        raise BadFile(
            f"{path} is not an admin key of {old.name}",
            remedy=f"Name the {ADMIN_KEY}{NEXT} of another peer of that member.",
        )
    return key


def _announce(directory: PeerDirectory, identity: Identity, **values: str) -> None:
    write_file(directory.path / IDENTITY, msgspec.structs.replace(identity, **values).to_bytes())
