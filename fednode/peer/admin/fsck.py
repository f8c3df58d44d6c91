"""`fednode fsck`. It reads one snapshot and takes no lock, so the peer may be served."""

from __future__ import annotations

from contextlib import ExitStack, closing

from fednode.errors import Damaged, NewerFormat, NotFound, StorageFailure
from fednode.partition.fsck.report import FsckReport
from fednode.partition.fsck.walk import check_store
from fednode.peer.directory import PeerDirectory
from fednode.peer.storage import check_shelves_reached, database_of, snapshot
from fednode.store.sql.database import Database, Session
from fednode.store.transaction import Tables


def fsck(directory: PeerDirectory, findings: FsckReport, *, objects: bool = True) -> FsckReport:
    with closing(database_of(directory)) as database, ExitStack() as stack:
        try:
            tables = stack.enter_context(snapshot(directory))
        except (NewerFormat, StorageFailure) as error:
            # The store's format and owner are read through an index too.
            if database.is_shared and not error.retryable:
                with closing(database.snapshot()) as session:
                    _check_database(database, session, findings)
            if not findings.problems:
                raise
            findings.add(f"nothing else was checked: {error}")
            return findings
        if tables is None:
            raise NotFound(
                f"there is no store in {database.name}",
                remedy="Check `store` in fednode.toml. A new peer has none until it is first used.",
            )
        check_snapshot(directory, database, tables, findings, objects=objects)
    return findings


def check_snapshot(
    directory: PeerDirectory,
    database: Database,
    tables: Tables,
    findings: FsckReport,
    *,
    objects: bool,
) -> None:
    # First, since a failed read ends a PostgreSQL snapshot, and a bad index can fill the list.
    _check_database(database, tables.session, findings)
    with findings.noting():
        if objects:
            check_shelves_reached(directory, tables)
        read_elsewhere = tables.nodes.body if objects else None
        check_store(tables, directory.federation(), findings, read_elsewhere)
    findings.problems.sort(key=lambda problem: (problem.index is None, problem.index or 0))


def _check_database(database: Database, session: Session, findings: FsckReport) -> None:
    with findings.noting():
        for fault in database.faults(session):
            findings.add(f"the database's own check says: {fault}")


def require_sound(findings: FsckReport, what: str, remedy: str) -> None:
    for problem in findings.problems[:1]:
        where = "" if problem.index is None else f"entry {problem.index}: "
        raise Damaged(f"{what} does not pass fsck: {where}{problem.message}", remedy=remedy)
