"""What makes a core or an envelope well formed, seen alone."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

from fednode.errors import InvalidInput, Malformed
from fednode.graph import kinds
from fednode.graph.hashing import algorithm_of
from fednode.graph.names import check_lineage, check_partition, is_reserved, is_under
from fednode.graph.times import WINDOWS, window_start
from fednode.v1 import node_pb2 as pb

VERSION = 1
NEWEST_VERSION = 2

MAX_PARENTS = 100_000
MAX_SET_ITEMS = 1024
MAX_COUNT = 2**63 - 1
# The last microsecond of the year 9999, so that every time can be printed.
MAX_TIME = 253_402_300_799_999_999


def version_for(core: pb.Core) -> int:
    """The oldest that has all it uses, so that an older release reads whatever it can check."""
    if core.kind == kinds.REFUSAL:
        core = core.refusal.candidate
    is_newer = (
        core.decision.tallies
        or core.kind in (kinds.DENIAL, kinds.TOTAL)
        or core.WhichOneof("record") in kinds.MAY_HAVE_RECORD
    )
    return NEWEST_VERSION if is_newer else VERSION


def check_core(core: pb.Core) -> None:
    kind = core.kind
    _require(core.version > 0, "has no version")
    _require(core.version == version_for(core), "has another version than its contents need")
    _require(kind in kinds.ALL, "has an unknown kind")
    _check_place(core.partition, core.lineage, kind in kinds.OWN_EVENTS)
    _require(bool(core.name), "has no name")
    _require(core.seq <= MAX_COUNT and core.time <= MAX_TIME, "has a number out of range")
    size = algorithm_of(core.body).size
    _check_links(core, size)
    record = core.WhichOneof("record")
    has_record = kind in kinds.WITH_RECORD or (record and kind in kinds.MAY_HAVE_RECORD)
    _require(record == (kind if has_record else None), "has the wrong record")
    admitted = kind in kinds.STEPS and not core.observed
    _require(core.HasField("decision") == admitted, "misplaces a decision")
    if core.observed:
        plain = kind in kinds.OBSERVABLE and not core.HasField("under")
        _require(plain and kinds.OBSERVED_LABEL in core.labels, "cannot be an observed one")
    if admitted:
        _check_decision(core.decision, size)
    else:
        step_only = core.clears or core.predicate or core.idempotent or core.queued
        _require(not step_only, "has what only a step may have")
    if kind in kinds.ABOUT_FIRST_PARENT:
        _require(bool(core.parents) and not core.parents[0].partition, "has no local subject")
    if kind == kinds.ERASURE:
        _require(len(core.parents) == 1 and bool(core.parents[0].takes), "erases nothing")
    for names in (core.audience, core.labels, core.clears):
        _check_set(names)
    if record is not None:
        _check_record(core, size)


def check_envelope(envelope: pb.Envelope) -> None:
    for names in (envelope.zones, envelope.partitions, envelope.labels):
        _check_set(names)
    _require(envelope.depth <= MAX_COUNT, "has a depth out of range")
    if envelope.history:
        algorithm_of(envelope.history)


@lru_cache(maxsize=1024)
def _check_place(partition: str, lineage: str, own_event: bool) -> None:
    try:
        check_partition(partition)
        check_lineage(lineage)
    except InvalidInput as error:
        raise Malformed(f"a header's name is wrong: {error}") from None
    _require(is_under(lineage, partition), "lies outside its partition")
    _require(is_reserved(lineage) == own_event, "misuses a reserved lineage")


def _check_links(core: pb.Core, size: int) -> None:
    parents = core.parents
    _require(len(parents) <= MAX_PARENTS, "has too many parents")
    # A slice is read in one call, where iterating ends in an exception.
    links = parents[:]
    if len(links) > 1:
        distinct = {(link.partition, link.id) for link in links}
        _require(len(distinct) == len(links), "repeats a parent")
    for link in [*links, core.under] if core.HasField("under") else links:
        if link.partition:
            _require(link.partition != core.partition, "spells out its own partition")
            _check_place(link.partition, link.partition, False)
            algorithm_of(link.id)
        else:
            _require(len(link.id) == size, "has a link of the wrong length")


def _check_decision(decision: pb.Decision, size: int) -> None:
    _require(len(decision.policy) in (0, size), "names its policy wrongly")
    _require(decision.siblings <= MAX_COUNT, "has a number out of range")
    if cites := decision.cites:
        _require(all(len(cite.id) == size for cite in cites), "has a citation of the wrong length")
        _require(len({(c.role, c.name) for c in cites}) == len(cites), "repeats a citation")
    if tallies := decision.tallies:
        _check_set([tally.total.name for tally in tallies])
        for tally in tallies:
            _check_tally(tally, size, sum_size=size)


def _check_tally(tally: pb.Tally, size: int, sum_size: int) -> None:
    _check_total(tally.total, size)
    fit = len(tally.total.since) == size and len(tally.previous) in (0, size)
    _require(fit and len(tally.sum) == sum_size, "has a tally with a digest of the wrong length")
    start = tally.start
    _require(
        start <= MAX_TIME and start == window_start(tally.total.window, start),
        "has a window that is not one of the calendar",
    )


def _check_total(total: pb.Total, size: int) -> None:
    is_known = total.per in kinds.PERS and total.window in (*WINDOWS, "")
    _require(bool(total.name) and is_known and len(total.since) in (0, size), "has a bad total")


def _check_record(core: pb.Core, size: int) -> None:
    match core.kind:
        case kinds.OUTCOME:
            _require(core.outcome.status in kinds.OUTCOME_STATUSES, "has an unknown status")
            _require(core.outcome.step_kind in kinds.STEPS, "is the outcome of no step")
        case kinds.REPLY:
            _require(core.reply.status in kinds.REPLY_STATUSES, "has an unknown status")
        case kinds.VERIFICATION:
            status = core.verification.status
            _require(status in kinds.VERIFICATION_STATUSES, "has an unknown status")
            _check_set(core.verification.evidence)
        case kinds.REFUSAL:
            _require(core.refusal.candidate.kind in kinds.STEPS, "refuses what is no step")
            _require(not core.refusal.candidate.observed, "refuses what no gate saw")
            _require(bool(core.refusal.failures), "refuses for no reason")
            local = core.refusal.candidate.partition == core.partition
            _require(local, "refuses another partition's step")
            check_core(core.refusal.candidate)
        case kinds.DELEGATION:
            _check_place(core.delegation.to, core.delegation.to, False)
            _check_set(core.delegation.scope)
            _require(core.delegation.expires <= MAX_TIME, "has an expiry out of range")
        case kinds.MUTATION:
            lengths = {len(core.mutation.prior), len(core.mutation.policy)}
            _require(lengths <= {0, size}, "has a link of the wrong length")
        case kinds.CENSUS:
            _require(len(core.census.root) == 32, "has a census root of the wrong length")
            _require(core.census.size <= MAX_COUNT, "has a number out of range")
        case kinds.POLICY:
            _check_set(core.policy.labels)
            _check_set([total.name for total in core.policy.totals])
            for total in core.policy.totals:
                _check_total(total, size)
        case kinds.APPROVAL:
            _require(bool(core.approval.roles), "has an empty list of roles")
            _check_set(core.approval.roles)
        case kinds.TOTAL:
            tally = core.total.tally
            _check_tally(tally, size, sum_size=size if tally.counted else 0)
            _require(
                tally.total.per != kinds.PER_PARTITION or not core.total.holder, "sets nobody's sum"
            )
        case kinds.GRANT:
            _require(core.grant.expires <= MAX_TIME, "has an expiry out of range")


def _check_set(names: Sequence[str]) -> None:
    if len(names) > 1:
        _require(len(names) <= MAX_SET_ITEMS, "has too long a list")
        _require(all(a < b for a, b in pairwise(names)), "has a list that is not a sorted set")


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise Malformed(f"a header {fault}")
