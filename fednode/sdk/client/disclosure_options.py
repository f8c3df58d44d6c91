"""The options that say what a bundle or a grant is to cover."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict

from fednode.errors import InvalidInput
from fednode.graph.proposal import flag_of, texts_of
from fednode.graph.refs import Ref
from fednode.graph.user_input import ShortRef, When, parse_period, typed_kind
from fednode.v1 import api_pb2 as api


class Filters(TypedDict, total=False):
    """Only nodes of these kinds and zones, from `after` up to but not including `before`."""

    kinds: Iterable[str]
    zones: Iterable[str]
    after: When | None
    before: When | None


class Scope(Filters, total=False):
    """With the fields to open. By default none is, and `withhold` wins over the other two."""

    reveal: Iterable[str]
    reveal_all: bool
    withhold: Iterable[str]


def is_short_ref(text: str) -> bool:
    return _parses(ShortRef.parse, text) and not _parses(Ref.parse, text)


def _parses(parse: Callable[[str], object], text: str) -> bool:
    try:
        parse(text)
    except InvalidInput:
        return False
    return True


def only_of(options: Mapping[str, Any], known: Iterable[str]) -> api.Only:
    if unknown := options.keys() - set(known):
        raise InvalidInput(f"there is no option {min(unknown)!r}")
    # "Before" a day leaves that day out. Reading it otherwise would disclose a day too much.
    after, before = parse_period(
        options.get("after"),
        options.get("before"),
        time.time_ns() // 1000,
        names=("after", "before"),
        with_last_day=False,
    )
    return api.Only(
        kinds=map(typed_kind, texts_of("kinds", options.get("kinds"))),
        zones=texts_of("zones", options.get("zones")),
        after=after,
        before=before,
    )


def choice_of(scope: Scope) -> api.FieldChoice:
    return api.FieldChoice(
        reveal=texts_of("reveal", scope.get("reveal")),
        reveal_all=flag_of("reveal_all", scope.get("reveal_all", False)),
        withhold=texts_of("withhold", scope.get("withhold")),
    )
