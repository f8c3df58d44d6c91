"""Small, well-formed cores."""

from fednode.graph import kinds
from fednode.graph.hashing import SHA3_512, SHA256
from fednode.v1 import node_pb2 as pb

ALGORITHMS = {"bank.example": SHA256, "vendor.example": SHA3_512, "third.example": SHA256}


def core_of(parents=(), *, partition="bank.example", kind=kinds.TOOL, **fields):
    defaults = {
        "version": 1,
        "lineage": f"{partition}/run",
        "name": "step",
        "zone": "default",
        "body": ALGORITHMS[partition].digest(b"body"),
        "parents": [parent.ref.link(partition) for parent in parents],
        "decision": pb.Decision() if kind in kinds.STEPS else None,
    }
    if kind == kinds.DELEGATION:
        defaults["delegation"] = pb.Delegation(to="vendor.example")
    if kind == kinds.MUTATION:
        defaults["mutation"] = pb.Mutation(field="limit")
    return pb.Core(partition=partition, kind=kind, **(defaults | fields))
