"""Scopes: globs over step names, where `*` is any run of characters and `?` is any one."""

from __future__ import annotations

from collections.abc import Iterable


def in_scope(name: str, scope: Iterable[str]) -> bool:
    return any(_matches(glob, name, name_is_glob=False) for glob in scope)


def narrows(inner: Iterable[str], outer: Iterable[str]) -> bool:
    """True only if every name in `inner` is in `outer`. One outer glob must cover each inner."""
    return all(any(_matches(wide, glob, name_is_glob=True) for wide in outer) for glob in inner)


def _matches(glob: str, name: str, *, name_is_glob: bool) -> bool:
    # Backtracks to the last star only, so a counterparty's glob cannot stall the writer.
    at = read = 0
    star = resume = -1
    while read < len(name):
        wanted = glob[at] if at < len(glob) else None
        if wanted == "*":
            star, resume = at, read
            at += 1
        elif wanted == name[read] or (wanted == "?" and not (name_is_glob and name[read] == "*")):
            at += 1
            read += 1
        elif star >= 0:
            resume += 1
            at, read = star + 1, resume
        else:
            return False
    return not glob[at:].strip("*")
