"""Ending a log and starting its next generation, which keeps every entry that is still held."""

from __future__ import annotations

from functools import partial

from fednode.errors import BadManifest, RetiredKey, Untrusted, WitnessesAbsent
from fednode.federation.coordinator import Coordinator
from fednode.federation.witness.watcher import checkpoint_of
from fednode.partition import handover
from fednode.store.tables.log import WatchedHeads
from fednode.store.transaction import Tables
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.frontier import Frontier
from fednode.tlog.merkle import EMPTY_ROOT
from fednode.trust.drafting import Draft
from fednode.trust.manifest import OutsideWitness, PartitionEntry
from fednode.v1 import peer_pb2 as rpc

_HELD_BY_NO_LOG = bytes(32)
_NO_BOUND = 2**63 - 1


def final_head(coordinator: Coordinator, *, unwitnessed: bool, declare_gap: bool) -> Checkpoint:
    """The furthest head that anyone holds, on the history that the witnesses cosigned."""
    coordinator.world.fan_out(
        [partial(coordinator.gossip.exchange, peer) for peer in coordinator.others]
    )
    federation = coordinator.newest_manifest
    own = federation.entry(coordinator.partition.prefix) or coordinator.partition.entry
    answers: dict[str, rpc.LastSeenResponse] = {}
    unproven: dict[str, int] = {}

    def ask(server: PartitionEntry) -> None:
        request = rpc.LastSeenRequest(origin=own.origin)
        answer = coordinator.contacts.call(server, request, rpc.LastSeenResponse)
        # It raises for a garbled note, which is then no answer.
        vouched([answer.seen, answer.cosigned])
        answers[server.name] = answer

    def has_answered(name: str) -> bool:
        """Any quorum of replicas has an honest one from each quorum that cosigned."""
        if (peer := federation.entry(name)) is None:
            return name in answers
        return sum(one.name in answers for one in peer.servers) >= peer.witness_key.needed

    def ask_outside(witness: OutsideWitness) -> None:
        note, unproven[witness.name] = outside.last_cosigned(witness)
        answers[witness.name] = rpc.LastSeenResponse(cosigned=note)

    def vouched(notes: list[bytes]) -> list[Checkpoint]:
        heads = []
        for note in filter(None, notes):
            try:
                heads.append(federation.check_head(note).checkpoint)
            except Untrusted:
                continue
        return [head for head in heads if head.origin == own.origin]

    outside = coordinator.anchoring.outside
    asks = [partial(ask, server) for peer in coordinator.others for server in peer.servers]
    coordinator.world.fan_out([*asks, *(partial(ask_outside, one) for one in outside.listed())])
    silent = [name for name in own.witnesses if not has_answered(name)]
    if silent and not unwitnessed:
        raise WitnessesAbsent(
            f"the final head must cover what the witnesses cosigned, and {', '.join(silent)} "
            "did not answer",
            remedy="Start them. With --unwitnessed, any that cosigned more refuse the new log.",
        )
    # A witness's last head extends its last cosignature, so the side of one that we lack wins.
    lost = [
        answer
        for answer in answers.values()
        if not all(map(coordinator.signer.holds, vouched([answer.cosigned])))
    ]
    heads = vouched([note for one in lost or answers.values() for note in (one.seen, one.cosigned)])
    if not lost:
        heads += [anchor.checkpoint for anchor in coordinator.book.of(own.origin) if anchor]
        log = coordinator.partition.store.durable
        if all(map(coordinator.signer.holds, heads)):
            heads.append(Checkpoint(own.origin, log.size, log.root()))
    heads += [Checkpoint(own.origin, 0, EMPTY_ROOT), *federation.recorded_heads(own.origin)]
    final = max(heads, key=lambda head: head.size)
    cosigned = vouched([answer.cosigned for answer in answers.values()])
    furthest = max([final.size, *(head.size for head in cosigned), *unproven.values()])
    is_doubted = any(unproven.values()) and coordinator.signer.holds(final)
    if declare_gap or is_doubted or furthest > final.size:
        # No real head covers both sides of a fork. One that no log holds admits the gap.
        return Checkpoint(own.origin, furthest + 1, _HELD_BY_NO_LOG)
    return final


def vet(coordinator: Coordinator, draft: Draft) -> None:
    if draft.change.removed_partitions:
        coordinator.back_foreign_parents()
    with coordinator.partition.store.reading() as tables:
        vet_by_store(tables, coordinator.partition.entry, draft)


def vet_by_store(tables: Tables, own: PartitionEntry, draft: Draft) -> None:
    """What a member can check of a draft only by its own log and its own witness state."""
    watches = tables.heads.watches()
    for head in draft.change.heads:
        continues = any(entry.origin == head.origin for entry in draft.manifest.partitions.values())
        if head.origin == own.origin and continues and not _holds(tables, head):
            raise BadManifest(f"it records a head of {own.origin} that this log does not contain")
        cosigned = watches.get(head.origin, WatchedHeads()).cosigned
        ours = checkpoint_of(cosigned) if cosigned else None
        recovers = not continues and head.origin.partition("/_log/")[0] in draft.manifest.partitions
        differs = not recovers and ours is not None and ours.size == head.size and ours != head
        if ours is not None and (differs or (recovers and ours.size > head.size)):
            raise BadManifest(
                f"it records {head.origin} at size {head.size:,}, which does not cover the head "
                f"of size {ours.size:,} that this peer cosigned",
                remedy="Its owner must draft again, and sign with --replace-draft.",
            )
    for prefix, ref in draft.change.handovers:
        if ref.partition == own.prefix:
            handover.check_cited(tables, prefix, ref)
    # Last, since an operator may overrule this check and none of the others.
    _check_parents_outlive_removal(tables, draft)


def _holds(tables: Tables, head: Checkpoint) -> bool:
    is_within = head.size <= tables.nodes.size()
    return is_within and Frontier.read(head.size, tables.tree.reader()).root() == head.root


def _check_parents_outlive_removal(tables: Tables, draft: Draft) -> None:
    """A removed owner proves nothing again, so what it has not tied to its last head is lost."""
    stranded = []
    for prefix in draft.change.removed_partitions:
        origin = draft.base.current.partitions[prefix].origin
        notes = tables.foreign.unwitnessed_heads(origin, _NO_BOUND, _NO_BOUND)
        if not all(map(draft.would_accept, notes + tables.foreign.later_anchors(origin))):
            stranded.append(prefix)
    if stranded:
        raise RetiredKey(
            f"this peer took parents from {', '.join(stranded)} that no witnessed anchor up to the "
            "recorded head covers, and after the removal they could never be proven",
            remedy="Have that peer run `fednode anchor create`, and draft again. If it is gone, "
            "or will not, sign with --abandon-parents.",
        )
