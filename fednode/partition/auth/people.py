"""People who sign in through an identity provider, whom the log knows only by a pseudonym.

Invariant: one issuer and subject have one pseudonym in every copy of the store. Otherwise one
person could give two approvals. Its key is in no bundle, so a name cannot be tried against it.
"""

from __future__ import annotations

import hmac
import json

from fednode.errors import Unauthenticated
from fednode.graph.times import SECOND
from fednode.partition.auth.caller import Caller, pseudonym_from
from fednode.partition.auth.secret_digests import digest_key
from fednode.partition.events import Events
from fednode.partition.restore.unconfirmed import Hold
from fednode.store.store import Store


class SignedInPeople:
    def __init__(self, store: Store, events: Events, hold: Hold) -> None:
        self._store, self._events, self._hold = store, events, hold

    def pseudonym(self, issuer: str, subject: str) -> str:
        # No step's digest is of a list of three.
        person = json.dumps(["person", issuer, subject]).encode()
        return pseudonym_from(hmac.digest(digest_key(self._store), person, "sha256"))

    def after(self, seconds: int) -> int:
        return self._events.clock() + seconds * SECOND

    def current(self, caller: Caller) -> Caller:
        """Raises where a token's request would be refused."""
        if self._events.clock() >= (caller.expires or 0):
            raise Unauthenticated("your sign-in has ended", remedy="Sign in again.")
        self._hold.check_may_serve()
        return caller
