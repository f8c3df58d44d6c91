"""How this peer and the others stand."""

from __future__ import annotations

from functools import partial

from fednode.federation.background_errors import COSIGNING, WRITE_PROBE
from fednode.federation.coordinator import Coordinator
from fednode.federation.witness.overdue_anchors import lapse_warnings
from fednode.federation.witness.watcher import OK, size_of
from fednode.graph.times import SECOND
from fednode.trust.expiry import expired, expiry_warnings
from fednode.trust.heads import VerifiedHead
from fednode.trust.manifest import PartitionEntry
from fednode.v1 import api_pb2 as api

UNREACHABLE = "unreachable"

_FRESH = SECOND // 5
_MOST_PROBED = 32


def status_of(coordinator: Coordinator, *, ask_others: bool = True) -> api.StatusResponse:
    if ask_others:
        _probe(coordinator)
    partition = coordinator.partition
    newest, witnessed = coordinator.book.of(partition.entry.origin)
    policy = partition.current_policy()
    return api.StatusResponse(
        partition=partition.prefix,
        size=partition.store.size,
        frozen=bool(coordinator.signer.frozen),
        frozen_because=coordinator.signer.frozen,
        unconfirmed=partition.hold.because,
        needs_policy=partition.hold.needs_policy(),
        anchored_size=_size(newest),
        witnessed_size=_size(witnessed),
        manifest_version=partition.federation.version,
        policy="" if policy is None else str(policy.header.ref),
        generation=partition.entry.generation,
        witnesses=len(partition.entry.witnesses),
        quorum=partition.entry.quorum,
        tolerated_liars=partition.entry.tolerated,
        sinks=sinks_of(coordinator),
        warnings=warnings_of(coordinator),
        problems=problems_of(coordinator),
        peers=[peer_status(coordinator, peer) for peer in coordinator.others],
    )


def problems_of(coordinator: Coordinator) -> list[str]:
    """What keeps a peer from doing its job now. `fednode status` fails while there is any."""
    own, frozen = coordinator.partition.entry, coordinator.signer.frozen
    problems = [f"{own.prefix} is frozen: {frozen}"] if frozen else []
    if because := coordinator.partition.hold.because:
        problems.append(f"{own.prefix} is unconfirmed: {because}")
    if coordinator.partition.hold.needs_policy():
        problems.append(
            f"{own.prefix} has had no policy since it was restored or recovered, and refuses "
            "every step. Run `fednode policy set FILE`."
        )
    problems += coordinator.partition.totals_advice()
    problems += (
        f"{entry.prefix} has forked: it has signed two histories"
        for entry in (own, *coordinator.others)
        if coordinator.forks.of(entry.origin)
    )
    if failure := coordinator.troubles.problem(WRITE_PROBE):
        problems.append(f"{own.prefix} cannot commit: {failure}")
    # Connections that were made in time carry on, and hide it until they break.
    if ended := expired(own.prefix, own.certificate, coordinator.world.clock()):
        problems.append(ended)
    lacking = {
        name: why for name in own.witnesses if (why := _why_no_cosignature(coordinator, name))
    }
    able = len(own.witnesses) - len(lacking)
    if able < own.quorum and not frozen:
        problems.append(
            f"{own.prefix} cannot get its quorum: {own.quorum} of {len(own.witnesses)} witnesses "
            f"must cosign, and {able} can. "
            + "; ".join(f"{name}: {why}" for name, why in lacking.items())
        )
    return problems


def _why_no_cosignature(coordinator: Coordinator, witness: str) -> str:
    contact, newest = coordinator.contacts.last(witness), coordinator.anchoring.newest
    if contact is not None and contact.failures:
        return contact.reason
    # Its cosignature may have come by gossip since it last refused.
    has_cosigned = newest is not None and witness in newest.cosigned
    return "" if has_cosigned else coordinator.troubles.problem(COSIGNING, witness)


def warnings_of(coordinator: Coordinator) -> list[str]:
    expiring = expiry_warnings(coordinator.partition.federation, coordinator.world.clock())
    return [*expiring, *lapse_warnings(coordinator)]


def sinks_of(coordinator: Coordinator) -> list[api.SinkStatus]:
    problems = dict(coordinator.sinks)
    for witness in coordinator.anchoring.outside.listed():
        contact = coordinator.contacts.last(witness.name)
        problems[f"witness {witness.name}"] = "not asked yet" if contact is None else contact.reason
    return [api.SinkStatus(name=name, problem=problems[name]) for name in sorted(problems)]


def _probe(coordinator: Coordinator) -> None:
    """Asks those that have not been called lately, so that the answer is about now."""
    world = coordinator.world

    def last_called(peer: PartitionEntry) -> int:
        contact = coordinator.contacts.last(peer.prefix)
        return 0 if contact is None else contact.time

    stale = [peer for peer in coordinator.others if world.clock() - last_called(peer) > _FRESH]
    stale.sort(key=last_called)
    world.fan_out([partial(coordinator.gossip.attempt, peer) for peer in stale[:_MOST_PROBED]])


def peer_status(coordinator: Coordinator, peer: PartitionEntry) -> api.PeerStatus:
    newest, witnessed = coordinator.book.of(peer.origin)
    seen = coordinator.watcher.seen(peer.origin)
    contact = coordinator.contacts.last(peer.prefix)
    state = coordinator.watcher.state(peer)
    if state == OK and (contact is None or contact.failures):
        state = UNREACHABLE
    return api.PeerStatus(
        partition=peer.prefix,
        size=max(_size(newest), size_of(seen)),
        witnessed_size=_size(witnessed),
        state=state,
        detail="" if contact is None else contact.reason,
    )


def _size(head: VerifiedHead | None) -> int:
    return 0 if head is None else head.size
