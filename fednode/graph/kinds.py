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
VERIFICATION = "verification"
DIVERGENCE = "divergence"
DENIAL = "denial"
# Its one parent has lost the fields that the edge names. That parent may be a foreign message.
ERASURE = "erasure"

POLICY = "policy"
REVOCATION = "revocation"
CENSUS = "census"
GRANT = "grant"
HANDOVER = "handover"
RECOVERY = "recovery"
COMPACTION = "compaction"
# An operator's setting of a total.
TOTAL = "total"
BINDING = "binding"
CLOSE = "close"

STEPS = frozenset({PROMPT, TOOL, DELEGATION, REPLY, MUTATION, ZONE_TRANSITION, APPROVAL})
ANNOTATIONS = frozenset({REFUSAL, OUTCOME, DISPATCH, VERIFICATION, DIVERGENCE, DENIAL, ERASURE})
# These live in the partition's reserved lineages, and no proposal can make one.
OWN_EVENTS = frozenset({POLICY, REVOCATION, CENSUS, GRANT, HANDOVER, RECOVERY, COMPACTION, TOTAL})
ALL = STEPS | ANNOTATIONS | OWN_EVENTS | {BINDING, CLOSE}

# A program that adds to a run follows the newest of these.
WORK = STEPS - {APPROVAL} | {OUTCOME}
GOVERNANCE_EVENTS = frozenset({MUTATION, DELEGATION, ZONE_TRANSITION, APPROVAL})
# Their fields cross to the partition that they address.
MESSAGES = frozenset({DELEGATION, REPLY})
# Each says something of its first parent, its subject.
ABOUT_FIRST_PARENT = frozenset(
    {OUTCOME, DISPATCH, VERIFICATION, DIVERGENCE, APPROVAL, DENIAL, REVOCATION}
)
# Each has the typed record of the same name.
WITH_RECORD = frozenset(
    {
        OUTCOME,
        REFUSAL,
        DELEGATION,
        REPLY,
        MUTATION,
        ZONE_TRANSITION,
        CENSUS,
        GRANT,
        CLOSE,
        VERIFICATION,
        TOTAL,
    }
)
# Each may have one.
MAY_HAVE_RECORD = frozenset({POLICY, APPROVAL})

# Whose steps a total adds up.
PER_PARTITION, PER_ACTOR, PER_RUN = PERS = ("partition", "actor", "run")

OUTCOME_STATUSES = ("ok", "failed", "refused", "retry", "interrupted")
REPLY_STATUSES = ("done", "refused", "failed")
VERIFICATION_STATUSES = ("passed", "failed")
# Why a refusal's rule gave no answer: it failed, it spent its budget, or it had no evaluator.
ERROR, BUDGET, ABSENT = "error", "budget", "absent"
# The reason of a rule that gives none.
NO_REASON = "The step does not meet this rule."

# Only these can be imported after the fact. Each carries this label, so that rules can tell.
OBSERVABLE = frozenset({PROMPT, TOOL, OUTCOME})
OBSERVED_LABEL = "observed"
