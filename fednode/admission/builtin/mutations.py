"""A governed field changes only under the policy in force, and from its current value."""

from __future__ import annotations

from collections.abc import Iterator

from fednode.admission.case import Case, builtin
from fednode.admission.state import STATE
from fednode.v1 import node_pb2 as pb


def mutation_failures(case: Case, policy_id: bytes) -> Iterator[pb.Failure]:
    mutation = case.core.mutation
    if not policy_id or mutation.policy != policy_id:
        yield builtin("policy", "A mutation must be authorised by the policy in force.")
    current = case.cite(STATE, mutation.field)
    if mutation.prior != (b"" if current is None else current.ref.id):
        yield builtin("prior-value", "The prior value is stale. Read the field again.")
