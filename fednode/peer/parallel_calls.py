"""Runs calls to several peers side by side, on threads, so that no event loop is needed."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from fednode.errors import Closed, FednodeError

_WORKERS = 128
_log = logging.getLogger(__name__)


class ThreadedFanOut:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_WORKERS, thread_name_prefix="fednode-call")

    def __call__(
        self, tasks: Sequence[Callable[[], object]], enough: Callable[[], bool] | None = None
    ) -> None:
        try:
            running = [self._pool.submit(_run, task) for task in tasks]
        except RuntimeError:
            raise Closed("the peer is closed") from None
        if enough is not None and enough():
            return
        for finished in as_completed(running):
            finished.result()
            if enough is not None and enough():
                return

    def close(self) -> None:
        self._pool.shutdown()


def _run(task: Callable[[], object]) -> None:
    try:
        task()
    except FednodeError as error:
        routine = error.retryable or isinstance(error, Closed)
        _log.log(logging.DEBUG if routine else logging.INFO, "%s", error)
