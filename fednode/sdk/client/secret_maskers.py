"""Lets an integration hide a secret that no type marks, such as one in a model's message."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from fednode.graph.fields.argument_types import CALLS, types_of
from fednode.graph.fields.values import (
    TYPES_FIELD,
)
from fednode.v1 import api_pb2 as api

# Given some tools' names, examples of their steps and refusals that had a secret.
SecretSteps = Callable[[Collection[str]], list[api.StoredNode]]


class Masker(NamedTuple):
    # Gives the argument itself, or its form with each secret marked as one.
    argument: Callable[[Any], Any]
    # Gives the result itself, or a text that shows no secret.
    result: Callable[[Any], Any]


class Finder(NamedTuple):
    """For the fields of every proposal, as it is sent."""

    # Given a field's JSON, its lineage, and a way to read that run's steps: some texts, one of
    # which is in each message that has a secret to mark.
    cues: Callable[[bytes, str, SecretSteps], Collection[str]]
    # Gives a form with each secret marked as one. It is told whether all its text may be masked.
    marked: Callable[[Any, bool], Any]


FINDERS: list[Finder] = []
_MASKERS: list[Masker] = []


def add(masker: Masker) -> None:
    if masker not in _MASKERS:
        _MASKERS.append(masker)


def arguments(kind: str, given: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """A function's arguments, as its step records them."""
    if not _MASKERS or not isinstance(given, Mapping):
        return given
    if all(_argument(value) is value for value in given.values()):
        return given
    return _Masked(given, adds_types=kind in CALLS and TYPES_FIELD not in given)


def result(value: Any) -> Any:
    for masker in _MASKERS:
        value = masker.result(value)
    return value


def _argument(value: Any) -> Any:
    for masker in _MASKERS:
        value = masker.argument(value)
    return value


class _Masked(Mapping[str, Any]):
    """A view and not a copy, so that a stream still notices an argument that has changed."""

    def __init__(self, given: Mapping[str, Any], *, adds_types: bool) -> None:
        self._given = given
        # A form has lost the classes that an approval binds.
        self._added = (TYPES_FIELD,) if adds_types else ()

    def __getitem__(self, name: str) -> Any:
        return types_of(self._given) if name in self._added else _argument(self._given[name])

    def __iter__(self) -> Iterator[str]:
        return iter((*self._given, *self._added))

    def __len__(self) -> int:
        return len(self._given) + len(self._added)
