import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cel_expr_python import cel

from fednode.admission.engines.base import Verdict
from fednode.admission.engines.cel.engine import MAX_LOOP_PASSES, MAX_SOURCE_CHARS, compile_cel
from fednode.errors import BadPolicy
from fednode.graph.fields.values import Unencodable

HOLDS, FAILS = Verdict(True), Verdict(False)
UNREADABLE = [float("nan"), float("inf"), -float("inf"), "a\ud800", "a\0b", {"a\0": 1}, [2**70]]


def judge(source, **fields):
    return compile_cel(source).evaluate({"fields": fields})


def run_python(code):
    root = Path(__file__).parents[4]
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=root)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_a_predicate_names_its_engine_and_source():
    predicate = compile_cel("approved")
    assert predicate.engine.startswith("cel-expr-python/0.")


@pytest.mark.parametrize("bound", ["1000", "1000.0", "1000u"])
@pytest.mark.parametrize(
    "amount", [0, 1000, 1001, 999.99, 1000.0, 1000.01, 2**63, 2**64, 10**400, -(10**400)]
)
def test_a_bound_agrees_with_arithmetic(amount, bound):
    assert judge(f"fields.a <= {bound}", a=amount) == Verdict(amount <= 1000)
    assert judge(f"{bound} < fields.a", a=amount) == Verdict(amount > 1000)


def test_huge_integers_are_never_rounded_past_a_bound():
    assert judge("fields.a <= fields.b", a=10**30 + 1, b=10**30).cause == "error"
    assert judge("fields.a <= 1e30", a=10**30 + 10**14).cause == "error"
    assert judge("fields.a <= 18446744073709551615u", a=2**64).cause == "error"
    assert judge("fields.a >= -9223372036854775808", a=-(2**63) - 1) == FAILS


@pytest.mark.parametrize("amount", [*UNREADABLE, b"1", "1", None, True, [1]], ids=ascii)
def test_what_is_no_number_passes_a_bound_in_neither_direction(amount):
    for source in ("fields.a <= 1000", "!(fields.a > 1000)"):
        assert judge(source, a=amount)[:2] == (False, "error")


@pytest.mark.parametrize("odd", [*UNREADABLE, 2**70, b"\xff\0"], ids=ascii)
def test_an_odd_value_does_not_break_a_rule_that_never_reads_it(odd):
    order = {"total": 5, "note": odd, "items": [{"price": 1, "note": odd}]}
    for source in (
        "fields.order.total < 9",
        "fields.order.items.all(item, item.price < 9)",
        "fields.order.items[0].price == 1 && size(fields.order.items) == 1",
        'has(fields.odd) && "odd" in fields',
        'fields.all(name, name != "password")',
    ):
        assert judge(source, order=order, odd=odd) == HOLDS, source


def test_nothing_is_cut_short_at_a_nul():
    assert judge('fields.payee == "acme"', payee="acme\0evil").cause == "error"
    assert judge('"acme" in fields.payees', payees={"acme\0evil": 1}) == FAILS
    assert judge('fields.data == b"a"', data=b"a\0b") == FAILS
    assert judge(r'fields.data == b"a\000\xff" && size(fields.data) == 3', data=b"a\0\xff") == HOLDS


def test_a_recorded_repr_is_text():
    assert judge('fields.a.startsWith("<")', a=Unencodable("<socket>")) == HOLDS


@pytest.mark.parametrize(
    "source", ["fields.a", "fields.absent == 1", "fields.a / 0 == 1", '"a".matches("(")']
)
def test_anything_but_a_bool_is_an_error(source):
    verdict = judge(source, a=1)
    assert verdict[:2] == (False, "error")
    assert verdict.detail


def test_evaluation_never_raises():
    cycle = []
    cycle.append(cycle)
    assert compile_cel("approved").evaluate({})[:2] == (False, "error")
    assert judge("fields.a == []", a=cycle)[:2] == (False, "error")
    assert judge("fields.a == []", a=object())[:2] == (False, "error")


def test_a_detail_is_short_and_safe_to_print():
    detail = judge("fields[fields.a] == 1", a="\x1b[2J" + "x" * 9999).detail
    assert detail.isprintable()
    assert len(detail) < 400


def test_the_budget_is_the_stated_one():
    source = "fields.a.all(x, x >= 0)"
    assert judge(source, a=list(range(MAX_LOOP_PASSES))) == HOLDS
    too_many = list(range(MAX_LOOP_PASSES + 1))
    assert judge(source, a=too_many)[:2] == (False, "budget")
    assert judge(f"{source} || true", a=too_many)[:2] == (False, "budget")


