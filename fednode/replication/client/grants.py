"""An auditor's request to all replicas. One's bundle could be old, or open more, and still verify.

Invariant: f+1 replicas gave the bundle. Unless f+1 say that it is behind, 2f+1 have nothing newer,
and among those is an honest one that has carried out all that was acknowledged.
"""

from __future__ import annotations

import queue
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict
from typing import BinaryIO, NamedTuple

from msgspec.structs import replace

from fednode.errors import FednodeError, NoAnswer, NotFound, ReplicasAway
from fednode.graph.limits.allowance import Limits, limited
from fednode.proof.bundle_request import Ask
from fednode.replication.addresses import addresses_of
from fednode.replication.client.copies import BundleCopy, alike, best, read_copy
from fednode.rpc.credentials import Grant
from fednode.tlog.keys import liars_among
from fednode.trust.federation import Federation
from fednode.v1 import api_pb2 as api

Replies = Iterator[api.FetchResponse]

# For the rest, once 2f+1 have answered. A new anchor between two answers calls for another try.
_STRAGGLER_SECONDS = (1.0, 2.0, 4.0, 16.0, None)


class _Given(NamedTuple):
    copy: BundleCopy
    # Without its chunk.
    said: api.FetchResponse


def agreed_replies(
    grant: Grant, ask: Ask, federation: Federation, call: Callable[[Grant, ExitStack], Replies]
) -> Generator[api.FetchResponse, None, None]:
    """As a single peer would send them. The stack that `call` is given ends that call."""
    entry = federation.entry(grant.partition)
    if entry is not None and entry.replicas and federation.version > grant.manifest_version:
        # Some that the grant lists may have been replaced since.
        grant = replace(grant, replicas=addresses_of(entry))
    for patience in _STRAGGLER_SECONDS:
        with ExitStack() as files:
            fetching = _Fetching(grant, ask)
            fetching.hear(call, files, patience)
            if copies := fetching.settled():
                # If not even an honest one holds under the pin, the reader will say why.
                copy = best(copies, ask, federation, files) or copies[0]
                said = next(one.said for one in fetching.given if one.copy is copies[0])
                yield api.FetchResponse(behind=fetching.is_behind, elsewhere=said.elsewhere)
                yield from (api.FetchResponse(chunk=chunk) for chunk in copy.chunks())
                return
            if refusal := fetching.refusal():
                raise refusal
    raise ReplicasAway(f"too few replicas of {grant.partition} agree on the newest bundle")


class _Fetching:
    def __init__(self, grant: Grant, ask: Ask) -> None:
        self.given: list[_Given] = []
        self._grant, self._ask = grant, ask
        self._liars = liars_among(len(grant.replicas))
        self._errors: dict[str, list[FednodeError]] = defaultdict(list)
        self._arrived: queue.SimpleQueue[_Given | FednodeError] = queue.SimpleQueue()

    @property
    def is_behind(self) -> bool:
        return sum(one.said.behind for one in self.given) > self._liars

    def hear(
        self, call: Callable[[Grant, ExitStack], Replies], files: ExitStack, patience: float | None
    ) -> None:
        with limited() as allowance, ExitStack() as calls, suppress(queue.Empty):
            for one in self._grant.replicas:
                alone = replace(
                    self._grant, address=one.address, certificate=one.certificate, replicas=()
                )
                file = files.enter_context(tempfile.TemporaryFile())
                work = call(alone, calls), file, allowance.limits
                threading.Thread(target=self._run, args=work, daemon=True).start()
            for heard in range(len(self._grant.replicas)):
                said = self._arrived.get(timeout=patience if heard > 2 * self._liars else None)
                if isinstance(said, FednodeError):
                    self._errors[said.code].append(said)
                else:
                    self.given.append(said)
                if self.settled():
                    return

    def settled(self) -> list[BundleCopy]:
        copies = alike((one.copy for one in self.given), self._liars)
        if not copies or self.is_behind:
            return copies
        size = copies[0].anchor.size
        no_newer = sum(not said.behind and copy.anchor.size <= size for copy, said in self.given)
        return copies if no_newer + len(self._errors[NotFound.code]) > 2 * self._liars else []

    def refusal(self) -> FednodeError | None:
        """That there is nothing takes 2f+1, since f honest replicas may not have it yet."""
        refusals = [
            errors[0]
            for code, errors in self._errors.items()
            if len(errors) > (2 if code == NotFound.code else 1) * self._liars
        ]
        # Replicas that are away must not hide why the others refuse.
        return min(refusals, key=lambda one: one.retryable, default=None)

    def _run(self, replies: Replies, file: BinaryIO, limits: Limits) -> None:
        said: _Given | FednodeError = NoAnswer(f"a replica of {self._grant.partition} was cut off")
        try:
            said = self._download(replies, file, limits)
        except FednodeError as error:
            said = error
        except ValueError:
            # The others have answered, so its file is gone.
            if not file.closed:
                raise
        finally:
            self._arrived.put(said)

    def _download(self, replies: Replies, file: BinaryIO, limits: Limits) -> _Given:
        """What a liar sends must not use up the limits that the others' answers are held to."""
        with limited(asdict(limits)) as allowance:
            said = api.FetchResponse()
            for reply in replies:
                file.write(reply.chunk)
                allowance.check_size(file.tell())
                reply.ClearField("chunk")
                allowance.hold(reply.ByteSize())
                said.MergeFrom(reply)
            elsewhere = api.FetchResponse(elsewhere=sorted(said.elsewhere)).SerializeToString()
            return _Given(read_copy(file, self._ask, elsewhere, is_anchor_given=False), said)
