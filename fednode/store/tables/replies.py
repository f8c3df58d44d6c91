"""Which stored replies of other partitions name each node of ours. Only receiving one writes it."""

from __future__ import annotations

from collections.abc import Sequence

from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.store.sql.database import Session, placeholders


def answered_by(message: Header) -> bytes | None:
    is_reply = message.core.kind == kinds.REPLY
    return message.under.id if is_reply and message.under else None


def file_reply(session: Session, number: int, message: Header) -> None:
    if (answered := answered_by(message)) is not None:
        session.run("INSERT INTO replies VALUES (?, ?)", (answered, number))


def replies_to(session: Session, ids: Sequence[bytes]) -> list[int]:
    """For at most a page of ids, the numbers of the foreign nodes."""
    sql = f"SELECT number FROM replies WHERE answered IN ({placeholders(len(ids))})"
    return [row[0] for row in session.all(sql, ids)]
