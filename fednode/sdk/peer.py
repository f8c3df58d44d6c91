"""`fednode.open` and `fednode.connect`, which give the same interface."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

from fednode.errors import InvalidInput
from fednode.files import StrPath
from fednode.graph.node import Node
from fednode.graph.proposal import parents_of, ref_of, text_of
from fednode.graph.refs import Ref
from fednode.processes import STORE
from fednode.rpc.credentials import (
    AccessToken,
    owner_token_in,
    read_credential,
    secret_in,
)
from fednode.sdk.argument_checks import path_of
from fednode.sdk.client.admin import Operator
from fednode.sdk.client.endpoint import RETRY_SECONDS, Remote
from fednode.sdk.client.erasure import Eraser
from fednode.sdk.client.governance import Governor
from fednode.sdk.concurrency import admitted, awaitable_admission, in_thread
from fednode.sdk.run.claims import Claim, claim_oldest
from fednode.sdk.run.job import Job
from fednode.sdk.run.recorder import OnDivergence, Recorder
from fednode.sdk.run.run import Run
from fednode.sdk.run.step import Step


class Peer(Operator, Governor, Eraser):
    """What `connect` and `open` return. Safe to share between threads and tasks."""

    def run(
        self,
        lineage: str,
        *,
        actor: str | None = None,
        zone: str | None = None,
        parents: Sequence[str | Node | Step] | None = None,
        on_divergence: OnDivergence = "raise",
        topology: Mapping[str, Any] | StrPath | None = None,
        gates: Mapping[str, Sequence[str]] | None = None,
        joins: Sequence[str] | None = None,
        max_passes: Mapping[str, int] | None = None,
    ) -> Run:
        """Starts or resumes a run.

        `zone` and `parents` are those of its first step. For the last four, see `Run.bind`.
        """
        if topology is None and (gates, joins, max_passes) != (None, None, None):
            raise InvalidInput("gates, joins and max_passes need a topology")
        start = parents_of(parents)
        if any(parent.takes for parent in start):
            raise InvalidInput("`takes` belongs to a step's own parents, not to those of a run")
        refs = None if parents is None else [parent.name for parent in start]
        run = Run(Recorder(self, text_of("lineage", lineage), actor, zone, refs, on_divergence))
        if topology is not None:
            run.bind(topology, gates=gates, joins=joins, max_passes=max_passes)
        return run

    def accept(
        self,
        delegation: str | Node,
        *,
        actor: str | None = None,
        zone: str | None = None,
        on_divergence: OnDivergence = "raise",
    ) -> Job:
        """Starts the work that a delegation asks for."""
        return Job(self, Ref.parse(ref_of(delegation)), actor, zone, on_divergence)

    def claim(self, step: str | Node, *, actor: str | None = None) -> Claim:
        """Takes a queued step, or raises `already-recorded` if another worker has."""
        return admitted(lambda: Claim(self, self.get(step), actor))

    def claim_next(self, lineage: str | None = None, *, actor: str | None = None) -> Claim | None:
        """Takes the oldest unclaimed step, or returns None."""
        return admitted(lambda: claim_oldest(self, text_of("lineage", lineage), actor))

    aclaim = awaitable_admission(claim)
    aclaim_next = awaitable_admission(claim_next)

    def close(self) -> None:
        """Disconnects, as leaving `with` does."""
        self.endpoint.close()

    async def aclose(self) -> None:
        await in_thread(self.close, shielded=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *raised: object) -> None:
        await self.aclose()


def open(directory: StrPath) -> Peer:
    """Runs the peer in this process.

    It resolves foreign parents, but serves none.
    """
    path = path_of("a directory", directory)
    with STORE:
        # The SDK's one import of the server, which a program that only connects never loads.
        from fednode.peer.embedded import open_embedded

        return Peer(open_embedded(path))


def connect(where: StrPath, *, retry_for: float = RETRY_SECONDS) -> Peer:
    """Reaches a served peer, by its directory or by a token file.

    While the peer is away or overloaded, a call is resent with its keys for `retry_for` seconds.
    """
    if isinstance(retry_for, bool) or not isinstance(retry_for, int | float) or not retry_for >= 0:
        raise InvalidInput(f"retry_for is a number of seconds, 0 or more, not {retry_for!r:.40}")
    path = path_of("a directory or a token file", where)
    if not path.is_dir():
        return Peer(Remote(read_credential(path, AccessToken), retry_for))
    token = owner_token_in(path, f"Run `fednode serve -C {where}`, or use `fednode.open`.")
    return Peer(Remote(read_credential(token, AccessToken), retry_for, partial(secret_in, token)))
