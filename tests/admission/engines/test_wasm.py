from concurrent.futures import ThreadPoolExecutor

import pytest
import wasmtime

from fednode.admission.engines.base import BadPredicate, Reads, Verdict
from fednode.admission.engines.languages import compile_predicate
from fednode.admission.engines.wasm import input_of

YES = "(i32.const 1)"


def text(decide=YES, reads="fields.a", pages=1, alloc=0, more=""):
    return f"""(module {more} (@custom "fednode.reads" "{reads}") (memory (export "memory") {pages})
      (func (export "alloc") (param i32) (result i32) (i32.const {alloc}))
      (func $decide (export "decide") (param i32 i32) (result i32) {decide}))"""


def wasm(*args, **parts):
    return compile_predicate("wasm", text(*args, **parts).encode())


def verdict(*args, value=1, **parts):
    return wasm(*args, **parts).evaluate({"fields": {"a": value}})


def test_only_one_means_yes():
    assert verdict(YES) == Verdict(True)
    assert verdict("(i32.const 0)") == Verdict(False)
    for answer in (2, -1, 257):
        assert verdict(f"(i32.const {answer})")[:2] == (False, "error")


def test_binary_and_text_with_a_bom_are_both_taken():
    for source in (bytes(wasmtime.wat2wasm(text())), ("\ufeff" + text()).encode()):
        assert compile_predicate("wasm", source).evaluate({"fields": {}}).holds


@pytest.mark.parametrize(
    ("decide", "cause"),
    [
        ("unreachable", "error"),
        ("(i32.load (i32.const -8))", "error"),
        ("(call $decide (i32.const 0) (i32.const 0))", "error"),
        (f"(loop (br 0)) {YES}", "budget"),
        (f"(loop (memory.fill (i32.const 0) {YES} (i32.const 16000000)) (br 0)) {YES}", "budget"),
        (f"(loop (memory.copy (i32.const 0) {YES} (i32.const 16000000)) (br 0)) {YES}", "budget"),
    ],
)
def test_a_module_that_does_not_answer_fails(decide, cause):
    assert verdict(decide, pages=256)[:2] == (False, cause)


def test_memory_is_capped():
    grows = "(i32.ne (memory.grow (i32.const {})) (i32.const -1))"
    assert verdict(grows.format(255)).holds
    assert verdict(grows.format(256)) == Verdict(False)
    assert verdict(value="x" * 5 * 2**20).cause == "budget"


@pytest.mark.parametrize("alloc", [-20, 65_530])
def test_the_input_must_fit_where_the_module_asks(alloc):
    assert verdict(alloc=alloc).cause == "error"


def test_each_evaluation_starts_afresh_in_any_thread():
    cell = "(i32.const 999)"
    count = f"(i32.store {cell} (i32.add (i32.load {cell}) {YES})) (i32.load {cell})"
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: verdict(count), range(40))) == {Verdict(True)}


def test_nans_are_canonical():
    nan = "(f32.add (f32.reinterpret_i32 (i32.sub (i32.const -1) (local.get 1))) (f32.const 1))"
    assert verdict(f"(i32.eq (i32.reinterpret_f32 {nan}) (i32.const 0x7fc00000))").holds


@pytest.mark.parametrize("value", [float("inf"), float("nan"), 2**64, "a\0", "\ud800", [b"x"]])
def test_a_value_that_json_would_blur_is_an_error(value):
    assert verdict(value=value)[:2] == (False, "error")


def test_a_module_gets_only_what_it_declares():
    predicate = wasm(reads="parents.kind fields.b fields.a state")
    assert predicate.reads == Reads({"parents", "fields", "state"}, {"a", "b"}, None)
    variables = {
        "fields": {"secret": 1, "a": {"z": 1.5, "y": "é"}},
        "parents": [{"kind": "tool", "name": "n"}],
        "state": {},
        "approved": True,
    }
    expected = '{"fields":{"a":{"y":"é","z":1.5}},"parents":[{"kind":"tool"}],"state":{}}'
    assert input_of(predicate.declared, variables) == expected.encode()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (text(more='(import "env" "now" (func))'), "import nothing"),
        (text(pages=65_536), "memory"),
        (text(more="(table 1000000 funcref)"), "table"),
        (text(more="(func $spin (loop (br 0))) (start $spin)"), "fuel"),
        (text(reads="feilds.a"), "Did you mean 'fields'"),
        (text(reads="node.acter"), "Did you mean 'actor'"),
        (text().replace("fednode.reads", "other"), "declare what it reads"),
        (text("(i64.const 1)").replace("i32 i32) (result i32", "i32 i32) (result i64"), "decide"),
        (text().replace('(export "memory")', ""), "export its memory"),
        (text("(nonsense)"), "its line 3"),
        ("\0asm\1\0\0\0\1\x7f", "end-of-file|out of bounds"),
        ("", "module"),
        (" " * (4 * 2**20 + 1), "at most 4 MiB"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_bad_module_does_not_compile(source, message):
    with pytest.raises(BadPredicate, match=message):
        compile_predicate("wasm", source.encode())
