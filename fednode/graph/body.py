"""Salted commitments to a node's fields.

Any field can be replaced by its commitment, and the body's commitment stays the same.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fednode.errors import BadProof, Malformed
from fednode.graph import hashing
from fednode.graph.fields.values import MAX_FIELDS, REPR
from fednode.graph.hashing import Algorithm, algorithm_of, sized, u32
from fednode.graph.refs import Ref
from fednode.v1 import node_pb2 as pb


def salt_fields(
    fields: Sequence[pb.Field], algorithm: Algorithm, random: Callable[[int], bytes]
) -> pb.Body:
    size = algorithm.salt_size
    salts = random(size * (len(fields) + 1))
    body = pb.Body(nonce=salts[:size], fields=fields)
    for number, field in enumerate(body.fields[:], 1):
        field.salt = salts[number * size : (number + 1) * size]
    return body


def field_commitment(field: pb.Field, algorithm: Algorithm) -> bytes:
    return field.commitment or _commit_to(field, sized(field.name.encode()), algorithm)


def body_commitment(body: pb.Body, algorithm: Algorithm) -> bytes:
    fields = body.fields[:]
    parts = [hashing.BODY, body.nonce, u32(len(fields))]
    for field in fields:
        name = sized(field.name.encode())
        parts += (name, field.commitment or _commit_to(field, name, algorithm))
    return algorithm.digest(b"".join(parts))


def _commit_to(field: pb.Field, name: bytes, algorithm: Algorithm) -> bytes:
    state = algorithm.new(b"%b%b%b%c" % (hashing.FIELD, field.salt, name, field.encoding))
    state.update(field.value)
    return state.digest()


def check_opening(body: pb.Body, commitment: bytes) -> None:
    algorithm = algorithm_of(commitment)
    if len(body.nonce) != algorithm.salt_size or len(body.fields) > MAX_FIELDS:
        raise Malformed("a body has a nonce of the wrong length, or too many fields")
    previous = ""
    for field in body.fields:
        if field.name <= previous:
            raise Malformed("a body's field names are not sorted and distinct")
        previous = field.name
        if not _is_well_formed(field, algorithm):
            raise Malformed(f"field {field.name!r} is neither opened nor withheld")
    if body_commitment(body, algorithm) != commitment:
        raise BadProof("the fields are not those that the header commits to")


def _is_well_formed(field: pb.Field, algorithm: Algorithm) -> bool:
    if field.commitment:
        opened = field.salt or field.encoding or field.value
        return len(field.commitment) == algorithm.size and not opened
    return len(field.salt) == algorithm.salt_size and field.encoding <= REPR


def withholding(body: pb.Body, algorithm: Algorithm, reveals: Callable[[str], bool]) -> pb.Body:
    return pb.Body(
        nonce=body.nonce,
        fields=[
            field
            if reveals(field.name)
            else pb.Field(name=field.name, commitment=field_commitment(field, algorithm))
            for field in body.fields
        ],
    )


def only(body: pb.Body, ref: Ref, opens: Callable[[str], bool]) -> pb.Body:
    """The body of the node `ref`, with every other field closed."""
    if all(opens(field.name) for field in body.fields[:]):
        return body
    return withholding(body, algorithm_of(ref.id), opens)


def holds_values(body: pb.Body, fields: Sequence[pb.Field]) -> bool:
    """Compares the values themselves, so that no unsalted hash need be kept."""
    return len(body.fields) == len(fields) and all(
        not kept.commitment
        and (kept.name, kept.encoding, kept.value) == (given.name, given.encoding, given.value)
        for kept, given in zip(body.fields, fields, strict=True)
    )


def field_named(body: pb.Body, name: str) -> pb.Field | None:
    return next((field for field in body.fields if field.name == name), None)
