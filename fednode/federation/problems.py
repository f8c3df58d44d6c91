"""What keeps a peer from doing its job now. `fednode status` fails while there is any."""

from __future__ import annotations

from fednode.federation.expiry import expired
from fednode.federation.member import Member
from fednode.federation.troubles import COSIGNING, WRITE_PROBE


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
