"""Witnesses outside the federation, asked by the C2SP witness protocol.

Invariant: such a witness counts as heard only once it has cosigned a head that this log holds, at
the size that it now names. A bare size, a 404 or a lagging copy for monitors clears nothing.
Only `add-checkpoint` is needed, and no question signs a head but the empty one.
"""

from __future__ import annotations

import logging
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple

from fednode.errors import (
    BadSignature,
    Disputed,
    FednodeError,
    Malformed,
    NoAnswer,
    StorageFailure,
    Unreachable,
)
from fednode.federation.anchoring.newest import AnchorBook
from fednode.federation.anchoring.signer import HeadSigner, OwnHead
from fednode.federation.environment import World
from fednode.federation.peer_calls import Contacts
from fednode.partition.partition import Partition
from fednode.store.transaction import Transaction
from fednode.tlog.checkpoint import Checkpoint, cosigned_at
from fednode.tlog.merkle import EMPTY_ROOT, MAX_SIZE
from fednode.tlog.note import Note, SignatureLine
from fednode.tlog.signing import sign_note
from fednode.tlog.witness_protocol import ADD_CHECKPOINT, origin_hash, read_size, write_request
from fednode.trust.heads import VerifiedHead
from fednode.trust.manifest import OutsideWitness

# The witness's size may move between our asking and our proving.
_TRIES = 4
_REASONS: dict[int, str] = {
    HTTPStatus.FORBIDDEN: "it lacks this log or its key",
    HTTPStatus.NOT_FOUND: "it does not follow this log, or the URL is wrong",
    HTTPStatus.CONFLICT: "it has cosigned another history",
    HTTPStatus.UNPROCESSABLE_ENTITY: "it has cosigned another history",
}
_DISAGREES = (HTTPStatus.CONFLICT, HTTPStatus.UNPROCESSABLE_ENTITY)
_log = logging.getLogger(__name__)


class LastCosigned(NamedTuple):
    """A head that the log's key and the witness have signed, or else the witness's bare word."""

    note: bytes = b""
    # It says that it has a head of this size, and nothing shows that this log holds that one.
    unproven_size: int = 0


