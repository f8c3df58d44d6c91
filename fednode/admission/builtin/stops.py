"""No step is admitted under a revoked policy, or in a closed run."""

from __future__ import annotations

from collections.abc import Iterator

from fednode.admission.builtin.authority import is_bare_no
from fednode.admission.case import Case, builtin
from fednode.admission.state import CLOSED, REVOCATION
from fednode.v1 import node_pb2 as pb


def revocation_failures(case: Case, policy_id: bytes) -> Iterator[pb.Failure]:
    if policy_id and case.cite(REVOCATION) and not is_bare_no(case):
        yield builtin("policy", "The policy in force was revoked, and no other has been set.")


def closed_run_failures(case: Case) -> Iterator[pb.Failure]:
    if case.cite(CLOSED):
        yield builtin("closed", "The run is closed, and takes no more steps.")
