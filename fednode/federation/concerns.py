"""What is wrong with this peer or another, and the next step: for `status` and the console."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fednode.federation.background_errors import COSIGNING, WRITE_PROBE
from fednode.federation.coordinator import Coordinator
from fednode.federation.witness.overdue_anchors import lapse_warnings
from fednode.trust.expiry import expired, expiry_warnings
from fednode.v1 import api_pb2 as api


class NextStep(NamedTuple):
    words: str
    commands: tuple[str, ...]


# A command runs in this peer's directory, unless the words say whose operator runs it.
_NEXT_STEPS = {
    "frozen": NextStep(
        "It records and signs nothing. Stop every copy of this peer. Serve the newest, if that "
        "one is not frozen and nothing has forked. Otherwise recover.",
        ("fednode recover --out recovery.txt",),
    ),
    "unconfirmed": NextStep(
        "It serves no token, grant or other peer until its owner has said which still hold.",
        ("fednode confirm",),
    ),
    "no-policy": NextStep("Set the policy that should be in force.", ("fednode policy set FILE",)),
    "total": NextStep("Compare its sums with your own records.", ("fednode total list",)),
    "forked": NextStep(
        "No member cosigns that log or takes work from it again. Export the proof, and give "
        "someone else a copy. Its owner must recover, or be removed.",
        ("fednode fork export {partition} --out fork.fedproof",),
    ),
    "cannot-commit": NextStep(
        "Free some disk space, or bring the database back. Then check that steps are recorded.",
        ("fednode health",),
    ),
    "certificate": NextStep(
        "That member's operator makes a new certificate and drafts the next manifest, which the "
        "members sign and join. Its tokens and grants must then be made again.",
        (
            "fednode key rotate tls",
            "fednode federation create next.txt identity.json --from federation.txt -C .",
        ),
    ),
    "no-quorum": NextStep(
        "Steps are still recorded, but new evidence is insufficient until enough witnesses "
        "cosign. Have their operators bring them back. This shows whether they cosign again.",
        ("fednode anchor create --out anchor.txt",),
    ),
    "not-anchoring": NextStep(
        "Its operator anchors it. If they refuse, remove it from the federation.",
        ("fednode anchor create --out anchor.txt",),
    ),
    "unreachable": NextStep(
        "Ask its operator to run these, to check it and to start it. It catches up by itself.",
        ("fednode health", "fednode serve"),
    ),
    "unreconciled": NextStep(
        "Tell its operator: it was probably restored from a backup. It gets no cosignature from "
        "this peer until the proof comes. If it has just recovered, they must recover again.",
        ("fednode recover --declare-gap --out recovery.txt",),
    ),
    "sink": NextStep(
        "Check that service, and its settings in fednode.toml. Then look again.",
        ("fednode status",),
    ),
}


def concern(code: str, what: str, partition: str = "") -> api.Concern:
    step = _NEXT_STEPS[code]
    commands = (command.format(partition=partition) for command in step.commands)
    return api.Concern(
        code=code, what=what, next_step=step.words, commands=commands, partition=partition
    )


def problems_of(coordinator: Coordinator) -> list[api.Concern]:
    """What keeps a peer from doing its job now. `fednode status` fails while there is any."""
    problems = list(_problems(coordinator))
    for problem in problems:
        problem.is_problem = True
    return problems


def warnings_of(coordinator: Coordinator) -> list[api.Concern]:
    expiring = expiry_warnings(coordinator.partition.federation, coordinator.world.clock())
    return [
        *(concern("certificate", warning) for warning in expiring),
        *(concern("not-anchoring", warning) for warning in lapse_warnings(coordinator)),
    ]


def of_others(
    peers: Iterable[api.PeerStatus], sinks: Iterable[api.SinkStatus]
) -> Iterator[api.Concern]:
    for peer in peers:
        name = peer.partition
        if peer.state == "unreconciled":
            yield concern(
                peer.state, f"{name} has not proved that its log extends what it showed", name
            )
        elif peer.state == "unreachable":
            yield concern(peer.state, peer.detail or f"{name} has not answered yet", name)
    yield from (concern("sink", f"{one.name}: {one.problem}") for one in sinks if one.problem)


def _problems(coordinator: Coordinator) -> Iterator[api.Concern]:
    own, frozen = coordinator.partition.entry, coordinator.signer.frozen
    if frozen:
        yield concern("frozen", f"{own.prefix} is frozen: {frozen}")
    if because := coordinator.partition.hold.because:
        yield concern("unconfirmed", f"{own.prefix} is unconfirmed: {because}")
    if coordinator.partition.hold.needs_policy():
        yield concern(
            "no-policy",
            f"{own.prefix} has had no policy since it was restored or recovered, and refuses "
            "every step. Run `fednode policy set FILE`.",
        )
    yield from (concern("total", advice) for advice in coordinator.partition.totals_advice())
    for entry in (own, *coordinator.others):
        if coordinator.forks.of(entry.origin):
            what = f"{entry.prefix} has forked: it has signed two histories"
            yield concern("forked", what, entry.prefix)
    if failure := coordinator.troubles.problem(WRITE_PROBE):
        yield concern("cannot-commit", f"{own.prefix} cannot commit: {failure}")
    # Connections that were made in time carry on, and hide it until they break.
    if ended := expired(own.prefix, own.certificate, coordinator.world.clock()):
        yield concern("certificate", ended)
    if not frozen and (why := why_no_quorum(coordinator)):
        yield concern("no-quorum", why)


def why_no_quorum(coordinator: Coordinator) -> str:
    """Empty while enough witnesses can cosign."""
    own = coordinator.partition.entry
    lacking = {
        name: why for name in own.witnesses if (why := _why_no_cosignature(coordinator, name))
    }
    if (able := len(own.witnesses) - len(lacking)) >= own.quorum:
        return ""
    return (
        f"{own.prefix} cannot get its quorum: {own.quorum} of {len(own.witnesses)} witnesses "
        f"must cosign, and {able} can. "
        + "; ".join(f"{name}: {why}" for name, why in lacking.items())
    )


def _why_no_cosignature(coordinator: Coordinator, witness: str) -> str:
    contact, newest = coordinator.contacts.last(witness), coordinator.anchoring.newest
    if contact is not None and contact.failures:
        return contact.reason
    # Its cosignature may have come by gossip since it last refused.
    has_cosigned = newest is not None and witness in newest.cosigned
    return "" if has_cosigned else coordinator.troubles.problem(COSIGNING, witness)
