"""Bundles from replicas. Verifying is not enough: a liar's could open more, and still be sound.

Invariant: a bundle's records are those that f+1 replicas gave. Only proofs about heads may be one
replica's own, and those have been verified and carry nothing else.
"""

from __future__ import annotations

import hashlib
import io
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import BinaryIO, cast

from fednode.errors import BadProof, FednodeError, NotFound, Untrusted
from fednode.proof.bundle_request import Ask
from fednode.proof.trusted_core.framing import read_records
from fednode.proof.verifier import read_bundle, verify_stream
from fednode.replication.client.own_words.anchors import agreed_anchor
from fednode.replication.client.own_words.hearing import Hearing, only
from fednode.replication.client.own_words.manifests import agreed_federation
from fednode.replication.client.quorum import Quorum
from fednode.tlog.note import Note
from fednode.trust.chainfile import join_notes
from fednode.trust.federation import Federation
from fednode.v1 import api_pb2 as api
from fednode.v1 import bundle_pb2 as pb

# An erasure or a new manifest may reach one replica before it answers, and another after.
_TRIES = 4
_CHUNK_BYTES = 2**20


@dataclass
class _Copy:
    file: BinaryIO
    # What the replica said of it.
    last: api.DiscloseResponse
    # The same for all honest replicas' copies.
    meaning: bytes


def disclose(quorum: Quorum, request: api.DiscloseRequest) -> Iterator[api.DiscloseResponse]:
    """All replicas disclose as of one anchor, so commits that go on do not make them differ."""
    ask = Ask.of(request.ask)
    for _ in range(_TRIES):
        federation = agreed_federation(quorum)
        note = agreed_anchor(quorum, request, federation).vouched_note.to_bytes()
        with ExitStack() as files:
            hearing = Hearing(quorum, request, partial(_download, ask, files), anchor=note)
            copies = hearing.heard.values()
            hearing.until(partial(_backed, copies, quorum.liars), 0)
            if copy := _best(_backed(copies, quorum.liars), federation):
                copy.file.seek(0)
                while chunk := copy.file.read(_CHUNK_BYTES):
                    yield api.DiscloseResponse(chunk=chunk, unwitnessed=copy.last.unwitnessed)
                yield copy.last
                return
    raise hearing.shortfall()


def fork_proof(quorum: Quorum, request: api.ExportForkRequest) -> list[api.ExportForkResponse]:
    """It must convict, under a manifest that f+1 gave."""

    def take(pages: Iterator[bytes]) -> tuple[bytes, bytes]:
        file = only(api.ExportForkResponse, pages).file
        leading = takewhile(lambda one: one.HasField("manifest"), read_records(io.BytesIO(file)))
        if not (notes := [Note.parse(one.manifest) for one in leading]):
            raise BadProof("its proof has no manifest")
        manifest = join_notes(notes)
        federation = Federation.parse(manifest)
        origin = verify_stream(io.BytesIO(file), federation).convicted
        if not origin or federation.history.terms[origin][0].entry.prefix != request.partition:
            raise NotFound(f"its proof does not convict {request.partition}")
        return manifest, file

    def backed() -> bytes | None:
        given = list(hearing.heard.values())
        manifests = [manifest for manifest, _ in given]
        return next((file for one, file in given if manifests.count(one) > quorum.liars), None)

    hearing = Hearing(quorum, request, take)
    hearing.until(backed, 0)
    if (file := backed()) is None:
        raise hearing.shortfall()
    return [api.ExportForkResponse(file=file)]


def _download(ask: Ask, files: ExitStack, pages: Iterator[bytes]) -> _Copy:
    with ExitStack() as own:
        file, last = own.enter_context(tempfile.TemporaryFile()), api.DiscloseResponse()
        for last in map(api.DiscloseResponse.FromString, pages):
            file.write(last.chunk)
        last.ClearField("chunk")
        file.seek(0)
        meaning = hashlib.sha256(_digest(last.SerializeToString()))
        for record in read_records(file):
            if (part := _common_part(record, ask)) is not None:
                meaning.update(_digest(part.SerializeToString()))
        files.push(own.pop_all())
    return _Copy(file, last, meaning.digest())


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _common_part(record: pb.Record, ask: Ask) -> pb.Record | None:
    """Each replica learns of others' anchors, and dates its own, at its own time."""
    match record.WhichOneof("record"):
        case "consistency":
            return None
        case "head" | "inclusion" | "census" if ask.period and ask.show:
            return pb.Record(census=pb.CensusProof(lineage=record.census.lineage))
        case "prefix" if record.prefix.size not in ask.since:
            return None
    return record


def _backed(copies: Iterable[_Copy], liars: int) -> list[_Copy]:
    alike = defaultdict(list)
    for copy in copies:
        alike[copy.meaning].append(copy)
    return next((group for group in alike.values() if len(group) > liars), [])


def _best(copies: list[_Copy], federation: Federation) -> _Copy | None:
    """A liar's may be unsound, or lack a proof that an honest one's has."""
    if len({_digest_of(copy.file) for copy in copies}) == 1:
        return copies[0]
    sound = []
    for copy in copies:
        with suppress(FednodeError):
            sound.append((_witnessed_heads(copy.file, federation), copy))
    return max(sound, key=lambda one: one[0])[1] if sound else None


def _digest_of(file: BinaryIO) -> bytes:
    file.seek(0)
    return hashlib.file_digest(cast("io.BufferedRandom", file), "sha256").digest()


def _witnessed_heads(file: BinaryIO, federation: Federation) -> int:
    """Raises unless it is sound, and no signature line of its own could hide a value."""
    file.seek(0)
    reading = read_bundle(file, federation)
    if not reading.is_sound:
        raise BadProof("its bundle is not sound")
    file.seek(0)
    witnessed = set()
    for record in read_records(file):
        if note := record.consistency.note or (record.head.census and record.head.note):
            # A head of a retired key counts through a later one, as the reading has shown.
            with suppress(Untrusted):
                head = federation.check_head(note)
                if head.vouched_note.to_bytes() != note:
                    raise BadProof("its bundle has a signature line that counts for nothing")
                if head.has_quorum:
                    witnessed.add(head.checkpoint)
    return len(witnessed) - len(reading.reader.findings.noted)
