"""Holding a step to the topology or plan that its run is bound to."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from fednode.admission.case import Case, Fold
from fednode.admission.missing_inputs import Needs, Unavailable
from fednode.admission.state import BINDING
from fednode.admission.variables import open_value
from fednode.errors import Damaged
from fednode.graph.body import field_named
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.structure.binding import rules_for
from fednode.structure.run_rules import Breach, Candidate, FieldNames, FieldValue, Recall, Recorded
from fednode.v1 import node_pb2 as pb

_MOST_FOLDS = 256
# The name under which a fold's last `seq` and its summary are stored.
SUMMARY = "summary"


def breaches(case: Case) -> list[Breach]:
    case.fold = fold = caught_up(case)
    if fold is None:
        return []
    if fold.lacks is not None:
        raise fold.lacks.with_traceback(None)
    return list(
        fold.rules.breaches(Candidate(case.core, case.parents, *_readers(lambda: case.body)))
    )


def caught_up(case: Case) -> Fold | None:
    """With every earlier node of the run. None if it is not bound."""
    binding = case.cite(BINDING)
    if binding is None:
        return None
    facts, seq = case.facts, case.core.seq
    fold = case.folds.get(binding.ref)
    recall = case.recall and case.recall(binding.ref)
    stored = recall(SUMMARY) if recall else None

    def read(fold: Fold, header: Header) -> Recorded:
        # Where the state is stored, a plan's runner needs it even if no step can be judged.
        return noting_lack(fold, header, facts.body) if recall else recorded(header, facts.body)

    if (
        fold is None
        or fold.stored != stored
        or fold.last.core.seq >= seq
        or facts.run_node(fold.last.core.seq).ref != fold.last.ref
    ):
        fold = begun(binding, facts.body, recall)
        if stored:
            fold.stored, fold.last = stored, facts.run_node(seq_in(stored))
            summary = stored.partition(" ")[2]
            fold.rules.resume(summary, lambda ref: read(fold, facts.header(ref)))
    case.folds.pop(binding.ref, None)
    if len(case.folds) >= _MOST_FOLDS:
        del case.folds[next(iter(case.folds))]
    # Kept even if a node turns out to be absent, or each later step would start over.
    case.folds[binding.ref] = fold
    for number in range(fold.last.core.seq + 1, seq):
        node = facts.run_node(number)
        # Taken out while it is advanced, so that a failure half way leaves nothing behind.
        del case.folds[binding.ref]
        fold.rules.add(read(fold, node))
        fold.last = node
        case.folds[binding.ref] = fold
    return fold


def begun(binding: Header, body: Callable[[Ref], pb.Body], recall: Recall | None = None) -> Fold:
    try:
        fields = {field.name: open_value(field) for field in body(binding.ref).fields}
    except Unavailable:
        raise Unavailable("its run's plan or topology is not open", Needs.OWN_TEXT) from None
    rules = rules_for(binding.core.name, fields, recall)
    rules.add(recorded(binding, body))
    return Fold(binding.ref, rules, binding)


def seq_in(stored: str) -> int:
    if not (seq := stored.partition(" ")[0]).isdecimal():
        raise Damaged("the stored state of a bound run cannot be read")
    return int(seq)


def recorded(header: Header, body: Callable[[Ref], pb.Body]) -> Recorded:
    return Recorded(header, *_readers(lambda: body(header.ref)))


def noting_lack(fold: Fold, header: Header, body: Callable[[Ref], pb.Body]) -> Recorded:
    """A summary holds no value, so a fold that resumes reads each again, and finds the lack too."""
    names, value = _readers(lambda: body(header.ref))

    def value_if_open(name: str) -> object:
        try:
            return value(name)
        except Unavailable as missing:
            fold.lacks = fold.lacks or missing
            return None

    return Recorded(header, names, value_if_open)


def _readers(load: Callable[[], pb.Body | None]) -> tuple[FieldNames, FieldValue]:
    @cache
    def body() -> pb.Body:
        if (found := load()) is None:
            raise Unavailable("the fields of a node in its bound run are withheld")
        return found

    def value(name: str) -> object:
        field = field_named(body(), name)
        return None if field is None else open_value(field)

    return lambda: [field.name for field in body().fields], value
