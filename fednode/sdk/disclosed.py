"""What a bundle gives away, read back from its own bytes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import BinaryIO

from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.proof.bundle import read_records


@dataclass(frozen=True)
class Disclosed:
    nodes: int
    # The names of fields. Policies are always open, and are not counted here.
    opened: list[str]
    withheld: list[str]
    witnessed: bool

    @classmethod
    def read(cls, stream: BinaryIO, *, witnessed: bool) -> Disclosed:
        nodes = 0
        opened: set[str] = set()
        withheld: set[str] = set()
        for record in read_records(stream):
            if record.HasField("entry"):
                nodes += 1
                if Header.load(record.entry.header).core.kind != kinds.POLICY:
                    for field in record.entry.body.fields:
                        (withheld if field.commitment else opened).add(field.name)
        return cls(nodes, sorted(opened), sorted(withheld), witnessed)
