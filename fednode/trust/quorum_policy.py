"""A partition's present log key and quorum, as a C2SP tlog-policy."""

from __future__ import annotations

from fednode.errors import InvalidInput, NotFound
from fednode.tlog.tlog_policy import NO_QUORUM, Group, Signer, TlogPolicy
from fednode.trust.federation import Federation

# No partition or witness has a name that starts with "_".
_GROUP = "_witnesses"


def quorum_policy(federation: Federation, prefix: str) -> TlogPolicy:
    entry = federation.entry(prefix)
    if entry is None:
        raise NotFound(
            f"the manifest lists no partition {prefix!r:.200}",
            remedy="Give a prefix as the manifest spells it.",
        )
    keys = entry.log_key, *federation.witness_keys(prefix).values()
    if any(key.needed > 1 for key in keys):
        raise InvalidInput(
            f"{prefix} or a witness of it is replicated, and a tlog-policy cannot say that",
            remedy="Check its anchors with `fednode anchor verify`.",
        )
    urls = {name: one.url for name, one in federation.current.outside_witnesses.items()}
    witnesses = {
        f"_{name}" if name == NO_QUORUM else name: Signer(key, urls.get(name))
        for name, key in federation.witness_keys(prefix).items()
    }
    logs = [Signer(entry.log_key)]
    if not entry.quorum:
        return TlogPolicy(logs)
    return TlogPolicy(logs, witnesses, {_GROUP: Group(entry.quorum, tuple(witnesses))}, _GROUP)
