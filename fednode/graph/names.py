"""Partitions, lineages and the other names that a header holds.

Paths are ASCII, so two that look alike in a report are the same path.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from fednode.errors import InvalidInput, LimitExceeded

MAX_PARTITION_CHARS = 200
MAX_PARTITION_SEGMENTS = 16
MAX_LINEAGE_CHARS = 1024
MAX_LINEAGE_SEGMENTS = 32
MAX_NAME_CHARS = 512

DEFAULT_ZONE = "default"
DELEGATED = "delegated"

_PARTITION = re.compile(r"[a-z0-9][a-z0-9._-]*(/[a-z0-9][a-z0-9._-]*)*")
_SEGMENT = r"(?!\.\.?(?:/|\Z))[A-Za-z0-9._~:=+,-]+"
_LINEAGE = re.compile(rf"{_SEGMENT}(?:/{_SEGMENT})*")
_SURROGATE = re.compile("[\ud800-\udfff]")


def check_partition(prefix: str) -> str:
    check_text("a prefix", prefix)
    if len(prefix) > MAX_PARTITION_CHARS or prefix.count("/") >= MAX_PARTITION_SEGMENTS:
        raise LimitExceeded(
            f"a prefix has at most {MAX_PARTITION_CHARS} characters "
            f"and {MAX_PARTITION_SEGMENTS} segments"
        )
    if not _PARTITION.fullmatch(prefix) or DELEGATED in prefix.split("/")[1:]:
        raise InvalidInput(
            f"{prefix!r} is not a partition's prefix",
            remedy="Use segments of a-z, 0-9, '.', '_' and '-' joined by '/', as in bank.example "
            f"or bank.example/eu. Each starts with a letter or digit, and none is '{DELEGATED}'.",
        )
    return prefix


def check_lineage(lineage: str) -> str:
    check_text("a lineage", lineage)
    if len(lineage) > MAX_LINEAGE_CHARS or lineage.count("/") >= MAX_LINEAGE_SEGMENTS:
        raise LimitExceeded(
            f"a lineage has at most {MAX_LINEAGE_CHARS} characters "
            f"and {MAX_LINEAGE_SEGMENTS} segments"
        )
    if not _LINEAGE.fullmatch(lineage):
        raise InvalidInput(
            f"{lineage!r} is not a lineage",
            remedy="Use non-empty segments of ASCII letters, digits and ._~:=+,- joined by '/', "
            "as in bank.example/payments/run-42.",
        )
    return lineage


def same_but_for_case(lineage: str, runs: Iterable[str]) -> str | None:
    """Another spelling of a lineage, with other capitals, that one of these runs is at or under."""
    folded = lineage.lower()
    spellings = (run[: len(lineage)] for run in runs if is_under(run.lower(), folded))
    return next((one for one in spellings if one != lineage), None)


def check_name(what: str, name: object) -> str:
    """A step's name, an actor, a key, a zone, a label or a field's name: any short text."""
    if not isinstance(name, str) or not name:
        raise InvalidInput(f"{what} must be non-empty text, not {name!r:.60}")
    if len(name) > MAX_NAME_CHARS:
        raise LimitExceeded(f"{what} has {len(name):,} characters; the limit is {MAX_NAME_CHARS}")
    if "\0" in name or (not name.isascii() and _SURROGATE.search(name)):
        raise InvalidInput(f"{what} {name!r} contains a NUL or a lone surrogate")
    return name


def check_text(what: str, value: object) -> None:
    if not isinstance(value, str):
        raise InvalidInput(f"{what} must be text, not {value!r:.60}")


def is_under(lineage: str, prefix: str) -> bool:
    """Prefixes match whole segments: bank.example does not hold bank.example.evil."""
    return lineage == prefix or lineage.startswith(prefix + "/")


def is_reserved(lineage: str) -> bool:
    return "/_" in lineage


def own_lineage(partition: str, topic: str) -> str:
    """Where a partition keeps one sort of its own events."""
    return f"{partition}/_{topic}"


def delegated_lineage(delegate: str, delegation_id: bytes) -> str:
    return f"{delegate}/{DELEGATED}/{delegation_id.hex()}"


def is_delegated(lineage: str, partition: str) -> bool:
    return is_under(lineage, f"{partition}/{DELEGATED}")


def qualify(partition: str, name: str) -> str:
    """A zone or a label as envelopes hold it. A partition's prefix never has a colon."""
    return f"{partition}:{name}"
