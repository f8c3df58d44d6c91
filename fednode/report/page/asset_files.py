"""The drawing's files, which the auditor's page holds and the console serves."""

from __future__ import annotations

from functools import cache
from importlib.resources import files

# In this order. A page adds one of its own, which defines `source` and calls `start`.
DRAWING_SCRIPTS = (
    "drawing-elements.js",
    "drawing-cards.js",
    "drawing-details.js",
    "drawing-search.js",
    "drawing.js",
)


@cache
def asset(name: str) -> str:
    return (files("fednode.report.page") / "assets" / name).read_text(encoding="utf-8")
