"""After a restore or a recovery, a later policy may be lost, and a run may have done more."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from fednode.admission.policy_fields import policy_values
from fednode.admission.state import POLICY
from fednode.errors import AcrossGap, FednodeError, NotFound
from fednode.graph import kinds
from fednode.graph.names import own_lineage
from fednode.graph.tallies import totals_in_force
from fednode.partition.commit.indexing import forget_released, mark_released
from fednode.partition.events import Events
from fednode.proof.trusted_core.continuity import generation_name
from fednode.store import gaps
from fednode.store.gaps import GAP, RELEASE, RESTORED
from fednode.store.tables.nodes import Filter, NodeEntry
from fednode.store.transaction import Tables, Transaction
from fednode.v1 import node_pb2 as pb

_GENERATION = "generation"
# The name of the policy node that stands in until an operator sets one.
_SUSPENDED = "suspended"
_NO_RULES = "# Revoked at once: the partition was restored or recovered.\nrule = []\n"

NEEDS_POLICY = "the partition was restored or recovered, so an operator must set its policy again"


def generation_of(tables: Tables) -> int:
    return int(tables.meta.get(_GENERATION) or 1)


def begin_generation(
    transaction: Transaction, events: Events, generation: int, *, gap: bool
) -> None:
    core = pb.Core(kind=kinds.RECOVERY, name=generation_name(generation))
    entry = events.append(transaction, core, {GAP: gap})
    transaction.meta.set(_GENERATION, str(generation))
    leave_marks(transaction, entry, {GAP: gap})


def record_restore(transaction: Transaction, events: Events, because: str) -> None:
    """Nobody can show that the original wrote nothing more, so it counts as a gap."""
    values = {RESTORED: because}
    entry = events.append(transaction, pb.Core(kind=kinds.RECOVERY, name="restore"), values)
    leave_marks(transaction, entry, values)


def suspend_policy(transaction: Transaction, events: Events) -> None:
    """A revoked policy stops steps and claims, and every verifier re-runs that with no engine.

    It is a new one, since there may be none, and a decision after a gap must cite a later one.
    """
    last = transaction.marked(POLICY)
    totals = {} if last is None else totals_in_force(last.header.core, last.header.ref.id)
    outline = pb.PolicyOutline(totals=totals.values()) if totals else None
    core = pb.Core(kind=kinds.POLICY, name=_SUSPENDED, policy=outline)
    source = _NO_RULES + "".join(map(_counting_nothing, totals.values()))
    policy = events.append(transaction, core, policy_values(source, {}))
    events.append(transaction, pb.Core(kind=kinds.REVOCATION), about=policy)


def _counting_nothing(total: pb.Total) -> str:
    """A total that the stand-in left out would start at zero with the next policy."""
    keys = {"name": total.name, "per": total.per, "window": total.window, "when": "false"}
    lines = (
        f"{key} = {json.dumps(text, ensure_ascii=False)}\n" for key, text in keys.items() if text
    )
    return "[[total]]\n" + "".join(lines)


def lacks_policy_since_gap(tables: Tables) -> bool:
    return _position(tables, POLICY, "") < gaps.last(partial(_position, tables))


def is_suspended(tables: Tables) -> bool:
    policy = tables.marked(POLICY)
    return policy is not None and policy.header.core.name == _SUSPENDED


def needs_policy(tables: Tables) -> bool:
    return is_suspended(tables) or lacks_policy_since_gap(tables)


def last_policy_set(tables: Tables) -> NodeEntry | None:
    """By an operator."""
    lineage = own_lineage(tables.partition, kinds.POLICY)
    found = tables.nodes.matching(Filter(tables.nodes.size(), lineage=lineage, kind=kinds.POLICY))
    policies = map(tables.nodes.at, reversed(found))
    return next((one for one in policies if one.header.core.name != _SUSPENDED), None)


def check_has_run(tables: Tables, lineage: str) -> None:
    if not tables.nodes.matching(Filter(tables.nodes.size(), lineage=lineage)):
        raise NotFound(f"{tables.partition} has no run at or under {lineage}")


def release(transaction: Transaction, events: Events, lineage: str, actor: str) -> NodeEntry:
    """An operator vouches that the runs under a lineage may carry on."""
    core = pb.Core(kind=kinds.RECOVERY, name="release", actor=actor)
    entry = events.append(transaction, core, {"lineage": lineage})
    leave_marks(transaction, entry, {"lineage": lineage})
    return entry


def leave_marks(transaction: Transaction, recovery: NodeEntry, values: Mapping[str, Any]) -> None:
    if values.get(GAP):
        transaction.mark(GAP, "", recovery)
    if RESTORED in values:
        transaction.mark(RESTORED, "", recovery)
    if values.get(GAP) or RESTORED in values:
        forget_released(transaction)
    if "lineage" in values:
        transaction.mark(RELEASE, values["lineage"], recovery)
        found = (transaction.marked(role) for role in (GAP, RESTORED))
        gap = max((one.position for one in found if one), default=0)
        mark_released(transaction, values["lineage"], gap)


def is_across_gap(tables: Tables, lineage: str) -> bool:
    gap = gaps.unreleased(partial(_position, tables), lineage)
    # A run is numbered by the position of its first node.
    start = None if gap < 0 else tables.nodes.lineage_number(lineage)
    return start is not None and start <= gap


def check_not_across_gap(
    transaction: Transaction, lineage: str, error: type[FednodeError] = AcrossGap
) -> None:
    if is_across_gap(transaction, lineage):
        raise error(
            f"{lineage} began before a restore or a recovery, so it may have done more than "
            "the log shows",
            remedy=f"Find out what it did, then have an operator run `fednode release {lineage}`.",
        )


def _position(tables: Tables, role: str, name: str) -> int:
    entry = tables.marked(role, name)
    return -1 if entry is None else entry.position
