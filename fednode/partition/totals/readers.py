"""Who may read a sum. It tells of every step that it counts, in whichever run."""

from __future__ import annotations

from fednode.graph import kinds
from fednode.partition.auth.caller import Caller


def may_read_sum(caller: Caller, partition: str, per: str, holder: str) -> bool:
    """`holder` is what `graph.tallies.holder_of` gives.

    An actor may work in any run, so their sum is as wide as the partition, even to themselves.
    """
    if per == kinds.PER_RUN:
        return caller.sees(holder)
    is_anothers = per == kinds.PER_ACTOR and caller.actor not in ("", holder)
    return caller.sees(partition) and (caller.operates or not is_anothers)
