"""A peer that admits or refuses each step of an AI agent, and can prove afterwards what ran.

Names load on first use, so that verifying a bundle loads neither gRPC nor trio.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fednode.errors import FednodeError, InDoubt, StepFailed
    from fednode.graph.node import Declined, Diverged, Node, Refused
    from fednode.graph.values import Unencodable
    from fednode.partition.proposal import Parent, Proposal
    from fednode.proof.audit import Audit, audit
    from fednode.proof.report import Report
    from fednode.proof.verifier import verify
    from fednode.sdk.async_forms import aaudit, afetch, aopen, averify
    from fednode.sdk.fetching import fetch
    from fednode.sdk.governed import carry, governed
    from fednode.sdk.job import Job
    from fednode.sdk.peer import Peer, connect, open
    from fednode.sdk.plan_runner import PlanRunner
    from fednode.sdk.plan_status import PlanStatus
    from fednode.sdk.plan_work import Work
    from fednode.sdk.run import Run
    from fednode.sdk.step import Step

__all__ = [
    "Audit",
    "Declined",
    "Diverged",
    "FednodeError",
    "InDoubt",
    "Job",
    "Node",
    "Parent",
    "Peer",
    "PlanRunner",
    "PlanStatus",
    "Proposal",
    "Refused",
    "Report",
    "Run",
    "Step",
    "StepFailed",
    "Unencodable",
    "Work",
    "aaudit",
    "afetch",
    "aopen",
    "audit",
    "averify",
    "carry",
    "connect",
    "fetch",
    "governed",
    "open",
    "verify",
]

_HOMES = {
    "errors": ("FednodeError", "InDoubt", "StepFailed"),
    "graph.node": ("Declined", "Diverged", "Node", "Refused"),
    "graph.values": ("Unencodable",),
    "partition.proposal": ("Parent", "Proposal"),
    "proof.audit": ("Audit", "audit"),
    "proof.report": ("Report",),
    "proof.verifier": ("verify",),
    "sdk.async_forms": ("aaudit", "afetch", "aopen", "averify"),
    "sdk.fetching": ("fetch",),
    "sdk.governed": ("carry", "governed"),
    "sdk.job": ("Job",),
    "sdk.peer": ("Peer", "connect", "open"),
    "sdk.plan_runner": ("PlanRunner",),
    "sdk.plan_status": ("PlanStatus",),
    "sdk.plan_work": ("Work",),
    "sdk.run": ("Run",),
    "sdk.step": ("Step",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                globals()[name] = value = getattr(import_module(f"fednode.{module}"), name)
                return value
        if name == "errors":
            return import_module("fednode.errors")
        raise AttributeError(f"module 'fednode' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
