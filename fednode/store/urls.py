"""From a store's URL to its database."""

from __future__ import annotations

from pathlib import Path

from fednode.errors import InvalidInput
from fednode.store.database import Database
from fednode.store.sqlite import Sqlite

STORE_FILE = "store.sqlite"

_SQLITE = "sqlite://"


def check_store_url(url: str) -> None:
    if url and not url.startswith(_SQLITE):
        # The rest is not quoted, since it may hold a password.
        raise InvalidInput(
            f"a store's URL cannot start with {url.partition(':')[0]!r:.40}",
            remedy=f"Use {_SQLITE}PATH, or nothing for {STORE_FILE} in the peer's directory.",
        )


def database_at(url: str, directory: Path) -> Database:
    check_store_url(url)
    return Sqlite(directory / (url.removeprefix(_SQLITE) or STORE_FILE))
