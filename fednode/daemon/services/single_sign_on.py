"""What single sign-on does when the peer starts. Nothing here waits for the provider."""

from __future__ import annotations

import logging
from contextlib import suppress
from typing import TYPE_CHECKING

import trio

from fednode.errors import FednodeError
from fednode.partition.auth.people import SignedInPeople
from fednode.partition.auth.secret_digests import digest_key
from fednode.peer.open import OpenPeer
from fednode.web.console.sign_in.oidc.client import OidcClient

if TYPE_CHECKING:
    from fednode.web.console.application import ConsoleApplication

_log = logging.getLogger(__name__)


class SingleSignOnService:
    def __init__(self, peer: OpenPeer) -> None:
        self._partition = peer.coordinator.partition
        self._client = OidcClient.read(peer.directory.config, peer.directory.path)
        # Even if it is off, so that a backup from before anybody signed in has the same pseudonyms.
        # A store that takes no write now makes the key on first use.
        with suppress(FednodeError):
            digest_key(self._partition.store)

    async def check_provider(self) -> None:
        if self._client:
            await trio.to_thread.run_sync(_warn_of, self._client, abandon_on_cancel=True)

    def add_to(self, console: ConsoleApplication) -> None:
        if self._client:
            from fednode.web.console.sign_in.oidc.provider import IdentityProvider
            from fednode.web.console.sign_in.oidc.routes import SingleSignOn

            partition = self._partition
            people = SignedInPeople(partition.store, partition.events, partition.hold)
            SingleSignOn(IdentityProvider(self._client), people, console).add_routes()


def _warn_of(client: OidcClient) -> None:
    if not client.settings.allow:
        _log.warning("single sign-on: nobody can get in until [[oidc.allow]] has an entry")
    try:
        from fednode.web.console.sign_in.oidc.provider import IdentityProvider

        IdentityProvider(client).discover()
    except Exception as error:  # Nothing that a provider sends may end the peer.
        _log.warning("single sign-on: %s", error)
