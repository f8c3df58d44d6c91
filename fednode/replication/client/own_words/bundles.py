"""Bundles and fork proofs for an operator, in which no replica has a free hand."""

from __future__ import annotations

import io
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from fednode.errors import BadProof, NotFound
from fednode.proof import bundle
from fednode.proof.bundle_request import Ask
from fednode.proof.forks import check_fork
from fednode.proof.trusted_core.framing import read_records
from fednode.replication.client.copies import BundleCopy, alike, best, plain_note, read_copy
from fednode.replication.client.own_words.anchors import agreed_anchor
from fednode.replication.client.own_words.hearing import Hearing, only
from fednode.replication.client.own_words.manifests import agreed_federation
from fednode.replication.client.quorum import Quorum
from fednode.v1 import api_pb2 as api
from fednode.v1 import bundle_pb2 as pb

# An erasure or a new manifest may reach one replica before it answers, and another after.
_TRIES = 4


def disclose(quorum: Quorum, request: api.DiscloseRequest) -> Iterator[api.DiscloseResponse]:
    """All replicas disclose as of one anchor, so commits that go on do not make them differ."""
    ask = Ask.of(request.ask)

    def backed() -> list[BundleCopy]:
        return alike((copy for copy, _ in hearing.heard.values()), quorum.liars)

    for _ in range(_TRIES):
        federation = agreed_federation(quorum)
        note = plain_note(agreed_anchor(quorum, request, federation))
        with ExitStack() as files:
            hearing = Hearing(quorum, request, partial(_download, ask, files), anchor=note)
            hearing.until(backed, 0)
            if copy := best(backed(), ask, federation, files):
                last = next(
                    said for one, said in hearing.heard.values() if one.meaning == copy.meaning
                )
                for chunk in copy.chunks():
                    yield api.DiscloseResponse(chunk=chunk, unwitnessed=last.unwitnessed)
                yield last
                return
    raise hearing.shortfall()


def fork_proof(quorum: Quorum, request: api.ExportForkRequest) -> list[api.ExportForkResponse]:
    """One replica's will do if it convicts. It is written anew, with only what was verified."""
    federation = agreed_federation(quorum)

    def take(pages: Iterator[bytes]) -> pb.Fork | None:
        try:
            file = only(api.ExportForkResponse, pages).file
        except NotFound:
            # Or a liar, with one that has not heard of it yet, could hide it.
            return None
        given = (one.fork for one in read_records(io.BytesIO(file)) if one.HasField("fork"))
        fork = check_fork(next(given, pb.Fork()), federation)
        if federation.history.terms[fork.larger.origin][0].entry.prefix != request.partition:
            raise BadProof(f"its proof does not convict {request.partition}")
        return fork.proof

    heard = Hearing(quorum, request, take).until_a_quorum()
    if not (proofs := [one for one in heard if one is not None]):
        raise NotFound(
            f"the replicas of {quorum.partition} have no fork proof for {request.partition!r:.200}",
            remedy="There is one only where `fednode status` says, or once said, forked.",
        )
    records = [pb.Record(manifest=note) for note in federation.notes_after(1)]
    records.append(pb.Record(fork=max(proofs, key=proofs.count)))
    return [api.ExportForkResponse(file=b"".join(bundle.encode(records)))]


def _download(
    ask: Ask, files: ExitStack, pages: Iterator[bytes]
) -> tuple[BundleCopy, api.DiscloseResponse]:
    """With what the replica said of it."""
    with ExitStack() as own:
        file, last = own.enter_context(tempfile.TemporaryFile()), api.DiscloseResponse()
        for last in map(api.DiscloseResponse.FromString, pages):
            file.write(last.chunk)
        last.ClearField("chunk")
        copy = read_copy(file, ask, last.SerializeToString(), is_anchor_given=True)
        files.push(own.pop_all())
    return copy, last
