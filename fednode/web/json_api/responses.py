"""What each answer holds, for the type checker and the OpenAPI document."""

from __future__ import annotations

from typing import Annotated, Any, Literal, TypedDict

from msgspec import Meta


class OutcomeSoFar(TypedDict):
    ref: str
    status: str


class _OfAResend(TypedDict, total=False):
    same_sending: Annotated[
        Literal[True], Meta(description="It was admitted for this `sending`, and for no other.")
    ]


class AdmittedStep(_OfAResend):
    """The step may run, unless it is `replayed`: then it was admitted before, and may have run."""

    ref: str
    replayed: bool
    outcome: OutcomeSoFar | None


class StoredRef(TypedDict):
    ref: str


class Approvers(TypedDict):
    approved: Literal[True]
    approvers: list[str]


class RowEnvelope(TypedDict):
    depth: int
    zones: list[str]
    partitions: list[str]
    labels: list[str]
    history: str


class _RowExtras(TypedDict, total=False):
    types: dict[str, Any]


class JsonRow(_RowExtras):
    """As `fednode query --json` prints it."""

    ref: str
    kind: str
    lineage: str
    seq: int
    name: str
    actor: str
    zone: str
    time: str
    parents: list[str]
    takes: dict[str, list[str]]
    under: str | None
    observed: bool
    audience: list[str]
    clears: list[str]
    fields: dict[str, Any]
    encodings: Annotated[
        dict[str, Literal["base64", "repr"]],
        Meta(description="The fields whose text stands for bytes, or for what JSON cannot hold."),
    ]
    withheld: list[str]
    erased: list[str]
    record: dict[str, Any]
    decision: dict[str, Any] | None
    outcome: OutcomeSoFar | None
    envelope: RowEnvelope
    index: int | None


class NodePage(TypedDict):
    nodes: list[JsonRow]
    next: Annotated[str | None, Meta(description="The `after` of the next page, if there is one.")]


class AcceptedJob(TypedDict):
    lineage: str
    request: JsonRow


class _RefusalKeys(TypedDict, total=False):
    ref: str
    rules: list[str]
    reason: str
    approvable: bool
    denied_by: str
    note: str
    detail: Annotated[str, Meta(description="What an engine said of a rule that it could not run.")]
    totals: list[dict[str, Any]]


class ErrorBody(_RefusalKeys):
    """Only the code `refused` comes with the optional keys. It always has the first four."""

    code: str
    message: str
    remedy: str
