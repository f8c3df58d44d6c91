"""C2SP tlog-policy files: the logs that a verifier trusts, and the cosignatures that it needs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from fednode.tlog.keys import VerifierKey

NO_QUORUM = "none"


class Signer(NamedTuple):
    key: VerifierKey
    url: str | None = None

    def __str__(self) -> str:
        return f"{self.key} {self.url}" if self.url else str(self.key)


class Group(NamedTuple):
    threshold: int
    members: tuple[str, ...]


@dataclass
class TlogPolicy:
    logs: list[Signer] = field(default_factory=list)
    witnesses: dict[str, Signer] = field(default_factory=dict)
    # A group comes after its members.
    groups: dict[str, Group] = field(default_factory=dict)
    quorum: str = NO_QUORUM

    def to_bytes(self) -> bytes:
        lines = [
            *(f"log {log}" for log in self.logs),
            *(f"witness {name} {witness}" for name, witness in self.witnesses.items()),
            *(
                f"group {name} {group.threshold} {' '.join(group.members)}"
                for name, group in self.groups.items()
            ),
            f"quorum {self.quorum}",
        ]
        return "".join(f"{line}\n" for line in lines).encode()
