"""Making this partition's anchors, and collecting their cosignatures. Commits never wait for it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial

from fednode.errors import BadSignature, Damaged, NoAnswer
from fednode.federation.anchoring.newest import AnchorBook
from fednode.federation.anchoring.signer import HeadSigner
from fednode.federation.background_errors import COSIGNING
from fednode.federation.environment import World
from fednode.federation.peer_calls import Contacts
from fednode.federation.witness.external import OutsideWitnesses
from fednode.graph.times import SECOND
from fednode.partition.census import take_census
from fednode.partition.partition import Partition
from fednode.tlog.checkpoint import TIME_BYTES, cosigned_at
from fednode.tlog.frontier import Frontier
from fednode.tlog.note import Note, SignatureLine
from fednode.trust.heads import VerifiedHead
from fednode.trust.manifest import PartitionEntry
from fednode.v1 import peer_pb2 as rpc

# The witness's size may move between our asking and our proving.
_TRIES = 4


class Anchoring:
    def __init__(
        self,
        partition: Partition,
        signer: HeadSigner,
        book: AnchorBook,
        contacts: Contacts,
        world: World,
    ) -> None:
        self._partition = partition
        self._signer = signer
        self._book = book
        self._contacts = contacts
        self._world = world
        self._lock = threading.Lock()
        self.outside = OutsideWitnesses(partition, signer, book, contacts, world)

    @property
    def newest(self) -> VerifiedHead | None:
        return self._book.of(self._partition.entry.origin).newest

    @property
    def is_behind(self) -> bool:
        newest = self.newest
        return self._partition.store.size > (0 if newest is None else newest.size)

    def anchor(self) -> VerifiedHead:
        """Covers all that is committed. An idle log does not grow."""
        with self._lock:
            newest = self.newest
            if newest is not None and not self.is_behind:
                return newest
            self._signer.require_clearance()
            return self._anchor_at(self._log_with_census())

    def _log_with_census(self) -> Frontier:
        return take_census(self._partition.store, self._partition.events)

    def _anchor_at(self, log: Frontier) -> VerifiedHead:
        head = self._partition.federation.check_head(self._signer.sign(log).note)
        self._book.add(head)
        return head

    def collect(self, *, patient: bool = False, max_age: float | None = None) -> VerifiedHead:
        """Asks the witnesses that have not cosigned the newest anchor, until it has a quorum.

        `patient` is for background work, which spares the witnesses that were lately silent.
        Cosignatures older than `max_age` seconds are renewed, if the log has been idle since.
        """
        anchor = self._require_newest()
        renews = max_age is not None and not self.is_behind
        oldest = int(self._world.clock() / SECOND - (max_age or 0)) if renews else 0
        asks: dict[str, Callable[[], None]] = {
            **{one.prefix: partial(self._ask, one, anchor) for one in self._signer.witnesses()},
            **{
                one.name: partial(self.outside.ask_cosignature, one, anchor)
                for one in self.outside.listed()
            },
        }
        tasks = [
            partial(self._contacts.troubles.attempt, COSIGNING, name, ask)
            for name, ask in asks.items()
            if anchor.cosigned.get(name, -1) < oldest
            and (not patient or self._contacts.is_due(name))
        ]

        def has_enough() -> bool:
            best = self._best_from(anchor)
            return best.has_quorum and (best.as_of is None or best.as_of >= oldest)

        if not self._signer.frozen:
            self._world.fan_out(tasks, has_enough)
        return self._best_from(anchor)

    def _best_from(self, anchor: VerifiedHead) -> VerifiedHead:
        witnessed = self._book.of(anchor.origin).witnessed
        if witnessed is not None and witnessed.size >= anchor.size:
            return witnessed
        return self._require_newest()

    def _require_newest(self) -> VerifiedHead:
        newest = self.newest
        if newest is None:
            raise Damaged(f"{self._partition.prefix} has no anchor")
        return newest

    def _ask(self, witness: PartitionEntry, anchor: VerifiedHead) -> None:
        if witness.replicas:
            lines = self._of_replicas(witness, anchor)
        else:
            lines = self._cosignature(witness, anchor)
        if lines:
            cosigned = anchor.vouched_note.with_lines(lines).to_bytes()
            self._book.add(self._partition.federation.check_head(cosigned))

    def _of_replicas(self, witness: PartitionEntry, anchor: VerifiedHead) -> list[SignatureLine]:
        """A quorum's earliest time counts, so an early one is not left to decide it."""
        lines: list[SignatureLine] = []
        began, troubles = self._world.clock() // SECOND, self._contacts.troubles

        def ask(server: PartitionEntry) -> None:
            lines.extend(self._cosignature(server, anchor))

        def is_fresh() -> bool:
            times = [int.from_bytes(line.signature[:TIME_BYTES], "big") for line in lines[:]]
            return sum(seconds >= began for seconds in times) >= witness.witness_key.needed

        attempt = partial(troubles.attempt, COSIGNING)
        tasks = [partial(attempt, one.name, partial(ask, one)) for one in witness.servers]
        self._world.fan_out(tasks, is_fresh)
        if len(lines) < witness.witness_key.needed:
            problems = (troubles.problem(COSIGNING, one.name) for one in witness.servers)
            why = "; ".join(dict.fromkeys(filter(None, problems)))
            raise NoAnswer(f"only {len(lines)} replicas of {witness.prefix} cosigned: {why}")
        return lines[:]

    def _cosignature(self, server: PartitionEntry, anchor: VerifiedHead) -> list[SignatureLine]:
        seen_size = self._signer.seen_by.get(server.name, 0)
        for _ in range(_TRIES):
            old, new = sorted((seen_size, anchor.size))
            request = rpc.WitnessRequest(
                anchor=anchor.vouched_note.to_bytes(),
                seen_size=seen_size,
                consistency=self._signer.prove([old], new)[0].hashes,
            )
            reply = self._contacts.call(server, request, rpc.WitnessResponse)
            seen_size = self._signer.hear(server.name, reply.seen)
            if reply.cosigned:
                cosigned = Note.parse(reply.cosigned)
                if cosigned.text != anchor.note.text:
                    raise BadSignature(f"{server.name} cosigned another head than ours")
                is_sound = cosigned_at(cosigned, server.witness_key) is not None
                return cosigned.lines_of(server.witness_key) if is_sound else []
        return []
