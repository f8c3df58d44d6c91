"""The table of operations, which both the router and the OpenAPI document read."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fednode.web.json_api import approving, reading, requests, responses, writing


class Operation(NamedTuple):
    id: str
    method: str
    # Its last segment may be a parameter, in braces.
    path: str
    # Its docstring is the operation's summary.
    work: Callable[..., object]
    # The body of a POST, or the parameters of a GET.
    takes: type[requests.Given]
    gives: type
    status: int = 201

    @property
    def parameter(self) -> str:
        return self.path.partition("{")[2].removesuffix("}")


OPERATIONS = (
    Operation("step", "POST", "/v1/steps", writing.step, requests.NewStep, responses.AdmittedStep),
    Operation(
        "outcome", "POST", "/v1/outcomes", writing.outcome, requests.NewOutcome, responses.StoredRef
    ),
    Operation(
        "label", "POST", "/v1/labels", writing.label, requests.NewLabels, responses.StoredRef
    ),
    Operation(
        "delegate",
        "POST",
        "/v1/delegations",
        writing.delegation,
        requests.NewDelegation,
        responses.AdmittedStep,
    ),
    Operation(
        "accept", "POST", "/v1/jobs", writing.job, requests.NewJob, responses.AcceptedJob, 200
    ),
    Operation(
        "reply", "POST", "/v1/replies", writing.reply, requests.NewReply, responses.AdmittedStep
    ),
    Operation(
        "receive", "POST", "/v1/results", writing.result, requests.NewResult, responses.JsonRow
    ),
    Operation(
        "waitForAnswer",
        "GET",
        "/v1/approvals/{refusal}",
        approving.wait,
        requests.OneRefusal,
        responses.Approvers,
        200,
    ),
    Operation(
        "approve",
        "POST",
        "/v1/approvals",
        approving.approve,
        requests.NewAnswer,
        responses.StoredRef,
    ),
    Operation(
        "deny", "POST", "/v1/denials", approving.deny, requests.NewAnswer, responses.StoredRef
    ),
    Operation(
        "query", "GET", "/v1/nodes", reading.nodes, requests.SomeNodes, responses.NodePage, 200
    ),
    Operation(
        "get", "GET", "/v1/nodes/{ref}", reading.node, requests.OneNode, responses.JsonRow, 200
    ),
)
