"""Commits the examples to a partition that exists only for them, and whose clock they set."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from fednode.admission.state import STATE
from fednode.errors import AlreadyRecorded, ApprovalOutdated, FednodeError, Forbidden, NotApproved
from fednode.files import StrPath
from fednode.graph import kinds
from fednode.graph.fields.values import VALUE_FIELD
from fednode.graph.hashing import algorithm_named
from fednode.graph.node import Node, Refused
from fednode.graph.proposal import Proposal
from fednode.partition.auth.caller import AGENT, APPROVER, THE_OWNER, Caller
from fednode.partition.commit.commit import Receipt
from fednode.partition.partition import Partition
from fednode.peer.directory import init_directory
from fednode.peer.policy_examples.reading import (
    ADMITTED,
    APPROVE,
    NAME,
    REFUSED,
    RETRY,
    START,
    WAITING,
    Example,
    Examples,
    read_examples,
)
from fednode.store.sql.urls import database_at
from fednode.store.store import Store
from fednode.store.tables.nodes import NodeEntry
from fednode.v1 import api_pb2 as api

_HASH = "sha256"
_OPTIONS = ("fields", "zone", "labels", "clears")


class Judged(NamedTuple):
    verdict: str
    rules: Sequence[str] = ()
    why: str = ""


class Tried(NamedTuple):
    example: Example
    got: Judged

    @property
    def is_as_expected(self) -> bool:
        example, got = self
        return got.verdict == example.expect and example.rules in (None, frozenset(got.rules))


def try_examples(source: str, modules: Mapping[str, bytes], file: StrPath) -> list[Tried]:
    examples = read_examples(file)
    with _rehearsal(examples) as rehearsal:
        # A mutation needs some policy, and the one under test is not asked about these.
        rehearsal.partition.set_policy("rule = []", {}, "operator")
        with _at(file, examples.state_line):
            for name, value in examples.state.items():
                rehearsal.set_state(name, value)
        rehearsal.partition.set_policy(source, modules, "operator")
        tried = []
        for example in examples.steps:
            with _at(file, example.line):
                tried.append(Tried(example, rehearsal.play(example)))
    return tried


@contextmanager
def _at(file: StrPath, line: int) -> Iterator[None]:
    try:
        yield
    except FednodeError as error:
        raise error.at(f"{file}: line {line}") from None


@contextmanager
def _rehearsal(examples: Examples) -> Iterator[_Rehearsal]:
    """It is not opened as a peer, so no setting in the environment can name a real store."""
    prefix = examples.partition
    with TemporaryDirectory(prefix="fednode-examples-") as folder:
        # Nothing listens on these.
        directory = init_directory(
            Path(folder), prefix, listen="127.0.0.1:1", api="127.0.0.1:2", web=""
        )
        with closing(Store(database_at("", directory.path), prefix, _HASH)) as store:
            clock = _Clock()
            algorithm, federation = algorithm_named(_HASH), directory.federation()
            yield _Rehearsal(
                Partition(prefix, algorithm, store, federation, clock, os.urandom), clock
            )


@dataclass
class _Clock:
    now: int = START

    def __call__(self) -> int:
        return self.now


@dataclass
class _Attempt:
    keys: Mapping[str, Any]
    newest: NodeEntry
    is_denied: bool = False


class _Rehearsal:
    def __init__(self, partition: Partition, clock: _Clock) -> None:
        self.partition = partition
        self._clock = clock
        # By lineage, what its next step follows.
        self._last: dict[str, str] = {}
        self._by_id: dict[str, _Attempt] = {}
        self._by_name: dict[str, _Attempt] = {}

    def set_state(self, name: str, value: object) -> None:
        lineage = f"{self.partition.prefix}/initial-state"
        self._commit(Proposal(kinds.MUTATION, lineage, name, [], {VALUE_FIELD: value}).encode())

    def play(self, example: Example) -> Judged:
        self._clock.now, keys = example.time, example.keys
        if example.action == NAME:
            receipt = self._step(keys)
            self._by_name[example.subject] = attempt = _Attempt(keys, receipt.entry)
            if "id" in keys:
                self._by_id[keys["id"]] = attempt
            return _judged(receipt)
        attempt = self._by_id.get(example.subject) or self._by_name[example.subject]
        if example.action == RETRY:
            return self._retry(attempt)
        refusal = attempt.newest.header
        if not refusal.core.refusal.approvable:
            return Judged(REFUSED, why="That step does not wait for an approval.")
        kind = kinds.APPROVAL if example.action == APPROVE else kinds.DENIAL
        answer = Proposal(kind, refusal.core.lineage, example.action, [str(refusal.ref)])
        caller = Caller(APPROVER, keys["actor"], roles=tuple(sorted({*keys.get("roles", ())})))
        try:
            receipt = self._commit(answer.encode(), caller)
        except (AlreadyRecorded, Forbidden) as error:
            return Judged(REFUSED, why=str(error))
        attempt.is_denied = receipt.entry.header.core.kind == kinds.DENIAL
        return _judged(receipt)

    def _retry(self, attempt: _Attempt) -> Judged:
        """As the SDK repeats a step: with its approvals if they hold, and else anew."""
        last = attempt.newest.header
        if attempt.is_denied:
            return Judged(REFUSED, _judged(Receipt(attempt.newest)).rules, "It was denied.")
        retry_of = [str(last.ref)] if last.core.refusal.approvable else []
        try:
            receipt = self._step(attempt.keys, retry_of)
        except ApprovalOutdated:
            receipt = self._step(attempt.keys)
        except NotApproved:
            receipt = Receipt(attempt.newest)
        attempt.newest = receipt.entry
        return _judged(receipt)

    def _step(self, keys: Mapping[str, Any], retry_of: Sequence[str] = ()) -> Receipt:
        lineage = f"{self.partition.prefix}/{keys.get('run', 'run')}"
        kind, name, record = keys.get("kind", kinds.TOOL), keys[NAME], keys.get("record", {})
        if kind == kinds.MUTATION:
            with self.partition.store.reading() as tables:
                prior = tables.nodes.marked(STATE, str(record.get("field", name)))
            record = {"prior": prior and str(prior.header.ref), **record}
        proposal = Proposal(
            kind,
            lineage,
            name,
            [self._last[lineage]] if lineage in self._last else [],
            record=record or None,
            run_labels=True,
            **{key: keys[key] for key in _OPTIONS if key in keys},
        ).encode()
        proposal.framework = keys.get("framework", False)
        proposal.retry_of.extend(retry_of)
        caller = Caller(AGENT, keys.get("actor", "agent"))
        receipt = last = self._commit(proposal, caller)
        if receipt.entry.header.core.kind in (kinds.TOOL, kinds.PROMPT):
            # A clear takes effect only then.
            outcome = Proposal(kinds.OUTCOME, lineage, name, [str(receipt.entry.header.ref)])
            last = self._commit(outcome.encode(), caller)
        if last.entry.header.core.kind != kinds.REFUSAL:
            self._last[lineage] = str(last.entry.header.ref)
        return receipt

    def _commit(self, proposal: api.Proposal, caller: Caller = THE_OWNER) -> Receipt:
        return self.partition.commit([proposal], caller, lambda _: {})[0]


def _judged(receipt: Receipt) -> Judged:
    header = receipt.entry.header
    if header.core.kind != kinds.REFUSAL:
        return Judged(ADMITTED, list(header.core.decision.warnings))
    refused = Refused(Node(header))
    why = f"{refused.reason} ({receipt.detail})" if receipt.detail else refused.reason
    return Judged(WAITING if refused.approvable else REFUSED, refused.rules, why)
