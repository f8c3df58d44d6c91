"""A node as programs read it."""

from __future__ import annotations

import base64
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import Any

from fednode.errors import FednodeError
from fednode.graph import kinds
from fednode.graph.fields.values import (
    FIGURES_START,
    NOT_SHOWN,
    RESERVED_PREFIX,
    TYPES_FIELD,
    Unencodable,
    decode_fields,
    decode_value,
)
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.graph.times import format_time, to_datetime
from fednode.v1 import node_pb2 as pb

Fields = Sequence[pb.Field]


@dataclass(frozen=True)
class Envelope:
    depth: int
    zones: list[str]
    partitions: list[str]
    labels: list[str]
    history: str


class Node:
    """One record in the graph. Two are equal when their refs are."""

    def __init__(
        self,
        header: Header,
        fields: Fields | Callable[[], Fields] = (),
        *,
        index: int | None = None,
        key: str | None = None,
        outcome: Header | None = None,
        erased: Collection[str] = (),
    ) -> None:
        self._erased = erased
        self.header = header
        # Known only for a node that was read from its own peer.
        self.key = key
        self.index = index
        self._fields = fields
        self._outcome = outcome

    def __getstate__(self) -> dict[str, Any]:
        """A message's own list of fields cannot be pickled."""
        return vars(self) | {"_fields": list(self.encoded_fields)}

    @cached_property
    def ref(self) -> str:
        """Its partition and hash."""
        return str(self.header.ref)

    @property
    def partition(self) -> str:
        """Its owner."""
        return self.header.ref.partition

    @property
    def kind(self) -> str:
        """Such as `tool` or `outcome`."""
        return self.header.core.kind

    @property
    def lineage(self) -> str:
        """Its run."""
        return self.header.core.lineage

    @property
    def seq(self) -> int:
        """Its position in that run, from 0."""
        return self.header.core.seq

    @property
    def name(self) -> str:
        """The step's name."""
        return self.header.core.name

    @property
    def actor(self) -> str:
        """Who acted."""
        return self.header.core.actor

    @property
    def zone(self) -> str:
        """Its trust zone."""
        return self.header.core.zone

    @property
    def time(self) -> datetime:
        """A `datetime`, in UTC."""
        return to_datetime(self.header.core.time)

    @property
    def parents(self) -> list[str]:
        """Their refs."""
        return [str(parent) for parent in self.header.parents]

    @property
    def observed(self) -> bool:
        """Whether it was imported afterwards, and passed no gate."""
        return self.header.core.observed

    @property
    def under(self) -> str | None:
        """The delegation that it acts under."""
        return None if self.header.under is None else str(self.header.under)

    @property
    def encoded_fields(self) -> Fields:
        return self._fields() if callable(self._fields) else self._fields

    @property
    def fields(self) -> dict[str, Any]:
        """The open fields' values."""
        return decode_fields(self.encoded_fields, Decimal)

    @property
    def types(self) -> dict[str, Any]:
        """The classes in each argument, which an approval binds too.

        Only a step or a refusal has any.
        """
        for field in self.encoded_fields if self.kind != "outcome" else ():
            if field.name == TYPES_FIELD and not field.commitment:
                return types if isinstance(types := decode_value(field), dict) else {}
        return {}

    @property
    def withheld(self) -> list[str]:
        """The names of fields that are closed, and not known to be erased."""
        return [name for name in self._closed if name not in self._erased]

    @property
    def erased(self) -> list[str]:
        """The names of erased fields."""
        return [name for name in self._closed if name in self._erased]

    @property
    def _closed(self) -> list[str]:
        return [
            field.name
            for field in self.encoded_fields
            if field.commitment and not field.name.startswith(RESERVED_PREFIX)
        ]

    @property
    def envelope(self) -> Envelope:
        """Its ancestry's `labels`, `zones`, `partitions`, `depth` and `history`."""
        stored = self.header.envelope
        return Envelope(
            depth=stored.depth,
            zones=list(stored.zones),
            partitions=list(stored.partitions),
            labels=list(stored.labels),
            history=stored.history.hex(),
        )

    @property
    def record(self) -> dict[str, Any]:
        """Its kind's typed record."""
        return record_view(self.header.core)

    @property
    def decision(self) -> dict[str, Any] | None:
        """What admission read, for a step or a refusal."""
        core = self.header.judged
        if not core.HasField("decision"):
            return None
        decision = core.decision
        return {
            "policy": _local_ref(core, decision.policy),
            "cites": [
                {"role": cite.role, "name": cite.name, "ref": _local_ref(core, cite.id)}
                for cite in decision.cites
            ],
            "engines": list(decision.engines),
            "warnings": list(decision.warnings),
        }

    @property
    def outcome(self) -> dict[str, str] | None:
        """The `ref` and `status` of a step's outcome, or None if unknown.

        None does not mean that the step did not happen.
        """
        if self._outcome is None:
            return None
        return {"ref": str(self._outcome.ref), "status": self._outcome.core.outcome.status}

    def to_json(self) -> dict[str, Any]:
        """Its row, as `--json` prints it, but that a decimal is always text."""
        core = self.header.core
        # A decimal is text here, since most readers of JSON would round a number.
        values = decode_fields(self.encoded_fields, str)
        return {
            "ref": self.ref,
            "kind": core.kind,
            "lineage": core.lineage,
            "seq": core.seq,
            "name": core.name,
            "actor": core.actor,
            "zone": core.zone,
            "time": format_time(core.time),
            "parents": self.parents,
            "takes": {
                str(Ref.of(link, core.partition)): list(link.takes)
                for link in core.parents
                if link.takes
            },
            "under": self.under,
            "observed": core.observed,
            "audience": list(core.audience),
            "clears": list(core.clears),
            "fields": {
                name: base64.b64encode(value).decode() if isinstance(value, bytes) else value
                for name, value in values.items()
            },
            "encodings": {
                name: "base64" if isinstance(value, bytes) else "repr"
                for name, value in values.items()
                if isinstance(value, bytes | Unencodable)
            },
            **({"types": types} if (types := self.types) else {}),
            "withheld": self.withheld,
            "erased": self.erased,
            "record": self.record,
            "decision": self.decision,
            "outcome": self.outcome,
            "envelope": asdict(self.envelope),
            "index": self.index,
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and other.header.ref == self.header.ref

    def __hash__(self) -> int:
        return hash(self.header.ref)

    def __repr__(self) -> str:
        return f"<Node {'observed ' * self.observed}{self.kind} {self.name!r} {self.ref}>"


@dataclass(frozen=True)
class TotalSum:
    """Where one sum of a total stands."""

    name: str
    per: str
    window: str
    # The actor or the run.
    holder: str
    # Without a refused step's amount. None if it is erased, or is not for this caller.
    sum: Decimal | None
    # Where a rule that refused the step compares the total with a literal.
    left: Decimal | None
    # When the window ends.
    ends: datetime | None
    erased: bool
    # It refuses steps until an operator sets or accepts it.
    waits: bool
    # What an engine said of a rule that read totals. It may quote one, so it is in no message.
    detail: str

    def to_json(self) -> dict[str, Any]:
        """Its numbers are text, which no reader rounds."""
        return asdict(self) | {
            "sum": None if self.sum is None else f"{self.sum:f}",
            "left": None if self.left is None else f"{self.left:f}",
            "ends": self.ends and f"{self.ends:%Y-%m-%dT%H:%M:%SZ}",
        }

    def figures(self) -> str:
        shown = self.to_json()
        left = f", {shown['left']} left" if shown["left"] else ""
        until = f", until {shown['ends']}" if self.ends else ""
        return f"{FIGURES_START}{shown['sum'] or 'an erased sum'}{left}{until}]"


@dataclass(frozen=True)
class RefusalAnswer:
    """What became of a refusal. Has `approved`, `approvers`, `denied_by` and `note`.

    It is true if it is approved.
    """

    approved: bool
    approvers: tuple[str, ...] = ()
    denied_by: str | None = None
    note: str | None = None

    def __bool__(self) -> bool:
        return self.approved


class Refused(FednodeError):
    """A step was not admitted. Has `refusal`, `rules`, `reason`, `approvable` and `totals`.

    The refusal was durable before this was raised. Once somebody has denied it, it also has
    `denial`, `denied_by` and any `note`, and is not approvable.
    """

    code = "refused"

    def __init__(
        self,
        refusal: Node,
        detail: str = "",
        totals: Sequence[TotalSum] = (),
        denial: Node | None = None,
        totals_read: Sequence[str] | None = None,
    ) -> None:
        record = refusal.header.core.refusal
        self.refusal = refusal
        self.rules = [failure.rule for failure in record.failures]
        reasons = " ".join(failure.reason for failure in record.failures)
        self.approvable = record.approvable and denial is None
        self.detail = detail
        self.denial = denial
        self.denied_by = None if denial is None else denial.actor
        note = None if denial is None else denial.fields.get("note")
        self.note = note if isinstance(note, str) and note else None
        self.reason = reasons + self._about_denial
        self.totals = {one.name: one for one in totals}
        # Those that a failed rule read. None if the peer was not asked.
        self.totals_read = None if totals_read is None else tuple(totals_read)
        super().__init__(
            f"{refusal.name!r} was refused by {', '.join(self.rules)}: {reasons}"
            + (f" ({detail})" if detail else "")
            + self._about_totals
            + self._about_denial,
            remedy=_remedy_for(refusal) if denial is None else _AFTER_DENIAL,
        )

    def with_denial(self, denial: Node | None) -> Refused:
        totals = tuple(self.totals.values())
        return Refused(self.refusal, self.detail, totals, denial, self.totals_read)

    @property
    def for_model(self) -> str:
        """The reason, for a reader who is not shown `rules` or `totals`."""
        reasons = " ".join(
            one.reason.replace(kinds.NO_REASON, f"The step does not meet the rule {one.rule!r}.")
            for one in self.refusal.header.core.refusal.failures
        )
        return reasons + self._about_totals + self._about_denial

    @property
    def _about_denial(self) -> str:
        """It comes last, since a note may end in anything."""
        if self.denial is None:
            return ""
        by = f" by {self.denied_by}" if self.denied_by else ""
        return f" Denied{by}" + (f": {self.note}" if self.note else ".")

    @property
    def _about_totals(self) -> str:
        """No field stores its figures."""
        tallied = (one.total.name for one in self.refusal.header.judged.decision.tallies)
        names = tallied if self.totals_read is None else self.totals_read
        return "".join(
            f" Total {name!r}: {self.totals[name].figures() if name in self.totals else NOT_SHOWN}"
            for name in names
        )

    def __reduce__(self) -> tuple[Any, ...]:
        totals = tuple(self.totals.values())
        return type(self), (self.refusal, self.detail, totals, self.denial, self.totals_read)


_AFTER_DENIAL = "A denial is final. Change the step, or ask again in a new run."
_REMEDIES = {
    "builtin:policy": "Have an operator run `fednode policy set`, then repeat the step.",
    "builtin:gate": "Have an operator add a [[gate]] between those zones to the policy, "
    "then repeat the step.",
    "builtin:clear": "Have an operator add a [[clear]] for that label to the policy, "
    "then repeat the step.",
    "builtin:prior-value": "Read the field with `peer.state(NAME)`, and repeat the step with "
    "that as `prior`.",
    "builtin:closed": "Repeat the step in a new run.",
    "builtin:expiry": "Ask for a new delegation, and repeat the step under it.",
}


def _remedy_for(refusal: Node) -> str:
    record = refusal.header.core.refusal
    if record.approvable:
        return f"Have an approver run `fednode approve {refusal.ref}`, then repeat the step."
    first = record.failures[0] if record.failures else pb.Failure()
    if first.rule == "builtin:approval":
        # Only the stored reason tells this rule's two checks apart.
        if first.reason.startswith("An approver"):
            return "Approve it as someone other than the step's actor: use --actor or `actor=`."
        return (
            "No approval can admit that step, so the step or the policy must change. "
            f"`fednode why {refusal.parents[0]}` names the rule that refused it."
        )
    if first.rule == "builtin:input" and "must run `fednode total " in first.reason:
        return "Have an operator set or accept that total, then repeat the step."
    if record.candidate.kind == kinds.APPROVAL and first.rule not in _REMEDIES:
        return "Ask an approver whom that rule allows, or have an operator change the policy."
    advice = _REMEDIES.get(first.rule, "Change the step so that it meets the rule, and repeat it.")
    return f"{advice} If you set an idempotency key, use a new one."


def record_view(core: pb.Core) -> dict[str, Any]:
    """The kind's typed record, as rows and policies see it."""
    match core.kind:
        case kinds.OUTCOME:
            outcome = core.outcome
            return {
                "status": outcome.status,
                "step_kind": outcome.step_kind,
                "resolved": outcome.resolved,
            }
        case kinds.REFUSAL:
            refusal = core.refusal
            return {
                "kind": refusal.candidate.kind,
                "record": record_view(refusal.candidate),
                "failures": [
                    {"rule": failure.rule, "reason": failure.reason, "cause": failure.cause}
                    for failure in refusal.failures
                ],
                "approvable": refusal.approvable,
            }
        case kinds.DELEGATION:
            terms = core.delegation
            return {
                "to": terms.to,
                "actor": terms.actor,
                "scope": list(terms.scope),
                "expires": format_time(terms.expires) if terms.expires else None,
            }
        case kinds.REPLY:
            return {"status": core.reply.status}
        case kinds.MUTATION:
            return {
                "field": core.mutation.field,
                "prior": _local_ref(core, core.mutation.prior),
                "policy": _local_ref(core, core.mutation.policy),
            }
        case kinds.ZONE_TRANSITION:
            move = core.zone_transition
            return {"source": move.source, "destination": move.destination}
        case kinds.CENSUS:
            return {"root": core.census.root.hex(), "size": core.census.size}
        case kinds.GRANT:
            return {"expires": format_time(core.grant.expires)}
        case kinds.VERIFICATION:
            found = core.verification
            return {"status": found.status, "evidence": list(found.evidence)}
        case kinds.TOTAL:
            tally = core.total.tally
            return {
                "name": tally.total.name,
                "holder": core.total.holder,
                "accepted": not tally.counted,
            }
        case kinds.CLOSE:
            return {"status": core.close.status}
    return {}


def _local_ref(core: pb.Core, id: bytes) -> str | None:
    return str(Ref(core.partition, id)) if id else None


class Declined(FednodeError):
    """A delegate refused or failed. Has `status`, `reply` and `outcome`.

    That reply is proven, and is now on record.
    """

    code = "declined"
    remedy = "Read `.reply.fields` for any reason that the delegate gave."

    def __init__(self, outcome: Node, reply: Node) -> None:
        self.outcome = outcome
        self.reply = reply
        self.status: str = reply.record["status"]
        super().__init__(f"{reply.partition} answered {outcome.name!r} with: {self.status}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.outcome, self.reply)


class Diverged(FednodeError):
    """A resumed program departed from its record.

    That is now on record too.
    """

    code = "diverged"
    remedy = (
        "To add a step to the run, give it a `key=` of its own. Otherwise run the same program, "
        'use a new lineage, or pass on_divergence="branch" to carry on.'
    )

    def __init__(self, divergence: Node, recorded: Node, how: str) -> None:
        self.divergence = divergence
        self.recorded = recorded
        self.how = how
        super().__init__(f"{divergence.name!r} is not the recorded step {recorded.ref}: {how}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.divergence, self.recorded, self.how)


# The marks of an observed span. They are labels, since no disclosure withholds those.

# Its one edge says where it ran, and nothing of what it read.
NESTED = "nesting-not-data-flow"
# Its first edge says where it ran, and the others what it read.
NESTED_WITH_FLOW = "nesting-then-data-flow"
PARENT_MISSING = "parent-span-missing"
# On both nodes of a tool call that has no span, and on a span's node that got its input or output
# from messages. What they gave is withheld and erased with MESSAGES.
FROM_MESSAGES, MESSAGES = "read-from-messages", "messages"
OF_A_CALL = ("call_id", "input", "output")


def enclosing_span(node: Node) -> str | None:
    """Any agent can set a label, so on an admitted step it must not explain an edge away."""
    core = node.header.core
    mark = NESTED if len(core.parents) == 1 else NESTED_WITH_FLOW
    return node.parents[0] if node.observed and core.parents and mark in core.labels else None


def data_parents(node: Node) -> list[str]:
    return node.parents[1:] if enclosing_span(node) else node.parents


def lacks_parent_span(node: Node) -> bool:
    return node.observed and PARENT_MISSING in node.header.core.labels


# The field that says where and when an observed step ran.
SPAN = "span"


def is_from_messages(header: Header) -> bool:
    return header.core.observed and FROM_MESSAGES in header.core.labels


def copied_from_messages(header: Header, fields: Fields) -> str:
    """The one field that messages gave a span's node, if any."""
    if is_from_messages(header) and any(one.name == SPAN for one in fields):
        return "output" if header.core.kind == kinds.OUTCOME else "input"
    return ""
