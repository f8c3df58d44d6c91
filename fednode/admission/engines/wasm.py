"""WebAssembly predicates, on wasmtime. A module has no imports, and keeps nothing between steps.

It declares what it reads, and is given that and nothing more, as JSON.
"""

from __future__ import annotations

import json
import platform
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib.metadata import version
from typing import Any

import wasmtime

from fednode.admission.engines.base import (
    VARIABLES,
    BadPredicate,
    Predicate,
    Reads,
    Verdict,
    brief,
    failed,
)
from fednode.admission.engines.exact_values import Unreadable, exact
from fednode.admission.engines.header_views import ENVELOPE_KEYS, NODE_KEYS, PARENT_KEYS
from fednode.graph.fields.json_forms import to_text
from fednode.graph.kinds import ABSENT, BUDGET
from fednode.graph.limits.meter import note_want_of_memory
from fednode.text import choices

MAX_MODULE_BYTES = 4 * 2**20
MAX_INPUT_BYTES = 4 * 2**20
MAX_MEMORY_BYTES = 16 * 2**20
MAX_STACK_BYTES = 256 * 2**10
MAX_TABLE_ELEMENTS = 10_000
FUEL = 50_000_000

# The stack is counted in native frames, so how deep a module may call depends on the processor.
_ENGINE = f"wasmtime/{version('wasmtime')}+{platform.machine()}"
_PAGE_BYTES = 2**16
_MAGIC = b"\0asm"
# The number of i32 parameters of each. Both return one i32.
_FUNCTIONS = {"alloc": 1, "decide": 2}
_TEXT_PLACE = re.compile(r"<anon>:(\d+):\d+")

READS_SECTION = "fednode.reads"

# For each variable, the keys that the module reads. None means all of it.
Declared = Mapping[str, frozenset[str] | None]

_PREAMBLE_BYTES = 8
_CUSTOM_SECTION = 0
_KEYS: Mapping[str, Collection[str]] = {
    "node": NODE_KEYS,
    "parents": PARENT_KEYS,
    "envelope": ENVELOPE_KEYS,
}


@dataclass(frozen=True)
class _WasmPredicate:
    module: wasmtime.Module = field(repr=False)
    declared: Declared = field(repr=False, compare=False)
    reads: Reads
    engine: str = _ENGINE

    def evaluate(self, variables: Mapping[str, object]) -> Verdict:
        try:
            data = input_of(self.declared, variables)
            if len(data) > MAX_INPUT_BYTES:
                return Verdict(False, BUDGET, f"its input is over {MAX_INPUT_BYTES >> 20} MiB")
            return self._run(data)
        except Unreadable as error:
            return failed(f"it reads {error}")
        except wasmtime.Trap as trap:
            if trap.trap_code == wasmtime.TrapCode.OUT_OF_FUEL:
                return Verdict(False, BUDGET, f"it burnt its {FUEL:,} units of fuel")
            return failed(_cause(trap))
        except (MemoryError, wasmtime.WasmtimeError) as error:
            if isinstance(error, MemoryError):
                note_want_of_memory("a rule")
            # The module started once, and its own faults are traps. So this one is the host's.
            return Verdict(False, ABSENT, brief(f"this process cannot run it: {_cause(error)}"))
        except Exception as error:  # Whatever went wrong, the gate must stay shut.
            return failed(f"{type(error).__name__}: {_cause(error)}")

    def _run(self, data: bytes) -> Verdict:
        with _instance(self.module) as (store, exports):
            memory, start = exports["memory"], exports["alloc"](store, len(data))
            if not 0 <= start <= memory.data_len(store) - len(data):
                return failed("`alloc` gave a place outside the module's memory")
            memory.write(store, data, start)
            answer = exports["decide"](store, start, len(data))
        return Verdict(answer == 1) if answer in (0, 1) else failed(f"it gave {answer}, not 1 or 0")


@lru_cache(maxsize=64)
def compile_wasm(source: bytes) -> Predicate:
    """Takes the binary format or the text format."""
    if len(source) > MAX_MODULE_BYTES:
        raise BadPredicate(f"a module is at most {MAX_MODULE_BYTES >> 20} MiB")
    binary = source if source.startswith(_MAGIC) else _assemble(source)
    try:
        module = wasmtime.Module(_engine(), binary)
        _check_interface(module)
        declared = declared_in(binary)
        # A module that cannot start would refuse every step.
        with _instance(module):
            return _WasmPredicate(module, declared, reads_of(declared))
    except (wasmtime.WasmtimeError, wasmtime.Trap) as error:
        raise BadPredicate(brief(_cause(error))) from None


def _assemble(source: bytes) -> bytes:
    try:
        return bytes(wasmtime.wat2wasm(source.decode("utf-8-sig")))
    except UnicodeDecodeError:
        raise BadPredicate("it is neither binary WebAssembly nor UTF-8 text") from None
    except wasmtime.WasmtimeError as error:
        place = _TEXT_PLACE.search(str(error))
        where = f" (its line {place[1]})" if place else ""
        raise BadPredicate(brief(str(error).partition("\n")[0]) + where) from None


