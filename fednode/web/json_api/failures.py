"""An error as a status and a body."""

from __future__ import annotations

from http import HTTPStatus

from fednode import errors
from fednode.graph.node import Refused
from fednode.web.json_api.responses import ErrorBody

# An error has the status of its nearest class here. Any other is the peer's own fault.
STATUSES: dict[HTTPStatus, tuple[type[errors.FednodeError], ...]] = {
    HTTPStatus.BAD_REQUEST: (
        errors.InvalidInput,
        errors.BadPolicy,
        errors.MissingExtra,
        errors.NotOwned,
        errors.NotWithReplicas,
        errors.UnresolvedParent,
    ),
    HTTPStatus.UNAUTHORIZED: (errors.Unauthenticated,),
    HTTPStatus.FORBIDDEN: (Refused, errors.Forbidden),
    HTTPStatus.NOT_FOUND: (errors.NotFound,),
    HTTPStatus.CONFLICT: (
        errors.KeyConflict,
        errors.AlreadyRecorded,
        errors.Lapsed,
        errors.NotApproved,
        errors.StillWaiting,
        errors.RunEnded,
        errors.NotResumable,
        errors.AcrossGap,
    ),
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: (errors.LimitExceeded,),
    HTTPStatus.TOO_MANY_REQUESTS: (errors.Overloaded,),
    # What another company's peer answered cannot be believed.
    HTTPStatus.BAD_GATEWAY: (
        errors.BadProof,
        errors.BadSignature,
        errors.Disputed,
        errors.NewerFormat,
        errors.UnpinnedCertificate,
        errors.Untrusted,
    ),
    HTTPStatus.SERVICE_UNAVAILABLE: (
        errors.Unreachable,
        errors.NotAnchored,
        errors.StorageFailure,
        errors.StoreBusy,
        errors.Closed,
        errors.Frozen,
    ),
}
_BY_CLASS: dict[type, int] = {
    kind: status.value for status, classes in STATUSES.items() for kind in classes
}


def status_for(error: errors.FednodeError) -> int:
    return next((_BY_CLASS[kind] for kind in type(error).__mro__ if kind in _BY_CLASS), 500)


def body_for(error: errors.FednodeError) -> ErrorBody:
    body = ErrorBody(code=error.code, message=str(error), remedy=error.remedy)
    if not isinstance(error, Refused):
        return body
    waits = " It waits for an approval." if error.approvable else ""
    body["message"] = f"{error.refusal.name} was refused. {error.for_model}{waits}"
    body["ref"], body["rules"] = error.refusal.ref, error.rules
    body["reason"], body["approvable"] = error.reason, error.approvable
    if error.denied_by is not None:
        body["denied_by"] = error.denied_by
    if error.note:
        body["note"] = error.note
    if error.detail:
        body["detail"] = error.detail
    if error.totals:
        body["totals"] = [one.to_json() for one in error.totals.values()]
    return body
