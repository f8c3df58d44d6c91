"""The files of one peer: its settings, its private keys and the manifest that it has joined."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from fednode import ports
from fednode.errors import (
    BadFile,
    BadManifest,
    FednodeError,
    InvalidInput,
    NotAPeer,
    NotWithReplicas,
)
from fednode.file_writing import lock_file, sync_directory, write_file
from fednode.files import (
    CONFIG,
    ENGINE_KEY,
    GATEWAY_CONFIG,
    StrPath,
    has_file,
    is_replica,
    read_text,
)
from fednode.graph.names import check_partition
from fednode.peer.certificates import for_hosts, new_certificate, new_tls_key, pem_of
from fednode.peer.config import WEB_CERTIFICATE, WEB_KEY, Config, WebConfig
from fednode.peer.keys import KeyFile, Seal, given_passphrase, stored_form
from fednode.rpc.credentials import OWNER_TOKEN
from fednode.tlog.keys import COSIGNATURE, ED25519, VerifierKey
from fednode.tlog.signing import SigningKey
from fednode.trust.addresses import Address, is_host
from fednode.trust.certificate import pem_to_der
from fednode.trust.drafting import draft_version
from fednode.trust.federation import Federation
from fednode.trust.identity import Identity
from fednode.trust.manifest import PartitionEntry, log_origin, witness_key_name

IDENTITY = "identity.json"
FEDERATION = "federation.txt"
GITIGNORE = ".gitignore"
ALL_BUT_PUBLIC = (
    f"# The rest is private: keys, tokens and the store.\n"
    f"*\n!/{GITIGNORE}\n!/{IDENTITY}\n!/{FEDERATION}\n"
).encode()
KEYS = "keys"
ADMIN_KEY = "keys/admin.key"
LOG_KEY = "keys/log.key"
WITNESS_KEY = "keys/witness.key"
TLS_KEY = "keys/tls.key"
TLS_CERTIFICATE = "keys/tls.crt"
# A staged key waits beside the one in use. A TLS key and its certificate wait in one file.
NEXT = ".next"
NEXT_TLS = "keys/tls.next"
PRIVATE_KEYS = (
    LOG_KEY,
    WITNESS_KEY,
    TLS_KEY,
    WEB_KEY,
    ENGINE_KEY,
    LOG_KEY + NEXT,
    WITNESS_KEY + NEXT,
    NEXT_TLS,
    ADMIN_KEY + NEXT,
    ADMIN_KEY,
)


@dataclass(frozen=True)
class PeerDirectory:
    config_name: ClassVar[str] = CONFIG

    path: Path
    config: Config

    @classmethod
    def load(cls, path: StrPath) -> PeerDirectory:
        folder = Path(path).absolute()
        if is_home_of_replicas(folder):
            raise NotWithReplicas(
                f"{path} is a replicated partition, which no one process can open",
                remedy="For `serve` or `fsck`, give a replica's directory, as in "
                f"-C {Path(path) / 'replica-1'}. A program uses `fednode.connect`.",
            )
        if has_file(folder, GATEWAY_CONFIG) and not has_file(folder, CONFIG):
            raise NotAPeer(
                f"{path} is a gateway's directory, not a peer's",
                remedy=f"To serve it, run `fednode gateway serve -C {path}`. "
                "For anything else, give the partition's home or a token file.",
            )
        if not has_file(folder, CONFIG):
            raise NotAPeer(f"{path} is not a peer's directory: it has no {CONFIG}")
        directory = cls(folder, Config.read(folder / CONFIG))
        config, identity = directory.config, directory.identity()
        if (config.prefix, config.hash) != (identity.prefix, identity.hash):
            raise BadFile(
                f"{folder / CONFIG} says {config.prefix} with {config.hash}, "
                f"but this peer was made as {identity.prefix} with {identity.hash}",
                remedy="Restore both values. Another prefix or hash needs a new peer.",
            )
        return directory

    def identity(self) -> Identity:
        return Identity.read(self.path / IDENTITY)

    def log_signer(self, entry: PartitionEntry) -> SigningKey:
        return self._signer_for(LOG_KEY, entry.log_key)

    def witness_signer(self, entry: PartitionEntry) -> SigningKey:
        return self._signer_for(WITNESS_KEY, entry.witness_key)

    def admin_signers(self) -> list[SigningKey]:
        return list(self._held(ADMIN_KEY))

    def tls_identity(self, listed: bytes) -> tuple[bytes, bytes]:
        """The staged key and certificate if that one is listed, and otherwise those in use."""
        staged = self.staged_tls()
        if staged is not None and pem_to_der(staged.certificate) == listed:
            return staged.key(), staged.certificate
        return self.tls_key_pem(), self.tls_certificate_pem()

    def staged_tls(self) -> KeyFile | None:
        path = self.path / NEXT_TLS
        try:
            staged = KeyFile.read(path)
        except BadFile:
            if path.exists():
                raise
            return None
        if not staged.certificate:
            raise BadFile(f"{path} contains no certificate", remedy="Restore it from a backup.")
        return staged

    def tls_key_pem(self) -> bytes:
        return KeyFile.read(self.path / TLS_KEY).key()

    def tls_certificate_pem(self) -> bytes:
        return read_text(self.path / TLS_CERTIFICATE).encode()

    def key_files(self) -> list[KeyFile]:
        """Those that are here. A key may be lost, not staged, or kept on another machine."""
        files = []
        for name in PRIVATE_KEYS:
            try:
                files.append(KeyFile.read(self.path / name))
            except BadFile:
                if has_file(self.path, name):
                    raise
        return files

    def unlock(self) -> None:
        """Opens each key that a running peer may need, so that none fails it later."""
        for file in self.key_files():
            if file.path != self.path / ADMIN_KEY:
                file.key()

    def seal(self) -> Seal | None:
        """What a new key is encrypted under, so that a peer which is running can open it."""
        return next((file.unlock()[1] for file in self.key_files() if file.is_encrypted), None)

    def federation(self) -> Federation:
        return Federation.read(self.path / FEDERATION)

    def install(self, federation: Federation) -> None:
        write_file(self.path / FEDERATION, federation.to_bytes())

    def locked(self) -> AbstractContextManager[None]:
        return keys_locked(self.path)

    def _held(self, name: str) -> Iterator[SigningKey]:
        """The staged key comes first, so one that is being put in place is never missed."""
        staged = self.path / (name + NEXT)
        try:
            yield read_signing_key(staged)
        except BadFile:
            if staged.exists():
                raise
        yield read_signing_key(self.path / name)

    def _signer_for(self, name: str, listed: VerifierKey) -> SigningKey:
        for held in self._held(name):
            if (signer := held.renamed(listed.name)).verifier == listed:
                return signer
        raise BadManifest(
            f"the manifest lists a key for {listed.name} that is not {self.path / name}",
            remedy="Use a manifest drafted from this peer's identity.json, or restore its key.",
        )


@contextmanager
def keys_locked(path: Path) -> Iterator[None]:
    """For changes to the keys and the identity, which commands make beside a running peer."""
    # Files are replaced by renaming, so the lock is on their folder.
    try:
        folder = os.open(path / KEYS, os.O_RDONLY)
    except OSError as error:
        raise BadFile(f"cannot read {path / KEYS}: {error.strerror}") from error
    try:
        lock_file(folder)
        yield
    finally:
        os.close(folder)


def refuse_replicas(path: Path, cannot: str, remedy: str) -> None:
    """For what only a single peer can do."""
    if is_home_of_replicas(path) or is_replica(path):
        what = "one replica of a partition" if is_replica(path) else "a replicated partition"
        raise NotWithReplicas(f"{path} is {what}, and so {cannot}", remedy=remedy)


def is_home_of_replicas(folder: Path) -> bool:
    """Its owner keeps the admin key and the first token there, and runs nothing."""
    return has_file(folder, OWNER_TOKEN) and not has_file(folder, CONFIG)


def read_signing_key(path: StrPath) -> SigningKey:
    text = KeyFile.read(path).key().decode(errors="replace").strip()
    try:
        return SigningKey.parse(text)
    except FednodeError:
        raise BadFile(
            f"{path} does not contain a private key",
            remedy="Name a key from a peer's keys/ folder, or restore this one from a backup.",
        ) from None


def init_directory(
    path: StrPath,
    prefix: str,
    *,
    listen: str | None = None,
    api: str | None = None,
    web: str | None = None,
    advertise: str | None = None,
    algorithm: str = "sha256",
    store: str | None = None,
    admin_key: StrPath | None = None,
) -> PeerDirectory:
    """With `admin_key`, the peer is one more partition of the member who holds that key.

    An address that is not given is a free one on loopback. An empty `web` leaves that port off.
    """
    check_partition(prefix)
    free = ports.free_addresses([listen, api, web].count(None))
    listen, api, web = (free.pop() if given is None else given for given in (listen, api, web))
    config = Config(
        prefix=prefix,
        hash=algorithm,
        listen=listen,
        api=api,
        store=store or "",
        web=WebConfig(listen=web),
    )
    admin = _new_key(prefix, ED25519) if admin_key is None else read_signing_key(admin_key)
    if admin.verifier.type != ED25519 or "/_" in admin.verifier.name:
        raise BadFile(f"{admin_key} is not an admin key", remedy=f"Name a peer's {ADMIN_KEY}.")
    log = _new_key(log_origin(prefix, 1), ED25519)
    witness = _new_key(witness_key_name(prefix), COSIGNATURE)
    tls_key, certificate = new_certificate(prefix)
    identity = Identity(
        format=1,
        prefix=prefix,
        hash=algorithm,
        peer_address=advertised(listen, advertise),
        api_address=advertised(api, advertise),
        generation=1,
        admin_key=str(admin.verifier),
        log_key=str(log.verifier),
        witness_key=str(witness.verifier),
        certificate=certificate.decode(),
    )
    seal = _first_seal(admin_key)
    files = {
        ADMIN_KEY: stored_form(f"{admin.encode()}\n".encode(), seal),
        LOG_KEY: stored_form(f"{log.encode()}\n".encode(), seal),
        WITNESS_KEY: stored_form(f"{witness.encode()}\n".encode(), seal),
        TLS_KEY: stored_form(tls_key, seal),
        TLS_CERTIFICATE: certificate,
        **(_web_files(config, identity.api_address, seal) if web else {}),
        IDENTITY: identity.to_bytes(),
        FEDERATION: draft_version(None, [identity]).signed(admin).finished().to_bytes(),
        # Last, since it is what makes the directory a peer.
        CONFIG: config.to_toml().encode(),
    }
    folder = Path(path).absolute()
    _write_new(folder, files)
    return PeerDirectory(folder, config)


def _web_files(config: Config, advertised: str, seal: Seal | None) -> dict[str, bytes]:
    """Made now, so that every copy of the directory shows the certificate in its token files."""
    key = new_tls_key()
    certificate = for_hosts(key, config.web_hosts(advertised))
    return {WEB_KEY: stored_form(pem_of(key), seal), WEB_CERTIFICATE: certificate}


def _first_seal(admin_key: StrPath | None) -> Seal | None:
    """An admin key that was encrypted is never copied in the clear."""
    if admin_key is not None and (seal := KeyFile.read(admin_key).unlock()[1]):
        return seal
    passphrase = given_passphrase()
    return None if passphrase is None else Seal.new(passphrase)


def _new_key(name: str, key_type: int) -> SigningKey:
    return SigningKey(name, secrets.token_bytes(32), key_type)


def advertised(listening: str, advertise: str | None) -> str:
    address = Address.parse(listening)
    if advertise is None:
        if address.is_wildcard:
            raise InvalidInput(
                f"{listening} means every interface, so others cannot dial it",
                remedy="Add --advertise HOST, with the host at which others reach this peer.",
            )
        return listening
    host = advertise.removeprefix("[").removesuffix("]")
    if not is_host(host):
        raise InvalidInput(
            f"cannot advertise {advertise!r:.100}: it is not a host",
            remedy="Give a host name or an IP address, with no scheme or port.",
        )
    return str(Address(host, address.port))


def _write_new(folder: Path, files: dict[str, bytes]) -> None:
    for name in (CONFIG, KEYS, IDENTITY, FEDERATION):
        if has_file(folder, name):
            raise InvalidInput(
                f"{folder} already contains a peer's {name}",
                remedy="Choose another directory. Replacing a peer's keys would orphan its log.",
            )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # In a folder with other files, such as a project's, it would hide those too.
        if not any(folder.iterdir()):
            files = {GITIGNORE: ALL_BUT_PUBLIC} | files
        # Of two racing calls, only one makes this folder.
        (folder / KEYS).mkdir(mode=0o700)
    except OSError as error:
        raise BadFile(
            f"cannot make {error.filename}: {error.strerror}",
            remedy="Choose a new directory in a place where you may write.",
        ) from error
    try:
        for name, data in files.items():
            # A store's URL may hold a password.
            write_file(folder / name, data, private=name not in (GITIGNORE, IDENTITY, FEDERATION))
    except BaseException:
        shutil.rmtree(folder / KEYS, ignore_errors=True)
        for name in files.keys() & {GITIGNORE, IDENTITY, FEDERATION, CONFIG}:
            (folder / name).unlink(missing_ok=True)
        raise
    sync_directory(folder.parent)
