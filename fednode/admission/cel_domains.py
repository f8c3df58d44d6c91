"""What each variable of a rule can hold. It describes the views, and must allow all they give."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from fednode.admission.spelling import choices
from fednode.errors import FednodeError
from fednode.graph import kinds
from fednode.graph.names import check_lineage, check_partition

TEXT, NUMBER, BOOL, LIST, MAP = "text", "a number", "true or false", "a list", "a map"
NULL, BYTES, TIME = "null", "bytes", "a timestamp"

# The sorts of name that a partition may or may not have seen.
NAME, ACTOR, ZONE, LABEL, PARTITION = "name", "actor", "zone", "label", "partition"
QUALIFIED_LABEL, QUALIFIED_ZONE = "qualified label", "qualified zone"
# No name, but a read of `node.labels`, which is easily written for `labels`.
OWN_LABELS = "own labels"


@dataclass(frozen=True)
class Domain:
    """All that is known of a value before any step is seen. By default, nothing."""

    types: tuple[str, ...] = ()
    # For text: why it can never be this text, or "" if it can.
    fault: Callable[[str], str] | None = None
    # For text: all that it can be.
    values: tuple[str, ...] = ()
    topic: str = ""
    # For a list.
    item: Domain | None = None
    # For a map: all its keys, and whether some may be absent.
    keys: Mapping[str, Domain] | None = None
    varies: bool = False


def _one_of(*values: str) -> Domain:
    return Domain((TEXT,), lambda text: "" if text in values else choices(text, values), values)


def _list(item: Domain) -> Domain:
    return Domain((LIST,), item=item)


def _path(check: Callable[[str], str], topic: str = "") -> Domain:
    def fault(text: str) -> str:
        try:
            check(text)
        except FednodeError as error:
            return error.remedy
        return ""

    return Domain((TEXT,), fault, topic=topic)


def _unqualified(text: str) -> str:
    owner, colon, rest = text.partition(":")
    if colon and owner != "from" and _PARTITION.fault and not _PARTITION.fault(owner) and rest:
        return ""
    return "These are written PARTITION:NAME. `labels` and `node.zone` hold the plain names."


def _named(topic: str) -> Domain:
    return Domain((TEXT,), lambda text: "" if text else "It is never empty.", topic=topic)


_TEXT, _NUMBER = Domain((TEXT,)), Domain((NUMBER,))
_PARTITION = _path(check_partition, PARTITION)
_LABELS = _list(_named(LABEL))
_ACTOR = Domain((TEXT,), topic=ACTOR)
_ZONE = Domain((TEXT,), topic=ZONE)

_RECORD = {
    "to": _PARTITION,
    "actor": _TEXT,
    "scope": _list(_TEXT),
    "expires": Domain((TEXT, NULL)),
    "status": _one_of(*kinds.REPLY_STATUSES),
    "field": _TEXT,
    "prior": Domain((TEXT, NULL)),
    "policy": Domain((TEXT, NULL)),
    "source": _ZONE,
    "destination": _ZONE,
}
# A parent may be of any kind.
_PARENT_RECORD = _RECORD | {
    "status": _TEXT,
    "kind": _one_of(*sorted(kinds.STEPS)),
    "step_kind": _one_of(*sorted(kinds.STEPS)),
    **dict.fromkeys(
        ("resolved", "record", "failures", "approvable", "root", "size", "evidence"), Domain()
    ),
}
_NODE = {
    "partition": _PARTITION,
    "lineage": _path(check_lineage),
    "seq": _NUMBER,
    # No rule judges any other kind.
    "kind": _one_of(*sorted(kinds.STEPS)),
    "name": _named(NAME),
    "actor": _ACTOR,
    "zone": _ZONE,
    "time": _TEXT,
    "parents": _list(_TEXT),
    "audience": _list(_PARTITION),
    "under": _TEXT,
    "labels": _LABELS,
    "clears": _LABELS,
    "record": Domain((MAP,), keys=_RECORD, varies=True),
}
_ENVELOPE = {
    "depth": _NUMBER,
    "zones": _list(Domain((TEXT,), _unqualified, topic=QUALIFIED_ZONE)),
    "partitions": _list(_PARTITION),
    "labels": _list(Domain((TEXT,), _unqualified, topic=QUALIFIED_LABEL)),
}
_PARENT = _NODE | {
    # An outcome is shown as its step.
    "kind": _one_of(*sorted(kinds.ALL - {kinds.OUTCOME})),
    "record": replace(_NODE["record"], keys=_PARENT_RECORD),
    "outcome": _one_of(*kinds.OUTCOME_STATUSES, ""),
    "ref": _TEXT,
    "envelope": Domain((MAP,), keys=_ENVELOPE | {"history": _TEXT}),
}

DOMAINS = {
    "node": Domain((MAP,), keys=_NODE | {"labels": replace(_LABELS, topic=OWN_LABELS)}),
    "parents": _list(Domain((MAP,), keys=_PARENT)),
    "envelope": Domain((MAP,), keys=_ENVELOPE),
    "fields": Domain((MAP,)),
    "labels": _LABELS,
    "approved": Domain((BOOL,)),
    "state": Domain((MAP,)),
}