def test_repeats_spend_no_budget_unless_they_are_counted():
    assert judge("fields.a.all(x, x >= 0)", a=[1] * 50_000) == HOLDS
    assert judge("fields.a.all(x, x >= 0)", a=[1] * 50_000 + [-1]) == FAILS
    assert judge("fields.a.exists_one(x, x == 1)", a=[1, 1]) == FAILS
    assert judge("fields.a.all(x, x == 1) && size(fields.a) == 2", a=[1, 1]) == HOLDS


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("fields.a == 1", {"a"}),
        ('fields["a b"] == fields.c.d', {"a b", "c"}),
        ('has(fields.a) || "b" in fields', {"a", "b"}),
        (".fields.a == 1 && fields.`b-c` == 1", {"a", "b-c"}),
        ("labels.all(x, fields.a.exists(y, y == x))", {"a"}),
        ('node.name == "fields.a" // fields.b', set()),
        ("fields[node.name] == 1", None),
        ("node.name in fields", None),
        ("size(fields) == 1", None),
        ("fields.size() == 1", None),
        ('fields.all(name, name != "a")', None),
        ("[fields][0].a == 1", None),
        ('{"k": fields}.k.a == 1', None),
        ("dyn(fields).a == 1", None),
        ("(approved ? fields : {}).a == 1", None),
        ("fields.a == 1 && fields != {}", None),
    ],
)
def test_reads(source, names):
    assert compile_cel(source).reads.fields == names
    reads = compile_cel(source.replace("fields", "state")).reads
    assert (reads.state, reads.fields) == (names, set())


def test_reads_lists_only_the_variables_named():
    assert compile_cel("parents.all(p, approved)").reads.variables == {"parents", "approved"}


def test_cutting_values_down_never_changes_a_verdict():
    rng = random.Random(7)
    plain = cel.NewEnv(variables={"fields": cel.Type.Map(cel.Type.STRING, cel.Type.DYN)})

    def value(depth):
        kind = rng.randrange(3) if depth else 0
        if kind == 1:
            return [value(depth - 1) for _ in range(rng.randrange(4))]
        if kind == 2:
            return {key: value(depth - 1) for key in "ab" if rng.random() < 0.8}
        return rng.choice([0, 1, 1.0, "a", "b", True, None])

    def path(root):
        return root + "".join(rng.choices([".a", '["b"]', "[0]", "[1]"], k=rng.randrange(2)))

    def condition(root, depth):
        at = path(root)
        options = [f"{at} == 1", f"{at} > 0", f"has({at}.a)", f'"a" in {at}', f"1 in {at}"]
        options += [f"size({at}) == 2", f"{at} == {path(root)}", f"type({at}) == list"]
        if depth:
            macro = rng.choice(["all", "exists", "exists_one"])
            options += [f"{at}.{macro}(x, {condition('x', depth - 1)})"] * 4
            options += [f"size({at}.filter(x, {condition('x', depth - 1)})) == 2"]
            options += [f"({condition(root, depth - 1)} || !({condition(root, depth - 1)}))"] * 4
        return rng.choice(options)

    answers = set()
    for _ in range(250):
        source = condition("fields.a", 2)
        whole = plain.compile(source)
        for _ in range(25):
            fields = {"a": value(3)}
            result = whole.eval(data={"fields": fields}).value()
            expected = (result, "") if isinstance(result, bool) else (False, "error")
            assert judge(source, **fields)[:2] == expected, (source, fields)
            answers.add(expected)
    assert len(answers) == 3


def test_maps_are_walked_in_sorted_order():
    names = [f"k{number:02}" for number in range(40)]
    shuffled = dict.fromkeys(random.Random(1).sample(names, 40), 1)
    assert judge("fields.m.map(k, k) == fields.names", m=shuffled, names=names) == HOLDS
    assert judge("[fields.m].all(m, m.filter(k, true)[0] == 'k00')", m=shuffled) == HOLDS
    assert judge("{3: 0, 1: 0, 2: 0, 4: 0}.map(k, k) == [1, 2, 3, 4]") == HOLDS


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("feilds.a == 1", "Did you mean 'fields'"),
        ('node.knd == "tool"', "Did you mean 'kind'"),
        ('node["knd"] == "tool"', "no key 'knd'"),
        ("has(envelope.history)", "no key 'history'"),
        ('"knd" in node', "no key 'knd'"),
        ('parents.all(p, p.knd == "tool")', "a parent has no key"),
        ("parents[0].envelope.dept == 1", "Did you mean 'depth'"),
        ("labels.all(fields, true)", "another name"),
        ("fields.a.lower() == ''", "no function 'lower'"),
        ("google.protobuf.Struct{} == {}", "protobuf message"),
        ("1 + 1", "not true or false"),
        ("approved == 1", "overload"),
        ("", "Syntax error"),
        ("true\0 && false", "NUL"),
        (r'fields["a\u0000"] == 1', "NUL"),
        ("'\ud800' == ''", "surrogate"),
        ("(" * 5000 + "true" + ")" * 5000, "recursion"),
        ("true" + " " * MAX_SOURCE_CHARS, "at most"),
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_compile_errors(source, message):
    with pytest.raises(BadPolicy, match=message):
        compile_cel(source)


def test_threads_share_a_predicate():
    predicate = compile_cel("fields.m.all(k, fields.m[k] % 2 == 0) && fields.n >= 0")

    def holds(number):
        return predicate.evaluate({"fields": {"m": {"a": 0, "b": number}, "n": number}})

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(holds, range(4000))) == [HOLDS, FAILS] * 2000


def test_the_engine_is_loaded_only_for_a_predicate():
    code = (
        "import sys, fednode.admission.decide, fednode.admission.policy as policy\n"
        'policy.parse_policy(\'[[gate]]\\nfrom = "a"\\nto = "b"\')\n'
        "print('cel_expr_python' in sys.modules)"
    )
    assert run_python(code) == "False"
