"""Finds the lineage that a person meant, when the one they typed holds no run.

`query` itself stays exact, because a program may ask about a run that has not begun.
"""

from __future__ import annotations

from contextlib import suppress

from fednode.errors import Forbidden, LimitExceeded, NotFound
from fednode.graph.names import is_under, same_but_for_case
from fednode.graph.user_input import typed_lineage
from fednode.sdk.client.client import Client, ask, holds_runs

# A hint is not worth reading a whole large log for.
_MOST_NODES_SEARCHED = 20_000


def check_spelling(client: Client, typed: str | None) -> None:
    if meant := probably_meant(client, typed):
        raise NotFound(f"this peer has no run under {typed}", remedy=f"Did you mean {meant}?")


def probably_meant(client: Client, typed: str | None) -> str | None:
    """The same with other capitals, or with the prefix that was left off. None if it holds runs."""
    if not typed or _holds_runs(client, lineage := typed_lineage(typed)):
        return None
    if not is_under(lineage.lower(), client.partition):
        lineage = f"{client.partition}/{typed.strip().rstrip('/')}"
    for guess in dict.fromkeys((lineage, lineage.lower())):
        if _holds_runs(client, guess):
            return guess
    above = lineage
    while above := above.rpartition("/")[0]:
        if _holds_runs(client, above):
            nodes = ask(client, lineage=above, headers_only=True, limit=_MOST_NODES_SEARCHED)
            return same_but_for_case(lineage, (node.lineage for node in nodes))
    return None


def _holds_runs(client: Client, lineage: str) -> bool:
    # A guess may lie outside the caller's token, or be too long for a lineage.
    with suppress(Forbidden, LimitExceeded):
        return holds_runs(client, lineage)
    return False
