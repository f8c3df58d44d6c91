"""The evaluator's side of each call. It keeps nothing but a bounded cache, so it may restart."""

from __future__ import annotations

from functools import lru_cache

from fednode.admission.engine import BadPredicate
from fednode.admission.languages import compile_predicate
from fednode.rpc import evaluator_wire as wire
from fednode.v1 import evaluator_pb2 as pb

_MOST_CACHED = 256


class EvaluatorService:
    def __init__(self) -> None:
        self._compile = lru_cache(maxsize=_MOST_CACHED)(compile_predicate)

    def compile(self, _caller: object, request: pb.CompileRequest) -> pb.CompileResponse:
        try:
            predicate = self._compile(request.language, request.source)
        except BadPredicate as error:
            return pb.CompileResponse(fault=wire.encode_fault(error))
        return pb.CompileResponse(compiled=wire.encode_compiled(predicate.engine, predicate.reads))

    def evaluate(self, _caller: object, request: pb.EvaluateRequest) -> pb.EvaluateResponse:
        predicate = self._compile(request.language, request.source)
        verdict = predicate.evaluate(wire.decode_input(request.input))
        return wire.encode_verdict(verdict, wire.encode_compiled(predicate.engine, predicate.reads))
