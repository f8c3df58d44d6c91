"""For each log, its newest anchor and its newest anchor with a quorum.

Adding is a join: whatever the order in which anchors and cosignatures arrive, peers that have
heard the same ones hold the same bytes.
"""

from __future__ import annotations

import logging
import threading
from typing import NamedTuple

from fednode.errors import FednodeError, Untrusted
from fednode.federation.anchoring import dated
from fednode.federation.gossip import Rumours
from fednode.federation.witness.first_seen import Sightings
from fednode.federation.witness.watcher import Forks
from fednode.partition.partition import Partition
from fednode.proof.forks import fork_proof
from fednode.store.transaction import Transaction
from fednode.tlog.checkpoint import Checkpoint
from fednode.tlog.note import Note, SignatureLine
from fednode.trust.heads import VerifiedHead
from fednode.v1 import peer_pb2 as rpc

_log = logging.getLogger(__name__)


class Anchors(NamedTuple):
    newest: VerifiedHead | None = None
    witnessed: VerifiedHead | None = None


class AnchorBook:
    def __init__(
        self, partition: Partition, rumours: Rumours, forks: Forks, sightings: Sightings
    ) -> None:
        self._partition = partition
        self._rumours = rumours
        self._forks = forks
        self._sightings = sightings
        self._logs: dict[str, Anchors] = {}
        self.changed = threading.Condition()
        self.reload()

    def of(self, origin: str) -> Anchors:
        return self._logs.get(origin, Anchors())

    def reload(self) -> None:
        """Judges the stored anchors by the manifest that is now in force."""
        with self.changed:
            with self._partition.store.reading() as tables:
                notes = tables.heads.anchors()
            # Readers take no lock, so a log must never look empty on the way.
            logs = dict.fromkeys(self._logs, Anchors())
            for note in notes:
                try:
                    head = self._partition.federation.check_head(note)
                except FednodeError as error:
                    if not self._was_dropped_before(note, error):
                        _log.warning("a stored anchor no longer counts: %s", error)
                else:
                    logs[head.origin] = self._joined(logs.get(head.origin, Anchors()), head)
            for origin, anchors in logs.items():
                self._publish(origin, anchors)

    def add(self, head: VerifiedHead) -> None:
        origin = head.origin
        with self.changed:
            before = self.of(origin)
            if any(one is not None and one.note == head.note for one in before):
                return
            for rival in before:
                if rival is not None and rival.size == head.size and rival.root != head.root:
                    self._forks.add(fork_proof(_note(rival), _note(head)))
            after = self._joined(before, head)
            if list(map(_note, after)) == list(map(_note, before)):
                return
            kept = [one for one in after if one is not None]

            def save(transaction: Transaction) -> None:
                for one in kept:
                    transaction.heads.put_anchor(origin, one.size, _note(one))
                transaction.heads.keep_only_anchors(origin, (kept[0].size, kept[-1].size))
                if head.partition != self._partition.prefix:
                    self._sightings.see_head(head, transaction)
                elif after.witnessed is not None:
                    dated.keep(transaction, after.witnessed, before.witnessed)

            self._partition.store.write(save)
            self._publish(origin, after)

    def _was_dropped_before(self, note: bytes, error: FednodeError) -> bool:
        """A version that ends a term may disown an anchor. That is news only when it is joined."""
        if not isinstance(error, Untrusted):
            return False
        head = Checkpoint.parse(Note.parse(note).text)
        held = [one.checkpoint for one in self.of(head.origin) if one is not None]
        return head not in held and bool(self._partition.federation.recorded_heads(head.origin))

    def _joined(self, held: Anchors, head: VerifiedHead) -> Anchors:
        for one in held:
            if one is not None and one.checkpoint == head.checkpoint:
                merged = _merged(one.vouched_note, head.vouched_note).to_bytes()
                head = (
                    one if merged == _note(one) else self._partition.federation.check_head(merged)
                )
                break
        return Anchors(
            _later(held.newest, head),
            _later(held.witnessed, head) if head.has_quorum else held.witnessed,
        )

    def _publish(self, origin: str, anchors: Anchors) -> None:
        self._logs[origin] = anchors
        newest, witnessed = map(_note, anchors)
        self._rumours.put(f"anchor {origin}", rpc.Rumour(anchor=newest) if newest else None)
        older = rpc.Rumour(anchor=witnessed) if witnessed not in (b"", newest) else None
        self._rumours.put(f"witnessed {origin}", older)
        self.changed.notify_all()


def _later(held: VerifiedHead | None, head: VerifiedHead) -> VerifiedHead:
    return held if held is not None and (held.size, held.root) > (head.size, head.root) else head


def _merged(*notes: Note) -> Note:
    """A cosignature starts with its time, so a key's greatest line is its newest."""
    lines: dict[tuple[str, bytes], SignatureLine] = {}
    for line in sorted(
        (line for note in notes for line in note.lines), key=lambda one: one.signature
    ):
        lines[line.name, line.key_id] = line
    # The log's own line is the shorter, and comes first.
    order = sorted(lines.values(), key=lambda line: (len(line.signature), line.name, line.key_id))
    return Note(notes[0].text).with_lines(order)


def _note(head: VerifiedHead | None) -> bytes:
    return b"" if head is None else _merged(head.vouched_note).to_bytes()
