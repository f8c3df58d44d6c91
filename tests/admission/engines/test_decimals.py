from decimal import Decimal

import pytest

from fednode.admission.engines.cel.engine import compile_cel
from fednode.admission.engines.datalog.facts import facts_of
from fednode.admission.engines.exact_values import Unreadable
from fednode.admission.engines.wasm import input_of
from fednode.admission.variables import open_value
from fednode.graph.kinds import ERROR
from fednode.peer.evaluator.wire import decode_input, encode_input
from fednode.v1 import node_pb2 as pb

LIMIT = "fields.a <= 1000"


@pytest.mark.parametrize(
    ("source", "a", "b", "expected"),
    [
        (LIMIT, "9.50", "0", True),
        (LIMIT, "1000.00", "0", True),
        (LIMIT, "1000.01", "0", False),
        (LIMIT, "0.3333333333333333333333333333", "0", True),
        (LIMIT, "1E+400", "0", False),
        (LIMIT, "999.99999999999999999", "0", True),
        (LIMIT, "1000.00000000000000000001", "0", False),
        ("fields.a < 1000", "999.99999999999999999", "0", True),
        ("fields.a == 1000", "999.99999999999999999", "0", False),
        ("fields.a > 0.1", "0.10000000000000000001", "0", True),
        ("fields.a >= -0.1", "-0.10000000000000000001", "0", False),
        ("fields.a > 0", "1E-400", "0", True),
        ("fields.a <= 9007199254740992", "9007199254740993", "0", False),
        # No double lies between these two.
        ("fields.a > 1.0 && fields.a < 1.0000000000000002", "1.0000000000000001", "0", ERROR),
        ("fields.a == 0.1", "0.10", "0", True),
        ("fields.a in [0.1, 5]", "5", "0", True),
        ("fields.a <= fields.b", "0.1", "0.10", True),
        ("fields.a <= fields.b", "0.10000000000000000001", "0.1", ERROR),
        ("fields.a + fields.b > 0.3", "0.1", "0.2", ERROR),
        ("[fields.a].all(x, x + 0.2 > 0.3)", "0.1", "0", ERROR),
        ("math.floor(fields.a) <= 1000.0", "1000.9", "0", ERROR),
        ("int(fields.a) <= 1000", "1000.9", "0", ERROR),
        ("fields.a < 1 && 1 + 1 == 2", "0.1", "0", True),
        ("[fields.a].filter(x, x > 1).size() == 0", "0.1", "0", True),
    ],
)
def test_cel_is_exact_or_an_error(source, a, b, expected):
    verdict = compile_cel(source).evaluate({"fields": {"a": Decimal(a), "b": Decimal(b)}})
    assert (verdict.cause or verdict.holds) == expected


def test_a_long_total_compares_exactly_with_a_field():
    rule, long = compile_cel("totals.a <= fields.b"), Decimal("0.30000000000000000001")
    assert rule.evaluate({"totals": {"a": long}, "fields": {"b": 0.3}}) == (False, "", "")
    assert rule.evaluate({"totals": {"a": -long}, "fields": {"b": -0.3}}).holds


def test_a_long_number_without_the_mark_is_still_a_double():
    stored = pb.Field(name="a", value=b"1000.0000000000000001")
    assert compile_cel(LIMIT).evaluate({"fields": {"a": open_value(stored, Decimal)}}).holds


def test_datalog_takes_only_a_whole_decimal():
    (fact,) = facts_of({"field": None}, {"fields": {"a": Decimal("9.00")}})
    assert repr(fact.terms) == "('a', 9)"
    with pytest.raises(Unreadable, match="round"):
        list(facts_of({"field": None}, {"fields": {"a": Decimal("9.50")}}))


def test_a_module_and_an_evaluator_get_every_digit():
    variables = {"fields": {"b": 0.5, "a": [Decimal("1000.0000000000000001")]}}
    assert input_of({"fields": None}, variables) == (
        b'{"fields":{"a":[1000.0000000000000001],"b":0.5}}'
    )
    assert repr(decode_input(encode_input(variables))) == repr(variables)
