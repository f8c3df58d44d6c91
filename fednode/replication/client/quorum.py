"""Getting one answer from a partition's replicas.

Invariant: the start of an answer counts only from 2f+1 replicas. So a quorum judged each step, and
any later answer comes from at least one honest replica that has carried it out.
"""

from __future__ import annotations

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from itertools import islice
from typing import TypeVar

from fednode.errors import Closed, CutOff, FednodeError, NoAnswer, ReplicasAway, UnpinnedCertificate
from fednode.replication import handling
from fednode.replication.client.polling import LONG_CALL_SECONDS, Poll, ReplicaLine, poll_each
from fednode.replication.client.votes import Backers, Votes, answer_of, pages_in
from fednode.replication.packets import SignedPacket, key_of_token, public_text
from fednode.rpc.credentials import Credential, ReplicaAddress
from fednode.rpc.declarations import NOT_DONE
from fednode.tlog.keys import liars_among
from fednode.v1 import replica_pb2 as wire

T = TypeVar("T")

# For a packet that has no block. One that has is waited for, as a single peer's call would be.
PATIENCE_SECONDS = 15.0
# They say nothing of the request.
ABSENCES = (NoAnswer, UnpinnedCertificate, *NOT_DONE)

_CALL_SECONDS = 20.0
_LAST_ANSWER_SECONDS = 0.1
_STRAGGLER_SECONDS = 1.0
_SILENCE_SECONDS, _HEALTH_SECONDS = 4.0, 3.0
_PAUSE_SECONDS = 0.05
_ROSTER_SECONDS = 1.0
_CONFIRMING_SECONDS, _REDIAL_SECONDS = 5.0, 0.25
_SHAPE_SALT = os.urandom(32).hex()
_MAY_BE_STORED = "The write may still be stored, and a step then counts toward totals"
_RESEND = (
    "Once enough replicas are back, resend it with the same key, or find and resolve it as "
    "docs/how-to/operate/replicas-runbook.md says. `fednode status` says which are away."
)


