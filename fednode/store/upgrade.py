"""Gives a store of format 1 the marks, counts and indexes that the writer has kept since."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress

from google.protobuf.message import DecodeError

from fednode.errors import FednodeError
from fednode.graph.header import Header
from fednode.graph.names import is_reserved
from fednode.graph.refs import Ref
from fednode.store import gaps
from fednode.store.sql.database import Session
from fednode.store.tables import backlog, refusals
from fednode.store.tables.counts import add_counts, delegations_from
from fednode.store.tables.facets import BLOCK, file_block
from fednode.store.tables.filing import prefixes_below
from fednode.store.tables.replies import file_reply
from fednode.store.tables.runs import IS_UNCOMMON, IS_WORK, LAST_WORK

_MARK = "INSERT INTO marks VALUES (?, ?, ?)"
_A_PAGE = 10_000


def index_history(session: Session, partition: str) -> None:
    session.run(f"CREATE INDEX nodes_by_kind ON nodes (lineage, kind, seq) WHERE {IS_UNCOMMON}")
    _refile_backlog(session, partition)
    _mark_claimable(session, partition)
    _mark_unused_approvals(session)
    _mark_runs(session)
    _count_refusals(session)
    delegations = session.all(
        "SELECT CASE WHEN above.kind = 'outcome' THEN above.subject ELSE parent END, "
        "count(DISTINCT child) FROM edges JOIN nodes AS below ON below.position = child "
        "LEFT JOIN nodes AS above ON above.position = parent "
        "WHERE below.kind = 'delegation' GROUP BY 1"
    )
    add_counts(session, Counter({delegations_from(step): total for step, total in delegations}))


def _refile_backlog(session: Session, partition: str) -> None:
    """Each had one mark, named by its id, which a refusal kept when its run was closed."""
    counts: Counter[str] = Counter()
    for role in backlog.ROLES:
        rows = session.all(
            "SELECT marks.position, lineages.name, time, header FROM marks "
            "JOIN nodes USING (position) JOIN lineages ON number = lineage "
            "WHERE role = ? AND NOT (role = 'waiting' AND EXISTS "
            "(SELECT 1 FROM marks AS ended WHERE ended.role = 'closed' "
            "AND ended.name = lineages.name))",
            (role,),
        )
        session.run("DELETE FROM marks WHERE role = ?", (role,))
        session.run_many(
            _MARK,
            (
                (role, name, position)
                for position, lineage, _, _ in rows
                for name in backlog.mark_names(partition, lineage, position)
            ),
        )
        session.run_many(
            _MARK,
            (
                (backlog.BY_TRAITS + role, name, position)
                for position, _, _, raw in rows
                if (header := _loaded(raw))
                for name in backlog.trait_names(header.core, position)
            ),
        )
        counts.update(name for _, _, time, _ in rows for name in backlog.count_names(role, time))
    add_counts(session, counts)


def _mark_claimable(session: Session, partition: str) -> None:
    rows = session.all(
        "SELECT DISTINCT marks.position, lineages.name, header, EXISTS (SELECT 1 FROM marks AS "
        "ended WHERE ended.role = 'closed' AND ended.name = lineages.name) FROM marks "
        "JOIN nodes USING (position) JOIN lineages ON number = lineage "
        "WHERE role = ? AND NOT EXISTS (SELECT 1 FROM edges JOIN nodes AS below "
        "ON below.position = child WHERE parent = marks.position AND below.kind = 'erasure')",
        (backlog.QUEUED,),
    )
    marked = gaps.stored(session)
    gap = gaps.last(marked)
    for position, lineage, raw, has_ended in rows:
        under = step.under if (step := _loaded(raw)) else None
        if not (has_ended and under):
            expires = _expiry(session, under) if under else 0
            marks = backlog.claimable_marks(partition, lineage, position, expires)
            if position < gap and any(
                marked(gaps.RELEASE, prefix) > gap for prefix in prefixes_below(partition, lineage)
            ):
                marks += backlog.claimable_marks(
                    partition, lineage, position, expires, backlog.RELEASED
                )
            session.run_many(_MARK, [(*mark, position) for mark in marks])


def _mark_unused_approvals(session: Session) -> None:
    spent = {row[0] for row in session.all("SELECT name FROM marks WHERE role = 'spent'")}
    rows = session.all(
        "SELECT refusal.position, lineages.name, refusal.header, approval.header "
        "FROM nodes AS approval JOIN nodes AS refusal ON refusal.position = approval.subject "
        "JOIN lineages ON number = refusal.lineage WHERE approval.kind = 'approval' "
        "AND NOT EXISTS (SELECT 1 FROM marks WHERE role = 'closed' AND marks.name = lineages.name) "
        "AND NOT EXISTS (SELECT 1 FROM edges JOIN nodes AS below ON below.position = child "
        "WHERE parent = refusal.position AND below.kind = 'erasure')"
    )
    names, used = {}, set()
    for position, lineage, *raw in rows:
        refusal, approval = map(_loaded, raw)
        if refusal and approval and refusal.core.refusal.approvable:
            names[position] = backlog.unused_name(lineage, position)
            if approval.ref.id.hex() in spent:
                used.add(position)
    session.run_many(_MARK, [(backlog.UNUSED, names[at], at) for at in names.keys() - used])


def _expiry(session: Session, delegation: Ref) -> int:
    rows = session.all(
        "SELECT header FROM nodes WHERE short_id = ? "
        "UNION ALL SELECT header FROM foreign_nodes WHERE id = ?",
        (int.from_bytes(delegation.id[:6], "big"), delegation.id),
    )
    found = (one for (raw,) in rows if (one := _loaded(raw)) and one.ref == delegation)
    return next((one.core.delegation.expires for one in found), 0)


def _loaded(raw: bytes) -> Header | None:
    """A damaged store must still open, for fsck to say what is wrong."""
    with suppress(FednodeError, DecodeError, TypeError):
        return Header.load(raw)
    return None


def _mark_runs(session: Session) -> None:
    sql = (
        "SELECT number, name, (SELECT position FROM nodes WHERE lineage = number "
        f"AND {IS_WORK} AND seq < (SELECT max(seq) FROM nodes WHERE lineage = number "
        f"AND NOT {IS_WORK}) ORDER BY seq DESC LIMIT 1) "
        "FROM lineages WHERE number > ? ORDER BY number LIMIT ?"
    )
    done = -1
    while runs := session.all(sql, (done, _A_PAGE)):
        marks = [
            (LAST_WORK, lineage, work)
            for _, lineage, work in runs
            if work is not None and not is_reserved(lineage)
        ]
        session.run_many(_MARK, marks)
        done = runs[-1][0]


def _count_refusals(session: Session) -> None:
    sql = (
        "SELECT position, header FROM nodes WHERE position > ? AND kind = 'refusal' "
        "ORDER BY position LIMIT ?"
    )
    firsts: dict[str, int] = {}
    done = -1
    while rows := session.all(sql, (done, _A_PAGE)):
        counts: Counter[str] = Counter()
        for position, raw in rows:
            if refusal := _loaded(raw):
                counts.update(refusals.count_names(refusal.core))
                for rule in refusals.rules_of(refusal.core):
                    firsts.setdefault(rule, position)
        add_counts(session, counts)
        done = rows[-1][0]
    session.run_many(_MARK, [(refusals.FIRST_REFUSAL, *first) for first in firsts.items()])


def file_facets(session: Session, partition: str, size: int) -> None:
    for block in range(size // BLOCK):
        file_block(session, partition, block)


def file_stored_replies(session: Session) -> None:
    sql = (
        "SELECT number, header FROM foreign_nodes WHERE number > ? AND body IS NOT NULL "
        "ORDER BY number LIMIT ?"
    )
    done = 0
    while rows := session.all(sql, (done, _A_PAGE)):
        for number, raw in rows:
            if (message := _loaded(raw)) is not None:
                file_reply(session, number, message)
        done = rows[-1][0]
