"""Mutations that keep protobuf well formed, so that the checks behind the parser are reached.

`alter` takes bytes and gives nearby bytes. Under atheris it is libFuzzer's own mutator.
"""

import io

from google.protobuf.message import DecodeError

from fednode.errors import FednodeError
from fednode.graph import kinds
from fednode.graph.hashing import sized
from fednode.graph.header import Header
from fednode.proof.bundle import encode
from fednode.proof.trusted_core.framing import read_records
from fednode.v1 import node_pb2 as pb

NUMBERS = (0, 1, 2, 3, 64, 2**31 - 1, 2**32 - 1, 2**62, 2**63 - 1, 2**64 - 1)
WORDS = (*sorted(kinds.ALL), "", "*", "ok", "failed", "bank.example", "vendor.example", "cel")


def splice(data, random):
    """Stands in for libFuzzer's mutator where there is none."""
    at = random.randrange(len(data) + 1)
    return data[:at] + random.randbytes(random.randrange(3)) + data[at + random.randrange(3) :]


def mutate_bytes(data, random, alter):
    return alter(data)


def mutate_message(message, random, alter):
    known = [field for field, _ in message.ListFields()]
    field = random.choice(known if known and random.random() < 0.8 else message.DESCRIPTOR.fields)
    value = getattr(message, field.name)
    if random.random() < 0.08:
        message.ClearField(field.name)
    elif field.is_repeated:
        _mutate_list(field, value, random, alter)
    elif field.message_type:
        mutate_message(value, random, alter)
    else:
        setattr(message, field.name, _scalar(field, value, random, alter))


def _mutate_list(field, items, random, alter):
    at = random.randrange(len(items)) if items else None
    if at is None:
        if field.message_type:
            mutate_message(items.add(), random, alter)
        else:
            empty = {field.TYPE_STRING: "", field.TYPE_BYTES: b""}.get(field.type, 0)
            items.append(_scalar(field, empty, random, alter))
    elif (luck := random.random()) < 0.15:
        del items[at]
    elif luck < 0.3:
        items.append(items[at])
    elif field.message_type:
        mutate_message(items[at], random, alter)
    else:
        items[at] = _scalar(field, items[at], random, alter)


def _scalar(field, value, random, alter):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        bits = {field.TYPE_UINT64: 64, field.TYPE_UINT32: 32, field.TYPE_INT64: 63}
        return random.choice((*NUMBERS, value + 1, value - 1)) % 2 ** bits.get(field.type, 31)
    if isinstance(value, str):
        if random.random() < 0.4:
            return random.choice(WORDS)
        return alter(value.encode()).decode(errors="ignore")
    if field.name in ("header", "census"):
        return mutate_header(value, random, alter)
    return alter(value)


def message_mutator(shape, skip=0):
    """The message starts after `skip` bytes."""

    def mutate(data, random, alter):
        try:
            message = shape.FromString(data[skip:])
        except DecodeError:
            return alter(data)
        mutate_message(message, random, alter)
        return data[:skip] + message.SerializeToString()

    return mutate


def mutate_header(data, random, alter):
    try:
        header = Header.load(data)
    except (FednodeError, DecodeError):
        return alter(data)
    parts = [header.core_bytes, header.envelope.SerializeToString()]
    at = int(random.random() < 0.2)
    mutate = message_mutator((pb.Core, pb.Envelope)[at]) if random.random() < 0.8 else mutate_bytes
    parts[at] = mutate(parts[at], random, alter)
    return b"".join(map(sized, parts))


def mutate_bundle(data, random, alter):
    try:
        records = list(read_records(io.BytesIO(data)))
    except FednodeError:
        return alter(data)
    if not records or (luck := random.random()) < 0.1:
        return alter(data)
    at, to = random.randrange(len(records)), random.randrange(len(records))
    if luck < 0.2:
        del records[at]
    elif luck < 0.3:
        records.insert(to, records.pop(at))
    elif luck < 0.4:
        records[at:at] = records[to : to + random.choice((1, len(records)))]
    else:
        mutate_message(records[at], random, alter)
    return b"".join(encode(records))
