"""Which rule judges which method's answers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from google.protobuf.message import Message

from fednode.replication.client.own_words import anchors, bundles, manifests, status
from fednode.replication.client.quorum import Quorum
from fednode.rpc.methods import method_for

RULES: dict[str, Callable[[Quorum, Any], Iterable[Message]]] = {
    "Status": status.status,
    "ListMembers": status.members,
    "Anchor": anchors.anchor,
    "FindAnchors": anchors.of_others,
    "Disclose": bundles.disclose,
    "ExportFork": bundles.fork_proof,
    "Vet": manifests.vet,
}


def own_word(quorum: Quorum, request: Message) -> Iterator[bytes]:
    for page in RULES[method_for(request).name](quorum, request):
        yield page.SerializeToString()
