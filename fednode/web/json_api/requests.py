"""What each request may hold. These types check it, and the OpenAPI document is made from them."""

from __future__ import annotations

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from fednode.errors import InvalidInput
from fednode.graph.names import MAX_LINEAGE_CHARS, MAX_NAME_CHARS
from fednode.graph.proposal import MAX_KEY_CHARS

MOST_WAIT_SECONDS = 30
MOST_NODES = 1000

_REF = Meta(min_length=1, description="A whole ref.")
RefText = Annotated[str, _REF]
Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_CHARS)]
Lineage = Annotated[
    str, Meta(min_length=1, max_length=MAX_LINEAGE_CHARS, examples=["bank.example/payments/run-1"])
]
Key = Annotated[str, Meta(min_length=1, max_length=MAX_KEY_CHARS)]
Time = Annotated[
    str, Meta(min_length=1, description="ISO 8601, Unix seconds, or a span such as 1h.")
]
Values = Annotated[dict[str, Any], Meta(description="Any JSON. Numbers keep every digit.")]
Encodings = Annotated[
    dict[str, Literal["base64"]], Meta(description="The fields whose text stands for raw bytes.")
]
StepKind = Literal[
    "prompt",
    "tool",
    "mutation",
    "zone_transition",
    "delegation",
    "reply",
    "close",
    "binding",
    "dispatch",
    "verification",
]


class Given(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class DataEdge(Given, kw_only=True):
    """A parent, and the names of the fields that the step takes from it."""

    ref: str
    takes: list[Name] = []


class OwnPredicate(Given, kw_only=True):
    language: Literal["cel", "datalog"]
    source: str


class ProposalKeys(Given, kw_only=True):
    fields: Values | None = None
    encodings: Encodings | None = None
    key: Annotated[Key | None, Meta(description="Makes a resend safe. It is permanent.")] = None
    sending: Annotated[
        Annotated[str, Meta(min_length=16, max_length=128)] | None,
        Meta(description="Random, and repeated only in resends that follow a lost answer."),
    ] = None
    actor: Name | None = None
    zone: Name | None = None
    labels: list[Name] | None = None
    clears: list[Name] | None = None
    share_with: list[str] | None = None
    parents: Annotated[
        list[str | DataEdge] | None,
        Meta(description="Refs, or keys of the same run. With none, the step follows its run."),
    ] = None
    run_labels: Annotated[
        bool | None,
        Meta(description="Whether it has its run's labels. It does unless it names parents."),
    ] = None
    predicate: str | OwnPredicate | None = None
    under: RefText | None = None
    idempotent: bool | None = None


class NewStep(ProposalKeys, kw_only=True):
    lineage: Lineage
    kind: StepKind
    name: Name
    record: Annotated[dict[str, Any] | None, Meta(description="Its kind's typed record.")] = None
    queued: bool | None = None
    observed: Annotated[
        bool | None, Meta(description="It has happened already, so no rule judges it.")
    ] = None


class NewDelegation(ProposalKeys, kw_only=True):
    lineage: Lineage
    name: Name
    to: Annotated[str | None, Meta(description="The delegate's partition.")] = None
    delegate: Annotated[Name | None, Meta(description="The actor there.")] = None
    scope: Annotated[list[Name] | None, Meta(description="Globs of the steps allowed.")] = None
    expires: Time | Annotated[int, Meta(ge=0)] | None = None


class NewReply(ProposalKeys, kw_only=True):
    delegation: RefText
    status: Literal["done", "refused", "failed"] | None = None


class NewOutcome(Given, kw_only=True):
    """Name the step by `step`, or by `lineage` and `key`."""

    step: RefText | None = None
    lineage: Lineage | None = None
    key: Key | None = None
    status: Literal["ok", "failed", "refused", "interrupted"] | None = None
    fields: Values | None = None
    encodings: Encodings | None = None
    labels: list[Name] | None = None
    actor: Name | None = None
    inside: Annotated[
        list[RefText] | None,
        Meta(description="The outcomes of steps that ran inside it, whose labels it gets."),
    ] = None


class NewLabels(Given, kw_only=True):
    step: RefText
    labels: list[Name]


class NewJob(Given, kw_only=True):
    delegation: RefText


class NewResult(Given, kw_only=True):
    ref: Annotated[str, Meta(min_length=1, description="A reply, or its delegation.")]


class NewAnswer(Given, kw_only=True):
    refusal: RefText
    actor: Name | None = None
    note: str | None = None


class OneRefusal(Given, kw_only=True):
    refusal: RefText
    wait: Annotated[float, Meta(ge=0, le=MOST_WAIT_SECONDS, description="In seconds.")] = 0


class OneNode(Given, kw_only=True):
    ref: RefText


class SomeNodes(Given, kw_only=True):
    lineage: Lineage | None = None
    kind: Name | None = None
    name: Name | None = None
    actor: Name | None = None
    zone: Name | None = None
    since: Time | None = None
    until: Time | None = None
    at: Annotated[int, Meta(ge=0, le=2**53, description="A size of the log.")] | None = None
    key: Annotated[Key | None, Meta(description="Its newest attempt. Needs `lineage`.")] = None
    pending: Literal["waiting", "queued", "overdue", "running"] | None = None
    ancestors_of: RefText | None = None
    descendants_of: RefText | None = None
    newest: (
        Annotated[int, Meta(ge=1, lt=2**32, description="Among so many of the run's newest.")]
        | None
    ) = None
    headers_only: Annotated[bool, Meta(description="Leave out the fields.")] = False
    after: Annotated[RefText | None, Meta(description="The last page's `next`.")] = None
    limit: Annotated[int, Meta(ge=1, le=MOST_NODES)] = 100


G = TypeVar("G", bound=Given)


def checked(value: Any, shape: type[G], *, from_text: bool = False) -> G:
    """`from_text` is for parameters, whose numbers and flags come as text."""
    try:
        given = msgspec.convert(value, shape, strict=not from_text)
        # It reads the text "null" as None, which would drop a filter.
        nulls = [name for name in value if getattr(given, name) is None] if from_text else []
        if not nulls:
            return given
        fault = f"`{nulls[0]}` cannot be null"
    except msgspec.ValidationError as error:
        fault = str(error)
    except UnicodeError:
        fault = "a key or a choice contains a lone surrogate"
    keys = ", ".join(shape.__struct_fields__) or "none"
    raise InvalidInput(
        f"the request is wrong: {fault:.300}",
        remedy=f"Its {'parameters' if from_text else 'keys'} are: {keys}. "
        "GET /v1/openapi.json gives the values that each takes.",
    )
