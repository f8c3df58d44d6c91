"""Salted commitments to a node's fields.

Any field can be replaced by its commitment, and the body's commitment stays the same.
"""

from __future__ import annotations

from fednode.errors import BadProof, Malformed
from fednode.graph import hashing
from fednode.graph.hashing import Algorithm, algorithm_of, sized, u32
from fednode.v1 import node_pb2 as pb

# The most that the format lets a body have.
MAX_BODY_BYTES = 64 * 2**20
MAX_FIELDS = 4096
LAST_ENCODING = 2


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
    return len(field.salt) == algorithm.salt_size and field.encoding <= LAST_ENCODING
