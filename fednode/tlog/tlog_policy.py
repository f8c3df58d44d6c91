"""C2SP tlog-policy files: the logs that a verifier trusts, and the cosignatures that it needs."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from fednode.errors import FednodeError, Malformed
from fednode.files import decode_text
from fednode.tlog.checkpoint import Checkpoint, cosigned_at
from fednode.tlog.encoding import from_decimal
from fednode.tlog.note import ED25519, Note, VerifierKey

NO_QUORUM = "none"

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")
_FIELD = re.compile(r"[^ \t]+")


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

    @classmethod
    def parse(cls, data: bytes) -> TlogPolicy:
        reader = _Reader()
        text = decode_text(data, "a tlog-policy").replace("\r\n", "\n")
        for number, line in enumerate(text.split("\n"), 1):
            try:
                reader.take(line)
            except FednodeError as error:
                raise error.at(f"line {number}") from None
        if not reader.has_quorum:
            raise Malformed("a tlog-policy has no quorum line")
        return reader.policy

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

    def accepts(self, note: Note) -> bool:
        origin = Checkpoint.parse(note.text).origin
        if not any(log.key.name == origin and note.signed_by(log.key) for log in self.logs):
            return False
        met = {NO_QUORUM}
        for name, witness in self.witnesses.items():
            if cosigned_at(note, witness.key) is not None:
                met.add(name)
        for name, group in self.groups.items():
            if len(met.intersection(group.members)) >= group.threshold:
                met.add(name)
        return self.quorum in met


class _Reader:
    def __init__(self) -> None:
        self.policy = TlogPolicy()
        self.has_quorum = False
        self._names = {NO_QUORUM}
        self._ungrouped: set[str] = set()
        self._keys: set[tuple[str, bytes]] = set()

    def take(self, line: str) -> None:
        if _CONTROL.search(line):
            raise Malformed("a tlog-policy has a control character")
        match _FIELD.findall(line):
            case []:
                pass
            case [first, *_] if first.startswith("#"):
                pass
            case ["log", key, *url] if len(url) <= 1:
                self.policy.logs.append(self._signer("log", key, *url))
            case ["witness", name, key, *url] if len(url) <= 1:
                witness = self._signer("witness", key, *url)
                if witness.key.type == ED25519:
                    raise Malformed(f"the key of {name!r:.80} is not a cosignature key")
                self.policy.witnesses[self._define(name)] = witness
            case ["group", name, threshold, *members] if members:
                group = self._group(threshold, members)
                self.policy.groups[self._define(name)] = group
            case ["quorum", name] if not self.has_quorum:
                if name not in self._names:
                    raise Malformed(f"{name!r:.80} is not defined above")
                self.policy.quorum, self.has_quorum = name, True
            case _:
                raise Malformed("this is not a log, a witness, a group or the one quorum")

    def _signer(self, role: str, text: str, url: str | None = None) -> Signer:
        key = VerifierKey.parse(text)
        if (role, key.public) in self._keys:
            raise Malformed(f"another {role} has the key of {key.name!r:.80}")
        self._keys.add((role, key.public))
        return Signer(key, url)

    def _define(self, name: str) -> str:
        if name in self._names:
            raise Malformed(f"the name {name!r:.80} is taken")
        self._names.add(name)
        self._ungrouped.add(name)
        return name

    def _group(self, threshold: str, members: list[str]) -> Group:
        for member in members:
            if member not in self._ungrouped:
                raise Malformed(f"{member!r:.80} is not defined above, or is a member already")
            self._ungrouped.remove(member)
        named = {"any": 1, "all": len(members)}
        count = named.get(threshold) or from_decimal(threshold, "a group's threshold")
        if not 1 <= count <= len(members):
            raise Malformed(f"a group of {len(members)} cannot need {count}")
        return Group(count, tuple(members))
