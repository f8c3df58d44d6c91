"""A compiled CEL expression as a tree, and the rewrites that make it deterministic and bounded."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import count

from google.protobuf import any_pb2

from fednode.v1.cel_tree_pb2 import CelTree

Expr = CelTree.Expr

# No source can spell these names.
SORTED_KEYS = "@sorted_keys"
ZONE_FILE = "@zone_file"
SPEND = "@spend"
_RANGE = "@range"
_UNUSED = "#unused"

# The methods of a timestamp whose one argument is a time zone.
_ZONED = frozenset(
    {"getFullYear", "getMonth", "getDate", "getDayOfMonth", "getDayOfWeek", "getDayOfYear"}
    | {"getHours", "getMinutes", "getSeconds", "getMilliseconds"}
)


class SyntaxTree:
    def __init__(self, serialized: bytes) -> None:
        self._wrapper = any_pb2.Any.FromString(serialized)
        self._checked = CelTree.FromString(self._wrapper.value)
        self.root = self._checked.expr

    def offset_of(self, expr: Expr) -> int:
        """In characters from the start of the source."""
        return next((at.offset for at in self._checked.source.positions if at.id == expr.id), 0)

    def sort_map_loops(self) -> None:
        """The engine walks a map in an order that differs by process. Walk its sorted keys."""
        exprs = list(_innermost_first(self.root))
        ids = count(max(expr.id for expr in exprs) + 1)
        for expr in exprs:
            # The engine knows a binding by this name and its empty list.
            if expr.HasField("loop") and expr.loop.variable != _UNUSED:
                expr.loop.range.CopyFrom(_in_order(expr.loop.range, _Builder(ids)))

    def redirect_zones(self, is_fixed: Callable[[str], bool]) -> bool:
        """Passes each time zone through `ZONE_FILE`, but for fixed literals. True if any was."""
        exprs = list(_innermost_first(self.root))
        ids = count(max(expr.id for expr in exprs) + 1)
        redirected = False
        for expr in exprs:
            for zone in expr.call.args if expr.call.function in _ZONED else ():
                if not (zone.constant.HasField("string") and is_fixed(zone.constant.string)):
                    zone.CopyFrom(_Builder(ids).call(ZONE_FILE, zone))
                    redirected = True
        return redirected

    def meter(self, functions: Collection[str], second: Mapping[str, int]) -> bool:
        """Makes each call of these functions ask `SPEND` first. True if there was any."""
        exprs = list(_innermost_first(self.root))
        ids = count(max(expr.id for expr in exprs) + 1)
        calls = [expr for expr in exprs if expr.call.function in functions]
        for expr in calls:
            expr.CopyFrom(_metered(expr, second.get(expr.call.function), _Builder(ids)))
        return bool(calls)

    def to_bytes(self) -> bytes:
        self._wrapper.value = self._checked.SerializeToString()
        return self._wrapper.SerializeToString()


def children(expr: Expr) -> list[Expr]:
    if expr.HasField("select"):
        return [expr.select.operand]
    if expr.HasField("call"):
        call = expr.call
        return [call.target, *call.args] if call.HasField("target") else list(call.args)
    if expr.HasField("loop"):
        loop = expr.loop
        return [loop.range, loop.start, loop.condition, loop.step, loop.result]
    entries = expr.struct.entries
    return [*expr.list.elements, *(part for entry in entries for part in (entry.key, entry.value))]


def is_binding(loop: CelTree.Loop) -> bool:
    """A loop of no passes, which only gives a name to its start, as `cel.bind` does."""
    return loop.variable == _UNUSED


def _innermost_first(expr: Expr) -> Iterator[Expr]:
    for child in children(expr):
        yield from _innermost_first(child)
    yield expr


class _Builder:
    def __init__(self, ids: Iterator[int]) -> None:
        self._ids = ids

    def new(self, expr: Expr) -> Expr:
        expr.id = next(self._ids)
        return expr

    def constant(self, value: CelTree.Constant) -> Expr:
        return self.new(Expr(constant=value))

    def name(self, text: str) -> Expr:
        return self.new(Expr(ident=CelTree.Ident(name=text)))

    def call(self, function: str, *args: Expr) -> Expr:
        return self.new(Expr(call=CelTree.Call(function=function, args=args)))

    def bind(self, name: str, value: Expr, result: Expr) -> Expr:
        """A loop of no passes, so that `value` is evaluated once."""
        loop = CelTree.Loop(
            variable=_UNUSED,
            range=self.new(Expr(list=CelTree.List())),
            accumulator=name,
            start=value,
            condition=self.constant(CelTree.Constant(bool=False)),
            step=self.name(name),
            result=result,
        )
        return self.new(Expr(loop=loop))


def _in_order(source: Expr, build: _Builder) -> Expr:
    """`type(r) == map ? sorted_keys(r) : r`"""
    call, name = build.call, build.name
    is_map = call(
        "_==_", call("type", name(_RANGE)), call("type", build.new(Expr(struct=CelTree.Struct())))
    )
    ordered = call("_?_:_", is_map, call(SORTED_KEYS, name(_RANGE)), name(_RANGE))
    return build.bind(_RANGE, source, ordered)


def _metered(source: Expr, second: int | None, build: _Builder) -> Expr:
    """`spend("f", size(a), size(b)) ? a.f(b) : null`. With no target, `a` is itself a size."""
    call = Expr()
    call.CopyFrom(source)
    bound, sizes = {}, []
    operands = children(call)
    for number in (0, second):
        if number is None or number >= len(operands):
            sizes.append(build.constant(CelTree.Constant(int=0)))
            continue
        name = f"@operand{source.id}_{number}"
        bound[name] = children(source)[number]
        operands[number].CopyFrom(build.name(name))
        has_size = source.call.HasField("target")
        sizes.append(build.call("size", build.name(name)) if has_size else build.name(name))
    may = build.call(SPEND, build.constant(CelTree.Constant(string=source.call.function)), *sizes)
    result = build.call("_?_:_", may, call, build.constant(CelTree.Constant(null=0)))
    for name, value in bound.items():
        result = build.bind(name, value, result)
    return result