class Quorum:
    def __init__(self, credential: Credential) -> None:
        self.partition = credential.partition
        self._key = key_of_token(credential.secret)
        self._shown = public_text(self._key.verifier.public)
        self._lock = threading.Lock()
        self.manifest_version = credential.manifest_version
        self.lines = [ReplicaLine(self.partition, one, self._shown) for one in credential.replicas]
        self._retired: list[ReplicaLine] = []
        self._is_closed = False
        self._lender: Quorum | None = None

    def for_token(self, secret: str) -> Quorum:
        """For another token's request. It borrows these connections, so it is never closed."""
        other = copy(self)
        other._key, other._lender = key_of_token(secret), self
        other._shown = public_text(other._key.verifier.public)
        other._borrow_from(self)
        return other

    @property
    def liars(self) -> int:
        return liars_among(len(self.lines))

    @property
    def needed(self) -> int:
        return 2 * self.liars + 1

    def sign(self, method: str, request: bytes, new_key: str = "") -> SignedPacket:
        content = wire.Packet(
            method=method, request=request, new_key=new_key, shape_salt=_SHAPE_SALT
        )
        return SignedPacket.sign(content, self.partition, self._key)

    def write(self, packet: SignedPacket, seconds: float | None = None) -> Iterator[bytes]:
        try:
            return self.pages(self._agreed(lambda: packet, seconds, in_order=True))
        except ReplicasAway as error:
            raise ReplicasAway(f"{error}. {_MAY_BE_STORED}", remedy=_RESEND) from None

    def write_to_all(
        self, packet: SignedPacket, seconds: float | None = None
    ) -> tuple[list[bytes], list[str]]:
        """Its pages, and the replicas that have not given the same a little after the quorum."""
        backers = self._agreed(lambda: packet, seconds, in_order=True, wants_all=True)
        confirmed = {line.name for line in backers}
        return [*self.pages(backers)], [one.name for one in self.lines if one.name not in confirmed]

    def read(self, method: str, request: bytes, seconds: float | None = None) -> Iterator[bytes]:
        """Each try is a new packet, since a replica answers it only at its place in the order."""
        return self.pages(self._agreed(lambda: self.sign(method, request), seconds, in_order=False))

    def ask_each(
        self, packet: SignedPacket, seconds: float, *, in_order: bool = False
    ) -> Poll[wire.AskResponse]:
        request = wire.AskRequest(
            packet=packet.raw, in_order=in_order, manifest_version=self.manifest_version
        )
        return poll_each(self.lines, lambda line: line.ask(request, seconds))

    def watch(self, packet: SignedPacket, seconds: float) -> None:
        """Returns once an honest replica has news, or has waited for all of its time."""
        asked = wire.WatchRequest(packet=packet.raw), wire.WatchResponse, seconds + _CALL_SECONDS
        woken = failed = 0
        for _, said in poll_each(self.lines, lambda line: line.connection.call(*asked, line.shown)):
            woken += not isinstance(said, FednodeError)
            failed += isinstance(said, FednodeError)
            if max(woken, failed) > self.liars:
                return

    def pages(self, backers: Backers) -> Iterator[bytes]:
        """The rest is of the same state as its start, so one honest replica's word will do."""
        rest = _Rest(self)
        while True:
            answer = answer_of(backers)
            yield from pages_in(answer)
            if not answer.cursor:
                return
            backers = rest.after(backers)

    def check_open(self) -> None:
        """Not by a call's error, which a replica can choose."""
        if self._is_closed:
            raise Closed(f"the connection to {self.partition} is closed")

    def away(self, why: str) -> ReplicasAway:
        return ReplicasAway(
            f"{self.needed} of the {len(self.lines)} replicas of {self.partition} must agree, "
            f"but {why}"
        )

    def close(self) -> None:
        self._is_closed = True
        for line in (*self.lines, *self._retired):
            line.connection.close()

    def _agreed(
        self,
        packet: Callable[[], SignedPacket],
        seconds: float | None,
        *,
        in_order: bool,
        wants_all: bool = False,
    ) -> Backers:
        is_write, deadline = in_order, time.monotonic() + (seconds or PATIENCE_SECONDS)
        while True:
            usual = _CALL_SECONDS if is_write else LONG_CALL_SECONDS
            limit = max(deadline - time.monotonic(), _PAUSE_SECONDS) if seconds else usual
            poll, votes = self.ask_each(packet(), limit, in_order=in_order), Votes()
            absent, waits, rosters = [], Counter[str](), Counter[bytes]()
            for line, said in self._while_alive(poll):
                self.check_open()
                if isinstance(said, ABSENCES):
                    absent.append(said)
                elif isinstance(said, FednodeError):
                    votes.add(line, said)
                else:
                    self._hear_roster(said.roster, rosters)
                    waits[said.waits] += 1
                    if not said.waits:
                        votes.add(line, said.answer)
                if len(votes.most) >= self.needed:
                    if wants_all and not answer_of(votes.most).HasField("failure"):
                        self._hear_the_rest(packet(), poll, votes)
                    return votes.most
                if len(absent) > self.liars:
                    break
                # A replica that hangs must not keep the others from being asked again.
                if len(self.lines) - poll.left - len(absent) >= self.needed:
                    if not in_order:
                        poll.patience = _LAST_ANSWER_SECONDS
                    elif is_write or len(votes) < self.needed:
                        poll.patience = _STRAGGLER_SECONDS
            is_late = bool(seconds) and time.monotonic() >= deadline
            if len(absent) > self.liars and (is_late or not self.learn_roster()):
                raise self.away(f"at least {len(absent)} are away: {absent[-1]}")
            if waits[handling.LISTED] > self.liars and not seconds:
                deadline = time.monotonic() + PATIENCE_SECONDS
            if time.monotonic() >= deadline:
                raise self.away(f"only {len(votes.most)} gave the same answer in time")
            time.sleep(_PAUSE_SECONDS if in_order else 0)
            in_order = True

    def _hear_the_rest(
        self, packet: SignedPacket, poll: Poll[wire.AskResponse], votes: Votes
    ) -> None:
        """The calls that are under way count first, since a later erasure drops a kept answer."""
        deadline = time.monotonic() + _CONFIRMING_SECONDS
        request = wire.AskRequest(packet=packet.raw, manifest_version=self.manifest_version)
        while (left := deadline - time.monotonic()) > 0:
            self.check_open()
            if not (silent := [one for one in self.lines if one.name not in votes.voters]):
                return
            if not poll.left:
                time.sleep(_REDIAL_SECONDS)
                poll = poll_each(silent, lambda line: line.ask(request, _CONFIRMING_SECONDS))
            poll.patience = left
            for line, said in islice(poll, 1):
                if isinstance(said, wire.AskResponse) and not said.waits:
                    votes.add(line, said.answer)

    def _while_alive(self, poll: Poll[T]) -> Iterator[tuple[ReplicaLine, T | FednodeError]]:
        """A long silence is a slow answer, unless more than f do not answer a health check."""
        poll.patience = _SILENCE_SECONDS
        yield from poll
        while poll.left and poll.patience == _SILENCE_SECONDS:
            checks = poll_each(self.lines, lambda line: line.connection.ailment(_HEALTH_SECONDS))
            silent = [(line, said) for line, said in checks if isinstance(said, NoAnswer)]
            yield from silent if len(silent) > self.liars else poll

    def learn_roster(self) -> bool:
        """Whether it has changed. Replicas that seem away may have been replaced."""
        version, heard = self.manifest_version, Counter[bytes]()
        for _, said in self.ask_each(self.sign(handling.IDENTIFY, b""), _ROSTER_SECONDS):
            if not isinstance(said, FednodeError):
                self._hear_roster(said.roster, heard)
        return self.manifest_version > version

    def _borrow_from(self, lender: Quorum) -> None:
        with self._lock:
            self.lines = [line.showing(self._shown) for line in lender.lines]
            self.manifest_version = lender.manifest_version

    def _hear_roster(self, roster: wire.Roster, heard: Counter[bytes]) -> None:
        if roster.manifest_version <= self.manifest_version:
            return
        if self._lender is not None:
            self._lender._hear_roster(roster, heard)
            if self._lender.manifest_version > self.manifest_version:
                self._borrow_from(self._lender)
            return
        heard[key := roster.SerializeToString()] += 1
        with self._lock:
            if heard[key] > self.liars and roster.manifest_version > self.manifest_version:
                known = {line.listed: line for line in self.lines}
                listed = [ReplicaAddress(o.name, o.address, o.certificate) for o in roster.replicas]
                self.lines = [
                    known.pop(one)
                    if one in known
                    else ReplicaLine(self.partition, one, self._shown)
                    for one in listed
                ]
                self._retired += known.values()
                self.manifest_version = roster.manifest_version


class _Rest:
    """An answer's later pages. A slow replica is kept, since a quick one may yet stop, or lie."""

    def __init__(self, quorum: Quorum) -> None:
        self._quorum = quorum
        self._poll = Poll[wire.Answer]()
        self._wanted = 0
        self._asked = Counter[ReplicaLine]()

    def after(self, backers: Backers) -> Backers:
        self._wanted += 1
        for line, answer in backers.items():
            self._ask(line, answer)
        votes = Votes()
        for line, said in self._poll:
            self._quorum.check_open()
            if self._asked[line] == self._wanted:
                votes.add(line, said)
            elif isinstance(said, wire.Answer) and said.cursor:
                self._ask(line, said)
            if len(votes.most) > self._quorum.liars:
                return votes.most
        partition = self._quorum.partition
        raise CutOff(f"the replicas of {partition} did not agree on the rest of an answer")

    def _ask(self, line: ReplicaLine, last: wire.Answer) -> None:
        self._asked[line] += 1
        self._poll.start(line, partial(line.more, last.cursor))
