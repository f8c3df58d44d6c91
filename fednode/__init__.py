"""A peer that admits or refuses each step of an AI agent, and can prove afterwards what ran.

Names load on first use, so that verifying a bundle loads neither gRPC nor trio.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fednode.errors import FednodeError, InDoubt, StepFailed
    from fednode.graph.fields.values import Unencodable
    from fednode.graph.node import Declined, Diverged, Node, RefusalAnswer, Refused
    from fednode.graph.proposal import Parent, Proposal
    from fednode.proof.rerun.audit import Audit, audit
    from fednode.proof.verification_report import Report
    from fednode.proof.verifier import verify
    from fednode.sdk.async_forms import aaudit, afetch, aopen, averify
    from fednode.sdk.client.fetch import fetch
    from fednode.sdk.client.runs import RunSummary
    from fednode.sdk.peer import Peer, connect, open
    from fednode.sdk.plans.runner import PlanRunner
    from fednode.sdk.plans.status import PlanStatus
    from fednode.sdk.plans.work import Work
    from fednode.sdk.run.functions import carry, governed
    from fednode.sdk.run.job import Job
    from fednode.sdk.run.run import Run
    from fednode.sdk.run.step import Step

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
    "RefusalAnswer",
    "Refused",
    "Report",
    "Run",
    "RunSummary",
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
    "graph.fields.values": ("Unencodable",),
    "graph.node": ("RefusalAnswer", "Declined", "Diverged", "Node", "Refused"),
    "graph.proposal": ("Parent", "Proposal"),
    "proof.rerun.audit": ("Audit", "audit"),
    "proof.verification_report": ("Report",),
    "proof.verifier": ("verify",),
    "sdk.async_forms": ("aaudit", "afetch", "aopen", "averify"),
    "sdk.client.fetch": ("fetch",),
    "sdk.client.runs": ("RunSummary",),
    "sdk.peer": ("Peer", "connect", "open"),
    "sdk.plans.runner": ("PlanRunner",),
    "sdk.plans.status": ("PlanStatus",),
    "sdk.plans.work": ("Work",),
    "sdk.run.functions": ("carry", "governed"),
    "sdk.run.job": ("Job",),
    "sdk.run.run": ("Run",),
    "sdk.run.step": ("Step",),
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
