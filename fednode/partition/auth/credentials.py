"""Tokens and grants. The peer keeps only the hash of a secret, which has 256 random bits.

The log records who made and who revoked each token, and never its secret. Those nodes are grants
and revocations, which every release reads, in a lineage of their own.
"""

from __future__ import annotations

import base64
import hashlib
import re

import msgspec

from fednode.admission.state import REVOCATION
from fednode.errors import InvalidInput, NotFound, NotOwned, Unauthenticated
from fednode.graph import kinds
from fednode.graph.fields.values import decode_fields
from fednode.graph.names import check_lineage, check_name, is_under, own_lineage
from fednode.graph.times import format_time
from fednode.graph.validate import MAX_TIME
from fednode.partition.auth.caller import OWNER, TOKEN_SCOPES, Caller, check_no_pseudonym
from fednode.partition.disclosure.scope import Terms
from fednode.partition.events import Events
from fednode.partition.restore.unconfirmed import Hold
from fednode.store.store import Store
from fednode.store.tables.access import StoredToken
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Transaction
from fednode.v1 import node_pb2 as pb

_TOPIC = "token"
_TERMS_FIELD = "terms"
_ID_BYTES = 8
_ID = re.compile(f"[0-9a-fA-F]{{{2 * _ID_BYTES}}}")


class TokensAndGrants:
    def __init__(self, partition: str, store: Store, events: Events, hold: Hold) -> None:
        self._partition = partition
        self._store = store
        self._events = events
        self._hold = hold

    def new_secret(self) -> str:
        return base64.urlsafe_b64encode(self._events.random(32)).decode().rstrip("=")

    def create_token(
        self, holder: Caller, by: str, expires: int | None = None, secret: str = ""
    ) -> str:
        if holder.scope not in TOKEN_SCOPES:
            raise InvalidInput(
                f"{holder.scope!r:.40} is not a scope", remedy=f"Use {', '.join(TOKEN_SCOPES)}."
            )
        check_no_pseudonym(check_name("an actor", holder.actor))
        holder.check_roles()
        if holder.lineage:
            self.check_own(holder.lineage)
        now = self._events.clock()
        if expires is not None and expires <= now:
            raise InvalidInput(f"the token would expire in the past, at {format_time(expires)}")
        self._hold.check_confirmed()
        secret = secret or self.new_secret()
        token = StoredToken(
            holder.scope, holder.actor, holder.lineage, now, expires=expires, roles=holder.roles
        )

        def add(transaction: Transaction) -> None:
            if transaction.secrets.token(digest_of(secret)) is not None:
                raise InvalidInput("another token has this secret", remedy="Make a new one.")
            transaction.secrets.add_token(digest_of(secret), token)
            record_made(transaction, self._events, id_of(secret), token, by)

        self._store.write(add)
        return secret

    def tokens(self, operator: Caller) -> list[tuple[str, StoredToken]]:
        """With their ids: those that this operator could have made."""
        with self._store.reading() as tables:
            tokens = self._within(operator, tables.secrets.tokens())
        return [(short_id(digest), token) for digest, token in tokens.items()]

    def revoke_token(
        self, token_id: str, operator: Caller, by: str, *, frozen: bool
    ) -> StoredToken:
        """A token outside the operator's lineage looks like one that does not exist.

        A frozen log takes no node, and the token still ends.
        """
        remedy = "Give an id from `fednode token list`."
        if not _ID.fullmatch(token_id):
            # It is not quoted, since it may be the secret itself.
            raise InvalidInput(f"a token's id is {2 * _ID_BYTES} hex digits", remedy=remedy)

        def revoke(transaction: Transaction) -> StoredToken:
            secrets, start = transaction.secrets, bytes.fromhex(token_id)
            digests = list(self._within(operator, secrets.tokens(start)))
            if not digests:
                where = operator.lineage or self._partition
                raise NotFound(f"{where} has no token {token_id}", remedy=remedy)
            for digest in digests:
                secrets.revoke_token(digest, self._events.clock())
            token = secrets.tokens(start)[digests[0]]
            if not frozen:
                record_revoked(transaction, self._events, start.hex(), token, by)
            return token

        return self._store.write(revoke)

    def _within(
        self, operator: Caller, tokens: dict[bytes, StoredToken]
    ) -> dict[bytes, StoredToken]:
        """Only replicas store the owner's token, and no operator could make it again."""
        return {
            digest: token
            for digest, token in tokens.items()
            if operator.sees(token.lineage or self._partition)
            and (token.scope != OWNER or operator.scope == OWNER)
        }

    def caller(self, secret: str) -> Caller:
        token = self._store.token(digest_of(secret))
        if token is None:
            raise Unauthenticated(f"{self._partition} does not know this token")
        if not token.is_live(self._events.clock()):
            ended = "expired" if token.revoked is None else "was revoked"
            raise Unauthenticated(
                f"this token {ended} at {format_time(token.revoked or token.expires or 0)}",
                remedy=f"Ask an operator of {self._partition} for a new one.",
            )
        self._hold.check_may_serve()
        lineage = "" if token.lineage == self._partition else token.lineage
        return Caller(token.scope, token.actor, lineage, token.expires, token.roles)

    def create_grant(self, terms: Terms, expires: int, actor: str) -> tuple[str, NodeEntry]:
        self.check_own(terms.lineage)
        if expires <= self._events.clock():
            raise InvalidInput(f"the grant would expire in the past, at {format_time(expires)}")
        self._hold.check_confirmed()
        secret = self.new_secret()

        def append(transaction: Transaction) -> NodeEntry:
            core = pb.Core(kind=kinds.GRANT, actor=actor, grant=pb.Grant(expires=expires))
            stated = msgspec.to_builtins(terms, order="deterministic")
            entry = self._events.append(transaction, core, {_TERMS_FIELD: stated})
            transaction.secrets.add_grant(digest_of(secret), entry.position)
            return entry

        return secret, self._store.write(append)

    def grant(self, secret: str) -> NodeEntry:
        """Its node, live or not."""
        with self._store.reading() as tables:
            position = tables.secrets.grant(digest_of(secret))
            if position is None:
                raise Unauthenticated(f"{self._partition} does not know this grant")
            return tables.nodes.at(position)

    def terms_of(self, grant: NodeEntry) -> Terms:
        """Raises unless the grant is live, and the peer may serve it."""
        with self._store.reading() as tables:
            revoked = tables.nodes.marked(REVOCATION, grant.header.ref.id.hex())
            stated = decode_fields(tables.nodes.body(grant).fields)[_TERMS_FIELD]
        expires = grant.header.core.grant.expires
        if revoked or expires <= self._events.clock():
            ended = "was revoked" if revoked else f"expired at {format_time(expires)}"
            raise Unauthenticated(
                f"the grant from {self._partition} {ended}", remedy="Ask its owner for a new one."
            )
        self._hold.check_may_serve()
        return msgspec.convert(stated, Terms)

    def check_own(self, lineage: str) -> None:
        if not is_under(check_lineage(lineage), self._partition):
            raise NotOwned(f"{lineage} is not under {self._partition}")


