"""An error as a part of an answer, which a client compares between replicas."""

from __future__ import annotations

from fednode.errors import FednodeError, error_class
from fednode.v1 import replica_pb2 as wire


def failure_of(error: FednodeError) -> wire.AnswerFailure:
    return wire.AnswerFailure(
        code=error.code,
        message=str(error).encode(errors="replace").decode(),
        remedy=error.remedy,
        cause=error.cause,
        item=error.item,
        item_lead=error.item_lead,
    )


def error_in(failure: wire.AnswerFailure) -> FednodeError:
    error = error_class(failure.code)(failure.message, remedy=failure.remedy, cause=failure.cause)
    error.item, error.item_lead = failure.item, failure.item_lead
    return error
