"""A manifest's replicas, as tokens and grants list them."""

from __future__ import annotations

from fednode.rpc.credentials import ReplicaAddress
from fednode.trust.certificate import der_to_pem
from fednode.trust.manifest import PartitionEntry


def addresses_of(entry: PartitionEntry) -> tuple[ReplicaAddress, ...]:
    return tuple(
        ReplicaAddress(one.name, one.api_address, der_to_pem(one.certificate).decode())
        for one in entry.replicas
    )
