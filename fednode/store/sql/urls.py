"""From a store's URL to its database."""

from __future__ import annotations

from pathlib import Path

from fednode import extras
from fednode.errors import InvalidInput
from fednode.store.sql.database import Database
from fednode.store.sql.sqlite import Sqlite
from fednode.store.sql.sqlite_host import check_version

STORE_FILE = "store.sqlite"

_SQLITE = "sqlite://"
_POSTGRES = ("postgresql://", "postgres://")


def check_store_url(url: str) -> None:
    if url and not url.startswith((_SQLITE, *_POSTGRES)):
        # It is not quoted, since it may hold a password.
        raise InvalidInput(
            "the store's URL is of no kind that fednode knows",
            remedy=f"Use {_POSTGRES[0]}HOST/DATABASE, {_SQLITE}PATH, or nothing for {STORE_FILE} "
            "in the peer's directory.",
        )


def database_at(url: str, directory: Path, lease: float = 10.0) -> Database:
    check_store_url(url)
    if url.startswith(_POSTGRES):
        extras.require("postgresql", "a store in PostgreSQL")
        from fednode.store.sql.postgres import Postgres

        return Postgres(url, lease)
    check_version()
    return Sqlite(directory / (url.removeprefix(_SQLITE) or STORE_FILE))
