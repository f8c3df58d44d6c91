"""How this peer and the others stand."""

from __future__ import annotations

from functools import partial

from fednode.federation.background_errors import COSIGNING, WRITE_PROBE
from fednode.federation.coordinator import Member
from fednode.federation.witness.overdue_anchors import lapse_warnings
from fednode.federation.witness.watcher import OK, size_of
from fednode.graph.times import SECOND
from fednode.trust.expiry import expired, expiry_warnings
from fednode.trust.heads import VerifiedHead
from fednode.trust.manifest import PartitionEntry
from fednode.v1 import api_pb2 as api

# What keeps a peer from doing its job now. `fednode status` fails while there is any.


def problems_of(member: Member) -> list[str]:
    own, frozen = member.partition.entry, member.signer.frozen
    problems = [f"{own.prefix} is frozen: {frozen}"] if frozen else []
    if because := member.partition.hold.because:
        problems.append(f"{own.prefix} is unconfirmed: {because}")
    if member.partition.hold.needs_policy():
        problems.append(
            f"{own.prefix} has had no policy since it was restored or recovered, and refuses "
            "every step. Run `fednode policy set FILE`."
        )
    problems += (
        f"{entry.prefix} has forked: it has signed two histories"
        for entry in (own, *member.others)
        if member.forks.of(entry.origin)
    )
    if failure := member.troubles.problem(WRITE_PROBE):
        problems.append(f"{own.prefix} cannot commit: {failure}")
    # Connections that were made in time carry on, and hide it until they break.
    if ended := expired(own.prefix, own.certificate, member.world.clock()):
        problems.append(ended)
    lacking = {name: why for name in own.witnesses if (why := _why_no_cosignature(member, name))}
    able = len(own.witnesses) - len(lacking)
    if able < own.quorum and not frozen:
        problems.append(
            f"{own.prefix} cannot get its quorum: {own.quorum} of {len(own.witnesses)} witnesses "
            f"must cosign, and {able} can. "
            + "; ".join(f"{name}: {why}" for name, why in lacking.items())
        )
    return problems


def _why_no_cosignature(member: Member, witness: str) -> str:
    contact, newest = member.contacts.last(witness), member.anchoring.newest
    if contact is not None and contact.failures:
        return contact.reason
    # Its cosignature may have come by gossip since it last refused.
    has_cosigned = newest is not None and witness in newest.cosigned
    return "" if has_cosigned else member.troubles.problem(COSIGNING, witness)


UNREACHABLE = "unreachable"

_FRESH = SECOND // 5
_MOST_PROBED = 32


def status_of(member: Member) -> api.StatusResponse:
    _probe(member)
    partition = member.partition
    newest, witnessed = member.book.of(partition.entry.origin)
    policy = partition.current_policy()
    return api.StatusResponse(
        partition=partition.prefix,
        size=partition.store.size,
        frozen=bool(member.signer.frozen),
        frozen_because=member.signer.frozen,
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
        sinks=sinks_of(member),
        warnings=warnings_of(member),
        problems=problems_of(member),
        peers=[peer_status(member, peer) for peer in member.others],
    )


def warnings_of(member: Member) -> list[str]:
    expiring = expiry_warnings(member.partition.federation, member.world.clock())
    return [*expiring, *lapse_warnings(member)]


def sinks_of(member: Member) -> list[api.SinkStatus]:
    problems = dict(member.sinks)
    for witness in member.anchoring.outside.listed():
        contact = member.contacts.last(witness.name)
        problems[f"witness {witness.name}"] = "not asked yet" if contact is None else contact.reason
    return [api.SinkStatus(name=name, problem=problems[name]) for name in sorted(problems)]


def _probe(member: Member) -> None:
    """Asks those that have not been called lately, so that the answer is about now."""
    world = member.world

    def last_called(peer: PartitionEntry) -> int:
        contact = member.contacts.last(peer.prefix)
        return 0 if contact is None else contact.time

    stale = [peer for peer in member.others if world.clock() - last_called(peer) > _FRESH]
    stale.sort(key=last_called)
    world.fan_out([partial(member.gossip.attempt, peer) for peer in stale[:_MOST_PROBED]])


def peer_status(member: Member, peer: PartitionEntry) -> api.PeerStatus:
    newest, witnessed = member.book.of(peer.origin)
    seen = member.watcher.seen(peer.origin)
    contact = member.contacts.last(peer.prefix)
    state = member.watcher.state(peer)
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
