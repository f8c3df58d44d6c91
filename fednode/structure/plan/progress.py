"""How far each node of a plan has got: a fold over a run's headers, and nothing else."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.structure.contract import Contract
from fednode.structure.run_rules import ByNode, Recall
from fednode.v1 import node_pb2 as pb

PROPOSED, AUTHORIZED, DENIED = "PROPOSED", "AUTHORIZED", "DENIED"
OBSERVED, VERIFIED, HALTED = "OBSERVED", "VERIFIED", "HALTED"

# A partition, and an actor there. An empty name could be any of its actors.
Actor = tuple[str, str]
# A `Track`, with the refs of its headers first.
StoredTrack = tuple[
    tuple[Ref | None, Ref | None, Ref | None, Ref | None], bool, int, set[Actor], set[str], bool
]
# By plan node, for those that have begun.
StoredTracks = dict[str, StoredTrack]


@dataclass
class Track:
    """What the run holds about one plan node."""

    # The latest admission that was not resolved as `retry`.
    step: Header | None = None
    running: bool = False
    # The outcome of the latest pass that ended.
    outcome: Header | None = None
    passes: int = 0
    # The latest refusal since the last admission, and an approval that came after it.
    refusal: Header | None = None
    approval: Header | None = None
    actors: set[Actor] = field(default_factory=set)
    # The evidence that other actors have passed, for `outcome`.
    evidence: set[str] = field(default_factory=set)
    # For good: evidence that passes later does not undo it.
    failed_evidence: bool = False

    @property
    def headers(self) -> tuple[Header | None, ...]:
        return self.step, self.outcome, self.refusal, self.approval

    def stored(self) -> StoredTrack:
        step, outcome, refusal, approval = (one.ref if one else None for one in self.headers)
        rest = (self.running, self.passes, self.actors, self.evidence, self.failed_evidence)
        return (step, outcome, refusal, approval), *rest

    @classmethod
    def of(cls, stored: StoredTrack, header: Callable[[Ref], Header]) -> Track:
        refs, running, passes, actors, evidence, failed = stored
        step, outcome, refusal, approval = (header(ref) if ref else None for ref in refs)
        return cls(step, running, outcome, passes, refusal, approval, actors, evidence, failed)


def performer(core: pb.Core) -> Actor:
    if core.kind == kinds.DELEGATION:
        return core.delegation.to, core.delegation.actor
    return core.partition, core.actor


class PlanProgress:
    def __init__(self, contract: Contract, recall: Recall | None = None) -> None:
        self.contract = contract
        self.tracks = {node.id: Track() for node in contract.nodes}
        # The plan node that each step, refusal, approval and outcome belongs to.
        self.owner = ByNode(str, recall)

    def stored(self) -> StoredTracks:
        return {id: track.stored() for id, track in self.tracks.items() if track != Track()}

    def restore(self, stored: StoredTracks, header: Callable[[Ref], Header]) -> None:
        self.tracks |= {id: Track.of(track, header) for id, track in stored.items()}

    def add(self, header: Header) -> None:
        core, judged = header.core, header.judged
        if core.kind in kinds.ABOUT_FIRST_PARENT:
            if (id := self.owner.get(header.parents[0])) is not None:
                self._annotate(id, header)
        elif judged.kind in kinds.STEPS - {kinds.APPROVAL} and core.name in self.tracks:
            self.owner[header.ref] = core.name
            track = self.tracks[core.name]
            track.approval = None
            if core.kind == kinds.REFUSAL:
                track.refusal = header
            else:
                track.step, track.running, track.refusal = header, True, None
                track.actors |= {(core.partition, core.actor), performer(core)}

    def state(self, id: str) -> str:
        track = self.tracks[id]
        if self.halted(id):
            return HALTED
        if track.running:
            return AUTHORIZED
        if self.succeeded(id):
            checked = all(
                self.succeeded(node.id) and not self.halted(node.id) and not self.owed(node.id)
                for node in self.contract.nodes
                if node.role == "verifier" and id in node.verifier_for
            )
            sound = not any(map(self.halted, self.ancestors(id)))
            return VERIFIED if checked and sound and not self.owed(id) else OBSERVED
        if track.refusal is not None:
            return DENIED
        return PROPOSED if track.outcome is None else OBSERVED

    def succeeded(self, id: str) -> bool:
        """A loop has, once an outcome is named after one of its exit conditions."""
        outcome, node = self.tracks[id].outcome, self.contract.node(id)
        if outcome is None or outcome.core.outcome.status != "ok":
            return False
        return node.role != "loop" or outcome.core.name in node.exit_conditions

    def halted(self, id: str) -> bool:
        track = self.tracks[id]
        if track.outcome is None:
            return track.failed_evidence
        return (
            track.failed_evidence
            or track.outcome.core.outcome.status != "ok"
            or (track.passes >= self.most_passes(id) and not self.succeeded(id))
        )

    def most_passes(self, id: str) -> int:
        node = self.contract.node(id)
        return (node.max_iterations or 1) if node.role == "loop" else 1

    def owed(self, id: str, type: str | None = None) -> list[str]:
        """The required outside evidence that the node still lacks."""
        track = self.tracks[id]
        # Such a node is admitted only on another actor's approval.
        approved = track.step is not None and self.is_gate(id)
        return [
            anchor.id
            for anchor in self.contract.anchors
            if anchor.required
            and id in anchor.nodes
            and type in (None, anchor.type)
            and anchor.id not in track.evidence
            and not (approved and anchor.type == "human")
        ]

    def is_gate(self, id: str) -> bool:
        node = self.contract.node(id)
        return node.role == "human_gate" or node.authority == "HUMAN"

    def parents(self, id: str) -> list[str]:
        node = self.contract.node(id)
        return [*node.depends_on, *node.control_after]

    def ancestors(self, id: str) -> set[str]:
        found: set[str] = set()
        unvisited = [id]
        while unvisited:
            new = set(self.parents(unvisited.pop())) - found
            found |= new
            unvisited.extend(new)
        return found

    def artifacts(self, parent: str, child: str) -> list[str]:
        """What the data edge carries, sorted as a link's `takes` is."""
        made = self.contract.node(parent).produces
        return sorted(key for key in self.contract.node(child).consumes if key in made)

    def _checks_own_work(self, id: str, actor: Actor) -> bool:
        node = self.contract.node(id)
        targets = node.verifier_for if node.role == "verifier" else ()
        return any(not actor[1] or actor in self.tracks[target].actors for target in targets)

    def _annotate(self, id: str, header: Header) -> None:
        core, track = header.core, self.tracks[id]
        actor = (core.partition, core.actor)
        match core.kind:
            case kinds.APPROVAL:
                self.owner[header.ref], track.approval = id, header
            case kinds.DISPATCH:
                track.actors.add(actor)
            case kinds.OUTCOME if track.running and _is_about(header, track.step):
                self.owner[header.ref], track.running, track.refusal = id, False, None
                if not core.outcome.resolved:
                    track.actors.add(actor)
                if core.outcome.status == "retry":
                    track.step = None
                else:
                    track.outcome, track.evidence = header, set()
                    track.passes += 1
                    track.failed_evidence |= core.outcome.resolved and self._checks_own_work(
                        id, actor
                    )
            case kinds.VERIFICATION if core.verification.status != "passed":
                track.failed_evidence = True
            case kinds.VERIFICATION if _is_about(header, track.outcome):
                if core.actor and actor not in track.actors:
                    track.evidence.update(core.verification.evidence)


def _is_about(annotation: Header, subject: Header | None) -> bool:
    return subject is not None and annotation.parents[0] == subject.ref
