"""Runs a plan. Before each move it reads where the run stands, so any process can resume."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from fednode.errors import (
    ApprovalOutdated,
    Erased,
    Forbidden,
    InvalidInput,
    KeyConflict,
    NotResumable,
)
from fednode.graph import kinds
from fednode.graph.fields.argument_types import unmarked
from fednode.graph.fields.values import UNBOUND, Unencodable, encode_fields
from fednode.graph.header import Header
from fednode.graph.names import check_lineage, check_name
from fednode.graph.node import Node
from fednode.graph.proposal import Parent, Proposal
from fednode.sdk.client.client import Client, Committed, ask
from fednode.sdk.concurrency import awaitable, in_thread
from fednode.sdk.plans.record import is_closed, read_answers, read_into
from fednode.sdk.plans.status import PlanStatus, bound_rules
from fednode.sdk.plans.work import PlanStep, Wait, Work, check_not_lazy
from fednode.sdk.run import keys
from fednode.sdk.run.resume import Action, decide_sent, decide_unended
from fednode.structure.binding import OPTIONS, PLAN
from fednode.structure.contract import parse_contract
from fednode.structure.plan.bound import PlanRules

T = TypeVar("T")

# Longer than any node's id, so it is always refused.
_IDLE = "no node of the plan could be authorised, so this request id is used up"


class PlanRunner:
    """Runs a plan. `work` maps its nodes' ids to functions."""

    def __init__(
        self,
        peer: Client,
        lineage: str,
        plan: Mapping[str, Any],
        work: Mapping[str, Work | Callable[[Any], Any]] | None = None,
        *,
        inputs: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        actor: str | None = None,
    ) -> None:
        """With no `options`, a run that is already bound keeps its own."""
        self.lineage = check_lineage(lineage)
        self._peer, self._actor, self._options = peer, actor, options
        self._contract = parse_contract(plan)
        # Refuses a plan that is not ready, or wrong options, before anything is stored.
        self._wanted = self._unbound().options
        if not isinstance(work or {}, Mapping) or not isinstance(inputs or {}, Mapping):
            raise InvalidInput("`work` and `inputs` are dicts, by node id and by artifact key")
        self._inputs = dict(inputs or {})
        self._work = {id: w if isinstance(w, Work) else Work(w) for id, w in (work or {}).items()}
        known = {node.id for node in self._contract.nodes}
        for id, one in self._work.items():
            if id not in known or not callable(one.function):
                raise InvalidInput(f"{id!r:.80} must be a node of the plan, and map to a function")
            check_not_lazy(one.function)
            if one.kind not in (kinds.TOOL, kinds.PROMPT):
                # Any other kind might be no step at all, and so pass no gate.
                raise InvalidInput(
                    f"the work of {id!r} is a tool or a prompt, not {one.kind!r:.40}"
                )

    def bind(self) -> Node:
        """Binds the run to the plan.

        `run` and `advance` do this themselves. An operator may do it first.
        """
        while (binding := self._bound()[1]) is None:
            fields = {PLAN: self._contract.to_json(), OPTIONS: dict(self._options or {})}
            digest = self._contract.digest
            # If another runner binds it first, the next read compares the two.
            with suppress(KeyConflict):
                self._peer.commit(
                    Proposal(
                        kinds.BINDING, self.lineage, digest, (), fields, keys.BINDING, self._actor
                    )
                )
        return binding

    def status(self) -> PlanStatus:
        """Returns a `PlanStatus`."""
        progress = self._read().progress
        return PlanStatus.at(progress, read_answers(progress, self._peer))

    def run(self) -> PlanStatus:
        """Runs until the rest needs a person or has halted."""
        return self._run(None, threading.Event())

    def advance(self, request_id: str) -> Node:
        """Asks to admit one node, and runs it.

        Returns the step or its refusal, on a repeat too.
        """
        return self._advance(request_id, None)

    def record_evidence(
        self,
        node: str,
        *evidence: str,
        passed: bool = True,
        fields: Mapping[str, Any] | None = None,
        actor: str | None = None,
        peer: Client | None = None,
    ) -> Node:
        """Records outside evidence for a node's result.

        `evidence` are ids from the plan's `anchors`. `peer` is the witness's own connection.
        """
        track = self._read().progress.tracks.get(node)
        if track is None or track.outcome is None:
            raise InvalidInput(f"{node!r:.80} is not a plan node that has an outcome")
        listed = [anchor.id for anchor in self._contract.anchors if node in anchor.nodes]
        if (passed and not evidence) or any(name not in listed for name in evidence):
            raise InvalidInput(f"name evidence that the plan lists for {node!r}: {listed}")
        if not isinstance(passed, bool):
            raise InvalidInput(f"`passed` is true or false, not {passed!r:.40}")
        record = {"status": "passed" if passed else "failed", "evidence": evidence}
        parents = [str(track.outcome.ref)]
        stored = (peer or self._peer).commit(
            Proposal(
                kinds.VERIFICATION, self.lineage, node, parents, fields, actor=actor, record=record
            )
        )
        if passed and (not stored.actor or (stored.partition, stored.actor) in track.actors):
            raise Forbidden(
                f"{stored.ref} does not count: the actor of {node!r} cannot vouch for it",
                remedy="Record the evidence as another actor.",
            )
        return stored

    abind = awaitable(bind)
    astatus = awaitable(status)
    arecord_evidence = awaitable(record_evidence)

    async def arun(self) -> PlanStatus:
        return await _beside_loop(self._run)

    async def aadvance(self, request_id: str) -> Node:
        return await _beside_loop(lambda wait, _: self._advance(request_id, wait))

    def _run(self, wait: Wait | None, stopped: threading.Event) -> PlanStatus:
        binding = self._prepare(wait)
        rules = self._read()
        with ThreadPoolExecutor(self._contract.budget.max_parallel) as pool:
            left = PlanStatus.at(rules.progress).in_doubt
            tasks = [
                self._task(self._peer.get(ref), wait)
                for id, ref in left.items()
                if id in self._work
            ]
            progress = rules.progress
            closed = is_closed(self._peer, self.lineage)
            barred = [
                closed or any(map(progress.halted, progress.ancestors(task.step.name)))
                for task in tasks
            ]
            list(pool.map(_resume, tasks, barred))
            refused: set[str] = set()
            while not stopped.is_set():
                rules = self._read()
                read_answers(rules.progress, self._peer)
                if not (batch := self._next_batch(rules, refused)):
                    break
                # Nothing is admitted until all are built, so a bad input leaves none in doubt.
                proposals = [self._proposal(rules, binding, id, keys.plan_step(id)) for id in batch]
                for sent in list(pool.map(lambda one: self._attempt(one, wait), proposals)):
                    if sent.is_refusal:
                        refused.add(sent.node.name)
        return self.status()

    def _advance(self, request_id: str, wait: Wait | None) -> Node:
        key = keys.plan_request(check_name("a request id", request_id))
        binding = self._prepare(wait)
        rules = self._read()
        if earlier := next(self._peer.query(self.lineage, key=key), None):
            return earlier
        read_answers(rules.progress, self._peer)
        # A node that was denied must not keep the others from their turn.
        denied = {id for id, track in rules.progress.tracks.items() if track.refusal}
        denied -= {id for id, track in rules.progress.tracks.items() if track.approval}
        batch = self._next_batch(rules, denied) or self._next_batch(rules, set())
        try:
            if batch:
                proposal = self._proposal(rules, binding, batch[0], key)
                return self._attempt(proposal, wait, shared_key=True).node
            idle = Proposal(kinds.TOOL, self.lineage, _IDLE, key=key, actor=self._actor)
            return self._peer.send([idle.encode()])[0].node
        except KeyConflict:
            if raced := next(self._peer.query(self.lineage, key=key), None):
                return raced
            raise

    def _attempt(
        self, proposal: Proposal, wait: Wait | None, *, shared_key: bool = False
    ) -> Committed:
        client = self._work[proposal.name].peer or self._peer
        wire = proposal.encode()
        try:
            sent = client.send([wire])[0]
        except ApprovalOutdated:
            # The approval is its last parent. Without it, the step is judged anew.
            del wire.parents[-1]
            sent = client.send([wire])[0]
        if decide_sent(sent, is_key_shared=shared_key) is Action.RUN:
            self._task(sent.node, wait).perform()
        return sent

    def _task(self, step: Node, wait: Wait | None) -> PlanStep:
        work = self._work[step.name]
        return PlanStep(work.peer or self._peer, self._contract, work, step, wait)

    def _next_batch(self, rules: PlanRules, skipped: set[str]) -> list[str]:
        # Given no denials, this also has the nodes that a person has said no to.
        skipped = skipped | PlanStatus.at(rules.progress).waiting.keys()
        running = sum(track.running for track in rules.progress.tracks.values())
        for batch in rules.analysis.batches:
            due = [
                id
                for id in batch
                if id in self._work and id not in skipped and not any(rules.turn_breaches(id))
            ]
            if due:
                return due[: self._contract.budget.max_parallel - running]
        return []

    def _proposal(self, rules: PlanRules, binding: Node, id: str, key: str) -> Proposal:
        progress, node, work = rules.progress, self._contract.node(id), self._work[id]
        parents: list[Parent | str] = []
        received: dict[str, list[Any]] = {}
        for parent in node.depends_on:
            if outcome := progress.tracks[parent].outcome:
                parents.append(Parent(str(outcome.ref), takes := progress.artifacts(parent, id)))
                for name, value in self._taken(outcome, takes).items():
                    received.setdefault(name, []).append(value)
        parents += [
            str(step.ref) for one in node.control_after if (step := progress.tracks[one].step)
        ]
        fields = {name: self._inputs[name] for name in self._external(id)}
        fields |= {name: many if many[1:] else many[0] for name, many in received.items()}
        track = progress.tracks[id]
        if track.outcome is not None:
            parents.append(Parent(str(track.outcome.ref), node.produces))
            fields |= self._taken(track.outcome, list(node.produces))
        parents = parents or [binding.ref]
        if track.approval is not None:
            parents.append(str(track.approval.ref))
        terms = {"to": work.to, "actor": work.delegate, "scope": work.scope}
        return Proposal(
            work.kind if work.to is None else kinds.DELEGATION,
            self.lineage,
            id,
            parents,
            unmarked(fields),
            key,
            work.actor or (self._actor if work.peer is None else None),
            labels=work.labels,
            record=None if work.to is None else terms,
            idempotent=work.idempotent,
            run_labels=True,
        )

    def _taken(self, header: Header, names: list[str]) -> dict[str, Any]:
        outcome = self._peer.get(str(header.ref))
        fields = outcome.fields
        for key in names:
            if key in outcome.erased:
                raise Erased(f"{key!r} of {outcome.ref} was erased, so no node can take it")
            if key not in fields or isinstance(fields[key], Unencodable):
                raise NotResumable(f"{outcome.ref} has no value for the artifact {key!r}")
        return {key: fields[key] for key in names}

    def _external(self, id: str) -> list[str]:
        node = self._contract.node(id)
        made = {key for one in node.depends_on for key in self._contract.node(one).produces}
        return [key for key in node.consumes if key not in made]

    def _prepare(self, wait: Wait | None) -> Node:
        """Returns the binding."""
        for id, work in self._work.items():
            if missing := [key for key in self._external(id) if key not in self._inputs]:
                raise InvalidInput(f"{id!r} consumes {missing[0]!r}, which is not in `inputs`")
            if wait is None and inspect.iscoroutinefunction(work.function):
                raise InvalidInput(f"{id!r} is async", remedy="Use `arun` or `aadvance`.")
        given = {one.name: (one.encoding, one.value) for one in encode_fields(self._inputs)}
        if secret := [name for name, (encoding, _) in given.items() if encoding == UNBOUND]:
            raise InvalidInput(
                f"the input {secret[0]!r} contains a secret, which no node could read back",
                remedy="Give it to the node's function in a closure.",
            )
        binding = self.bind()
        for id, track in self._read().progress.tracks.items():
            made = self._contract.node(id).produces
            external = (given.keys() & self._external(id)) - set(made)
            if track.step is None or not external:
                continue
            for one in self._peer.get(str(track.step.ref)).encoded_fields:
                is_open = one.name in external and not one.commitment
                if is_open and given[one.name] != (one.encoding, one.value):
                    raise InvalidInput(
                        f"the input {one.name!r} is not the one that {id!r} ran with",
                        remedy="Resume with the same inputs, or use a new lineage.",
                    )
        return binding

    def _unbound(self) -> PlanRules:
        options = {} if self._options is None else self._options
        return PlanRules(self._contract.digest, self._contract.to_json(), options)

    def _read(self) -> PlanRules:
        rules, binding = self._bound()
        if binding is not None:
            read_into(rules.progress, self._peer, self.lineage)
        return rules

    def _bound(self) -> tuple[PlanRules, Node | None]:
        binding = next(iter(ask(self._peer, lineage=self.lineage, one_run=True, limit=1)), None)
        rules = self._unbound() if binding is None else bound_rules(binding)
        if rules.contract.digest != self._contract.digest or (
            self._options is not None and rules.options != self._wanted
        ):
            raise InvalidInput(
                f"{self.lineage} is bound to another plan, or with other options",
                remedy="Resume with the same ones, or use a new lineage.",
            )
        return rules, binding


def _resume(task: PlanStep, is_stopped: bool) -> None:
    is_answered = task.step.kind == kinds.DELEGATION and task.receive()
    if decide_unended(task.step, is_answered=is_answered, is_stopped=is_stopped) is Action.RUN:
        task.perform()


async def _beside_loop(drive: Callable[[Wait, threading.Event], T]) -> T:
    """Drives the plan in a thread, and runs its async functions on the caller's event loop."""
    from anyio.from_thread import BlockingPortal

    stopped = threading.Event()

    async def settle(pending: Awaitable[Any]) -> Any:
        return await pending

    def wait(pending: Awaitable[Any]) -> Any:
        if stopped.is_set():
            raise CancelledError
        return portal.call(settle, pending)

    async with BlockingPortal() as portal:
        try:
            return await in_thread(lambda: drive(wait, stopped))
        except Exception as error:
            # Raised inside the portal, it would reach the caller wrapped in a group.
            failure = error
        finally:
            stopped.set()
    raise failure
