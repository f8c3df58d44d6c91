"""A proposal as programs and JSON lines give it, and its form on the wire."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import datetime, timedelta
from difflib import get_close_matches
from itertools import islice
from operator import attrgetter, is_not
from typing import Any

from fednode.errors import InvalidInput, LimitExceeded
from fednode.graph import kinds
from fednode.graph.fields.argument_types import CALLS, RECEIVER, Receiver, Types, types_of
from fednode.graph.fields.histories import measured
from fednode.graph.fields.values import TYPES_FIELD, encode_fields, hide_figures
from fednode.graph.names import check_name
from fednode.graph.node import Node
from fednode.graph.validate import MAX_PARENTS, MAX_SET_ITEMS
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb

# Of one request.
MAX_PROPOSALS = 100_000
MAX_REQUEST_BYTES = 128 * 2**20
MAX_KEY_CHARS = 4096
# The label that stands for all that did not fit in a header.
OVERFLOW = "fednode:overflow"
# No list in a proposal may be longer than its parents.
_MOST_ITEMS = MAX_PARENTS


@dataclass(frozen=True)
class Parent:
    """A data edge: the parent, and the names of the fields that the child takes from it."""

    ref: str | Node
    takes: Sequence[str] = ()


ParentLike = str | Node | Parent | Mapping[str, Any]


@dataclass(frozen=True)
class Proposal:
    """A node to commit."""

    kind: str
    lineage: str
    name: str
    parents: Sequence[ParentLike] | None = None
    fields: Mapping[str, Any] | None = None
    key: str | None = None
    actor: str | None = None
    zone: str | None = None
    labels: Iterable[str] | None = ()
    share_with: Iterable[str] | None = ()
    record: Mapping[str, Any] | None = None
    # CEL, or a mapping with `language` and `source`.
    predicate: str | Mapping[str, str] | None = None
    clears: Iterable[str] | None = ()
    under: str | None = None
    idempotent: bool = False
    queued: bool = False
    observed: bool = False
    # Whether the step gets the labels of its run. By default it does unless it names parents.
    run_labels: bool | None = None

    @classmethod
    def from_json(cls, row: object) -> Proposal:
        if not isinstance(row, dict):
            raise InvalidInput(f"a proposal is a JSON object, not {row!r:.40}")
        for key in row:
            if key not in _KEYS:
                guess = "".join(
                    f"; did you mean {m!r}?" for m in get_close_matches(key[:100], _KEYS, 1)
                )
                raise InvalidInput(
                    f"a proposal has no key {key!r:.60}{guess}",
                    remedy=f"Use only these keys: {', '.join(_KEYS)}.",
                )
        if missing := [key for key in _KEYS[:3] if key not in row]:
            raise InvalidInput(f"a proposal needs the key {missing[0]!r}")
        return cls(**row)

    def encode(self) -> api.Proposal:
        wire = api.Proposal(
            kind=text_of("kind", self.kind),
            lineage=text_of("lineage", self.lineage),
            name=text_of("name", self.name),
            key=text_of("key", self.key),
            actor=text_of("actor", self.actor),
            parents=parents_of(self.parents),
            run_labels=self.parents is None
            if self.run_labels is None
            else flag_of("run_labels", self.run_labels),
        )
        # Most proposals give none of these, and an empty one costs as much to set as any.
        if any(map(is_not, _options_of(self), _NO_OPTIONS)):
            wire.MergeFrom(self._options())
        if self.predicate is not None:
            wire.language, wire.predicate = _predicate(self.predicate)
        if self.fields is not None:
            wire.fields.extend(self._encoded(self.fields))
        return wire

    def _encoded(self, given: Mapping[str, Any]) -> list[pb.Field]:
        if self.kind == kinds.OUTCOME:
            return encode_fields(given, lenient=True)
        receiver = types = None
        if isinstance(given, Mapping) and (RECEIVER in given or TYPES_FIELD in given):
            given = dict(given)
            if isinstance(given.get(RECEIVER), Receiver):
                receiver = given.pop(RECEIVER)
            if isinstance(given.get(TYPES_FIELD), Types):
                types = given.pop(TYPES_FIELD)
        if self.kind == kinds.PROMPT and isinstance(given, dict):
            # One look at a history serves for its size and its types.
            given = {name: measured(value) for name, value in given.items()}
        encoded = encode_fields(given)
        if self.kind == kinds.PROMPT:
            hide_figures(encoded)
        # Only here does a function get the objects. A worker or a delegate gets their forms.
        is_call = self.kind in CALLS and not (self.queued or self.observed)
        if types is None:
            types = types_of(given) if is_call or TYPES_FIELD in given else {}
        if is_call and receiver is not None:
            types = {**types, RECEIVER: [receiver]}
        if not types:
            return encoded
        return sorted([*encoded, *encode_fields({TYPES_FIELD: types})], key=attrgetter("name"))

    def _options(self) -> api.Proposal:
        return api.Proposal(
            zone=text_of("zone", self.zone),
            under=text_of("under", self.under),
            labels=texts_of("labels", self.labels),
            clears=texts_of("clears", self.clears),
            share_with=texts_of("share_with", self.share_with),
            idempotent=flag_of("idempotent", self.idempotent),
            queued=flag_of("queued", self.queued),
            observed=flag_of("observed", self.observed),
            record=_record(self.record),
        )


_KEYS = [field.name for field in fields(Proposal)]
_options_of = attrgetter(
    "zone", "under", "labels", "clears", "share_with", "idempotent", "queued", "observed", "record"
)
_NO_OPTIONS = _options_of(Proposal("", "", ""))


def with_raw_bytes(fields: Any, encodings: Any) -> Any:
    """In JSON, raw bytes are written as `query --json` prints them. It changes `fields`."""
    try:
        for name, encoding in encodings.items():
            if encoding != "base64":
                raise ValueError(encoding)
            fields[name] = base64.b64decode(fields[name], validate=True)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InvalidInput(
            '`encodings` maps a field\'s name to "base64", and that field contains base64 text'
        ) from None
    return fields


def ref_of(node: object) -> str:
    """A ref, or that of a node, a step or anything else that has one."""
    return text_of("a ref", node if isinstance(node, str) else getattr(node, "ref", node))


def parents_of(parents: object) -> list[api.ProposedParent]:
    return [_parent(parent) for parent in items_of("parents", parents)]


def _parent(parent: object) -> api.ProposedParent:
    if isinstance(parent, str):
        return api.ProposedParent(name=text_of("a ref", parent))
    if isinstance(parent, Mapping):
        if "ref" not in parent or not parent.keys() <= {"ref", "takes"}:
            raise InvalidInput("a parent given as an object has the keys 'ref' and 'takes'")
        parent = Parent(**parent)
    if isinstance(parent, Parent):
        return api.ProposedParent(
            name=_parent(parent.ref).name, takes=texts_of("takes", parent.takes)
        )
    # A step that has run stands for its result.
    return api.ProposedParent(name=ref_of(getattr(parent, "parent_ref", parent)))


def text_of(what: str, value: object) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise InvalidInput(f"{what} must be text, not {value!r:.60}")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise InvalidInput(f"{what} {value!r:.60} contains a lone surrogate") from None
    return value


def items_of(what: str, values: object) -> list[object]:
    if values is None:
        return []
    if not isinstance(values, list | tuple) and (
        isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable)
    ):
        raise InvalidInput(f"{what} must be a list, not {values!r:.60}")
    items = list(islice(values, _MOST_ITEMS + 1))
    if len(items) > _MOST_ITEMS:
        raise LimitExceeded(f"{what} may have at most {_MOST_ITEMS:,} items")
    return items


def texts_of(what: str, values: object) -> list[str]:
    if isinstance(values, tuple) and not values:
        return []
    return [text_of(f"each of {what}", one) for one in items_of(what, values)]


def name_set(what: str, names: Iterable[str]) -> list[str]:
    distinct = sorted({check_name(what, name) for name in names})
    if len(distinct) > MAX_SET_ITEMS:
        raise LimitExceeded(f"a list of names may have at most {MAX_SET_ITEMS:,}")
    return distinct


def held_labels(labels: Iterable[str], room: int = MAX_SET_ITEMS) -> list[str]:
    distinct = {check_name("a label", label) for label in labels}
    if len(distinct) > room:
        distinct = {*sorted(distinct - {OVERFLOW})[: room - 1], OVERFLOW} if room else set()
    return sorted(distinct)


def flag_of(what: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidInput(f"{what} must be true or false, not {value!r:.60}")
    return value


def _predicate(given: object) -> tuple[str, str]:
    language = None
    if isinstance(given, Mapping) and given.keys() == {"language", "source"}:
        language, given = given["language"], given["source"]
    if not isinstance(given, str) or not given.strip():
        # An empty one must not pass for no predicate at all.
        raise InvalidInput("a predicate is CEL text, or has the keys 'language' and 'source'")
    return text_of("language", language), text_of("predicate", given)


def _record(record: object) -> str:
    if record is None:
        return ""
    if not isinstance(record, Mapping):
        raise InvalidInput(f"record must map names to values, not be {record!r:.60}")
    try:
        return json.dumps(dict(record), default=_as_json)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"the record cannot be stored: {error}") from None


def _as_json(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s"
    if isinstance(value, set | frozenset):
        return sorted(value)
    if isinstance(value, Node):
        return value.ref
    raise TypeError(f"{type(value).__name__} is not a JSON type")
