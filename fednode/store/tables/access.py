"""Who may ask, and who has: tokens, grants, and the log of what each grant was used for."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from fednode.store.sql.database import Session


class StoredToken(NamedTuple):
    scope: str
    actor: str
    lineage: str
    created: int
    revoked: int | None = None
    expires: int | None = None
    roles: tuple[str, ...] = ()

    def is_live(self, now: int) -> bool:
        return self.revoked is None and (self.expires is None or now < self.expires)


_COLUMNS = ", ".join(StoredToken._fields)


def _token_from(row: Sequence[Any]) -> StoredToken:
    return StoredToken(*row[:-1])._replace(roles=tuple(json.loads(row[-1] or "[]")))


class Secrets:
    """Tokens and grants, each kept under the hash of its secret."""

    def __init__(self, session: Session) -> None:
        self._session = session
        # Since the writer last asked.
        self.has_revoked = False

    def token(self, digest: bytes) -> StoredToken | None:
        sql = f"SELECT {_COLUMNS} FROM tokens WHERE digest = ?"
        row = self._session.one(sql, (digest,))
        return None if row is None else _token_from(row)

    def add_token(self, digest: bytes, token: StoredToken) -> None:
        row = (digest, *token[:-1], json.dumps(token.roles))
        self._session.run("INSERT INTO tokens VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)

    def tokens(self, start: bytes = b"") -> dict[bytes, StoredToken]:
        """By digest, oldest first: those whose digest has this start."""
        sql = (
            f"SELECT digest, {_COLUMNS} FROM tokens "
            "WHERE digest BETWEEN ? AND ? ORDER BY created, digest"
        )
        rows = self._session.all(sql, (start, start + b"\xff" * 32))
        return {bytes(row[0]): _token_from(row[1:]) for row in rows}

    def revoke_token(self, digest: bytes, time: int) -> None:
        sql = "UPDATE tokens SET revoked = ? WHERE digest = ? AND revoked IS NULL"
        self.has_revoked = True
        self._session.run(sql, (time, digest))

    def grant(self, digest: bytes) -> int | None:
        """The position of the grant's node."""
        row = self._session.one("SELECT position FROM grants WHERE digest = ?", (digest,))
        return None if row is None else int(row[0])

    def add_grant(self, digest: bytes, position: int) -> None:
        self._session.run("INSERT INTO grants VALUES (?, ?)", (digest, position))


class LoggedAccess(NamedTuple):
    time: int
    # The position of the grant's node.
    grant: int
    client: str
    asked: str
    nodes: int
    # Empty if it was served, and otherwise the code of the error.
    error: str


class AccessLog:
    """Every request made with a grant. It is no part of the graph, so reads write no node."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def add(self, access: LoggedAccess) -> None:
        number = 1 + (self._session.all("SELECT max(number) FROM accesses")[0][0] or 0)
        self._session.run("INSERT INTO accesses VALUES (?, ?, ?, ?, ?, ?, ?)", (number, *access))

    def after(self, number: int, limit: int) -> list[tuple[int, LoggedAccess]]:
        sql = "SELECT * FROM accesses WHERE number > ? ORDER BY number LIMIT ?"
        return [(row[0], LoggedAccess(*row[1:])) for row in self._session.all(sql, (number, limit))]
