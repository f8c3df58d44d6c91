"""The two hash algorithms, and the labels that keep their uses apart."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

from fednode.errors import InvalidInput, Malformed

NODE = b"fednode/v1/node\0"
CORE = b"fednode/v1/core\0"
FIELD = b"fednode/v1/field\0"
BODY = b"fednode/v1/body\0"
HISTORY = b"fednode/v1/history\0"


@dataclass(frozen=True, slots=True)
class Algorithm:
    name: str
    size: int
    new: Callable[[bytes], hashlib._Hash]

    @property
    def salt_size(self) -> int:
        return self.size // 2

    def digest(self, data: bytes) -> bytes:
        return self.new(data).digest()


SHA256 = Algorithm("sha256", 32, hashlib.sha256)
SHA3_512 = Algorithm("sha3-512", 64, hashlib.sha3_512)

_BY_NAME = {algorithm.name: algorithm for algorithm in (SHA256, SHA3_512)}
_BY_SIZE = {algorithm.size: algorithm for algorithm in (SHA256, SHA3_512)}


def algorithm_named(name: str) -> Algorithm:
    if name not in _BY_NAME:
        raise InvalidInput(
            f"{name!r:.40} is not a hash algorithm", remedy="Use sha256 or sha3-512."
        )
    return _BY_NAME[name]


def algorithm_of(digest: bytes) -> Algorithm:
    try:
        return _BY_SIZE[len(digest)]
    except KeyError:
        raise Malformed(f"no hash algorithm gives {len(digest)} bytes") from None


def u32(number: int) -> bytes:
    return number.to_bytes(4, "big")


def u64(number: int) -> bytes:
    return number.to_bytes(8, "big")


def sized(data: bytes) -> bytes:
    return len(data).to_bytes(4, "big") + data
