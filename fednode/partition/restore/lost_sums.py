"""After a restore or a recovery, a total may lack steps until an operator has set it."""

from __future__ import annotations

from hashlib import sha256

from fednode.graph import kinds
from fednode.store.gaps import GAP, RESTORED
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Tables, Transaction
from fednode.v1 import node_pb2 as pb

_ACCEPTED = "accepted"


def may_lack_steps(
    tables: Tables, window: pb.Tally, opener: NodeEntry | None, last: NodeEntry | None
) -> bool:
    """`opener` last began a sum in this window, and `last` left the holder's sum in it.

    A total that is new to this log waits too, since the policy that began it may be lost.
    """
    gaps = (tables.marked(GAP), tables.marked(RESTORED))
    gap = max(filter(None, gaps), key=lambda one: one.position, default=None)
    if gap is None:
        return False
    if window.start > gap.header.core.time and not _began_before(window, opener, gap):
        return False
    # Nothing is counted while it waits, so a sum after the gap follows an operator's setting.
    settled = (last, tables.marked(_ACCEPTED, _name_of(window.total)))
    return not any(one is not None and one.position > gap.position for one in settled)


def leave_marks(transaction: Transaction, setting: NodeEntry) -> None:
    tally = setting.header.core.total.tally
    if not tally.counted:
        transaction.mark(_ACCEPTED, _name_of(tally.total), setting)


def _began_before(window: pb.Tally, opener: NodeEntry | None, gap: NodeEntry) -> bool:
    """For a window that the clock had yet to reach, having gone back."""
    if opener is None:
        return False
    core = opener.header.core
    return opener.position < gap.position or (core.kind == kinds.TOTAL and core.time < window.start)


def _name_of(total: pb.Total) -> str:
    """Without `since`: whoever takes an accepted total out and puts it back knows of the gap."""
    return sha256(f"{total.per} {total.window} {total.name}".encode()).hexdigest()
