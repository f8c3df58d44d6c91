"""All that the federation's logic takes from outside, so that a simulator can supply it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Protocol, TypeVar

from google.protobuf.message import Message

from fednode.tlog.signing import SigningKey
from fednode.trust.manifest import PartitionEntry

M = TypeVar("M", bound=Message)


class Transport(Protocol):
    def call(self, peer: PartitionEntry, request: Message, reply: type[M], seconds: float) -> M:
        """Raises the peer's own error, or NoAnswer."""

    def http(self, url: str, body: bytes | None, seconds: float) -> tuple[int, bytes]:
        """A GET, or a POST if there is a body. Gives the status and the body."""


class FanOut(Protocol):
    def __call__(
        self, tasks: Sequence[Callable[[], object]], enough: Callable[[], bool] | None = None
    ) -> None:
        """Runs the tasks side by side, until all have ended or `enough` holds.

        A FednodeError ends its own task only.
        """


class Keys(Protocol):
    def log_signer(self, entry: PartitionEntry) -> SigningKey: ...

    def witness_signer(self, entry: PartitionEntry) -> SigningKey: ...


@dataclass(frozen=True)
class World:
    transport: Transport
    fan_out: FanOut
    keys: Keys
    # Microseconds since 1970.
    clock: Callable[[], int]
    # Picks gossip partners. Nothing secret comes from it.
    rng: Random
    # Seconds to wait for the owner of a foreign parent, and for any other answer.
    parent_deadline: float = 5.0
    call_deadline: float = 2.0
