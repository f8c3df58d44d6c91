"""A compiled CEL expression as a tree, which the engine offers only as protobuf bytes.

The schema below is the part of `cel.expr.CheckedExpr` that is read here. Protobuf keeps the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache
from itertools import count
from typing import Any

from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, message_factory

Expr = Any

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

# Each field is `name:number:type`. A `*` marks a repeated one.
_SCHEMA = {
    "Checked": "expr:4:Expr source:5:Source",
    "Source": "positions:4:*Position",
    "Position": "id:1:int64 offset:2:int32",
    "Expr": "id:2:int64 constant:3:Constant ident:4:Ident select:5:Select call:6:Call "
    "list:7:List struct:8:Struct loop:9:Loop",
    "Constant": "null:1:int32 bool:2:bool int:3:int64 uint:4:uint64 double:5:double "
    "string:6:string bytes:7:bytes",
    "Ident": "name:1:string",
    "Select": "operand:1:Expr field:2:string test_only:3:bool",
    "Call": "target:1:Expr function:2:string args:3:*Expr",
    "List": "elements:1:*Expr",
    "Struct": "message:1:string entries:2:*Entry",
    "Entry": "key:3:Expr value:4:Expr",
    "Loop": "variable:1:string range:2:Expr accumulator:3:string start:4:Expr "
    "condition:5:Expr step:6:Expr result:7:Expr",
}


class SyntaxTree:
    def __init__(self, serialized: bytes) -> None:
        self._wrapper = any_pb2.Any.FromString(serialized)
        self._checked = _checked_class().FromString(self._wrapper.value)
        self.root: Expr = self._checked.expr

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
                expr.loop.range.CopyFrom(_in_order(expr.loop.range, _Builder(expr, ids)))

    def redirect_zones(self, is_fixed: Callable[[str], bool]) -> bool:
        """Passes each time zone through `ZONE_FILE`, but for fixed literals. True if any was."""
        exprs = list(_innermost_first(self.root))
        ids = count(max(expr.id for expr in exprs) + 1)
        redirected = False
        for expr in exprs:
            for zone in expr.call.args if expr.call.function in _ZONED else ():
                if not (zone.constant.HasField("string") and is_fixed(zone.constant.string)):
                    call = {"function": ZONE_FILE, "args": [zone]}
                    zone.CopyFrom(type(zone)(id=next(ids), call=call))
                    redirected = True
        return redirected

    def meter(self, functions: Collection[str], second: Mapping[str, int]) -> bool:
        """Makes each call of these functions ask `SPEND` first. True if there was any."""
        exprs = list(_innermost_first(self.root))
        ids = count(max(expr.id for expr in exprs) + 1)
        calls = [expr for expr in exprs if expr.call.function in functions]
        for expr in calls:
            expr.CopyFrom(_metered(expr, second.get(expr.call.function), _Builder(expr, ids)))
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


def is_binding(loop: Expr) -> bool:
    """A loop of no passes, which only gives a name to its start, as `cel.bind` does."""
    return bool(loop.variable == _UNUSED)


def _innermost_first(expr: Expr) -> Iterator[Expr]:
    for child in children(expr):
        yield from _innermost_first(child)
    yield expr


class _Builder:
    def __init__(self, like: Expr, ids: Iterator[int]) -> None:
        self._class = type(like)
        self._ids = ids

    def new(self, **kind: object) -> Expr:
        return self._class(id=next(self._ids), **kind)

    def name(self, text: str) -> Expr:
        return self.new(ident={"name": text})

    def call(self, function: str, *args: Expr) -> Expr:
        return self.new(call={"function": function, "args": args})

    def bind(self, name: str, value: Expr, result: Expr) -> Expr:
        """A loop of no passes, so that `value` is evaluated once."""
        return self.new(
            loop={
                "variable": _UNUSED,
                "range": self.new(list={}),
                "accumulator": name,
                "start": value,
                "condition": self.new(constant={"bool": False}),
                "step": self.name(name),
                "result": result,
            }
        )


def _in_order(source: Expr, build: _Builder) -> Expr:
    """`type(r) == map ? sorted_keys(r) : r`"""
    call, name = build.call, build.name
    is_map = call("_==_", call("type", name(_RANGE)), call("type", build.new(struct={})))
    ordered = call("_?_:_", is_map, call(SORTED_KEYS, name(_RANGE)), name(_RANGE))
    return build.bind(_RANGE, source, ordered)


def _metered(source: Expr, second: int | None, build: _Builder) -> Expr:
    """`spend("f", size(a), size(b)) ? a.f(b) : null`. With no target, `a` is itself a size."""
    call = type(source)()
    call.CopyFrom(source)
    bound, sizes = {}, []
    operands = children(call)
    for number in (0, second):
        if number is None or number >= len(operands):
            sizes.append(build.new(constant={"int": 0}))
            continue
        name = f"@operand{source.id}_{number}"
        bound[name] = children(source)[number]
        operands[number].CopyFrom(build.name(name))
        has_size = source.call.HasField("target")
        sizes.append(build.call("size", build.name(name)) if has_size else build.name(name))
    may = build.call(SPEND, build.new(constant={"string": source.call.function}), *sizes)
    result = build.call("_?_:_", may, call, build.new(constant={"null": 0}))
    for name, value in bound.items():
        result = build.bind(name, value, result)
    return result


@cache
def _checked_class() -> Any:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="cel_tree.proto", syntax="proto2")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for spec in fields.split():
            name, number, kind = spec.split(":")
            label = kinds.LABEL_REPEATED if kind.startswith("*") else kinds.LABEL_OPTIONAL
            field = message.field.add(name=name, number=int(number), label=label)
            kind = kind.removeprefix("*")
            if kind in _SCHEMA:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Checked"))
