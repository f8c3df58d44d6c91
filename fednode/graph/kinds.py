"""The kinds of node, and what sets each group apart."""

from __future__ import annotations

PROMPT = "prompt"
TOOL = "tool"
DELEGATION = "delegation"
REPLY = "reply"
MUTATION = "mutation"
ZONE_TRANSITION = "zone_transition"
APPROVAL = "approval"

REFUSAL = "refusal"
OUTCOME = "outcome"
DISPATCH = "dispatch"
DIVERGENCE = "divergence"
# Its one parent has lost the fields that the edge names. That parent may be a foreign message.
ERASURE = "erasure"

POLICY = "policy"
REVOCATION = "revocation"
CENSUS = "census"
GRANT = "grant"
HANDOVER = "handover"
RECOVERY = "recovery"
CLOSE = "close"

STEPS = frozenset({PROMPT, TOOL, DELEGATION, REPLY, MUTATION, ZONE_TRANSITION, APPROVAL})
ANNOTATIONS = frozenset({REFUSAL, OUTCOME, DISPATCH, DIVERGENCE, ERASURE})
# These live in the partition's reserved lineages, and no proposal can make one.
OWN_EVENTS = frozenset({POLICY, REVOCATION, CENSUS, GRANT, HANDOVER, RECOVERY})
ALL = STEPS | ANNOTATIONS | OWN_EVENTS | {CLOSE}

GOVERNANCE_EVENTS = frozenset({MUTATION, DELEGATION, ZONE_TRANSITION, APPROVAL})
# Their fields cross to the partition that they address.
MESSAGES = frozenset({DELEGATION, REPLY})
# Each says something of its first parent, its subject.
ABOUT_FIRST_PARENT = frozenset({OUTCOME, DISPATCH, DIVERGENCE, APPROVAL, REVOCATION})
# Each has the typed record of the same name.
WITH_RECORD = frozenset(
    {OUTCOME, REFUSAL, DELEGATION, REPLY, MUTATION, ZONE_TRANSITION, CENSUS, GRANT, CLOSE}
)

OUTCOME_STATUSES = ("ok", "failed", "refused", "retry")
REPLY_STATUSES = ("done", "refused", "failed")