def _check_interface(module: wasmtime.Module) -> None:
    if imports := module.imports:
        name = f"{imports[0].module}.{imports[0].name}"
        raise BadPredicate(f"it imports {name!r:.80}, and a module may import nothing")
    exports = {export.name: export.type for export in module.exports}
    if not isinstance(exports.get("memory"), wasmtime.MemoryType):
        raise BadPredicate("it must export its memory as `memory`")
    for name, count in _FUNCTIONS.items():
        found, wanted = exports.get(name), ["i32"] * count
        if not (
            isinstance(found, wasmtime.FuncType)
            and list(map(str, found.params)) == wanted
            and list(map(str, found.results)) == ["i32"]
        ):
            raise BadPredicate(f"it must export the function `{name}({', '.join(wanted)}) -> i32`")


@contextmanager
def _instance(module: wasmtime.Module) -> Iterator[tuple[wasmtime.Store, Any]]:
    with wasmtime.Store(_engine()) as store:
        store.set_fuel(FUEL)
        store.set_limits(MAX_MEMORY_BYTES, MAX_TABLE_ELEMENTS, instances=1, tables=4, memories=1)
        yield store, wasmtime.Instance(store, module, []).exports(store)


def _cause(error: Exception) -> str:
    """The engine's last line, which follows any backtrace."""
    return str(error).strip("\0 \n").rpartition("\n")[2].strip()


@cache
def _engine() -> wasmtime.Engine:
    config = wasmtime.Config()
    config.consume_fuel = True
    config.cranelift_nan_canonicalization = True
    config.max_wasm_stack = MAX_STACK_BYTES
    config.parallel_compilation = False
    # By default each instance sets aside 4 GiB of address space, which `ulimit -v` may not allow.
    config.memory_reservation = MAX_MEMORY_BYTES
    config.memory_guard_size = _PAGE_BYTES
    config.memory_reservation_for_growth = 0
    # These give answers that differ by machine, or memory that the limits do not count.
    config.wasm_relaxed_simd = False
    config.wasm_threads = False
    config.wasm_gc = False
    config.wasm_exceptions = False
    config.wasm_memory64 = False
    config.wasm_multi_memory = False
    return wasmtime.Engine(config)


def declared_in(module: bytes) -> Declared:
    """For a binary module that is known to be valid."""
    sections = list(_sections_named(module, READS_SECTION.encode()))
    if not sections:
        example = f'(@custom "{READS_SECTION}" "fields.amount approved")'
        raise BadPredicate(f"it must declare what it reads in a custom section, as in {example}")
    try:
        words = b" ".join(sections).decode().split()
    except UnicodeDecodeError:
        raise BadPredicate(f"its section {READS_SECTION} is not UTF-8 text") from None
    keys: dict[str, set[str]] = {}
    for word in words:
        variable, dot, key = word.partition(".")
        if variable not in VARIABLES:
            raise BadPredicate(
                f"{variable!r:.60} is not a variable. {choices(variable, VARIABLES)}"
            )
        if dot and (not key or variable in ("labels", "approved", "tool_call")):
            raise BadPredicate(f"it cannot read {word!r:.60}. Declare `{variable}`")
        if dot and variable in _KEYS and key not in _KEYS[variable]:
            advice = choices(key, _KEYS[variable])
            raise BadPredicate(f"`{variable}` has no key {key!r:.60}. {advice}")
        keys.setdefault(variable, set()).add(key)
    return {name: None if "" in named else frozenset(named) for name, named in keys.items()}


def reads_of(declared: Declared) -> Reads:
    return Reads(
        frozenset(declared),
        fields=declared.get("fields", frozenset()),
        state=declared.get("state", frozenset()),
        totals=declared.get("totals", frozenset()),
    )


def input_of(declared: Declared, variables: Mapping[str, object]) -> bytes:
    """Keys are sorted and spaces left out, so that the same step always burns the same fuel."""
    read = {name: _only(keys, variables[name]) for name, keys in declared.items()}
    data = exact(read, lambda decimal: decimal)
    with suppress(TypeError):
        return json.dumps(data, ensure_ascii=False, sort_keys=True, separators=(",", ":")).encode()
    try:
        return to_text(data, "", sort_keys=True).encode()
    except TypeError:
        raise Unreadable("raw bytes, which JSON cannot represent") from None


def _only(keys: frozenset[str] | None, value: Any) -> object:
    if keys is None:
        return value
    if isinstance(value, list | tuple):
        return [_only(keys, item) for item in value]
    return {key: value[key] for key in sorted(keys) if key in value}


def _sections_named(module: bytes, name: bytes) -> Iterator[bytes]:
    position = _PREAMBLE_BYTES
    while position < len(module):
        kind = module[position]
        size, start = _leb128(module, position + 1)
        position = start + size
        if kind == _CUSTOM_SECTION:
            length, start = _leb128(module, start)
            if module[start : start + length] == name:
                yield module[start + length : position]


def _leb128(data: bytes, position: int) -> tuple[int, int]:
    """A number, and the position after it."""
    number = shift = 0
    while True:
        byte = data[position]
        number |= (byte & 0x7F) << shift
        position, shift = position + 1, shift + 7
        if byte < 0x80:
            return number, position
