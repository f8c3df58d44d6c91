"""Predicates that run in an evaluator, as its peer sees them.

Invariant: only a well-formed yes from the pinned evaluator holds. Any other end of a call is the
verdict `absent`, and nothing of it is kept but a short pause after a slow one.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TypeVar

from google.protobuf.message import Message

from fednode.admission.engines.base import BadPredicate, MissingEngine, Predicate, Reads, Verdict
from fednode.errors import BadFile, FednodeError, LimitExceeded, NoAnswer, Unreachable
from fednode.files import StrPath
from fednode.graph.kinds import ABSENT, ERROR
from fednode.peer.evaluator import wire
from fednode.rpc.client import Connection
from fednode.rpc.credentials import EvaluatorCredential, read_credential
from fednode.rpc.methods import MAX_MESSAGE_BYTES
from fednode.v1 import evaluator_pb2 as pb

M = TypeVar("M", bound=Message)

# Calls are made inside the single writer, so a batch must not wait once for each of its steps.
PAUSE_SECONDS = 2.0
_SLOW_FAILURE_SECONDS = 0.25

_NO_READS = Reads(frozenset(), frozenset(), frozenset())
_REMEDY = (
    "Check that `fednode evaluator serve` is running, and that `evaluator` in fednode.toml "
    "names its credential. Then send the same request."
)


class RemoteEvaluator:
    def __init__(self, credential: StrPath, deadline: float) -> None:
        self._path = credential
        self._deadline = deadline
        self._credential = read_credential(credential, EvaluatorCredential)
        self._connection = _connect(self._credential)
        self._replacing = threading.Lock()
        self._closed = False
        self._paused_until = 0.0
        self._paused_because = ""

    def compile(self, language: str, source: bytes) -> Predicate:
        """With the evaluator or its engine away, compiling is put off until it is needed."""
        try:
            return self.check(language, source)
        except (Unreachable, MissingEngine):
            return _RemotePredicate(self, language, source, None)

    def check(self, language: str, source: bytes) -> Predicate:
        """Raises `Unreachable` unless the evaluator itself has just judged the source."""
        return _RemotePredicate(self, language, source, self.describe(language, source))

    def describe(self, language: str, source: bytes) -> wire.Compiled:
        request = pb.CompileRequest(language=language, source=source)
        try:
            reply = self.call(request, pb.CompileResponse)
            if not reply.HasField("fault"):
                return wire.decode_compiled(reply.compiled)
            fault = wire.decode_fault(reply.fault)
        except FednodeError as error:
            raise Unreachable(wire.shown(str(error)), remedy=_REMEDY) from None
        raise fault

    def call(self, request: Message, reply: type[M]) -> M:
        if (size := request.ByteSize()) > MAX_MESSAGE_BYTES:
            raise LimitExceeded(f"a call carries at most {MAX_MESSAGE_BYTES:,} bytes, not {size:,}")
        try:
            return self._call_once(request, reply)
        except FednodeError as error:
            # A connection to an evaluator that has since restarted fails once. Calls are pure.
            if not (self._follow_credential() or isinstance(error, NoAnswer)):
                raise
        return self._call_once(request, reply)

    def close(self) -> None:
        with self._replacing:
            self._closed = True
            self._connection.close()

    def _call_once(self, request: Message, reply: type[M]) -> M:
        started = time.monotonic()
        if started < self._paused_until:
            raise Unreachable(self._paused_because)
        try:
            return self._connection.call(request, reply, self._deadline)
        except FednodeError as error:
            ended = time.monotonic()
            if ended - started >= min(_SLOW_FAILURE_SECONDS, self._deadline / 2):
                self._paused_because, self._paused_until = str(error), ended + PAUSE_SECONDS
            raise

    def _follow_credential(self) -> bool:
        """Whether the file has changed, as it does when the evaluator moves or has a new key."""
        with self._replacing, suppress(BadFile, LimitExceeded):
            credential = read_credential(self._path, EvaluatorCredential)
            if credential != self._credential and not self._closed:
                self._connection.close()
                self._credential, self._connection = credential, _connect(credential)
                return True
        return False


class _RemotePredicate:
    def __init__(
        self,
        evaluator: RemoteEvaluator,
        language: str,
        source: bytes,
        compiled: wire.Compiled | None,
    ) -> None:
        self._evaluator = evaluator
        self._language = language
        self._source = source
        self._compiled = compiled
        # What `reads` last told each thread, which is all that the thread then gathers.
        self._told = threading.local()

    @property
    def engine(self) -> str:
        compiled = self._compiled
        return "" if compiled is None else compiled.engine

    @property
    def reads(self) -> Reads:
        self._told.reads = reads = self._learn_reads()
        return reads if isinstance(reads, Reads) else _NO_READS

    def evaluate(self, variables: Mapping[str, object]) -> Verdict:
        reads = getattr(self._told, "reads", None) or self._learn_reads()
        if isinstance(reads, Verdict):
            return reads
        try:
            given = wire.encode_input({name: variables[name] for name in sorted(reads.variables)})
            request = pb.EvaluateRequest(language=self._language, source=self._source, input=given)
            reply = self._evaluator.call(request, pb.EvaluateResponse)
            verdict, compiled = wire.decode_verdict(reply), wire.decode_compiled(reply.compiled)
        except Exception as error:  # Whatever went wrong, the gate must stay shut.
            return _absent(error)
        self._compiled = compiled
        if compiled.reads != reads:
            return _absent("the evaluator was replaced by one that reads other values")
        return verdict

    def _learn_reads(self) -> Reads | Verdict:
        if self._compiled is None:
            try:
                self._compiled = self._evaluator.describe(self._language, self._source)
            except (Unreachable, MissingEngine) as error:
                return _absent(error)
            except BadPredicate as error:
                return Verdict(False, ERROR, f"line {error.line} does not compile: {error}")
        return self._compiled.reads


def _connect(credential: EvaluatorCredential) -> Connection:
    pinned = credential.certificate.encode()
    return Connection("the evaluator", credential.address, pinned, secret=credential.secret)


def _absent(why: object) -> Verdict:
    return Verdict(False, ABSENT, wire.shown(str(why)))
