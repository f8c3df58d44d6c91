"""What the store needs of a database. The SQL above this line is the same for all of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

Params = Sequence[object]
Row = tuple[Any, ...]


class SqlTable(NamedTuple):
    name: str
    # Each database fills in its own types for {int}, {text} and {blob}.
    columns: str
    # SQLite keeps its rows in the order of their key, with no other index.
    without_rowid: bool = False

    def create_sql(self, types: Mapping[str, str], *, exists_ok: bool) -> str:
        condition = "IF NOT EXISTS " if exists_ok else ""
        return f"CREATE TABLE {condition}{self.name} ({self.columns.format_map(types)})"


class Session(Protocol):
    """One connection, used by one thread at a time. Every failure is a StorageFailure.

    Transactions and tables are made by the methods below, never by `run`, since a session must
    know of them and does not read the SQL that it is given.
    """

    @property
    def connections(self) -> int:
        """How many times it has connected."""

    def run(self, sql: str, params: Params = ()) -> None: ...

    def run_many(self, sql: str, rows: Iterable[Params]) -> None: ...

    def one(self, sql: str, params: Params = ()) -> Row | None: ...

    def all(self, sql: str, params: Params = ()) -> list[Row]: ...

    def scan(self, sql: str, params: Params = ()) -> AbstractContextManager[Iterator[Row]]:
        """Rows as they are read, for results too large to hold."""

    def create_table(self, table: SqlTable, *, exists_ok: bool = False) -> None: ...

    def begin(self) -> None:
        self.run("BEGIN")

    def commit(self) -> None:
        self.run("COMMIT")

    def roll_back(self) -> None:
        self.run("ROLLBACK")

    def savepoint(self, name: str) -> None:
        self.run(f"SAVEPOINT {name}")

    def roll_back_to(self, name: str) -> None:
        self.run(f"ROLLBACK TO {name}")

    def release(self, name: str) -> None:
        self.run(f"RELEASE {name}")

    def note_log_entry(self) -> None:
        """This transaction adds to the log, whose root would show if it were later lost."""
        return

    def check_writer(self) -> None:
        """Outside a transaction: raises `Fenced` if another peer has become the writer."""

    def rehearse(self, write: Callable[[], None]) -> None:
        """Outside a transaction: fails much as the write would, but syncs nothing."""

    def close(self) -> None: ...


# Runs some work on the writer's session, outside any transaction.
BetweenCommits = Callable[[Callable[[Session], object]], None]


class Files(Protocol):
    """What one scrub needs of a database. Each `session` is the writer's, in a transaction."""

    # An update of the same size, or a deletion, leaves none of the old bytes in the table.
    blanks_in_place: bool

    def has(self, session: Session, table: str) -> bool: ...

    def make_like(self, session: Session, table: str, name: str) -> None:
        """An empty table with the same columns and indexes."""

    def try_lock(self, session: Session, table: str) -> bool:
        """False if renaming or clearing it would have to wait for a reader."""

    def rename(self, session: Session, table: str, name: str) -> None: ...

    def clear(self, session: Session, table: str) -> None:
        """Leaves no byte of any row that it has had."""

    def keep_up(self) -> None:
        """Does the upkeep for what was just written, so that it falls to no commit."""

    def give_back_some(self, session: Session) -> bool:
        """False once there is no free space left to return to the file system."""

    def try_empty_log(self) -> bool:
        """False while a reader needs old pages."""


class Database(Protocol):
    name: str
    # Peers on other machines can reach it.
    is_shared: bool

    def writer(self) -> Session:
        """The one session that writes. When its `commit` returns, the data is durable."""

    def reader(self) -> Session: ...

    def snapshot(self) -> Session:
        """A reader that sees no later write."""

    def exists(self) -> bool:
        """A writer has been here."""

    def faults(self, session: Session) -> list[str]:
        """What the database's own check finds wrong with its pages and indexes."""

    def files(self, between_commits: BetweenCommits) -> Files: ...

    def weaknesses(self) -> list[str]:
        """The settings by which an acknowledged commit could be lost."""

    def close(self) -> None: ...


def placeholders(count: int) -> str:
    """For a row or an IN list. PostgreSQL takes no empty list, and NULL matches nothing."""
    return ",".join("?" * count) or "NULL"


def pack_hashes(hashes: Iterable[bytes]) -> bytes:
    return b"".join(hashes)


def unpack_hashes(packed: bytes) -> list[bytes]:
    return [packed[at : at + 32] for at in range(0, len(packed), 32)]
