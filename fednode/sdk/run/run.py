"""A run: the steps of one lineage, and the delegations that leave it."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial, wraps
from typing import Any, ParamSpec, Self, TypeVar, Unpack, cast

from fednode.errors import InvalidInput
from fednode.files import StrPath
from fednode.graph import kinds
from fednode.graph.fields.values import VALUE_FIELD
from fednode.graph.node import Declined, Node
from fednode.graph.proposal import Proposal, ref_of, text_of, texts_of
from fednode.graph.user_input import When
from fednode.sdk.argument_checks import path_of
from fednode.sdk.client import seen_secrets
from fednode.sdk.client.client import Client, reply_and_delegation
from fednode.sdk.client.governance import Governed
from fednode.sdk.concurrency import awaitable
from fednode.sdk.run import ambient, keys
from fednode.sdk.run.cursor import Cursor
from fednode.sdk.run.functions import acall_once, as_step, bound, call_once, fields_for
from fednode.sdk.run.outcomes import record_reply
from fednode.sdk.run.recorder import Options, Recorder, patience_in
from fednode.sdk.run.step import Step

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")


def _awaitable_step(blocking: Callable[P, Node]) -> Callable[P, Coroutine[Any, Any, Node]]:
    """With `wait`, only each attempt takes a thread."""
    attempt: Any = awaitable(blocking)

    @wraps(blocking)
    async def call(*args: P.args, **kwargs: P.kwargs) -> Node:
        if (patience := patience_in(kwargs)) is None:
            return cast("Node", await attempt(*args, **kwargs))
        patient = partial(attempt, *args, **kwargs | {"wait": patience})
        return cast("Node", await patience.abear(patient))

    return call


class Run:
    """The steps of one lineage. Leaving its `with` block does not close it."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    @property
    def lineage(self) -> str:
        """The run's name."""
        return self._recorder.lineage

    @property
    def actor(self) -> str | None:
        """Its steps' default actor."""
        return self._recorder.actor

    @property
    def last(self) -> list[str]:
        """The next step's default parents, in this thread or task."""
        return list(self._recorder.cursor.parents())

    @property
    def cursor(self) -> Cursor:
        """For integrations, whose frameworks move work between tasks."""
        return self._recorder.cursor

    @property
    def client(self) -> Client:
        return self._recorder.client

    def bind(
        self,
        topology: Mapping[str, Any] | StrPath,
        *,
        gates: Mapping[str, Sequence[str]] | None = None,
        joins: Sequence[str] | None = None,
        max_passes: Mapping[str, int] | None = None,
    ) -> Node:
        """Makes every step follow a topology.

        Call it before the first step, and again to resume.
        """
        from fednode.structure.binding import OPTIONS, TOPOLOGY
        from fednode.structure.topology.cage import read_document
        from fednode.structure.topology.topology import in_key_order, topology_digest

        if isinstance(topology, Mapping):
            declared = dict(topology)
        else:
            declared = read_document(path_of("a topology", topology))
        given = {"gates": gates, "joins": joins, "max_passes": max_passes}
        options = {name: value for name, value in given.items() if value is not None}
        digest = topology_digest(declared)
        # Fields are compared as bytes, and the order of keys must not make a conflict.
        fields = {TOPOLOGY: in_key_order(declared), OPTIONS: in_key_order(options)}
        return self._recorder.client.commit(
            Proposal(kinds.BINDING, self.lineage, digest, [], fields, keys.BINDING, self.actor)
        )

    def step(
        self,
        kind: str,
        name: str,
        fields: Mapping[str, Any] | None = None,
        *,
        record: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Step:
        """A step, for `with`. If it is refused, the block never runs."""
        if text_of("kind", kind) == kinds.DELEGATION:
            raise InvalidInput(
                "a delegation has no block: its outcome is its reply",
                remedy="Use `run.delegate`, and then `run.receive`.",
            )
        proposal = self._recorder.proposal(kind, name, fields, record, options)
        return Step(self._recorder, proposal, patience_in(options))

    def call(
        self,
        kind: str,
        name: str,
        function: Callable[..., Any],
        fields: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """Runs `function(**fields)` as a step, or returns its recorded result."""
        fields = fields_for(function, fields)
        step = self.step(kind, name, fields, **options)
        return call_once(step, bound(function, fields))

    async def acall(
        self,
        kind: str,
        name: str,
        function: Callable[..., Any],
        fields: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Any:
        fields = fields_for(function, fields)
        step = self.step(kind, name, fields, **options)
        return await acall_once(step, bound(function, fields))

    def recorded(
        self, kind: str, name: str | None = None, **options: Unpack[Options]
    ) -> Callable[[F], F]:
        """`call` as a decorator. The arguments are the fields."""
        if not isinstance(kind, str):
            raise InvalidInput('name the kind of step, as in @run.recorded("tool")')

        def step_for(called: str, fields: dict[str, Any]) -> Step:
            return self.step(kind, called, fields, **options)

        def decorate(function: F) -> F:
            return cast("F", as_step(function, name, step_for))

        return decorate

    def commit(
        self,
        kind: str,
        name: str,
        fields: Mapping[str, Any] | None = None,
        *,
        record: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Node:
        """Commits a step with no block, and so no outcome."""
        proposal = self._recorder.proposal(kind, name, fields, record, options)
        return self._recorder.commit(proposal, patience_in(options))

    def enqueue(
        self,
        kind: str,
        name: str,
        fields: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Node:
        """Admits a step now, for a worker to `claim` later."""
        proposal = replace(self._recorder.proposal(kind, name, fields, None, options), queued=True)
        return self._recorder.commit(proposal, patience_in(options))

    def transition(
        self,
        to: str,
        fields: Mapping[str, Any] | None = None,
        *,
        source: str | None = None,
        name: str | None = None,
        **options: Unpack[Options],
    ) -> Node:
        """Moves into another zone, through the policy's gate.

        A join of zones names a `source`.
        """
        record = {"destination": to} | ({} if source is None else {"source": source})
        return self.commit(
            kinds.ZONE_TRANSITION, name or f"to-{to}", fields, record=record, **options
        )

    def mutate(
        self,
        field: str,
        value: Any,
        *,
        prior: str | Node | Governed | None = None,
        policy: str | Node | None = None,
        name: str | None = None,
        **options: Unpack[Options],
    ) -> Node:
        """Sets a governed field, if `prior` is still the mutation that set it last."""
        record = {"field": field, "prior": ref_of(prior), "policy": ref_of(policy)}
        return self.commit(
            kinds.MUTATION, name or field, {VALUE_FIELD: value}, record=record, **options
        )

    def delegate(
        self,
        name: str,
        *,
        to: str | None = None,
        scope: Iterable[str] | None = None,
        fields: Mapping[str, Any] | None = None,
        delegate: str | None = None,
        expires: When | timedelta | None = None,
        **options: Unpack[Options],
    ) -> Node:
        """Hands `fields` to the partition `to`.

        `delegate` names the actor there.
        """
        if isinstance(scope, str):
            raise InvalidInput(f"a scope is a list of globs, as in [{scope!r}]")
        globs = None if scope is None else texts_of("scope", scope)
        record = {"to": to, "actor": delegate, "scope": globs, "expires": expires}
        return self.commit(kinds.DELEGATION, name, fields, record=record, **options)

    def receive(self, reply: str | Node) -> Node:
        """Records a reply as its delegation's outcome, and returns that, with the proven fields.

        Given the delegation instead, it asks the delegate's peer for the reply. Raises
        `Declined` if the delegate refused or failed.
        """
        recorder = self._recorder
        message, order = reply_and_delegation(recorder.client, reply)
        if order.lineage != self.lineage:
            raise InvalidInput(f"{message.ref} answers a delegation of {order.lineage}")
        outcome, replayed, *_ = record_reply(recorder.client, message, order)
        # Whatever was done while the delegate worked stays among the next step's ancestors.
        meanwhile = tuple(
            ref for ref in recorder.cursor.get().last if ref not in (order.ref, outcome.ref)
        )
        recorder.cursor.move_to(outcome, meanwhile, replaying=replayed)
        if outcome.record["status"] != "ok":
            raise Declined(outcome, message)
        return outcome

    def close(self, status: str = "done", fields: Mapping[str, Any] | None = None) -> Node:
        """Ends the run for good: any later step in its lineage is refused."""
        record = {"status": status}
        closed = self._recorder.client.commit(
            Proposal(
                kinds.CLOSE,
                self.lineage,
                kinds.CLOSE,
                self.last,
                fields,
                keys.CLOSE,
                self.actor,
                record=record,
                run_labels=True,
            )
        )
        seen_secrets.forget(self.lineage)
        return closed

    abind = awaitable(bind)
    acommit = _awaitable_step(commit)
    aenqueue = _awaitable_step(enqueue)
    atransition = _awaitable_step(transition)
    amutate = _awaitable_step(mutate)
    adelegate = _awaitable_step(delegate)
    areceive = awaitable(receive, shielded=True)
    aclose = awaitable(close)

    def __enter__(self) -> Self:
        ambient.enter(self)
        return self

    def __exit__(self, *raised: Any) -> None:
        ambient.leave(self)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *raised: Any) -> None:
        self.__exit__(*raised)
