"""The typed records that a proposal may give, read from JSON."""

from __future__ import annotations

from typing import Literal

import msgspec

from fednode.errors import InvalidInput, LimitExceeded
from fednode.graph import kinds

MAX_RECORD_CHARS = 2**20


class Record(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    """Also the record of the kinds that have none."""


class DelegationRecord(Record, frozen=True):
    to: str | None = None
    actor: str | None = None
    # With none, both are those of the delegation acted under, or are unbounded.
    scope: list[str] | None = None
    expires: str | float | None = None


class ReplyRecord(Record, frozen=True):
    status: Literal["done", "refused", "failed"] = "done"


class OutcomeRecord(Record, frozen=True):
    status: Literal["ok", "failed", "refused", "retry", "interrupted"] | None = None
    resolved: bool = False


class MutationRecord(Record, frozen=True):
    field: str | None = None
    prior: str | None = None
    policy: str | None = None


class TransitionRecord(Record, frozen=True):
    destination: str | None = None
    source: str | None = None


class VerificationRecord(Record, frozen=True):
    status: Literal["passed", "failed"] = "passed"
    evidence: list[str] = []


class CloseRecord(Record, frozen=True):
    status: str = "done"


_SHAPES: dict[str, type[Record]] = {
    kinds.DELEGATION: DelegationRecord,
    kinds.REPLY: ReplyRecord,
    kinds.OUTCOME: OutcomeRecord,
    kinds.MUTATION: MutationRecord,
    kinds.ZONE_TRANSITION: TransitionRecord,
    kinds.VERIFICATION: VerificationRecord,
    kinds.CLOSE: CloseRecord,
}


def parse_record(kind: str, text: str) -> Record:
    shape = _SHAPES.get(kind, Record)
    if not text:
        return shape()
    if len(text) > MAX_RECORD_CHARS:
        raise LimitExceeded(f"a record has at most {MAX_RECORD_CHARS:,} characters")
    try:
        return msgspec.json.decode(text, type=shape)
    except (msgspec.MsgspecError, RecursionError) as error:
        keys = ", ".join(shape.__struct_fields__)
        raise InvalidInput(
            f"the record of this {kind} is wrong: {error}",
            remedy=f"Its keys are: {keys}." if keys else "This kind has no record. Use `fields`.",
        ) from None
