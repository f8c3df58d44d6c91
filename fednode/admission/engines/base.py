"""What admission asks of a predicate, in any language."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from fednode.errors import BadPolicy
from fednode.graph.kinds import ERROR
from fednode.text import printable

# A stored policy may have a loop's variable of the same name as one of these.
SHADOWABLE = ("totals", "tool_call", "approver")
VARIABLES = ("node", "parents", "envelope", "fields", "labels", "approved", "state", *SHADOWABLE)

MAX_DETAIL_CHARS = 300


class Verdict(NamedTuple):
    """With a cause, the predicate gave no answer and does not hold."""

    holds: bool
    cause: str = ""
    # The engine's own words, which may quote a value.
    detail: str = ""


class Reads(NamedTuple):
    """Everything that a predicate could read. None means any field, governed field or total."""

    variables: frozenset[str]
    fields: frozenset[str] | None
    state: frozenset[str] | None
    totals: frozenset[str] | None = frozenset()


class Predicate(Protocol):
    """A remote one may learn `reads` and `engine` late, so neither is kept by a caller."""

    @property
    def engine(self) -> str:
        """`<name>/<version>`, as decisions record it. Read it after `evaluate`."""

    @property
    def reads(self) -> Reads: ...

    def evaluate(self, variables: Mapping[str, object]) -> Verdict:
        """Never raises, is safe in any thread, and gives the same verdict in every process."""


class Quantity(Protocol):
    """An expression that gives a number."""

    @property
    def engine(self) -> str: ...

    @property
    def reads(self) -> Reads: ...

    def compute(self, variables: Mapping[str, object]) -> object:
        """Never raises. With no value it gives a Verdict, which says why."""


class BadPredicate(BadPolicy):
    """A source that does not compile. `line` counts from 1 within that source."""

    def __init__(self, message: str, *, remedy: str | None = None, line: int = 1) -> None:
        super().__init__(message, remedy=remedy)
        self.line = line


class MissingEngine(BadPredicate):
    """The language's extra is not installed, which says nothing about the source."""


def failed(detail: str) -> Verdict:
    return Verdict(False, ERROR, brief(detail))


def brief(text: str) -> str:
    """An engine's words, made short and safe for a terminal."""
    return printable(text[:MAX_DETAIL_CHARS])
