import pytest

from fednode.admission.engines.base import BadPredicate, Reads, Verdict
from fednode.admission.engines.languages import compile_predicate

BOUND = 'allow if field("amount", $a), $a <= 1000;'
DENIAL = 'deny if field("amount", $a), $a > 1000; allow if true;'


def datalog(source):
    return compile_predicate("datalog", source.encode())


def verdict(source, **fields):
    return datalog(source).evaluate({"fields": fields})


@pytest.mark.parametrize("source", [BOUND, DENIAL])
def test_a_bound(source):
    assert verdict(source, amount=1000, unread=1.5) == Verdict(True)
    assert verdict(source, amount=1001) == Verdict(False)


@pytest.mark.parametrize("source", [BOUND, DENIAL])
@pytest.mark.parametrize(
    "amount", [1000.5, float("nan"), 2**63, 2**64 + 1, None, "5", True, [1, 10**9], {}, b"1", "\0"]
)
def test_no_odd_value_passes_a_bound(source, amount):
    assert verdict(source, amount=amount)[:2] == (False, "error")


def test_a_value_is_never_read_as_source():
    source = 'allow if field("to", "bob");'
    assert verdict(source, to="bob").holds
    for text in ('bob"); allow if true; //', "{p0}", 'x"); field("to", "bob'):
        assert verdict(source, to=text) == Verdict(False)


def test_text_and_comments_are_read_as_the_engine_reads_them():
    source = '// deny if true;\r\nallow if field("a;\\"//\\n", $v), ["x", "y"].contains($v) // ;'
    assert datalog(source).reads.fields == {'a;"//\n'}
    assert verdict(source, **{'a;"//\n': "y"}).holds


def test_the_read_set():
    named = datalog('allow if field("a", 1), state("b", 1) or label("x");')
    assert named.reads == Reads({"fields", "state", "labels"}, {"a"}, {"b"})
    assert datalog('allow if field("a", 1), field($any, 2);').reads.fields is None


@pytest.mark.parametrize("opener", ["allow if", "check if", "check all", "reject if", "deny if"])
def test_the_order_of_facts_never_decides(opener):
    source = f"{opener} field($name, $v), $v < 5; allow if true;"
    assert {verdict(source, a=1, b="text", c=9).cause for _ in range(40)} == {"error"}


def test_overflow_is_an_error():
    assert verdict('allow if field("a", $a), $a * 2 < 5;', a=2**62).cause == "error"


def test_iterations_are_counted():
    def chain(length):
        edges = "".join(f"edge({n}, {n + 1});" for n in range(length))
        return verdict(f"at(0); {edges} at($b) <- at($a), edge($a, $b); allow if at({length});")

    assert chain(25).holds
    assert chain(40).cause == "budget"


def test_facts_are_counted():
    source = "pair($a, $b) <- field($a, 1), field($b, 1); allow if true;"
    assert verdict(source, **{f"f{n}": 1 for n in range(30)}).holds
    assert verdict(source, **{f"f{n}": 1 for n in range(32)}).cause == "budget"
    many = {f"f{n}": 1 for n in range(1000)}
    assert verdict("allow if field($a, 1);", **many).cause == "budget"


def test_a_huge_join_never_starts():
    join = ", ".join(f"field($k{n}, $v{n})" for n in range(8))
    source = f"deny if {join}, $v0 < 0; allow if true;"
    assert verdict(source, a=1, b=2).holds
    assert verdict(source, **{f"f{n}": n for n in range(100)}).cause == "budget"


def test_headers_are_facts(bank):
    bank.set_policy(
        """[[rule]]
        name = "r"
        when = 'node.name == "wire"'
        language = "datalog"
        require = '''allow if parent($p, "name", "read"), parent($p, "labels", "pii"),
            node("parents", $p), envelope("depth", $d), $d > 0, label("pii");'''"""
    )
    bank.admit("tool", "wire", bank.admit("tool", "read", labels=["pii"]))
    assert bank.failed("tool", "wire", bank.admit("tool", "read")) == ["r"]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ('deny if lable("x");', "Did you mean 'label'"),
        ('deny if node("acter", "x");', "Did you mean 'actor'"),
        ('deny if field("x");', "has 2 terms"),
        ("approved(true);", "cannot add to it"),
        ("deny if label($l), $m > 1;", r"gives \$m a value"),
        ('deny if label($l), $l.matches("a+");', "only methods"),
        ('deny if field("a", $a), $a > 1.5;', "whole numbers"),
        ("deny if label({p});", "nothing like"),
        ("deny if label($l) trusting previous;", "expected label"),
        ("deny if 1 < < 2;", "not valid Datalog"),
        ("a(9999999999999999999);", "not valid Datalog"),
        ("deny if " + "(" * 5000 + "true" + ")" * 5000, "nest at most"),
        ("deny if " + "!" * 5000 + "true", "at most 256"),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_is_reported_with_its_line(statement, message):
    with pytest.raises(BadPredicate, match=message) as caught:
        datalog(f"allow if true;\n// a note\n{statement}")
    assert caught.value.line == 3


def test_a_program_that_could_never_hold_does_not_compile():
    with pytest.raises(BadPredicate, match="no `allow if`"):
        datalog("check if true;")
    facts = "".join(f"n({n});" for n in range(200))
    with pytest.raises(BadPredicate, match="beyond its budget"):
        datalog(f"{facts} allow if n($a), n($b), n($c), n($d);")
