"""How this peer and the others stand."""

from __future__ import annotations

from functools import partial

from fednode.federation import concerns
from fednode.federation.coordinator import Coordinator
from fednode.federation.witness.watcher import FORKED, OK, size_of
from fednode.graph.times import SECOND
from fednode.graph.validate import MAX_TIME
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
    problems, warnings = concerns.problems_of(coordinator), concerns.warnings_of(coordinator)
    peers = [peer_status(coordinator, peer) for peer in coordinator.others]
    sinks = sinks_of(coordinator)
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
        sinks=sinks,
        warnings=[warning.what for warning in warnings],
        problems=[problem.what for problem in problems],
        peers=peers,
        concerns=[
            *problems,
            *(one for one in warnings if all(one.what != problem.what for problem in problems)),
            *concerns.of_others(peers, sinks),
        ],
    )


def members_of(coordinator: Coordinator) -> api.ListMembersResponse:
    """From what the background rounds have learnt, so no silent peer holds it up."""
    status = status_of(coordinator, ask_others=False)
    partition = coordinator.partition
    states = {peer.partition: peer.state for peer in status.peers}
    return api.ListMembersResponse(
        members=[
            _own_member(coordinator, status),
            *(
                _member(coordinator, entry, states.get(entry.prefix, UNREACHABLE))
                for entry in coordinator.others
            ),
        ],
        concerns=status.concerns,
        manifest_version=partition.federation.version,
    )


def _own_member(coordinator: Coordinator, status: api.StatusResponse) -> api.MemberStatus:
    entry, store = coordinator.partition.entry, coordinator.partition.store
    state = "frozen" if status.frozen else "unconfirmed" if status.unconfirmed else OK
    member = _member(coordinator, entry, FORKED if coordinator.forks.of(entry.origin) else state)
    # The store of a frozen peer may lack its anchor's last entry.
    if member.anchored_size and not status.frozen:
        with store.reading() as tables:
            member.time = tables.nodes.at(member.anchored_size - 1).header.core.time
    return member


def _member(coordinator: Coordinator, entry: PartitionEntry, state: str) -> api.MemberStatus:
    newest, witnessed = coordinator.book.of(entry.origin)
    cosigned = {} if newest is None else newest.cosigned
    # A witness can sign any number as its time.
    times = {name: min(seconds * SECOND, MAX_TIME) for name, seconds in cosigned.items()}
    return api.MemberStatus(
        partition=entry.prefix,
        state=state,
        anchored_size=_size(newest),
        witnessed_size=_size(witnessed),
        time=min(times.values(), default=None),
        quorum=entry.quorum,
        witnesses=[api.WitnessStatus(name=one, cosigned=times.get(one)) for one in entry.witnesses],
    )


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
