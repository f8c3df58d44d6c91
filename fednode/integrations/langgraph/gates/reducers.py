"""Keeps calls out of reducers. LangGraph also runs one to read the state, when no step is open."""

from __future__ import annotations

import copy
from functools import cache, wraps
from typing import Any

from fednode.integrations.langgraph.gates.threads import REDUCING

_REDUCES = ("update", "replay_writes", "from_checkpoint")


def guarded(channel: Any) -> Any:
    """The same channel. A tool or a model that its reducer calls raises `Ungovernable`."""
    kind: Any = type(channel)
    has_reducer = hasattr(channel, "operator") or hasattr(channel, "reducer")
    if kind.__module__.startswith("langgraph.") and not has_reducer:
        return channel
    double = copy.copy(channel)
    double.__class__ = _guarded_kind(kind)
    return double


@cache
def _guarded_kind(kind: Any) -> type:
    def guarding(method: Any) -> Any:
        @wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            token = REDUCING.set(True)
            try:
                result = method(*args, **kwargs)
            finally:
                REDUCING.reset(token)
            # A channel may name its own class when it makes another.
            return guarded(result) if type(result) is kind else result

        return call

    names = (name for name in (*_REDUCES, "copy") if hasattr(kind, name))
    methods = {name: guarding(getattr(kind, name)) for name in names}
    return type(kind.__name__, (kind,), {"__slots__": (), **methods})