class OutsideWitnesses:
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
        # By witness and origin, the size that it last cosigned for us.
        self._sizes: dict[tuple[str, str], int] = {}
        self._alerts: dict[str, str] = {}
        signer.on_signed = self._keep_signed

    def listed(self) -> list[OutsideWitness]:
        """Only those that the manifest gives this partition, with a URL, are ever contacted."""
        known = self._partition.federation.current.outside_witnesses
        named = (known.get(name) for name in self._partition.entry.witnesses)
        return [witness for witness in named if witness is not None and witness.url]

    def ask_last_seen(self, witness: OutsideWitness) -> None:
        """Cosigning a head that we have already signed shows that it saw nothing later."""
        self._ask(witness, self._partition.entry.origin)

    def ask_cosignature(self, witness: OutsideWitness, anchor: VerifiedHead) -> None:
        """Offers a newer anchor of that log in its place, if there is one by now."""
        self._ask(witness, anchor.origin)

    def last_cosigned(self, witness: OutsideWitness) -> LastCosigned:
        """For a recovery. A bare size may open a gap, and can never show that there is none."""
        origin = self._partition.entry.origin
        empty = self._empty_head(origin)
        status, body = self._offer(witness, 0, empty)
        if status == HTTPStatus.OK:
            _cosignature(witness, empty, body)
            return LastCosigned()
        size = read_size(body) if status == HTTPStatus.CONFLICT else None
        # The old log must be able to end past it.
        if not size or size >= MAX_SIZE:
            raise _refused(witness, status)
        if cosigned := self._cosigned_from(witness, origin, size):
            return LastCosigned(cosigned.to_bytes())
        with suppress(FednodeError):
            status, body = self._call(witness, f"{origin_hash(origin)}/checkpoint", None)
            shown = self._partition.federation.check_head(body)
            is_last = shown.origin == origin and shown.size >= size
            if status == HTTPStatus.OK and is_last and cosigned_at(shown.note, witness.key):
                return LastCosigned(body)
        _log.warning(
            "%s says, with no signature, that it cosigned %s at size %d. Nothing shows that this "
            "store contains that head, so the recovery admits a gap",
            witness.name,
            origin,
            size,
        )
        return LastCosigned(unproven_size=size)

    def _ask(self, witness: OutsideWitness, origin: str) -> None:
        self._signer.check_not_frozen()
        with self._contacts.recording(witness.name, any_error=True):
            old = self._sizes.pop((witness.name, origin), 0)
            for _ in range(_TRIES):
                named = self._submit(witness, origin, old)
                if named is None:
                    return
                old = named
            raise NoAnswer(f"{witness.name} keeps naming another size")

    def _submit(self, witness: OutsideWitness, origin: str, old: int) -> int | None:
        """Returns the size to try from next, or None when the witness has cosigned."""
        anchor = self._book.of(origin).newest
        size = 0 if anchor is None else anchor.size
        if old > size:
            raise self._ahead(witness, origin, old)
        note = self._empty_head(origin) if anchor is None else anchor.vouched_note
        status, body = self._offer(witness, old, note)
        if status == HTTPStatus.CONFLICT and (named := read_size(body)) not in (None, old):
            return named
        if status == HTTPStatus.UNPROCESSABLE_ENTITY and (
            proven := self._prove_shown(witness, origin, old, body)
        ):
            return proven
        if status != HTTPStatus.OK:
            if status in _DISAGREES:
                self._inspect(witness, origin)
            raise _refused(witness, status)
        cosigned = note.with_lines([_cosignature(witness, note, body)])
        if anchor is not None:
            self._book.add(self._partition.federation.check_head(cosigned.to_bytes()))
        self._sizes[witness.name, origin] = size
        self._signer.hear(witness.name, note.to_bytes())
        return None

    def _prove_shown(self, witness: OutsideWitness, origin: str, old: int, refusal: bytes) -> int:
        """Submits the later head that a refusal shows, and gives its size if it is cosigned.

        Or a relay, by passing on a head with no proof, could keep the witness from being heard.
        """
        signed = refusal.partition(b"\n\n")[2]
        try:
            note = Note.parse(signed)
            head = Checkpoint.parse(note.text)
            if head.origin != origin or head.size <= old:
                return 0
            if not self._signer.holds(head):
                self._signer.check_held(self._partition.federation.check_head(signed))
        except FednodeError:
            self._signer.check_not_frozen()
            return 0
        status, _ = self._offer(witness, old, note)
        return head.size if status == HTTPStatus.OK else 0

    def _offer(self, witness: OutsideWitness, old: int, note: Note) -> tuple[int, bytes]:
        """With the log's own lines alone: a few ML-DSA cosignatures overfill a request."""
        head = Checkpoint.parse(note.text)
        proof = self._signer.prove([old], head.size)[0].hashes if 0 < old < head.size else ()
        bare = Note(note.text, tuple(line for line in note.lines if line.name == head.origin))
        return self._call(witness, ADD_CHECKPOINT, write_request(old, proof, bare))

    def _keep_signed(self, head: OwnHead) -> None:
        """Whoever is given a head can submit it, and then only one as large can ask the witness."""
        if not self.listed():
            return
        key = _signed_key(self._partition.entry.origin)

        def keep(transaction: Transaction) -> None:
            kept = transaction.meta.get(key)
            if not kept or _size_of(Note.parse(kept.encode())) <= head.size:
                transaction.meta.set(key, head.note.decode())

        # Without it a witness may go unheard, and no more.
        with suppress(StorageFailure):
            self._partition.store.write(keep)

    def _cosigned_from(self, witness: OutsideWitness, origin: str, size: int) -> Note | None:
        """Tests the size that it names with the smallest head, signed earlier, that covers it."""
        with self._partition.store.reading() as tables:
            kept = tables.meta.get(_signed_key(origin))
        notes = [anchor.vouched_note for anchor in self._book.of(origin) if anchor is not None]
        notes += [Note.parse(kept.encode())] if kept else []
        for note in sorted({one.text: one for one in notes}.values(), key=_size_of):
            head = Checkpoint.parse(note.text)
            # At the same size no proof is needed, so an anchor that came by gossip serves too.
            if head.size == size or (head.size > size and self._signer.holds(head)):
                status, body = self._offer(witness, size, note)
                if status == HTTPStatus.OK:
                    return note.with_lines([_cosignature(witness, note, body)])
                if status not in _DISAGREES:
                    raise _refused(witness, status)
        return None

    def _empty_head(self, origin: str) -> Note:
        """A question that only a signed head can put. Every history extends this one."""
        key = self._world.keys.log_signer(self._partition.entry)
        return sign_note(Note(Checkpoint(origin, 0, EMPTY_ROOT).text), key)

    def _ahead(self, witness: OutsideWitness, origin: str, size: int) -> FednodeError:
        claim = f"{witness.name} says that it has seen {origin} at size {size}"
        shown = self._cosigned_from(witness, origin, size) or self._inspect(witness, origin)
        if shown is not None and _size_of(shown) >= size:
            # Someone else gave it a head that we signed for an exchange.
            self._signer.hear(witness.name, shown.to_bytes())
            return Unreachable(f"{claim}, so it can cosign only the next anchor")
        # The size is unsigned, so it freezes nothing.
        alert = f"{claim}, past our newest anchor: this may be an old copy, or its key stolen"
        if self._alerts.get(witness.name) != alert:
            self._alerts[witness.name] = alert
            _log.error("%s", alert)
        return Disputed(alert)

    def _inspect(self, witness: OutsideWitness, origin: str) -> Note | None:
        """What it shows monitors, if this log holds that. A signed head that it lacks freezes."""
        try:
            status, body = self._call(witness, f"{origin_hash(origin)}/checkpoint", None)
            if status != HTTPStatus.OK:
                return None
            note = Note.parse(body)
            head = Checkpoint.parse(note.text)
            if head.origin != origin:
                return None
            if not self._signer.holds(head):
                self._signer.check_held(self._partition.federation.check_head(body))
            return None if cosigned_at(note, witness.key) is None else note
        except FednodeError:
            # The endpoint is optional, so its failure must not hide the reason for asking.
            self._signer.check_not_frozen()
            return None

    def _call(self, witness: OutsideWitness, path: str, body: bytes | None) -> tuple[int, bytes]:
        url = f"{(witness.url or '').rstrip('/')}/{path}"
        return self._world.transport.http(url, body, self._world.call_deadline)


def _signed_key(origin: str) -> str:
    return f"largest signed {origin}"


def _size_of(note: Note) -> int:
    return Checkpoint.parse(note.text).size


def _refused(witness: OutsideWitness, status: int) -> Unreachable:
    reason = _REASONS.get(status, "it cannot cosign now")
    return Unreachable(f"{witness.name} answered with the status {status}: {reason}")


def _cosignature(witness: OutsideWitness, note: Note, answer: bytes) -> SignatureLine:
    """Any other line is dropped, so that an answer cannot replace another witness's."""
    with suppress(Malformed):
        answered = Note.parse(note.text + b"\n" + answer)
        line = answered.line_of(witness.key)
        if line is not None and cosigned_at(answered, witness.key):
            return line
    raise BadSignature(f"{witness.name} answered with no cosignature by its key in the manifest")
