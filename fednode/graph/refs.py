"""Refs: `<partition>@<algorithm>:<hex>`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from fednode.errors import InvalidInput, NotFound
from fednode.graph.hashing import algorithm_named, algorithm_of
from fednode.graph.names import check_partition
from fednode.v1 import node_pb2 as pb

_REF = re.compile(r"([^@]+)@([a-z0-9-]+):([0-9a-fA-F]+)")
_SHORT = re.compile(r"(?:([^@]+)@(?:[a-z0-9-]+:)?)?([0-9a-fA-F]{4,128})(?:\.\.\.|\u2026)?")
_REF_MARK = re.compile(r"@sha[0-9-]+:")


class Ref(NamedTuple):
    partition: str
    id: bytes

    @classmethod
    def parse(cls, text: str) -> Ref:
        match = _REF.fullmatch(text.strip()) if isinstance(text, str) else None
        if match is None:
            raise InvalidInput(
                f"{text!r:.200} is not a ref",
                remedy="Give the whole ref, as in bank.example@sha256:<64 hex digits>.",
            )
        partition, name, digits = match.groups()
        wanted = algorithm_named(name).size * 2
        if len(digits) != wanted:
            raise InvalidInput(
                f"{text!r:.200} has {len(digits)} hex digits, and a {name} ref has {wanted}",
                remedy="Copy the whole ref.",
            )
        return cls(check_partition(partition), bytes.fromhex(digits))

    @classmethod
    def of(cls, link: pb.Link, holder: str) -> Ref:
        return cls(link.partition or holder, link.id)

    def link(self, holder: str) -> pb.Link:
        return pb.Link(partition="" if self.partition == holder else self.partition, id=self.id)

    def __str__(self) -> str:
        return f"{self.partition}@{algorithm_of(self.id).name}:{self.id.hex()}"


def is_meant_as_ref(text: str) -> bool:
    """Tells a ref, even a damaged one, from a key or a lineage."""
    return "@" in text and _REF_MARK.search(text) is not None


class ShortRef(NamedTuple):
    """The start of an id, as in git, with or without the rest of a ref in front."""

    partition: str
    digits: str

    @classmethod
    def parse(cls, text: str) -> ShortRef:
        match = _SHORT.fullmatch(text.strip())
        if match is None:
            raise InvalidInput(
                f"{text!r:.200} is not a ref", remedy="Give a ref, or at least 4 digits of its id."
            )
        return cls(match[1] or "", match[2].lower())

    def only_match(self, refs: Iterable[Ref]) -> Ref:
        found = sorted(
            {
                ref
                for ref in refs
                if ref.id.hex().startswith(self.digits) and self.partition in ("", ref.partition)
            }
        )
        if not found:
            raise NotFound(f"no node's id starts with {self.digits}")
        if len(found) > 1:
            raise InvalidInput(
                f"{self.digits} starts more than one id: {found[0]} and {found[1]}",
                remedy="Give more of its digits.",
            )
        return found[0]
