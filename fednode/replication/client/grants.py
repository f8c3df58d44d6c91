"""Which replica an auditor asks. A bundle proves itself, so one honest replica is enough."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Protocol, TypeVar

from msgspec.structs import replace

from fednode.errors import FednodeError, NotFound, ReplicasAway
from fednode.rpc.credentials import Grant, ReplicaAddress
from fednode.tlog.keys import liars_among


class Fetchable(Protocol):
    @property
    def is_sound(self) -> bool: ...

    @property
    def is_behind(self) -> bool: ...


P = TypeVar("P", bound=Fetchable)


class ReplicaTurns:
    """For one fetch, which gathers again from other replicas while its result falls short."""

    def __init__(self) -> None:
        self._failures = Counter[ReplicaAddress]()
        # By grant, those whose answers an earlier gathering rests on, and those that this one does.
        self._earlier: dict[Grant, set[ReplicaAddress]] = defaultdict(set)
        self._present: dict[Grant, set[ReplicaAddress]] = defaultdict(set)
        self._gatherings = 1

    def begin_again(self) -> bool:
        """A liar's answer can be sound and still leave something out. False if f+1 had a turn."""
        used, self._present = self._present, defaultdict(set)
        for grant, replicas in used.items():
            self._earlier[grant] |= replicas
        self._gatherings += 1
        return any(self._gatherings <= liars_among(len(one.replicas)) + 1 for one in used)

    def ask(self, grant: Grant, attempt: Callable[[Grant], P]) -> P:
        """It is unsound, or raises, only if f+1 replicas are, or do."""
        liars, earlier = liars_among(len(grant.replicas)), self._earlier[grant]
        behind: list[tuple[ReplicaAddress, P]] = []
        unsound: list[P] = []
        errors: dict[str, list[FednodeError]] = defaultdict(list)
        for one in sorted(grant.replicas, key=lambda one: (self._failures[one], one in earlier)):
            alone = replace(grant, address=one.address, certificate=one.certificate, replicas=())
            try:
                part = attempt(alone)
            except FednodeError as error:
                errors[error.code].append(error)
                self._failures[one] += not isinstance(error, NotFound)
                continue
            if not part.is_sound:
                unsound.append(part)
                self._failures[one] += 1
            elif not part.is_behind:
                self._present[grant].add(one)
                return part
            else:
                behind.append((one, part))
                if len(behind) > liars:
                    break
        if behind:
            one, part = next((each for each in behind if each[0] not in earlier), behind[0])
            self._present[grant].add(one)
            return part
        if len(unsound) > liars:
            return unsound[0]
        # Replicas that are away must not hide why the others refuse.
        for alike in sorted(errors.values(), key=lambda alike: alike[0].retryable):
            if len(alike) > liars:
                raise alike[0]
        raise ReplicasAway(f"no replica of {grant.partition} gave a bundle that holds")
