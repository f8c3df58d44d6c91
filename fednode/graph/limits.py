"""Counts the parts of JSON and protobuf without parsing them.

A part of two bytes can take two hundred once parsed, so a limit on bytes does not bound memory.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, replace
from pathlib import Path, PurePosixPath
from typing import cast

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message

from fednode.errors import InvalidInput, LimitExceeded
from fednode.files import memory_error

# 64 MiB of doubles at full precision have fewer.
MAX_JSON_VALUES = 4_000_000
# The fullest proposal has fewer, with its parents.
MAX_FILE_VALUES = 6_000_000
# The fullest census record of a bundle has fewer of each, and so has the fullest header.
MAX_MESSAGES = 2_000_000
MAX_WIRE_FIELDS = 8_000_000
# Each message of an OTLP request goes on to take up to 1 kB, as dicts and structs.
MAX_OTLP_MESSAGES = 500_000

# One of these comes before each key, and each value but the outermost.
_MARKS = b",:[{"
_ALL_BUT_MARKS_AND_QUOTES = bytes(set(range(256)) - set(_MARKS + b'"'))
_PIECE_BYTES = 2**18

_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_TEXT_TYPES = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)
# The parser's own limit.
_MOST_LEVELS = 100


def has_too_many_values(documents: Sequence[bytes]) -> bool:
    """Keys count as values, and an empty list or object counts twice."""
    room = MAX_JSON_VALUES - len(documents)
    if sum(map(len, documents)) <= room:
        return False
    if sum(len(one.translate(None, _ALL_BUT_MARKS_AND_QUOTES)) for one in documents) <= room:
        return False
    for document in documents:
        room -= count_values(document, room + 1) - 1
    return room < 0


def count_values(document: bytes, enough: int) -> int:
    """As `has_too_many_values` counts. It stops once it is past `enough`."""
    return _count_values(_marks_of(document), enough)


def check_file_values(text: str, what: object) -> None:
    """For JSON that a command parses whole, which may be a series of lists and objects."""
    if len(text) <= MAX_FILE_VALUES:
        return
    if count_values(text.encode(errors="surrogatepass"), MAX_FILE_VALUES) > MAX_FILE_VALUES:
        raise LimitExceeded(f"{what} holds at most {MAX_FILE_VALUES:,} JSON values and keys")


def _marks_of(document: bytes) -> bytes:
    unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    return unescaped.translate(None, _ALL_BUT_MARKS_AND_QUOTES)


def _count_values(marks: bytes, enough: int) -> int:
    count, in_text = 1, 0
    for start in range(0, len(marks), _PIECE_BYTES):
        between_quotes = marks[start : start + _PIECE_BYTES].split(b'"')
        count += sum(map(len, between_quotes[in_text::2]))
        if count > enough:
            break
        in_text = (in_text + len(between_quotes) - 1) % 2
    return count


def check_parts(shape: type[Message], data: bytes) -> None:
    """Raises DecodeError where it cannot count, so that nothing uncounted gets to the parser."""
    most = MAX_OTLP_MESSAGES if shape.__name__ == "ExportTraceServiceRequest" else MAX_MESSAGES
    if len(data) <= 2 * most:
        return
    try:
        messages, fields = _count_parts(cast("Descriptor", shape.DESCRIPTOR), data)
    except (IndexError, KeyError):
        raise DecodeError("a field is cut short, or is of no known type") from None
    if messages > most or fields > MAX_WIRE_FIELDS:
        raise LimitExceeded(
            f"a {shape.__name__} holds at most {most:,} protobuf messages "
            f"and {MAX_WIRE_FIELDS:,} protobuf fields"
        )


def _count_parts(shape: Descriptor, data: bytes) -> tuple[int, int]:
    """Stops once either count is past its limit."""
    layouts = {shape: _layout(shape)}
    nested, packed = layouts[shape]
    outer: list[tuple[dict[int, Descriptor], set[int], int]] = []
    at, end, messages, fields = 0, len(data), 0, 0
    while messages <= MAX_MESSAGES and fields <= MAX_WIRE_FIELDS:
        if at >= end:
            if at > end:
                raise DecodeError("a field runs past the end of its message")
            if not outer:
                break
            nested, packed, end = outer.pop()
            continue
        fields += 1
        tag, at = (data[at], at + 1) if data[at] < 0x80 else _varint(data, at)
        if tag & 7 not in (_VARINT, _SIZED):
            at += _FIXED_BYTES[tag & 7]
            continue
        number, at = (data[at], at + 1) if data[at] < 0x80 else _varint(data, at)
        if tag in nested:
            messages += 1
            if number:
                outer.append((nested, packed, end))
                if len(outer) > _MOST_LEVELS:
                    raise DecodeError("messages are nested too deeply")
                inner, end = nested[tag], at + number
                nested, packed = layouts.get(inner) or layouts.setdefault(inner, _layout(inner))
        elif tag & 7 == _SIZED:
            at += number
            if tag in packed:
                fields += number
    return messages, fields


def _layout(shape: Descriptor) -> tuple[dict[int, Descriptor], set[int]]:
    """By tag: the messages inside it, and the fields in which each byte can be a number."""
    tags = {field.number << 3 | _SIZED: field for field in shape.fields}
    nested = {tag: field.message_type for tag, field in tags.items() if field.message_type}
    return nested, {tag for tag, field in tags.items() if field.type not in _TEXT_TYPES}


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for place in range(10):
        number |= (data[at + place] & 0x7F) << 7 * place
        if data[at + place] < 0x80:
            return number, at + place + 1
    raise DecodeError("a number is too long")


# How much memory this process can take without harm to itself or to the machine.

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# By a hierarchy's controller, which version 2 leaves empty.
_CAP_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
_ASSUMED_BYTES = 4 * 2**30


def spare_memory() -> int:
    """Half of the machine's, which others share, or three quarters of a cap. In whole MiB."""
    shares = [_physical() // 2, *(cap * 3 // 4 for cap in (*_cgroup_caps(), *_process_caps()))]
    return max(min(shares) >> 20, 1) << 20


def _physical() -> int:
    with suppress(AttributeError, ValueError, OSError):
        if (pages := os.sysconf("SC_PHYS_PAGES")) > 0:
            return pages * os.sysconf("SC_PAGE_SIZE")
    return _ASSUMED_BYTES


def _cgroup_caps() -> Iterator[int]:
    """Each group above this one caps it too, and a container may see its own as the root."""
    try:
        lines = os.fsdecode(_MEMBERSHIP.read_bytes()).splitlines()
    except OSError:
        return
    for line in lines:
        controller, _, name = line.partition(":")[2].partition(":")
        if controller in _CAP_FILES:
            group = PurePosixPath(name.lstrip("/"))
            for one in (group, *group.parents):
                # A group with no cap has no such file, or one that says "max".
                with suppress(OSError, ValueError):
                    yield int((_CGROUPS / controller / one / _CAP_FILES[controller]).read_text())


def _process_caps() -> list[int]:
    try:
        import resource
    except ImportError:
        return []
    cap = resource.getrlimit(resource.RLIMIT_AS)[0]
    return [] if cap == resource.RLIM_INFINITY else [cap]


# What reading one stranger's bundle may cost. The functions do nothing outside `limited`.
#
# Invariant: a limit gives an error and never a verdict, so the clock here decides none.

# By a limit's name, a number, or text such as "2G".
Raised = Mapping[str, int | str]

_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_AMOUNT = re.compile(r"([1-9][0-9]{0,14})([KMGT]?)")
_SECONDS_A_NODE = 1 / 500
_SECONDS_A_BYTE = 1 / (8 * 2**20)
# What a command may take unasked: this much, and a multiple of what the bundle's records need.
_LEAST_GROWTH = 768 * 2**20
_GROWTH_A_HELD_BYTE = 4


@dataclass(frozen=True)
class Limits:
    # What the headers and proofs are estimated to take once parsed.
    memory: int = field(default_factory=spare_memory)
    # The bundle's size, which bounds the temporary files.
    bytes: int = 4 * 2**30
    # In those fields of one node that have to be parsed.
    values: int = MAX_JSON_VALUES
    # Of processor time, besides what the bundle's nodes and bytes earn.
    seconds: int = 30
    # The seconds that `fetch` waits for one owner, besides what its answers earn.
    wait: int = 300

    @classmethod
    def of(cls, raised: Raised) -> Limits:
        names, amounts = [one.name for one in fields(cls)], {}
        for name, amount in raised.items():
            match = _AMOUNT.fullmatch(str(amount).upper())
            if name not in names or not match:
                raise InvalidInput(
                    f"{name!s:.40}={amount!s:.40} is not a limit",
                    remedy=f"Give one of {', '.join(names)} a whole number, as in memory=2G.",
                )
            amounts[name] = int(match[1]) * _UNITS[match[2]]
        return cls(**amounts)

    def passed(self, name: str, what: str) -> LimitExceeded:
        limit = getattr(self, name)
        return LimitExceeded(
            f"{what} than the limit {name}={_spelt(name, limit)} allows, so there is no verdict",
            remedy=f"If you expect that much, add --limit {name}={_spelt(name, 4 * limit)}, or in "
            f'Python limits={{"{name}": ...}}. Otherwise ask for a smaller bundle.',
        )


def _spelt(name: str, amount: int) -> str:
    units = _UNITS if name in ("memory", "bytes") else {"": 1}
    unit = next(one for one in reversed(units) if amount % units[one] == 0)
    return f"{amount // units[unit]}{unit}"


class Spent(Exception):
    """It is no `FednodeError` until it leaves `limited`, so no check can take it for a lie."""

    def __init__(self, error: LimitExceeded) -> None:
        super().__init__(str(error))
        self.error = error


class Allowance:
    def __init__(self, raised: Raised) -> None:
        self.limits = Limits.of(raised)
        self._growth = self.limits.memory if "memory" in raised else _LEAST_GROWTH
        self._memory = self._bytes = self._nodes = 0
        self._earned_before = 0.0
        self._started = time.thread_time()
        self._next_check = 0.0

    @property
    def seconds(self) -> float:
        earned = self._nodes * _SECONDS_A_NODE + self._bytes * _SECONDS_A_BYTE
        return self.limits.seconds + max(earned, self._earned_before)

    @property
    def earned(self) -> Limits:
        """So that a small bundle's rule cannot take all that a large bundle's nodes may."""
        memory = max(self._growth, _GROWTH_A_HELD_BYTE * self._memory >> 20 << 20)
        return replace(self.limits, memory=min(memory, self.limits.memory))

    def hold(self, memory: int, nodes: int = 0) -> None:
        self._memory += memory
        self._nodes += nodes
        if self._memory > self.limits.memory:
            raise Spent(
                self.limits.passed("memory", "the bundle's nodes and proofs need more memory")
            )
        self.check_time()

    def read(self, size: int) -> None:
        self._bytes += size
        self.check_size(self._bytes)

    def check_size(self, size: int) -> None:
        if size > self.limits.bytes:
            raise Spent(self.limits.passed("bytes", "the bundle is larger"))

    def start_over(self) -> None:
        """For a second reading of the same records, once the first has been let go."""
        self._growth = self.earned.memory
        self._earned_before = self.seconds - self.limits.seconds
        self._memory = self._bytes = self._nodes = 0

    def check_time(self) -> None:
        # The wall clock is the cheaper, and a thread's time cannot outrun it.
        if (now := time.monotonic()) >= self._next_check:
            left = self.seconds - (time.thread_time() - self._started)
            if left < 0:
                raise Spent(self.out_of_time())
            self._next_check = now + left

    def out_of_time(self) -> LimitExceeded:
        return self.limits.passed("seconds", "the bundle needs more processor time")


_CURRENT: ContextVar[Allowance | None] = ContextVar("fednode_allowance", default=None)


@contextmanager
def limited(raised: Raised | None = None) -> Iterator[Allowance]:
    """With no limits of its own, an inner block shares the allowance of an outer one."""
    outer = _CURRENT.get()
    if outer is not None and raised is None:
        yield outer
        return
    allowance = Allowance(raised or {})
    token = _CURRENT.set(allowance)
    try:
        yield allowance
    except Spent as spent:
        raise spent.error from None
    except MemoryError:
        raise memory_error("the bundle") from None
    finally:
        _CURRENT.reset(token)


def current() -> Allowance | None:
    return _CURRENT.get()


def check_time() -> None:
    """For each turn of a loop whose length a bundle's author chooses."""
    if allowance := _CURRENT.get():
        allowance.check_time()


def check_values(documents: Iterable[bytes]) -> None:
    """Before JSON is parsed."""
    if allowance := _CURRENT.get():
        held, most = list(documents), allowance.limits.values
        if sum(map(len, held)) > most and sum(count_values(one, most) for one in held) > most:
            raise Spent(allowance.limits.passed("values", "a node to read has more JSON values"))


def note_want_of_memory(what: str) -> None:
    """Where a failed allocation would otherwise be judged as a fault of the input."""
    if _CURRENT.get():
        raise Spent(memory_error(what))