def id_of(secret: str) -> str:
    return short_id(digest_of(secret))


def short_id(digest: bytes) -> str:
    return digest[:_ID_BYTES].hex()


def digest_of(secret: str) -> bytes:
    return hashlib.sha256(b"fednode/v1/secret\0" + secret.encode()).digest()


def record_made(
    transaction: Transaction, events: Events, token_id: str, token: StoredToken, by: str
) -> NodeEntry:
    core = pb.Core(
        kind=kinds.GRANT,
        lineage=own_lineage(transaction.partition, _TOPIC),
        name=_name(token_id, token),
        actor=by,
        grant=pb.Grant(expires=token.expires or MAX_TIME),
    )
    return events.append(transaction, core, _values(transaction, token_id, token), key=token_id)


def record_revoked(
    transaction: Transaction, events: Events, token_id: str, token: StoredToken, by: str
) -> None:
    """Once for each token."""
    made = transaction.by_key(own_lineage(transaction.partition, _TOPIC), token_id)
    # A token that an earlier release made has no node, and nobody knows who made it.
    made = made or record_made(transaction, events, token_id, token, by="")
    if not transaction.marked(REVOCATION, made.header.ref.id.hex()):
        core = pb.Core(kind=kinds.REVOCATION, name=_name(token_id, token), actor=by)
        events.append(transaction, core, _values(transaction, token_id, token), about=made)


def _name(token_id: str, token: StoredToken) -> str:
    return f"{token.scope} token {token_id}"


def _values(transaction: Transaction, token_id: str, token: StoredToken) -> dict[str, object]:
    lineage = token.lineage or transaction.partition
    values = {"id": token_id, "scope": token.scope, "actor": token.actor, "lineage": lineage}
    return {**values, "roles": list(token.roles)} if token.roles else {**values}
