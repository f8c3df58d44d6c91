"""Anchors, which a client checks against the manifest itself."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from fednode.errors import BadProof, FednodeError
from fednode.replication.client.own_words.hearing import Hearing, only
from fednode.replication.client.own_words.manifests import agreed_federation
from fednode.replication.client.quorum import Quorum
from fednode.trust.federation import Federation
from fednode.trust.heads import VerifiedHead
from fednode.v1 import api_pb2 as api

Anchoring = api.AnchorRequest | api.DiscloseRequest


def anchor(quorum: Quorum, request: api.AnchorRequest) -> Iterator[api.AnchorResponse]:
    head = agreed_anchor(quorum, request, agreed_federation(quorum))
    yield api.AnchorResponse(
        note=head.vouched_note.to_bytes(),
        size=head.size,
        cosignatures=len(head.cosigned),
        quorum=head.quorum,
        witnessed=head.has_quorum,
    )


def agreed_anchor(quorum: Quorum, request: Anchoring, federation: Federation) -> VerifiedHead:
    """It covers all that was acknowledged, verifies, and is an anchor by the word of f+1."""
    size = only(api.WaitResponse, quorum.read("Wait", b"")).size

    def take(pages: Iterator[bytes]) -> VerifiedHead:
        head = federation.check_head(only(api.AnchorResponse, pages).note)
        entry = federation.entry(quorum.partition)
        if entry is None or head.origin != entry.origin or head.size < size:
            raise BadProof("its anchor is not the partition's newest")
        return head

    hearing = Hearing(quorum, request, take, covers=size)
    heads = hearing.until_a_quorum(0)
    for head in sorted(heads, key=_worth, reverse=True):
        named = sum(one.checkpoint == head.checkpoint for one in heads)
        if named > quorum.liars or _is_confirmed(quorum, request, head):
            return head
    raise hearing.shortfall()


def of_others(quorum: Quorum, request: api.FindAnchorsRequest) -> list[api.FindAnchorsResponse]:
    """A witnessed anchor proves itself, so the newest that any replica knows is taken."""
    federation = agreed_federation(quorum)
    entries = filter(None, map(federation.entry, sorted(set(request.partitions))))
    found: dict[str, list[VerifiedHead]] = {entry.origin: [] for entry in entries}

    def take(pages: Iterator[bytes]) -> list[VerifiedHead]:
        notes = only(api.FindAnchorsResponse, pages).notes[: len(found)]
        return [head for head in map(federation.check_head, notes) if head.has_quorum]

    for heads in Hearing(quorum, request, take).until_a_quorum():
        for head in heads:
            found.get(head.origin, []).append(head)
    newest = (max(heads, key=lambda one: one.size) for heads in found.values() if heads)
    return [api.FindAnchorsResponse(notes=[one.vouched_note.to_bytes() for one in newest])]


def _worth(head: VerifiedHead) -> tuple[bool, int, int, int]:
    """So that a liar gains nothing by leaving cosignatures out, or by giving stale ones."""
    return head.has_quorum, head.as_of or 0, len(head.cosigned), -head.size


def _is_confirmed(quorum: Quorum, request: Anchoring, head: VerifiedHead) -> bool:
    """While commits go on, each replica may have anchored at another census."""
    take, note = partial(only, api.AnchorResponse), head.vouched_note.to_bytes()
    hearing = Hearing(quorum, type(request)(), take, anchor=note)
    try:
        hearing.until(lambda: len(hearing.heard) > quorum.liars, 0)
    except FednodeError:
        quorum.check_open()
    return len(hearing.heard) > quorum.liars
