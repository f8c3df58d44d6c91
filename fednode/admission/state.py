"""Which node is current in which role, at each place in a partition's log.

This is the only definition. The writer stores its result as marks, `fsck` recomputes those, and
the verifier, an audit and a replay keep it in memory as a `Current`. It reads headers only.

The strings of the roles and of their slots' names are stored and cited, so none may change.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from hashlib import sha256
from typing import NamedTuple

from fednode.graph import kinds
from fednode.graph.hashing import sized
from fednode.graph.header import Header
from fednode.graph.names import own_lineage
from fednode.graph.refs import Ref
from fednode.graph.tallies import holder_of, sums_left_by
from fednode.graph.validate import VERSION
from fednode.v1 import node_pb2 as pb

POLICY = "policy"  # the policy last set
STATE = "state"  # by governed field, the mutation that last set it
REVOCATION = "revocation"  # by the id of a policy or a grant, its revocation
CLOSED = "closed"  # by run, the close or reply that ended it
HOLDER = "holder"  # by run, the first step under its delegation
BINDING = "binding"  # by run, the node with the topology or plan that it must keep to
SPENT = "spent"  # by the id of an approval, the retry that used it
DENIED = "denied"  # by the id of a refusal, its denial
SUM = "sum"  # by total and holder, the node that left its newest sum
WINDOW = "window"  # by total, the last node to start a sum, which lies in its newest window

# Those that a decision may cite.
ROLES = (POLICY, STATE, REVOCATION, CLOSED, HOLDER, BINDING, SPENT, DENIED)
# The first node to take one of these keeps it. In the others, each replaces the one before.
_KEPT_BY_FIRST = (HOLDER, SPENT, DENIED)

# A role and a name. At most one node is current in it.
Slot = tuple[str, str]
# None for a node that is not shown.
HeaderOf = Callable[[Ref], Header | None]


def slots_taken(
    node: Header,
    parents: Iterable[Header],
    header_of: HeaderOf,
    occupant: Callable[[str, str], object],
) -> list[Slot]:
    """Where the log's next node becomes current. `occupant` is false for an empty slot."""
    return [
        (role, name)
        for role, name in _slots_sought(node.core, parents, header_of)
        if role not in _KEPT_BY_FIRST or not occupant(role, name)
    ]


def _slots_sought(core: pb.Core, parents: Iterable[Header], header_of: HeaderOf) -> Iterator[Slot]:
    kind = core.kind
    if kind != kinds.APPROVAL and core.HasField("decision"):
        if retry := retry_by(core, parents, header_of):
            yield from ((SPENT, approval.ref.id.hex()) for approval in retry.approvals)
        if core.HasField("under"):
            yield HOLDER, core.lineage
    for tally in sums_left_by(core) if core.version > VERSION else ():
        yield SUM, sum_name(tally.total, holder_of(tally.total.per, core))
        if tally.total.window and not tally.previous:
            yield WINDOW, window_name(tally.total)
    if kind == kinds.MUTATION:
        yield STATE, core.mutation.field
    elif kind in (kinds.REPLY, kinds.CLOSE):
        yield CLOSED, core.lineage
    elif kind == kinds.BINDING:
        yield BINDING, core.lineage
    elif kind == kinds.POLICY:
        yield POLICY, ""
    elif kind == kinds.REVOCATION:
        yield REVOCATION, core.parents[0].id.hex()
    elif kind == kinds.DENIAL:
        yield DENIED, core.parents[0].id.hex()


def window_name(total: pb.Total) -> str:
    return sum_name(total, "")


def sum_name(total: pb.Total, holder: str) -> str:
    """A total's holders sort together. With its name in full, an index might not take both."""
    digest = sha256(sized(total.since) + sized(total.name.encode())).hexdigest()
    return f"{digest[:32]} {holder}"


