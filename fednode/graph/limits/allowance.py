"""What reading one stranger's bundle may cost. The functions do nothing outside `limited`.

Invariant: a limit gives an error and never a verdict, so the clock here decides none.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace

from fednode.errors import InvalidInput, LimitExceeded
from fednode.files import memory_error
from fednode.graph.limits.json_values import MAX_JSON_VALUES, count_values
from fednode.graph.limits.machine_memory import spare_memory, usable_cores
from fednode.graph.limits.meter import METER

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
    # How many processes may check a large bundle at once.
    cores: int = field(default_factory=usable_cores)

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
        self.spent_elsewhere = 0.0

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

    def has_room(self, memory: int) -> bool:
        return self._memory + memory <= self.limits.memory

    def spend(self, seconds: float) -> None:
        """Processor time that another process took."""
        self.spent_elsewhere += seconds
        self._next_check -= seconds
        self.check_time()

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
            left = self.seconds - self.spent_elsewhere - (time.thread_time() - self._started)
            if left < 0:
                raise Spent(self.out_of_time())
            self._next_check = now + left

    def lacked_memory(self, what: str) -> None:
        raise Spent(memory_error(what))

    def out_of_time(self) -> LimitExceeded:
        return self.limits.passed("seconds", "the bundle needs more processor time")


@contextmanager
def limited(raised: Raised | None = None) -> Iterator[Allowance]:
    """With no limits of its own, an inner block shares the allowance of an outer one."""
    outer = current()
    if outer is not None and raised is None:
        yield outer
        return
    allowance = Allowance(raised or {})
    token = METER.set(allowance)
    try:
        yield allowance
    except Spent as spent:
        raise spent.error from None
    except MemoryError:
        raise memory_error("the bundle") from None
    finally:
        METER.reset(token)


def current() -> Allowance | None:
    meter = METER.get()
    return meter if isinstance(meter, Allowance) else None


def check_values(documents: Iterable[bytes]) -> None:
    """Before JSON is parsed."""
    if allowance := current():
        held, most = list(documents), allowance.limits.values
        if sum(map(len, held)) > most and sum(count_values(one, most) for one in held) > most:
            raise Spent(allowance.limits.passed("values", "a node to read has more JSON values"))
