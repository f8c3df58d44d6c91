"""How much a peer tells of where a tool's steps had secrets. A client hides what is in doubt."""

from __future__ import annotations

from fednode.graph.fields.json_forms import DIGEST_PREFIX
from fednode.v1 import node_pb2 as pb

# Of one tool's steps, and of those that have secrets in the same fields.
MOST_STEPS, MOST_ALIKE = 64, 8

DIGEST = DIGEST_PREFIX.encode()


def is_secret(field: pb.Field) -> bool:
    return field.value.startswith(b'"' + DIGEST)


def nests_secret(field: pb.Field) -> bool:
    return field.value.startswith((b"{", b"[")) and DIGEST in field.value
