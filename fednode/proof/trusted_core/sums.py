"""The sums that an entry opens, checked against the tallies of its header."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal

from fednode.errors import BadProof, Malformed
from fednode.graph.commitments import field_commitment
from fednode.graph.hashing import algorithm_of
from fednode.graph.header import Header
from fednode.graph.tallies import read_sum, tallies_of
from fednode.v1 import node_pb2 as pb


def opened_sums(openings: Sequence[pb.Field], header: Header) -> dict[str, Decimal]:
    """By the name of each one's total."""
    algorithm = algorithm_of(header.core.body)
    committed = {tally.total.name: tally.sum for tally in tallies_of(header.core)}
    sums, previous = {}, ""
    for one in openings:
        if one.name <= previous or one.commitment or len(one.salt) != algorithm.salt_size:
            raise Malformed("an entry's sums are not sorted, distinct and open")
        sums[one.name], previous = read_sum(one), one.name
        if field_commitment(one, algorithm) != committed.get(one.name):
            raise BadProof(f"the header commits to no such sum of the total {one.name!r:.100}")
    return sums
