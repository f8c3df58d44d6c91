"""The texts that each run has seen as secrets. They are kept only in memory."""

from __future__ import annotations

import json
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import inf

from fednode.processes import process_lock

_MOST_RUNS = 1024
_MOST_CHARS_OF_A_RUN = 65_536

_LOCK = process_lock()
# By lineage, with the run that was used last at the end.
_RUNS: OrderedDict[str, dict[str, None]] = OrderedDict()
# The runs whose records have been searched for masks, with the newest at the end.
_RECALLED: OrderedDict[str, _Search] = OrderedDict()


@dataclass
class _Search:
    # How many of the run's nodes this process has sent, and how many others it has searched.
    own: int = 0
    others: int = 0
    # A history of this size may have messages that the last one lacked.
    again_at: float = inf


def remember(lineage: str, texts: Iterable[str]) -> None:
    if new := dict.fromkeys(spellings(one.encode(errors="replace").decode() for one in texts)):
        with _LOCK:
            known = _keep(lineage, _RUNS.get(lineage, {}))
            for text in new:
                known[text] = known.pop(text, None)
            size = sum(map(len, known))
            while size > _MOST_CHARS_OF_A_RUN:
                size -= len(oldest := next(iter(known)))
                del known[oldest]


def recall(lineage: str, nodes: int, size: int, search: Callable[[], Iterable[str] | None]) -> None:
    """Searches a run of so many nodes, if another process has added to it since the last time.

    A search gives None if the run has no mask. Otherwise it is repeated once the history's `size`
    has grown by an eighth, since a turn's first step may have only the newest message.
    Two threads may both search, so that neither goes on without the secrets.
    """
    with _LOCK:
        last = _RECALLED.setdefault(lineage, _Search())
        _RECALLED.move_to_end(lineage)
        if len(_RECALLED) > _MOST_RUNS:
            _RECALLED.popitem(last=False)
        others = nodes - last.own
    if others > last.others or size >= last.again_at:
        remember(lineage, (found := search()) or ())
        last.others, last.again_at = others, inf if found is None else size * 9 / 8


def count_own(lineages: Iterable[str], change: int) -> None:
    """For nodes that this process sends, whose secrets it knows already."""
    # No thread can come between the parts of this `+=`, and no Ctrl-C can leave a lock held.
    for last in filter(None, map(_RECALLED.get, lineages)):
        last.own += change


def known_in(lineage: str) -> list[str]:
    with _LOCK:
        return list(_keep(lineage, _RUNS[lineage])) if lineage in _RUNS else []


def any_known() -> bool:
    return bool(_RUNS)


def share(lineage: str, delegated: str) -> None:
    with _LOCK:
        if lineage in _RUNS:
            _RUNS[lineage].update(_RUNS.get(delegated, {}))
            _keep(delegated, _RUNS[lineage])


def forget(lineage: str) -> None:
    with _LOCK:
        _RUNS.pop(lineage, None)
        _RECALLED.pop(lineage, None)


def spellings(texts: Iterable[str]) -> list[str]:
    """Also as JSON and `repr` quote them."""
    return [
        spelling
        for text in texts
        for spelling in (
            text,
            repr(text)[1:-1],
            json.dumps(text)[1:-1],
            json.dumps(text, ensure_ascii=False)[1:-1],
        )
    ]


def replacer(texts: Iterable[str], by: Callable[[str], str]) -> Callable[[str], str]:
    """The longest wins where one holds another. A mask is left whole."""
    known = set(texts)
    if not known:
        return lambda text: text
    choices = "|".join(map(re.escape, sorted(known, key=lambda text: (-len(text), text))))
    pattern = re.compile(
        rf"fednode:secret:[0-9a-f]{{64}}|fednode:unbound-secret:[0-9a-f.]+|<secret>|({choices})"
    )
    return lambda text: pattern.sub(lambda match: by(match[1]) if match[1] else match[0], text)


def _keep(lineage: str, known: dict[str, None]) -> dict[str, None]:
    _RUNS[lineage] = known
    _RUNS.move_to_end(lineage)
    if len(_RUNS) > _MOST_RUNS:
        _RECALLED.pop(_RUNS.popitem(last=False)[0], None)
    return known
