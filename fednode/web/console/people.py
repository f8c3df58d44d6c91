"""The name behind a pseudonym, where the peer vouches for it."""

from __future__ import annotations

from fednode.graph.fields.values import JSON, PERSON_FIELD, SIGNED_IN_FIELD, decode_value
from fednode.graph.node import Node


def signed_in_person(node: Node) -> str:
    """Empty once erased, and for a name that a token's holder wrote."""
    fields = {one.name: one for one in node.encoded_fields}
    name = fields.get(PERSON_FIELD)
    if name and SIGNED_IN_FIELD in fields and not name.commitment and name.encoding == JSON:
        return str(decode_value(name))
    return ""
