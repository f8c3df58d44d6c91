"""How replicas serve each method of the API. One that is not listed here is refused."""

from __future__ import annotations

# Put in order, and carried out by every replica.
WRITES = frozenset(
    {
        "Commit",
        "LabelResult",
        "SetPolicy",
        "Revoke",
        "CreateToken",
        "RevokeToken",
        "CreateGrant",
        "Erase",
        "EraseFields",
        "Join",
        "HandOver",
        "SetTotal",
    }
)
ERASURES = frozenset({"Erase", "EraseFields"})
# Each would undo later work if it came late, and no proposal's key makes it harmless.
IN_SIGNED_ORDER = ERASURES | {"SetPolicy", "SetTotal", "Join"}
# It is no method of the API. It tells a gateway what a key may do.
IDENTIFY = "Identify"
# Of the state that all share. Put in order only if the first answers differ.
READS = frozenset(
    {
        IDENTIFY,
        "Get",
        "DigestSecrets",
        "Expand",
        "Query",
        "ListRuns",
        "Wait",
        "Receive",
        "ReadManifest",
        "ReadState",
        "ReadStanding",
        "CountWaiting",
        "Review",
        "ListTokens",
        "ListTotals",
        "CountRefusals",
        "ReadAccessLog",
    }
)
# They rest on what each replica has heard from other members, so honest answers may differ.
OWN_WORDS = frozenset(
    {
        "Status",
        "ListMembers",
        "Anchor",
        "Disclose",
        "Vet",
        "FindAnchors",
        "ExportFork",
    }
)
_REBUILT = "a replica is rebuilt from the others, and never restored or recovered"
# With the reason.
REFUSED = {
    "Compact": "replicas keep every field in their own stores",
    **dict.fromkeys(("FindFinalHead", "Release", "ListRevived", "Confirm"), _REBUILT),
}

# Why an answer is not there yet.
UNLISTED, LISTED, NEEDS_ORDER = "unlisted", "listed", "needs-order"
# How a replica stands.
OK, BEHIND, REBUILDING = "ok", "behind", "rebuilding"
DISAGREES, UNREACHABLE = "disagrees", "unreachable"
