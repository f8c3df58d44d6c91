"""A compiled CEL expression as a tree, which the engine offers only as protobuf bytes.

The schema below is the part of `cel.expr.CheckedExpr` that is read here. Protobuf keeps the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from itertools import count
from typing import Any

from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, message_factory

Expr = Any

# No source can spell these names.
SORTED_KEYS = "@sorted_keys"
ZONE_FILE = "@zone_file"
_RANGE = "@range"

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
    "Constant": "bool:2:bool int:3:int64 uint:4:uint64 double:5:double string:6:string",
    "Ident": "name:1:string",
    "Select": "operand:1:Expr field:2:string test_only:3:bool",
    "Call": "target:1:Expr function:2:string args:3:*Expr",
    "List": "elements:1:*Expr",
    "Struct": "message:1:string entries:2:*Entry",
    "Entry": "key:3:Expr value:4:Expr",
    "Loop": "variable:1:string range:2:Expr accumulator:3:string start:4:Expr "
    "condition:5:Expr step:6:Expr result:7:Expr",
}


class Tree:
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
            if expr.HasField("loop"):
                expr.loop.range.CopyFrom(_in_order(expr.loop.range, ids))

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


def _innermost_first(expr: Expr) -> Iterator[Expr]:
    for child in children(expr):
        yield from _innermost_first(child)
    yield expr


def _in_order(source: Expr, ids: Iterator[int]) -> Expr:
    """`type(r) == map ? sorted_keys(r) : r`. A loop of no passes binds r, to evaluate it once."""

    def new(**kind: object) -> Expr:
        return type(source)(id=next(ids), **kind)

    def name(text: str) -> Expr:
        return new(ident={"name": text})

    def call(function: str, *args: Expr) -> Expr:
        return new(call={"function": function, "args": args})

    is_map = call("_==_", call("type", name(_RANGE)), call("type", new(struct={})))
    return new(
        loop={
            "variable": "#unused",
            "range": new(list={}),
            "accumulator": _RANGE,
            "start": source,
            "condition": new(constant={"bool": False}),
            "step": name(_RANGE),
            "result": call("_?_:_", is_map, call(SORTED_KEYS, name(_RANGE)), name(_RANGE)),
        }
    )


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
