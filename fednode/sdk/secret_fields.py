"""Puts the peer's keyed digest in the place of each secret, as a proposal is sent."""

from __future__ import annotations

import re

from fednode.errors import UnencodableField
from fednode.graph.forms import UNBOUND_PREFIX
from fednode.graph.values import JSON, UNBOUND
from fednode.sdk.endpoint import Endpoint
from fednode.v1 import api_pb2 as api

_UNKEYED = re.compile(UNBOUND_PREFIX.encode() + rb"([0-9a-f]{64})")


def with_digests(endpoint: Endpoint, proposal: api.Proposal) -> api.Proposal:
    unbound = [field for field in proposal.fields[:] if field.encoding == UNBOUND]
    if not unbound:
        return proposal
    if proposal.queued:
        raise UnencodableField(
            f"field {unbound[0].name!r} holds a secret, which no worker could read back",
            remedy="Queue the secret's name, and have the worker look it up.",
        )
    found = sorted({one for field in unbound for one in _UNKEYED.findall(field.value)})
    request = api.DigestSecretsRequest(
        lineage=proposal.lineage,
        kind=proposal.kind,
        name=proposal.name,
        actor=proposal.actor,
        hashes=[bytes.fromhex(one.decode()) for one in found],
    )
    digests = endpoint.call(request, api.DigestSecretsResponse).digests
    keyed = dict(zip(found, digests, strict=True))
    bound = api.Proposal()
    bound.CopyFrom(proposal)
    for field in bound.fields:
        if field.encoding == UNBOUND:
            field.encoding = JSON
            field.value = _UNKEYED.sub(
                lambda match: f"fednode:secret:{keyed[match[1]].hex()}".encode(), field.value
            )
    return bound
