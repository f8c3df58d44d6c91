"""What a plan runner has read of its run, so that it reads each header once.

It keeps no field, since any may be erased.
"""

from __future__ import annotations

import threading
from contextlib import suppress
from dataclasses import dataclass, replace

from fednode.errors import NotFound
from fednode.graph import kinds
from fednode.sdk.client.client import Client, in_run
from fednode.structure.contract import Contract
from fednode.structure.plan.progress import PlanProgress, Track


@dataclass
class _Fold:
    progress: PlanProgress
    last: str = ""


class PlanRecord:
    def __init__(self, client: Client, lineage: str, contract: Contract) -> None:
        self._client, self._lineage, self._contract = client, lineage, contract
        self._lock = threading.Lock()
        self._fold: _Fold | None = None

    def tracks(self) -> dict[str, Track]:
        """As they are now. They are copies, which no later read changes."""
        with self._lock:
            # A fold that is interrupted halfway is not kept.
            fold, self._fold = self._fold, None
            self._fold = fold = self._caught_up(fold)
            return {
                id: replace(track, actors=set(track.actors), evidence=set(track.evidence))
                for id, track in fold.progress.tracks.items()
            }

    def is_closed(self) -> bool:
        return bool(in_run(self._client, self._lineage, kind=kinds.CLOSE, limit=1))

    def _caught_up(self, fold: _Fold | None) -> _Fold:
        if fold is not None:
            # The peer may have been restored to before its last node.
            with suppress(NotFound):
                return self._add_new(fold)
        return self._add_new(_Fold(PlanProgress(self._contract)))

    def _add_new(self, fold: _Fold) -> _Fold:
        for node in in_run(self._client, self._lineage, after=fold.last):
            fold.progress.add(node.header)
            fold.last = node.ref
        return fold
