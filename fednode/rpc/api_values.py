"""The fixed values of the API's text fields, which a client and a peer must spell alike."""

from enum import StrEnum

# `QueryRequest.pending`: the sorts of work that waits for somebody.
PENDING_SORTS = WAITING, QUEUED, OVERDUE, RUNNING = "waiting", "queued", "overdue", "running"

# `ListRunsRequest.status`. A run may have several.
REFUSED, FAILED, OPEN, CLOSED = "refused", "failed", "open", "closed"
RUN_STATUSES = (WAITING, REFUSED, FAILED, OPEN, CLOSED)
# `ListedRun.waiting` counts no further.
MOST_COUNTED_WAITING = 100

# `ErasurePlace.where`: where a copy of a value lies. Only the first can be erased.
FIELD = "field"
# A field of a policy, a grant or another of the partition's own events.
OWN_EVENT = "own-event"
# A field of a message to another partition, which keeps its own copy.
SENT = "sent"
HEADER = "header"
KEY = "key"
# The files of a replica that has not confirmed the erasure.
REPLICA = "replica"
# The node's fields could not be searched.
DAMAGED = "damaged"
# The refusals that one proposal may name in `repeats`.
MOST_REPEATED = 64


class RefusalState(StrEnum):
    """`ReadStandingResponse` says what each means."""

    WAITING = "waiting"
    APPROVED = "approved"
    USED = "used"
    DENIED = "denied"
    CLOSED = "closed"
    ERASED = "erased"
    FINAL = "final"


class OwnApproval(StrEnum):
    """`ReadStandingResponse` says what each means."""

    COUNTS = "counts"
    GIVEN = "given"
    OWN = "own"
    UNACCEPTED = "unaccepted"
