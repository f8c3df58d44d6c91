"""Text for an output that cannot be stored as it is. It never shows a secret."""

from __future__ import annotations

import gc
from collections.abc import Callable
from types import FrameType, FunctionType, ModuleType
from typing import Any

from fednode.graph.forms import Former, excluded_fields, to_text, type_name

_MOST_SEARCHED = 100_000
# No repr shows what these hold, and they lead to the whole program.
_OPAQUE = (type, ModuleType, FunctionType, FrameType)
_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})

# By the name of a tool that takes a secret, what masks the calls to it in a form.
CALL_MASKS: dict[str, Callable[[Any], Any]] = {}


def safe_repr(value: object) -> str:
    try:
        if _may_hold_secret(value):
            form, _ = Former(loose=True, stand_in=type_name).form(value)
            for mask in set(CALL_MASKS.values()):
                form = mask(form)
            text = to_text(form, "")
        else:
            text = repr(value)
        return text.encode(errors="backslashreplace").decode()
    except Exception:  # The value's own code failed, and the outcome must still be recorded.
        return object.__repr__(value)


def _may_hold_secret(value: object) -> bool:
    """Any object's repr may show what it refers to, and a model's shows its excluded fields."""
    pending, seen = [value], set[int]()
    while pending:
        kind = type(part := pending.pop())
        if type(part) is str and part in CALL_MASKS:
            return True
        if kind in _SCALARS or issubclass(kind, _OPAQUE) or id(part) in seen:
            continue
        seen.add(id(part))
        if len(seen) > _MOST_SEARCHED or hasattr(kind, "get_secret_value"):
            return True
        if any(getattr(part, name, None) is not None for name in excluded_fields(kind)):
            return True
        pending += gc.get_referents(part)
    return False
