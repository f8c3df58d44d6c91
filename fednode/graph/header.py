"""Headers: a core and an envelope, whose bytes are hashed as stored and never rewritten."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from fednode.errors import LimitExceeded, Malformed, NewerFormat
from fednode.graph import hashing
from fednode.graph.hashing import algorithm_of, sized
from fednode.graph.refs import Ref
from fednode.graph.validate import NEWEST_VERSION, check_core, check_envelope
from fednode.graph.wire import parse_exact
from fednode.v1 import node_pb2 as pb

MAX_HEADER_BYTES = 16 * 2**20


class Ancestry(NamedTuple):
    """An envelope but for its depth, as plain values. Each list is sorted."""

    zones: list[str]
    partitions: list[str]
    labels: list[str]
    history: bytes


# Not frozen, which would make each one several times slower to build.
@dataclass(slots=True, eq=False)
class Header:
    raw: bytes
    core: pb.Core
    envelope: pb.Envelope
    ref: Ref

    @classmethod
    def seal(cls, core: pb.Core, core_bytes: bytes, envelope: pb.Envelope) -> Header:
        return cls._named(join_header(core_bytes, envelope.SerializeToString()), core, envelope)

    @classmethod
    def parse(cls, raw: bytes) -> Header:
        """For bytes from anyone else."""
        core_bytes, envelope_bytes = split_header(raw)
        # The version is the first field, so that a newer header is told from a damaged one.
        if core_bytes[:1] == b"\x08" and bytes((NEWEST_VERSION,)) < core_bytes[1:2] < b"\x80":
            raise NewerFormat(
                f"a header has version {core_bytes[1]}; this release reads up to {NEWEST_VERSION}"
            )
        core = parse_exact(pb.Core, core_bytes)
        envelope = parse_exact(pb.Envelope, envelope_bytes)
        check_core(core)
        check_envelope(envelope)
        return cls._named(raw, core, envelope)

    @classmethod
    def load(cls, raw: bytes) -> Header:
        """For bytes that this peer has already checked."""
        core_bytes, envelope_bytes = split_header(raw)
        return cls._named(
            raw, pb.Core.FromString(core_bytes), pb.Envelope.FromString(envelope_bytes)
        )

    @classmethod
    def _named(cls, raw: bytes, core: pb.Core, envelope: pb.Envelope) -> Header:
        return Header(raw, core, envelope, Ref(core.partition, node_id(raw, core.body)))

    @property
    def core_bytes(self) -> bytes:
        return split_header(self.raw)[0]

    @property
    def depth(self) -> int:
        return self.envelope.depth

    @property
    def ancestry(self) -> Ancestry | pb.Envelope:
        """Only to be read. Of a node that was just sealed, it costs less than `envelope`."""
        return self.envelope

    @property
    def parents(self) -> list[Ref]:
        return parents_of(self.core)

    @property
    def under(self) -> Ref | None:
        return under_of(self.core)

    @property
    def judged(self) -> pb.Core:
        """The core that admission looked at: a refusal's candidate, or the node's own."""
        return self.core.refusal.candidate if self.core.HasField("refusal") else self.core

    def local(self, id: bytes) -> Ref:
        return Ref(self.ref.partition, id)


class UnparsedHeader(Header):
    """A copy that shares nothing changeable. Each message is parsed when it is first read."""

    __slots__ = ()

    def __init__(self, header: Header) -> None:
        self.raw, self.ref = header.raw, header.ref

    def __getattr__(self, name: str) -> object:
        if name == "core":
            self.core = pb.Core.FromString(self.core_bytes)
        elif name == "envelope":
            self.envelope = pb.Envelope.FromString(split_header(self.raw)[1])
        return object.__getattribute__(self, name)


def join_header(core_bytes: bytes, envelope_bytes: bytes) -> bytes:
    raw = sized(core_bytes) + sized(envelope_bytes)
    if len(raw) > MAX_HEADER_BYTES:
        raise LimitExceeded(f"a header has at most {MAX_HEADER_BYTES >> 20} MiB")
    return raw


def node_id(raw: bytes, like: bytes) -> bytes:
    """The id of a header, by the algorithm that made the digest `like`."""
    return algorithm_of(like).new(hashing.NODE + raw).digest()


def parents_of(core: pb.Core) -> list[Ref]:
    partition = core.partition
    return [Ref(link.partition or partition, link.id) for link in core.parents[:]]


def under_of(core: pb.Core) -> Ref | None:
    return Ref.of(core.under, core.partition) if core.HasField("under") else None


def split_header(raw: bytes) -> tuple[bytes, bytes]:
    middle = 4 + int.from_bytes(raw[:4], "big")
    end = middle + 4 + int.from_bytes(raw[middle : middle + 4], "big")
    if end != len(raw) or end > MAX_HEADER_BYTES:
        raise Malformed("a header's lengths do not match its size")
    return raw[4:middle], raw[middle + 4 :]
