"""The engine's application: which blocks to propose and vote for, and what a decided one means.

Invariant: what it tells the engine of a decided block follows from the blocks alone. So the engine
goes on while this replica's store is behind, or is being rebuilt.
"""

from __future__ import annotations

import hashlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from fednode.file_writing import write_file
from fednode.files import read_json
from fednode.graph.times import SECOND
from fednode.replication.ordering.pool import MOST_A_BLOCK, MOST_BLOCK_BYTES, PacketPool
from fednode.replication.ordering.rosters import (
    POWER,
    Roster,
    engine_id,
    roster_in,
    transaction_for,
)
from fednode.replication.packets import ID_BYTES, SignedPacket
from fednode.v1 import abci_pb2 as abci

# Gives those that the other replicas can, within so many bytes.
Fetch = Callable[[Sequence[bytes], int], list[SignedPacket]]

# An idle engine waits for a transaction in its mempool. No block ever holds this one.
ALARM = b"wake"

_ACCEPT, _REJECT = 1, 2
_BY_ID = "/p2p/filter/id/"
_log = logging.getLogger(__name__)


class ChainState(msgspec.Struct, frozen=True):
    """After a block. The engine gives the later ones again when it starts."""

    roster: Roster
    roster_number: int = 0
    height: int = 0
    app_hash: bytes = b""
    # That block's packets.
    listed: tuple[bytes, ...] = ()


class OrderedBlock(NamedTuple):
    height: int
    ids: tuple[bytes, ...]
    # The next block's, which is the median of the votes for this one. Its own is that of the
    # votes for the block before, and after an idle hour it would revive what has expired.
    time: int
    # Where the engine may start from, once this has been carried out.
    state: ChainState


class Chain:
    def __init__(
        self, state_file: Path, pool: PacketPool, rosters: Callable[[], list[Roster]], fetch: Fetch
    ) -> None:
        self._file, self._pool, self._rosters, self._fetch = state_file, pool, rosters, fetch
        is_new = not state_file.exists()
        self.state = ChainState(rosters()[0]) if is_new else read_json(state_file, ChainState)
        self._finalized = self.state, 0
        self.changed = threading.Condition()
        self.decided: deque[OrderedBlock] = deque()
        # The height of the last block with packets.
        self.last_listing = 0
        self._is_ringing = False
        # While it holds, this replica neither proposes a packet nor votes for one.
        self.is_frozen: Callable[[], bool] = lambda: False

    def has_work(self) -> bool:
        return bool(self._to_propose())

    def is_ringing(self) -> bool:
        """If so, the engine will ask for the alarm again, and see each packet that waits by now."""
        with self.changed:
            return self._is_ringing

    def start_from(self, state: ChainState) -> None:
        write_file(self._file, msgspec.json.encode(state))

    def answer(self, request: abci.AbciRequest) -> abci.AbciResponse:
        response = abci.AbciResponse()
        match kind := request.WhichOneof("value"):
            case "echo":
                response.echo.CopyFrom(request.echo)
            case "info":
                response.info.last_block_height = self.state.height
                response.info.last_block_app_hash = self.state.app_hash
            case "query":
                response.query.code = int(not self._may_connect(request.query.path))
            case "check_tx":
                response.check_tx.code = int(not self._keeps(request.check_tx.tx))
            case "prepare_proposal":
                response.prepare_proposal.txs.extend(self._to_propose())
            case "process_proposal":
                is_held = self._holds(request.process_proposal)
                response.process_proposal.code = _ACCEPT if is_held else _REJECT
            case "finalize_block":
                response.finalize_block.CopyFrom(self._finalize(request.finalize_block))
            case "commit":
                self._commit()
            case None:
                response.exception.message = "fednode does not serve this request"
        getattr(response, kind or "exception").SetInParent()
        return response

    def _may_connect(self, path: str) -> bool:
        listed = map(engine_id, (*self.state.roster, *self._rosters()[-1]))
        return not path.startswith(_BY_ID) or path.removeprefix(_BY_ID) in listed

    def _keeps(self, transaction: bytes) -> bool:
        """The engine asks again after each block."""
        if transaction != ALARM:
            return False
        with self.changed:
            self._is_ringing = self.has_work()
            return self._is_ringing

    def _to_propose(self) -> list[bytes]:
        return [*([] if self.is_frozen() else self._pool.for_block()), *self._next_roster()]

    def _next_roster(self) -> list[bytes]:
        """Only once this replica has carried out the manifest that lists it."""
        number = self.state.roster_number + 1
        return [transaction_for(number, one) for one in self._rosters()[number : number + 1]]

    def _holds(self, block: abci.AbciBlock) -> bool:
        """A refusal for what is missing here costs only a round, since the proposer changes."""
        ids = [one for one in block.txs if len(one) == ID_BYTES]
        others = [one for one in block.txs if len(one) != ID_BYTES]
        if len(set(ids)) != len(ids) or len(ids) > MOST_A_BLOCK or (ids and self.is_frozen()):
            return False
        if any(map(self._pool.height_of, ids)):
            # It would not run again, but what was erased of it would be back in the spool.
            return False
        if others and others != self._next_roster():
            return False
        try:
            packets = list(filter(None, map(self._pool.get, ids)))
            room = MOST_BLOCK_BYTES - sum(len(one.raw) for one in packets)
            if missing := sorted({*ids} - {one.id for one in packets}):
                packets += self._fetch(missing, room)
            if len(packets) < len(ids) or sum(len(one.raw) for one in packets) > MOST_BLOCK_BYTES:
                return False
            self._pool.spool.keep(packets, block.height)
        except Exception as error:
            # Any other answer would stop the engine.
            _log.warning("not voting for block %d: %s", block.height, error)
            return False
        return True

    def _finalize(self, block: abci.AbciBlock) -> abci.AbciFinalized:
        before = self.state
        number, roster = before.roster_number, before.roster
        for transaction in block.txs:
            if len(transaction) != ID_BYTES:
                number, roster = roster_in(transaction)
        # A new hash makes the engine decide one more block, which gives this one its time.
        joined = before.app_hash + b"".join(block.txs)
        app_hash = hashlib.sha256(joined).digest() if block.txs else before.app_hash
        ids = tuple(one for one in block.txs if len(one) == ID_BYTES)
        time = block.time.seconds * SECOND + block.time.nanos // 1000
        self._finalized = ChainState(roster, number, block.height, app_hash, ids), time
        finalized = abci.AbciFinalized(app_hash=app_hash)
        finalized.tx_results.extend(abci.AbciEmpty() for _ in block.txs)
        for key in sorted({*before.roster} ^ {*roster}):
            power = POWER if key in roster else 0
            finalized.validator_updates.add(pub_key=abci.AbciKey(ed25519=key), power=power)
        return finalized

    def _commit(self) -> None:
        before, (state, time) = self.state, self._finalized
        self._pool.list_in(state.height, state.listed)
        with self.changed:
            self.state = state
            if state.listed:
                self.last_listing = state.height
            if before.listed:
                self.decided.append(OrderedBlock(before.height, before.listed, time, state))
                self.changed.notify_all()
