"""Labels for Mermaid and Graphviz, escaped so that others' text cannot become part of a diagram."""

from __future__ import annotations

import re
from collections.abc import Iterable

LABEL_WIDTH = 48

_MERMAID_SYNTAX = re.compile(r"[^A-Za-z0-9 .,/\u0080-\U0010ffff-]")


def mermaid_label(lines: Iterable[str]) -> str:
    escaped = (_MERMAID_SYNTAX.sub(lambda found: f"#{ord(found[0])};", line) for line in lines)
    return '"' + "<br/>".join(escaped) + '"'


def dot_label(lines: Iterable[str]) -> str:
    # Graphviz reads entities and backslash escapes even in a quoted string.
    escaped = (
        line.replace("&", "&amp;").replace("\\", "\\\\").replace('"', "&quot;") for line in lines
    )
    return 'label="' + "\\n".join(escaped) + '"'
