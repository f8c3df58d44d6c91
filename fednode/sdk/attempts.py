"""Gives each step of a run its key, and turns the repeat of an approved step into its retry.

Keys depend only on the order of a program's own calls, so that a second run of the same
program meets the same nodes.
"""

from __future__ import annotations

import hashlib
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from fednode.errors import FednodeError, NotApproved
from fednode.graph.refs import is_meant_as_ref
from fednode.partition.draft import MAX_KEY_CHARS
from fednode.sdk.client import Client, Committed
from fednode.v1 import api_pb2 as api


class Attempt(NamedTuple):
    committed: Committed
    # The key that the node has, and the step's first key, which all its attempts share.
    key: str
    stem: str
    # It is the retry of an earlier attempt, and has that attempt's parents.
    resumed_parents: bool = False


@dataclass
class _Refused:
    stem: str
    # Without its key and its parents.
    content: api.Proposal
    count: int = 0
    # Each refused proposal that an approval would admit, naming its refusals.
    retries: list[api.Proposal] = field(default_factory=list)


class Attempts:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._lock = threading.Lock()
        self._occurrences: Counter[str] = Counter()
        self._refused: dict[str, list[_Refused]] = {}

    def make(self, proposal: api.Proposal, inside: str, *, default_parents: bool) -> Attempt:
        name = f"{inside}>{proposal.name}" if inside else proposal.name
        with self._lock:
            history = self._take_refused(name, proposal, default_parents)
            if history is None and not proposal.key:
                self._occurrences[name] += 1
            occurrence = self._occurrences[name]
        stem = history.stem if history else proposal.key or derived_key(name, f"#{occurrence}")
        counted = history is None and not proposal.key
        try:
            attempt = self._send(proposal, stem, history)
        except FednodeError:
            # Nothing is known to be stored, so the program's next try must take the same key.
            with self._lock:
                if history is not None:
                    self._refused[name].append(history)
                elif counted and self._occurrences[name] == occurrence:
                    self._occurrences[name] -= 1
            raise
        if attempt.committed.is_refusal:
            history = history or _Refused(stem, _content(proposal, default_parents))
            _remember(history, proposal, attempt)
            with self._lock:
                self._refused.setdefault(name, []).append(history)
        return attempt

    def _take_refused(
        self, name: str, proposal: api.Proposal, default_parents: bool
    ) -> _Refused | None:
        if refused := self._refused.get(name):
            content = _content(proposal, default_parents)
            for at, history in enumerate(refused):
                if history.content == content:
                    return refused.pop(at)
        return None

    def _send(self, proposal: api.Proposal, stem: str, history: _Refused | None) -> Attempt:
        key = derived_key(stem, f"/{history.count + 1}") if history else stem
        for retry in history.retries if history else ():
            with suppress(NotApproved):
                return Attempt(
                    self._commit(retry, key), key, stem, retry.parents != proposal.parents
                )
        committed = self._commit(proposal, key)
        if committed.replayed and committed.node.header.core.refusal.approvable:
            # An earlier run of the program stopped here, and a person may have approved since.
            with suppress(NotApproved):
                retry = _retry(proposal, committed)
                retry_key = derived_key(key, "/retry")
                return Attempt(self._commit(retry, retry_key), retry_key, stem)
        return Attempt(committed, key, stem)

    def _commit(self, proposal: api.Proposal, key: str) -> Committed:
        given, proposal.key = proposal.key, key
        try:
            return self._client.send([proposal])[0]
        finally:
            proposal.key = given


def derived_key(stem: str, suffix: str) -> str:
    """Always a valid key, so that a step that was admitted can record its outcome."""
    if len(stem) + len(suffix) > MAX_KEY_CHARS or is_meant_as_ref(stem):
        stem = f"~{hashlib.sha256(stem.encode()).hexdigest()}"
    return stem + suffix


def _remember(history: _Refused, proposal: api.Proposal, attempt: Attempt) -> None:
    history.count += 1
    refusal = attempt.committed.node
    if refusal.header.core.refusal.approvable:
        same = next((one for one in history.retries if one.parents == proposal.parents), None)
        if same is None:
            history.retries.append(_retry(proposal, attempt.committed))
        else:
            same.retry_of.append(refusal.ref)


def _retry(proposal: api.Proposal, refused: Committed) -> api.Proposal:
    retry = api.Proposal(retry_of=[refused.node.ref])
    retry.MergeFrom(proposal)
    return retry


def _content(proposal: api.Proposal, default_parents: bool) -> api.Proposal:
    content = api.Proposal()
    content.CopyFrom(proposal)
    if default_parents:
        content.ClearField("parents")
    return content
