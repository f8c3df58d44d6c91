"""Carrying out one block's packets, through the commit path of a single peer.

Invariant: the state after a block, and each answer, follow from the state before it, its packets
and its time. A replica for which that fails counts as one of the f, until it is rebuilt.
"""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from fednode.errors import Erased, FednodeError, Forbidden, NoAnswer, StorageFailure
from fednode.graph.times import format_time
from fednode.replication import handling
from fednode.replication.answers import failure_of
from fednode.replication.execution.api import ReplicaApi
from fednode.replication.execution.own_packets import Handler
from fednode.replication.execution.store import HEIGHT, TIME, BlockWork, ReplicaStore
from fednode.replication.ordering.chain import OrderedBlock
from fednode.replication.packets import LIFE, SignedPacket
from fednode.store.schema import UNSCRUBBED
from fednode.store.tables import secret_steps
from fednode.store.transaction import Transaction
from fednode.trust.federation import Federation
from fednode.v1 import replica_pb2 as wire

# Every replica has it, and no client. So a client's seed does not tell it the salts.
SHARED_SECRET = "replicated secret"
# No packet up to this height may stay in any file.
ERASED_AT = "replicated erasure"

_DONE = "packet "
_log = logging.getLogger(__name__)


@dataclass
class BlockResult:
    time: int
    federation: Federation
    answers: dict[bytes, wire.Answer] = field(default_factory=dict)
    # To be answered from a view, once the block is durable.
    reads: list[SignedPacket] = field(default_factory=list)
    has_erased: bool = False
    # The packets that asked for an erasure.
    erasures: set[bytes] = field(default_factory=set)


@dataclass
class Blocks:
    store: ReplicaStore
    api: ReplicaApi
    own: dict[str, Handler]

    def carry_out(
        self, block: OrderedBlock, packets: Sequence[SignedPacket], *, is_last_try: bool
    ) -> BlockResult:
        """Returns once it is durable. A failing disk raises, with nothing done.

        On the last try a failed statement is a packet's answer, or one packet could stop them all.
        """
        with self.store.reading() as tables:
            now = max(block.time, int(tables.meta.get(TIME) or 0))
        return self.store.in_block(now, partial(self._work, block.height, packets, is_last_try))

    def _work(
        self, height: int, packets: Sequence[SignedPacket], is_last_try: bool, work: BlockWork
    ) -> BlockResult:
        partition, meta = self.api.coordinator.partition, work.transaction.meta
        result = BlockResult(work.time, before := partition.federation)
        secret = meta.get(SHARED_SECRET) or ""
        try:
            partition.expiries.catch_up(work.time)
            for packet in packets:
                self._answer(packet, secret, work, result)
                if work.failure and (work.has_failed_here or not is_last_try):
                    raise work.failure
            result.federation = partition.federation
        finally:
            if partition.federation is not before:
                # It is in force for the other threads only once it is durable.
                partition.join(before)
        meta.delete_between(_DONE, _done_name(work.time, b""))
        meta.set(HEIGHT, str(height))
        meta.set(TIME, str(work.time))
        # So no block begins with a scrub due, which a restart would have done on one replica only.
        work.has_erased |= bool(meta.get(UNSCRUBBED))
        if work.has_erased:
            meta.set(ERASED_AT, str(height))
        result.has_erased = work.has_erased
        return result

    def _answer(
        self, packet: SignedPacket, secret: str, work: BlockWork, result: BlockResult
    ) -> None:
        answer = wire.Answer()
        try:
            content = packet.opened(work.transaction.partition)
            if content.method in handling.READS:
                result.reads.append(packet)
                return
            if not self._is_first(packet, content, work):
                return
            if content.method in handling.ERASURES:
                result.erasures.add(packet.id)
            work.random = _random(secret, packet, content)
            secret_steps.SALT.set(content.shape_salt)
            with _in_signed_order(packet, content, work.transaction):
                self._run(packet, content, answer)
        except StorageFailure as error:
            work.note(error)
            answer.failure.CopyFrom(_failed_inside())
        except FednodeError as error:
            answer.failure.CopyFrom(failure_of(error))
            # It was sent again, and so holds the value that was erased.
            work.has_erased |= isinstance(error, Erased)
        except MemoryError:
            raise
        except Exception:
            _log.exception("a packet failed")
            answer.failure.CopyFrom(_failed_inside())
        result.answers[packet.id] = answer

    def _is_first(self, packet: SignedPacket, content: wire.Packet, work: BlockWork) -> bool:
        """A proposer can list any packet that it has ever seen."""
        if not work.time <= content.expires <= work.time + 2 * LIFE:
            raise NoAnswer(
                f"the request is not valid at the replicas' time, {format_time(work.time)}",
                remedy="Check this machine's clock, and send it again.",
            )
        meta, name = work.transaction.meta, _done_name(content.expires, packet.id)
        if done_after := meta.get(name):
            # It is back in the spool, and may hold what has been erased since.
            work.has_erased |= int(meta.get(ERASED_AT) or 0) > int(done_after)
            return False
        meta.set(name, meta.get(HEIGHT) or "0")
        return True

    def _run(self, packet: SignedPacket, content: wire.Packet, answer: wire.Answer) -> None:
        if content.method in self.own:
            servers = self.api.coordinator.partition.entry.servers
            asker = next((one for one in servers if one.log_key.public == packet.key), None)
            if asker is None:
                raise Forbidden("no replica that still serves has signed this")
            self.own[content.method](asker, content.request)
        elif content.method in handling.WRITES:
            for page in self.api.pages(packet):
                answer.pages.append(page.SerializeToString(deterministic=True))


def begin_state(transaction: Transaction, secret: str) -> None:
    transaction.meta.set(SHARED_SECRET, secret)
    transaction.meta.set(HEIGHT, "0")


@contextmanager
def _in_signed_order(
    packet: SignedPacket, content: wire.Packet, transaction: Transaction
) -> Iterator[None]:
    """A liar can hold back a packet that its client gave up on, and propose it after the next."""
    if content.method not in handling.IN_SIGNED_ORDER:
        yield
        return
    name = f"latest {content.method} {packet.key.hex()}"
    if content.expires < int(transaction.meta.get(name) or 0):
        raise NoAnswer(
            "a later request of this kind, by the same token, has overtaken this one",
            remedy="Check this machine's clock, and send it again if it is still wanted.",
        )
    yield
    transaction.meta.set(name, str(content.expires))


def _done_name(expires: int, id: bytes) -> str:
    return f"{_DONE}{expires:020} {id.hex()}"


def _random(secret: str, packet: SignedPacket, content: wire.Packet) -> Callable[[int], bytes]:
    """The id alone would not do, since it stays in a block for ever."""
    key = hashlib.sha256(secret.encode() + packet.id + content.seed).digest()
    draws = count()
    return lambda size: hashlib.shake_256(b"%b%d" % (key, next(draws))).digest(size)


def _failed_inside() -> wire.AnswerFailure:
    return failure_of(FednodeError("the replicas failed inside", remedy="Read their logs."))
