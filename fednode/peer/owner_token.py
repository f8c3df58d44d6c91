"""The token by which whoever can read a peer's directory reaches the peer that serves it."""

from __future__ import annotations

import hmac
import threading

from fednode.file_writing import write_file
from fednode.partition.auth.caller import OWNER
from fednode.peer.https.web_access import WebAccess
from fednode.peer.open import OpenPeer
from fednode.rpc.credentials import OWNER_TOKEN, AccessToken, secret_in
from fednode.trust.addresses import Address


class OwnerToken:
    """Its secret outlives a restart, so that connected programs carry on, but not a restore.

    The secret starts with the store's era, so an old one is known wherever it turns up.
    """

    def __init__(self, peer: OpenPeer) -> None:
        self._peer = peer
        self._path = peer.directory.path / OWNER_TOKEN
        self._lock = threading.Lock()
        self._secret = secret_in(self._path)
        self._address = ""
        self._web = WebAccess()
        self._written: tuple[str, WebAccess, bytes, str] | None = None

    def accepts(self, shown: str) -> bool:
        if not self._is(shown):
            return False
        # Their answer may show that the directory, and so this secret, is an old one.
        self._peer.coordinator.signer.await_witnesses()
        self.keep_true()
        return self._is(shown)

    def keep_true(self, address: str = "", web: WebAccess | None = None) -> None:
        partition = self._peer.coordinator.partition
        with self._lock:
            self._address = address or self._address
            self._web = web or self._web
            era = partition.hold.era
            if not (self._secret and self._secret.startswith(era)):
                self._secret = era + partition.access.new_secret()
            now = (self._address, self._web, partition.entry.certificate, self._secret)
            if self._address and now != self._written:
                self._write()
                self._written = now

    def _is(self, shown: str) -> bool:
        # Under the lock, so that whoever is refused finds the new secret in the file.
        with self._lock:
            secret = self._secret
        return bool(secret) and hmac.compare_digest(shown.encode(), secret.encode())

    def _write(self) -> None:
        token = AccessToken(
            partition=self._peer.directory.config.prefix,
            address=str(Address.parse(self._address).for_this_machine),
            certificate=self._peer.tls_identity()[1].decode(),
            secret=self._secret,
            scope=OWNER,
            **self._web._asdict(),
        )
        write_file(self._path, token.to_bytes(), private=True)
