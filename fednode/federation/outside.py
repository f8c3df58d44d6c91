"""Witnesses outside the federation, asked by the C2SP witness protocol."""

from __future__ import annotations

import base64
import hashlib
import logging

from fednode.errors import BadSignature, FednodeError, Malformed, NoAnswer
from fednode.federation.anchor_book import AnchorBook
from fednode.federation.contacts import Contacts
from fednode.federation.signer import Signer
from fednode.federation.world import World
from fednode.partition.partition import Partition
from fednode.tlog.note import Note
from fednode.trust.heads import VerifiedHead
from fednode.trust.manifest import OutsideWitness

_TRIES = 4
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
        self._sizes: dict[tuple[str, str], int] = {}

    def listed(self) -> list[OutsideWitness]:
        """Only those that the manifest gives this partition, with a URL, are ever contacted."""
        known = self._partition.federation.current.outside_witnesses
        named = (known.get(name) for name in self._partition.entry.witnesses)
        return [witness for witness in named if witness is not None and witness.url]

    def ask_last_seen(self, witness: OutsideWitness) -> None:
        """Cosigning an anchor that we have already signed shows that it saw nothing later."""
        newest = self._book.of(self._partition.entry.origin).newest
        if newest is None:
            with self._contacts.recording(witness.name):
                self._hear_checkpoint(witness, may_be_new=True)
        else:
            self.ask_cosignature(witness, newest)

    def ask_cosignature(self, witness: OutsideWitness, anchor: VerifiedHead) -> None:
        with self._contacts.recording(witness.name, any_error=True):
            for _ in range(_TRIES):
                if self._submit(witness, anchor):
                    return
            raise NoAnswer(f"{witness.name} keeps naming another size")

    def _submit(self, witness: OutsideWitness, anchor: VerifiedHead) -> bool:
        old = self._sizes.get((witness.name, anchor.origin), 0)
        if old > anchor.size:
            del self._sizes[witness.name, anchor.origin]
            # The size is unsigned, so it freezes nothing until the signed head is seen.
            _log.warning("%s claims to have seen %s at size %d", witness.name, anchor.origin, old)
            self._hear_checkpoint(witness, may_be_new=False)
            raise FednodeError(f"{witness.name} has seen a later head than our newest anchor")
        proof = self._signer.prove([old], anchor.size)[0].hashes
        lines = [
            b"old %d" % old,
            *map(base64.b64encode, proof),
            b"",
            anchor.vouched_note.to_bytes(),
        ]
        status, body = self._call(witness, "add-checkpoint", b"\n".join(lines))
        if status == 409 and body.strip().isdigit() and len(body) < 20:
            self._sizes[witness.name, anchor.origin] = int(body)
            return False
        if status != 200:
            self._hear_checkpoint(witness, may_be_new=False)
            raise FednodeError(f"{witness.name} answered with the status {status}")
        note = anchor.vouched_note.with_lines(Note.parse(anchor.note.text + b"\n" + body).lines)
        cosigned = self._partition.federation.check_head(note.to_bytes())
        if witness.name not in cosigned.cosigned:
            raise BadSignature(f"{witness.name} answered with no cosignature by its key")
        self._sizes[witness.name, anchor.origin] = anchor.size
        self._book.add(cosigned)
        self._signer.hear(witness.name, anchor.vouched_note.to_bytes())
        return True

    def _hear_checkpoint(self, witness: OutsideWitness, *, may_be_new: bool) -> None:
        digest = hashlib.sha256(self._partition.entry.origin.encode()).hexdigest()
        status, body = self._call(witness, f"{digest}/checkpoint", None)
        if status == 200 and body:
            self._signer.hear(witness.name, body)
        elif may_be_new and status == 404:
            self._signer.hear(witness.name, b"")
        elif may_be_new:
            raise Malformed(f"{witness.name} answered with the status {status}")

    def _call(self, witness: OutsideWitness, path: str, body: bytes | None) -> tuple[int, bytes]:
        url = f"{(witness.url or '').rstrip('/')}/{path}"
        return self._world.transport.http(url, body, self._world.call_deadline)
