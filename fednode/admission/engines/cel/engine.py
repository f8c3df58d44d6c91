"""CEL predicates, on cel-expr-python. Anything but `true` or `false` is a verdict with a cause."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, reduce
from operator import getitem
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from google.protobuf.message import DecodeError

from fednode.admission.engines.base import (
    VARIABLES,
    BadPredicate,
    Predicate,
    Quantity,
    Reads,
    Verdict,
    brief,
)
from fednode.admission.engines.cel import extensions, time_zones
from fednode.admission.engines.cel.openings import RECURRING, cut_to_opening
from fednode.admission.engines.cel.syntax_tree import SORTED_KEYS, SPEND, ZONE_FILE, SyntaxTree
from fednode.admission.engines.cel.time_zones import TimeZones
from fednode.admission.engines.cel.variable_uses import Use, cut, uses_in
from fednode.admission.engines.exact_values import Unreadable, exact
from fednode.admission.missing_inputs import Unavailable
from fednode.graph.kinds import ABSENT, BUDGET, ERROR
from fednode.graph.limits.meter import note_want_of_memory
from fednode.text import choices

if TYPE_CHECKING:
    from cel_expr_python import cel

MAX_SOURCE_CHARS = 32_768
# The engine's own limit on all the loops of one evaluation. It cannot be set.
MAX_LOOP_PASSES = 9_999

_DISTRIBUTION = "cel-expr-python"
_MOST_KNOWN = 256
_HOLDS, _FAILS = Verdict(True), Verdict(False)
_COMPILE_ERROR = re.compile(r"<input>:(-?\d+):-?\d+: (.*)")
_UNDECLARED = re.compile(r"undeclared reference to '(.*?)' \(in container")
_PLAIN_FIELD = re.compile(r"fields(\.\w+)+")
_STATUS = re.compile(r"^[A-Z_]+: | \[[A-Z_]+\]$")


class _Runtime(NamedTuple):
    environment: cel.Env
    name: str


class Opening(NamedTuple):
    """Where `test` is false, so is its `when`, if the engine can take the values of `fields`."""

    test: Predicate
    # It gives the same for all steps that agree on these keys of `node`, and on these texts.
    keys: frozenset[str]
    lineage_texts: frozenset[str] = frozenset()
    fields: frozenset[str] = frozenset()
    # Then the engine can take no decimal.
    computes: bool = False


@dataclass(frozen=True)
class _CelPredicate:
    source: str
    engine: str
    reads: Reads
    uses: Mapping[str, Use] = field(repr=False, compare=False)
    program: cel.Expression = field(repr=False, compare=False)
    # Verdicts by input, for one that reads no value: a `when` meets the same few names for ever.
    known: dict[str | None, Verdict] | None = field(repr=False, compare=False)
    reads_zones: bool
    is_metered: bool
    # What `program` was made from.
    environment: cel.Env = field(repr=False, compare=False)
    tree: bytes = field(repr=False, compare=False)

    def evaluate(self, variables: Mapping[str, object]) -> Verdict:
        return cast("Verdict", self._run(variables, is_test=True))

    def compute(self, variables: Mapping[str, object]) -> object:
        """A plain field is taken as it is, with more digits than the engine has."""
        if _PLAIN_FIELD.fullmatch(path := self.source.strip()):
            with suppress(LookupError, TypeError):
                return reduce(getitem, path.split("."), cast("Any", variables))
        return self._run(variables, is_test=False)

    def _run(self, variables: Mapping[str, object], *, is_test: bool) -> object:
        if not (self.reads_zones or self.is_metered):
            return self._evaluate(variables, None, is_test)
        zones, meter = TimeZones(), extensions.WorkBudget()
        result = self._evaluate(variables, _late_functions(zones, meter), is_test)
        if meter.is_spent:
            most = extensions.MAX_WORK
            return Verdict(False, BUDGET, f"its functions need over {most:,} units of work")
        # A value did not depend on the zone. An error may have.
        if isinstance(result, Verdict) and result.cause and zones.unknown is not None:
            detail = f"there is no time zone {zones.unknown!r:.80} in {time_zones.VERSION}"
            return Verdict(False, ERROR, brief(detail))
        return result

    def _evaluate(
        self, variables: Mapping[str, object], late: list[cel.Function] | None, is_test: bool
    ) -> object:
        try:
            data = {name: cut(variables[name], use, variables) for name, use in self.uses.items()}
            seen = None if self.known is None else repr(data)
            if self.known and seen in self.known:
                return self.known[seen]
            result = self.program.eval(data=data, functions=late)
            value = result.value()
            if is_test and isinstance(value, bool):
                verdict = _HOLDS if value else _FAILS
                self._remember(seen, verdict)
                return verdict
            if (kind := result.type().name()) == "ERROR":
                return _failed(str(value))
            return _failed(f"it gave {kind}, not true or false") if is_test else value
        except Unreadable as error:
            return _failed(f"it reads {error}")
        except Unavailable:
            raise
        except MemoryError:
            note_want_of_memory("a rule")
            return Verdict(False, ABSENT, "this process is short of memory")
        except Exception as error:  # Whatever went wrong, the gate must stay shut.
            if "Iteration budget exceeded" in str(error):
                return Verdict(False, BUDGET, f"its loops made over {MAX_LOOP_PASSES:,} passes")
            return _failed(f"{type(error).__name__}: {error}")

    def _remember(self, seen: str | None, verdict: Verdict) -> None:
        known = self.known
        if known is not None and seen and len(seen) <= _MOST_KNOWN and len(known) < _MOST_KNOWN:
            known[seen] = verdict


@lru_cache(maxsize=1024)
def compile_cel(source: str) -> Predicate:
    return _compile(source, ("BOOL",), "true or false")


def compile_quantity(source: str) -> Quantity:
    return _compile(source, ("INT", "UINT", "DOUBLE"), "a number")


def syntax_of(source: str) -> SyntaxTree:
    """For a source that compiles."""
    return SyntaxTree(_checked(source)[1].serialize())


def _compile(source: str, types: tuple[str, ...], wanted: str) -> _CelPredicate:
    if len(source) > MAX_SOURCE_CHARS:
        raise BadPredicate(f"an expression has at most {MAX_SOURCE_CHARS:,} characters")
    try:
        runtime, checked = _checked(source)
        tree = SyntaxTree(checked.serialize())
        uses = uses_in(tree, source, VARIABLES)
        tree.sort_map_loops()
        reads_zones = tree.redirect_zones(time_zones.is_fixed)
        is_metered = tree.meter(extensions.COSTS, extensions.SECOND_OPERAND)
        environment, rewritten = runtime.environment, tree.to_bytes()
        program = environment.deserialize(rewritten)
    except Unreadable as error:
        raise BadPredicate(f"an expression cannot be {error}") from None
    except (DecodeError, RecursionError):
        raise BadPredicate("the expression is nested too deeply") from None
    except RuntimeError as error:
        raise _compile_error(str(error), source) from None
    if (kind := checked.return_type().name()) not in (*types, "DYN"):
        raise BadPredicate(f"the expression gives {kind}, not {wanted}")
    reads = Reads(
        frozenset(uses),
        fields=uses.get("fields", Use()).named_keys(),
        state=uses.get("state", Use()).named_keys(),
        totals=uses.get("totals", Use()).named_keys(),
    )
    varies = is_metered or uses.keys() & {"fields", "state", "totals"}
    known: dict[str | None, Verdict] | None = None if varies else {}
    # Countries change their rules, so other zone data makes another version of the engine.
    engine = f"{runtime.name}+{time_zones.VERSION}" if reads_zones else runtime.name
    return _CelPredicate(
        source, engine, reads, uses, program, known, reads_zones, is_metered, environment, rewritten
    )


def opening_of(when: Predicate | None) -> Opening | None:
    """None unless it is CEL that has one, and whose rest reads only names and named fields."""
    if not isinstance(when, _CelPredicate) or when.uses.keys() - {"node", "fields"}:
        return None
    node, fields = when.uses.get("node", Use()), when.reads.fields
    keys = node.named_keys()
    # Any step has these two, and the engine can always take them.
    if keys is None or fields is None or keys - RECURRING - {"lineage", "seq"}:
        return None
    # It needs the step's body, and no field's name would tell the index so.
    if "fields" in when.uses and not fields:
        return None
    if keys <= RECURRING and not fields:
        return Opening(when, keys)
    tree = SyntaxTree(when.tree)
    if (texts := cut_to_opening(tree.root)) is None:
        return None
    program = when.environment.deserialize(tree.to_bytes())
    # It is given all that the whole is of `node`, so a name that fails the one fails the other.
    test = replace(when, uses={"node": node}, program=program, known=None)
    computes = when.uses.get("fields", Use()).meets_arithmetic()
    return Opening(test, keys & RECURRING, texts, fields, computes)


def checked_tree(source: str) -> SyntaxTree:
    """As it was written, for a source that `compile_cel` accepts."""
    return SyntaxTree(_checked(source)[1].serialize())


def _checked(source: str) -> tuple[_Runtime, cel.Expression]:
    """What compiles with no extension runs with none, exactly as in every earlier release."""
    text = str(exact(source))
    with suppress(RuntimeError):
        plain = _runtime(extended=False)
        return plain, plain.environment.compile(text)
    extended = _runtime(extended=True)
    return extended, extended.environment.compile(text)


def _compile_error(text: str, source: str) -> BadPredicate:
    found = _COMPILE_ERROR.search(text)
    line, message = (int(found[1]), found[2]) if found else (1, text.partition("\n")[0])
    if undeclared := _UNDECLARED.match(message):
        name = undeclared[1].lstrip(".").partition(".")[0]
        if re.search(rf"\b{re.escape(name)}\s*\(", source):
            message = f"CEL has no function {name!r:.60} with those arguments"
        else:
            message = f"{name!r:.60} is not a variable. {choices(name, VARIABLES)}"
    return BadPredicate(_printable(message), line=max(line, 1))


def _failed(detail: str) -> Verdict:
    return Verdict(False, ERROR, _printable(detail))


def _printable(text: str) -> str:
    return _STATUS.sub("", brief(text))


def _sorted_keys(mapping: Mapping[Any, object]) -> object:
    return exact(sorted(mapping, key=lambda key: (type(key).__name__, key)))


def _late_functions(zones: TimeZones, meter: extensions.WorkBudget) -> list[cel.Function]:
    from cel_expr_python import cel

    text, number = cel.Type.STRING, cel.Type.INT
    return [
        cel.Function(ZONE_FILE, [text], False, zones.locate, text),
        cel.Function(SPEND, [text, number, number], False, meter.spend, cel.Type.BOOL),
    ]


@cache
def _runtime(*, extended: bool) -> _Runtime:
    # Imported here, so that a program with no policy never loads the engine.
    from importlib.metadata import version

    from cel_expr_python import cel

    types = cel.Type
    record = types.Map(types.STRING, types.DYN)
    declared = dict.fromkeys(VARIABLES, record) | {
        "parents": types.List(record),
        "labels": types.List(types.STRING),
        "approved": types.BOOL,
        "tool_call": types.BOOL,
    }
    sort = cel.Overload("sorted_keys", types.LIST, [types.MAP], impl=_sorted_keys)
    zone = cel.Overload("zone_file", types.STRING, [types.STRING])
    spend = cel.Overload("spend", types.BOOL, [types.STRING, types.INT, types.INT])
    own = {SORTED_KEYS: sort, ZONE_FILE: zone, SPEND: spend}
    environment = cel.NewEnv(
        variables=declared,
        functions=[cel.FunctionDecl(name, [overload]) for name, overload in own.items()],
        extensions=extensions.extensions() if extended else [],
    )
    name = f"{_DISTRIBUTION}/{version(_DISTRIBUTION)}"
    return _Runtime(environment, name + extensions.VERSION * extended)
