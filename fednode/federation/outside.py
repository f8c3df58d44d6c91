"""Witnesses outside the federation, asked by the C2SP witness protocol.

Invariant: such a witness counts as heard only once it has cosigned a head that this log holds, at
the size that it now names. A bare size, a 404 or a lagging copy for monitors clears nothing.
"""

from __future__ import annotations

import logging
from contextlib import suppress
from http import HTTPStatus

from fednode.errors import BadSignature, Disputed, FednodeError, Malformed, NoAnswer, Unreachable
from fednode.federation.anchor_book import AnchorBook
from fednode.federation.contacts import Contacts
from fednode.federation.signer import Signer
from fednode.federation.world import World
from fednode.partition.partition import Partition
from fednode.tlog.checkpoint import Checkpoint, cosigned_at
from fednode.tlog.merkle import EMPTY_ROOT
from fednode.tlog.note import Note, SignatureLine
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
_log = logging.getLogger(__name__)


class OutsideWitnesses:
    def __init__(
        self,
        partition: Partition,
        signer: Signer,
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

    def last_cosigned(self, witness: OutsideWitness) -> bytes:
        """For a recovery, which needs the signed head itself. Empty if it has cosigned none."""
        origin = self._partition.entry.origin
        question = write_request(0, [], self._empty_head(origin))
        status, body = self._call(witness, ADD_CHECKPOINT, question)
        size = read_size(body) if status == HTTPStatus.CONFLICT else None
        if status == HTTPStatus.OK:
            return b""
        for anchor in self._book.of(origin):
            if anchor is not None and anchor.size == size and witness.name in anchor.cosigned:
                return anchor.vouched_note.to_bytes()
        status, body = self._call(witness, f"{origin_hash(origin)}/checkpoint", None)
        if (
            size is None
            or status != HTTPStatus.OK
            or Checkpoint.parse(Note.parse(body).text).size < size
        ):
            raise Unreachable(f"{witness.name} does not show the last head that it cosigned")
        return body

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
        proof = self._signer.prove([old], size)[0].hashes
        status, body = self._call(witness, ADD_CHECKPOINT, write_request(old, proof, note))
        if status == HTTPStatus.CONFLICT and (named := read_size(body)) not in (None, old):
            return named
        if status == HTTPStatus.UNPROCESSABLE_ENTITY and (
            proven := self._prove_shown(witness, origin, old, body)
        ):
            return proven
        if status != HTTPStatus.OK:
            if status in (HTTPStatus.CONFLICT, HTTPStatus.UNPROCESSABLE_ENTITY):
                self._inspect(witness, origin)
            reason = _REASONS.get(status, "it cannot cosign now")
            raise Unreachable(f"{witness.name} answered with the status {status}: {reason}")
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
        proof = self._signer.prove([old], head.size)[0].hashes
        status, _ = self._call(witness, ADD_CHECKPOINT, write_request(old, proof, note))
        return head.size if status == HTTPStatus.OK else 0

    def _empty_head(self, origin: str) -> Note:
        """A question that only a signed head can put. Every history extends this one."""
        key = self._world.keys.log_signer(self._partition.entry)
        return Note(Checkpoint(origin, 0, EMPTY_ROOT).text).sign(key)

    def _ahead(self, witness: OutsideWitness, origin: str, size: int) -> FednodeError:
        claim = f"{witness.name} says that it has seen {origin} at size {size}"
        shown = self._inspect(witness, origin)
        if shown is not None and Checkpoint.parse(shown.text).size >= size:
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


def _cosignature(witness: OutsideWitness, note: Note, answer: bytes) -> SignatureLine:
    """Any other line is dropped, so that an answer cannot replace another witness's."""
    with suppress(Malformed):
        answered = Note.parse(note.text + b"\n" + answer)
        line = answered.line_of(witness.key)
        if line is not None and cosigned_at(answered, witness.key):
            return line
    raise BadSignature(f"{witness.name} answered with no cosignature by its key in the manifest")
