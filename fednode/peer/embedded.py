"""The endpoint of a peer that runs in the calling process: the same service, with no network."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar, cast

from google.protobuf.message import Message

from fednode.errors import (
    Inherited,
)
from fednode.files import StrPath
from fednode.partition.auth.caller import THE_OWNER
from fednode.peer.directory_lock import EMBEDDED
from fednode.peer.open import OpenPeer
from fednode.processes import STORE
from fednode.rpc.methods import method_for
from fednode.sdk.concurrency import sheltered

M = TypeVar("M", bound=Message)
T = TypeVar("T")


class Embedded:
    def __init__(self, peer: OpenPeer) -> None:
        self.partition = peer.coordinator.partition.prefix
        self._peer = peer
        self._api = peer.api(embedded=True)

    def call(self, request: Message, reply: type[M]) -> M:
        handler = partial(self._api.dispatch, method_for(request))
        return cast("M", self._do(partial(handler, THE_OWNER, request)))

    def stream(self, request: Message, reply: type[M]) -> Iterator[M]:
        return self._each(cast("Iterator[M]", self.call(request, reply)))

    def close(self) -> None:
        sheltered(self._peer.close)

    def _each(self, pages: Iterator[M]) -> Iterator[M]:
        while (page := self._do(partial(next, pages, None))) is not None:
            yield page

    def _do(self, work: Callable[[], T]) -> T:
        def inside() -> T:
            with STORE:
                return work()

        self._peer.origin.check("this embedded peer", Inherited.remedy)
        return sheltered(inside)


def open_embedded(directory: StrPath) -> Embedded:
    return Embedded(OpenPeer(directory, EMBEDDED))
