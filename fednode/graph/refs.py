"""Refs: `<partition>@<algorithm>:<hex>`."""

from __future__ import annotations

import re
from typing import NamedTuple

from fednode.errors import InvalidInput
from fednode.graph.hashing import algorithm_named, algorithm_of
from fednode.graph.names import check_partition
from fednode.v1 import node_pb2 as pb

_REF = re.compile(r"([^@]+)@([a-z0-9-]+):([0-9a-fA-F]+)")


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
