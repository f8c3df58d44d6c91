"""Every way to alter one part of a header or of a policy, found by walking what is there."""

import copy
import hashlib

from google.protobuf.descriptor import FieldDescriptor

from fednode.graph import kinds
from fednode.graph.times import SECOND
from fednode.v1 import node_pb2 as pb
from tests.simulation.lying_rules import BANK, VENDOR

MADE_UP = hashlib.sha256(b"made up").digest()
_LINEAGES = [f"{BANK}/{one}" for one in ("payments/run-42", "payments/other", "_policy", "_grant")]
_LABELS = ["tainted", "reviewed", "observed"]
_ZONES = ["default", "vault", "web"]
_RULES = ["cap", "large", "signed", "signed twice", "builtin:topology", "predicate"]
# By a field's name, the words that would mean something there.
_WORDS = {
    "partition": [BANK, VENDOR],
    "to": [BANK, VENDOR],
    "partitions": [BANK, VENDOR],
    "audience": [BANK, VENDOR],
    "lineage": _LINEAGES,
    "kind": sorted(kinds.ALL),
    "step_kind": ["tool", "prompt"],
    "name": ["wire", "check", "limit", "frozen", "generation 1"],
    "step_name": ["check"],
    "field": ["limit", "frozen"],
    "actor": ["agent", "teller", "reviewer", "approver"],
    "zone": _ZONES,
    "source": _ZONES,
    "destination": _ZONES,
    "zones": [f"{BANK}:{zone}" for zone in _ZONES],
    "labels": [*_LABELS, *(f"{BANK}:{label}" for label in _LABELS)],
    "clears": [*_LABELS, f"from:{VENDOR}"],
    "predicate": ["cel", "datalog", "wasm"],
    "role": ["state", "revocation", "closed", "holder", "binding", "spent", "policy"],
    "engines": ["cel/0", "datalog/1"],
    "warnings": _RULES,
    "rule": _RULES,
    "cause": ["error", "budget", "absent"],
    "status": ["ok", "failed", "done", "refused"],
    "scope": ["*", "wire"],
}
_PART_VALUES = {
    "table": ["rule", "gate", "clear", "zone", "other"],
    "when": ["false", "true", "(", "fields.nothing", "approved", "size(parents) > 9"],
    "require": ["true", "(", "0.wasm"],
    "language": ["datalog", "wasm", "other"],
    "name": ["other", "predicate", "builtin:zone", "*"],
    "warn": [True, "yes"],
    "from": ["*", "web"],
    "to": ["*", "web"],
    "label": ["other"],
    "fan_out": [64, -1],
    "unknown": [1],
}


def of_message(message, ids, path=""):
    """Yields (what it is, a function that does it to `message`). `ids` are earlier digests."""
    for field in message.DESCRIPTOR.fields:
        name, where = field.name, f"{path}{field.name}"
        held = getattr(message, name)
        if field.is_repeated:
            yield from _of_list(held, field, ids, where)
        elif field.type != FieldDescriptor.TYPE_MESSAGE:
            for value in _scalars(field, held, ids):
                yield f"{where} = {_short(value)}", _doing(setattr, message, name, value)
        elif message.HasField(name):
            yield f"clear {where}", _doing(message.ClearField, name)
            yield from of_message(held, ids, f"{where}.")
        else:
            for new in _messages(field, ids):
                yield f"{where} = {_short(new)}", _doing(held.CopyFrom, new)


def of_policy(values):
    """The same, for the fields of a policy's node as Python values."""
    for name, value in values.items():
        yield f"drop {name}", _doing(values.pop, name)
        yield f"{name} = 7", _doing(values.__setitem__, name, 7)
        if isinstance(value, dict):
            yield from _of_part(value, name)
        elif isinstance(value, list):
            yield f"reverse {name}", value.reverse
            for at, selector in enumerate(value):
                yield f"drop {name}[{at}]", _doing(value.pop, at)
                yield f"repeat {name}[{at}]", _doing(value.append, copy.copy(selector))
                yield from _of_part(selector, f"{name}[{at}]")
        else:
            for text in ("", f"{value}[[other]]\n", f"{value}[["):
                yield f"{name} ends in {text[-10:]!r}", _doing(values.__setitem__, name, text)


def _of_part(part, where):
    for key in part:
        yield f"drop {where}.{key}", _doing(part.pop, key)
    for key, values in _PART_VALUES.items():
        for value in values if key in part or key in ("language", "warn", "unknown") else ():
            yield f"{where}.{key} = {value!r}", _doing(part.__setitem__, key, value)


def _of_list(held, field, ids, where):
    is_messages = field.type == FieldDescriptor.TYPE_MESSAGE
    for at, item in enumerate(held):
        yield f"drop {where}[{at}]", _doing(held.pop, at)
        if is_messages:
            yield from of_message(item, ids, f"{where}[{at}].")
        else:
            for new in _scalars(field, item, ids):
                yield f"{where}[{at}] = {new!r}", _doing(held.__setitem__, at, new)
    if len(held) > 1:
        yield f"reverse {where}", held.reverse
    for new in _messages(field, ids) if is_messages else _scalars(field, "", ids):
        yield f"add {_short(new)} to {where}", _doing(_add, held, new)


def _add(held, new):
    held.append(new)
    if isinstance(new, str):
        held.sort()


def _scalars(field, held, ids):
    match field.type:
        case FieldDescriptor.TYPE_BOOL:
            values = [not held]
        case FieldDescriptor.TYPE_BYTES:
            values = [b"", MADE_UP, *ids]
        case FieldDescriptor.TYPE_STRING:
            values = ["", "other", *_WORDS.get(field.name, ())]
        case _ if field.name == "version":
            values = [0]
        case _:
            values = [0, max(held - 1, 0), held + 1, held + 60 * SECOND, max(held - 60 * SECOND, 0)]
    return [value for value in dict.fromkeys(values) if value != held]


def _messages(field, ids):
    match field.message_type.name:
        case "Link":
            return [
                pb.Link(partition=VENDOR, id=MADE_UP),
                *(pb.Link(id=i) for i in (MADE_UP, *ids)),
            ]
        case "Citation":
            named = [("state", "limit"), ("state", "other"), *((r, "") for r in _WORDS["role"])]
            return [pb.Citation(role=r, name=n, id=id) for r, n in named for id in (MADE_UP, *ids)]
        case "Failure":
            return [pb.Failure(rule=r, cause=cause) for r in _RULES for cause in ("", "absent")]
        case "Decision":
            return [pb.Decision()]
    return []


def _doing(function, *arguments):
    return lambda: function(*arguments)


def _short(value):
    if isinstance(value, bytes):
        return "made-up" if value == MADE_UP else value.hex()[:8] or "none"
    if hasattr(value, "ListFields"):
        return "{" + " ".join(_short(held) for _, held in value.ListFields()) + "}"
    return repr(value)
