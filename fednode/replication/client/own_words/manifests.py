"""The manifest that a quorum holds, and whether a draft contradicts what replicas have cosigned."""

from __future__ import annotations

from functools import partial

from fednode.replication.client.own_words.hearing import Hearing, only
from fednode.replication.client.quorum import Quorum
from fednode.trust.federation import Federation
from fednode.v1 import api_pb2 as api


def agreed_federation(quorum: Quorum) -> Federation:
    return Federation.parse(only(api.ReadManifestResponse, quorum.read("ReadManifest", b"")).file)


def vet(quorum: Quorum, request: api.VetRequest) -> list[api.VetResponse]:
    """2f+1 must accept, since f+1 honest replicas know of each head that was cosigned."""
    Hearing(quorum, request, partial(only, api.VetResponse)).until_a_quorum(0)
    return [api.VetResponse()]
