"""A node's body: salting its fields, withholding some, and finding one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fednode.graph.commitments import field_commitment
from fednode.graph.fields.values import without_mark
from fednode.graph.hashing import Algorithm, algorithm_of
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
    """Compares the values themselves, so that no unsalted hash need be kept.

    The first release marked no step as a framework's own, so only `body` may lack that mark.
    """
    if len(fields) > len(body.fields):
        fields = without_mark(fields)
    return len(body.fields) == len(fields) and all(
        not kept.commitment
        and (kept.name, kept.encoding, kept.value) == (given.name, given.encoding, given.value)
        for kept, given in zip(body.fields, fields, strict=True)
    )


def field_named(body: pb.Body, name: str) -> pb.Field | None:
    return next((field for field in body.fields if field.name == name), None)
