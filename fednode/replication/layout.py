"""Laying out a replicated partition: its owner's folder, with a directory for each replica."""

from __future__ import annotations

import json
import secrets
import shutil
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from fednode import ports
from fednode.errors import InvalidInput
from fednode.file_writing import make_folder, write_file
from fednode.files import CONFIG, ENGINE_KEY, StrPath, read_bytes
from fednode.graph.hashing import algorithm_named
from fednode.graph.names import check_partition
from fednode.partition.auth.caller import OWNER
from fednode.partition.auth.credentials import digest_of
from fednode.partition.auth.secret_digests import set_key
from fednode.peer.directory import (
    ADMIN_KEY,
    ALL_BUT_PUBLIC,
    FEDERATION,
    GITIGNORE,
    IDENTITY,
    KEYS,
    PeerDirectory,
    advertised,
    init_directory,
    read_signing_key,
)
from fednode.peer.keys import stored_form
from fednode.peer.storage import share_manifest
from fednode.replication.addresses import addresses_of
from fednode.replication.execution.blocks import begin_state
from fednode.replication.ordering import engine_files
from fednode.replication.packets import key_of_token, new_secret, public_text
from fednode.replication.replica import open_store
from fednode.rpc.credentials import OWNER_TOKEN, AccessToken
from fednode.store.tables.access import StoredToken
from fednode.store.transaction import Transaction
from fednode.tlog.signing import SigningKey
from fednode.trust.addresses import Address
from fednode.trust.drafting import draft_version
from fednode.trust.federation import Federation
from fednode.trust.identity import ReplicaIdentity, ReplicatedIdentity
from fednode.trust.manifest import REPLICA_COUNTS

# On a host of its own: for the other members, for clients, and for the other engines.
FIRST_PORT = 7440


def lay_out(
    path: StrPath,
    prefix: str,
    count: int = REPLICA_COUNTS[0],
    *,
    hosts: Sequence[str] = (),
    algorithm: str = "sha256",
) -> list[PeerDirectory]:
    """With no `hosts`, all listen on free loopback ports."""
    home = Path(path).absolute()
    check_partition(prefix)
    algorithm_named(algorithm)
    if count not in REPLICA_COUNTS or len(set(hosts)) not in (0, count) or len(hosts) > count:
        raise InvalidInput(
            f"cannot lay out {count} replicas" + (f" on {len(set(hosts))} hosts" if hosts else ""),
            remedy=f"Use 4, 7, 10 and so on to {REPLICA_COUNTS[-1]}, with a host for each or none.",
        )
    if home.exists() and any(home.iterdir()):
        raise InvalidInput(f"{home} is not empty", remedy="Choose a new directory.")
    make_folder(home / KEYS, 0o700)
    try:
        return _fill(home, prefix, algorithm, hosts or [""] * count)
    except BaseException:
        for made in home.iterdir():
            shutil.rmtree(made) if made.is_dir() else made.unlink()
        raise


def new_replica(
    folder: Path, prefix: str, algorithm: str, host: str, addresses: Sequence[str]
) -> tuple[PeerDirectory, ReplicaIdentity]:
    """It is named after its folder, and listens on these three addresses."""
    listen, api, engine = addresses
    made = init_directory(
        folder, prefix, listen=listen, api=api, web="", advertise=host or None, algorithm=algorithm
    )
    key = SigningKey("engine", secrets.token_bytes(32))
    secret = stored_form(f"{key.encode()}\n".encode(), made.seal())
    write_file(folder / ENGINE_KEY, secret, private=True)
    engine_files.forbid_votes_through(folder / engine_files.ENGINE, 0)
    table = f"\n[replica]\nname = {json.dumps(folder.name)}\nengine = {json.dumps(engine)}\n"
    write_file(folder / CONFIG, read_bytes(folder / CONFIG) + table.encode(), private=True)
    own = made.identity()
    identity = ReplicaIdentity(
        name=folder.name,
        peer_address=own.peer_address,
        api_address=own.api_address,
        engine_address=advertised(engine, host or None),
        log_key=own.log_key,
        witness_key=own.witness_key,
        engine_key=key.verifier.public,
        certificate=own.certificate,
    )
    return PeerDirectory.load(folder), identity


def addresses_on(hosts: Sequence[str]) -> list[list[str]]:
    """Three for each. An empty host is this machine's loopback."""
    free = iter(ports.free_addresses(3 * hosts.count("")))
    return [
        [str(Address(host.strip("[]"), FIRST_PORT + at)) if host else next(free) for at in range(3)]
        for host in hosts
    ]


def _fill(home: Path, prefix: str, algorithm: str, hosts: Sequence[str]) -> list[PeerDirectory]:
    digits = len(str(len(hosts)))
    made = [
        new_replica(home / f"replica-{number:0{digits}}", prefix, algorithm, host, addresses)
        for number, (host, addresses) in enumerate(zip(hosts, addresses_on(hosts), strict=True), 1)
    ]
    directories = [directory for directory, _ in made]
    write_file(home / ADMIN_KEY, read_bytes(directories[0].path / ADMIN_KEY), private=True)
    admin = read_signing_key(home / ADMIN_KEY)
    identity = ReplicatedIdentity(
        format=2,
        prefix=prefix,
        hash=algorithm,
        admin_key=str(admin.verifier),
        replicas=tuple(one for _, one in made),
    )
    federation = draft_version(None, [identity]).signed(admin).finished()
    owner = AccessToken(
        partition=prefix,
        address="",
        certificate="",
        secret=new_secret(),
        scope=OWNER,
        replicas=addresses_of(identity.entry()),
        manifest_version=federation.version,
    )
    begin = partial(_begin, owner, time.time_ns() // 1000, new_secret(), secrets.token_hex(32))
    for directory in directories:
        (directory.path / ADMIN_KEY).unlink()
        install_unserved(directory, federation)
        with closing(open_store(directory)) as store:
            store.write(begin)
    write_file(home / GITIGNORE, ALL_BUT_PUBLIC)
    write_file(home / IDENTITY, identity.to_bytes())
    write_file(home / FEDERATION, federation.to_bytes())
    write_file(home / OWNER_TOKEN, owner.to_bytes(), private=True)
    return directories


def install_unserved(directory: PeerDirectory, federation: Federation) -> None:
    """Only before any replica has run, and then in all, or their states would differ."""
    directory.install(federation)
    with closing(open_store(directory)) as store:
        share_manifest(store, federation)


def _begin(owner: AccessToken, now: int, shared: str, key: str, transaction: Transaction) -> None:
    public = public_text(key_of_token(owner.secret).verifier.public)
    transaction.secrets.add_token(digest_of(public), StoredToken(OWNER, "", "", now))
    set_key(transaction, key)
    begin_state(transaction, shared)