def slot_cited(role: str, name: str, lineage: str, policy: bytes) -> Slot:
    """A citation leaves out what its own step implies: its run, and the policy that judged it."""
    if role in (BINDING, CLOSED, HOLDER):
        return role, lineage
    return role, policy.hex() if role == REVOCATION else name


def can_be_cited(cited: pb.Core, role: str, name: str, by: pb.Core) -> bool:
    """What two headers alone can show. Whether it was current is a question about the log."""
    kind = cited.kind
    if role == POLICY:
        return kind == kinds.POLICY and cited.lineage == own_lineage(by.partition, "policy")
    if role == STATE:
        return kind == kinds.MUTATION and cited.mutation.field == name
    if role == REVOCATION:
        return kind == kinds.REVOCATION and cited.parents[0].id == by.decision.policy
    if cited.lineage != by.lineage:
        return False
    if role == BINDING:
        return kind == kinds.BINDING and cited.seq == 0
    if role == CLOSED:
        return kind in (kinds.CLOSE, kinds.REPLY)
    if role == HOLDER:
        return kind in kinds.STEPS and cited.under == by.under
    if role == DENIED:
        return kind == kinds.DENIAL and cited.parents[0].id.hex() == name
    if role == SPENT:
        return kind in kinds.STEPS and any(link.id.hex() == name for link in cited.parents)
    return False


class RetriedRefusal(NamedTuple):
    refusal: Header
    # Those of its approvals that the step has as parents, spent or not.
    approvals: list[Header]

    def is_void_for(self, step: pb.Core) -> bool:
        """The step cites an earlier retry or a denial, so no approval counted for it."""
        slots = {(SPENT, approval.ref.id.hex()) for approval in self.approvals}
        slots.add((DENIED, self.refusal.ref.id.hex()))
        return any((cite.role, cite.name) in slots for cite in step.decision.cites)


def retry_by(
    step: pb.Core, parents: Iterable[Header], header_of: HeaderOf
) -> RetriedRefusal | None:
    """The refusal that the step repeats, apart from having approvals of it as parents.

    There is at most one. With two, each refusal would contain the hash of the other's approval.
    """
    # A shorter prefix can sign a header that names this lineage, so the partition must match too.
    place = (step.partition, step.lineage)
    by_refusal: dict[Ref, list[Header]] = {}
    for parent in parents:
        core = parent.core
        if core.kind == kinds.APPROVAL and (core.partition, core.lineage) == place:
            by_refusal.setdefault(parent.parents[0], []).append(parent)
    for ref, approvals in by_refusal.items():
        refusal, ids = header_of(ref), {approval.ref.id for approval in approvals}
        if refusal is not None and _as_proposed(step, ids) == _as_proposed(refusal.judged, ids):
            return RetriedRefusal(refusal, approvals)
    return None


def _as_proposed(core: pb.Core, approvals: Collection[bytes]) -> pb.Core:
    proposed = pb.Core()
    proposed.CopyFrom(core)
    proposed.version = proposed.seq = proposed.time = 0
    proposed.ClearField("decision")
    if proposed.HasField("mutation"):
        proposed.mutation.policy = b""
    del proposed.parents[:]
    proposed.parents.extend(link for link in core.parents if link.id not in approvals)
    return proposed


class Current:
    """The ids of the current nodes, in memory. Add a log's nodes in order."""

    def __init__(self) -> None:
        self._ids: dict[str, dict[str, bytes]] = defaultdict(dict)

    def add(self, node: Header, parents: Iterable[Ref], header_of: HeaderOf) -> None:
        # Lazy, so that only a step's parents are read.
        known = filter(None, map(header_of, parents))
        for role, name in slots_taken(node, known, header_of, self.id_of):
            self._ids[role][name] = node.ref.id

    def id_of(self, role: str, name: str = "") -> bytes:
        """Empty if no node has taken the slot."""
        return self._ids[role].get(name, b"")

    def names(self, role: str) -> Collection[str]:
        return self._ids[role].keys()
