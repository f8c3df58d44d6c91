"""A cap is shown only if it holds for every step that the total counts."""

import pytest

from fednode.admission.policy import parse_policy
from fednode.admission.policy_fields import PolicyFields, policy_values
from fednode.graph.fields.values import encode_fields
from fednode.report.total_caps import cap_of
from fednode.v1 import node_pb2 as pb

WIRE = 'node.name == "wire"'


def cap(*rules, counted=WIRE):
    source = "[[total]]\nname = 'other'\n[[total]]\nname = 'paid'\n"
    source += f"when = '{counted}'\n" if counted else ""
    for number, (when, require, *more) in enumerate(rules):
        keys = [f"when = '{when}'" if when else "", f"require = '{require}'", *more]
        source += "\n".join([f"[[rule]]\nname = 'r{number}'", *keys, ""])
    parse_policy(source)
    found = cap_of(
        "paid", PolicyFields(pb.Body(fields=encode_fields(policy_values(source)))).shown()
    )
    sign = found and ("<=" if found.limit.is_inclusive else "<")
    return found and f"{sign}{found.limit.value}{'' if found.is_firm else ' or approved'}"


@pytest.mark.parametrize(
    ("when", "require", "expected"),
    [
        (WIRE, "totals.paid <= 100", "<=100"),
        ("", '100.5 > totals["paid"]', "<100.5"),
        ('node.name=="wire"  ', "totals.paid <= 100 || approved", "<=100 or approved"),
        (WIRE, "totals.paid <= 100 && fields.amount < 5", "<=100"),
        (WIRE, "totals.paid <= (approved ? 500 : 100)", None),
        (WIRE, "approved ? totals.paid <= 500 : totals.paid <= 100", "<=100 or approved"),
        (f"{WIRE} && totals.paid > 100", "approved", "<=100 or approved"),
        (f"{WIRE} && totals.paid >= 100", "false", "<100"),
        ("", f"!({WIRE}) || totals.paid <= 100", "<=100"),
        (WIRE, "totals.paid <= 100 || fields.urgent", None),
        (WIRE, "fields.urgent ? true : totals.paid <= 100", None),
        (WIRE, 'node.actor == "boss" ? totals.paid <= 900 : totals.paid <= 100', None),
        (f"{WIRE} && fields.abroad", "totals.paid <= 100", None),
        (f"{WIRE} && totals.paid > 100", "fields.amount < 5", None),
        ('node.name == "mail"', "totals.paid <= 100", None),
        (WIRE, "totals.paid >= 100", None),
        (WIRE, "!(totals.paid <= 100)", None),
        (WIRE, "totals.other <= 100", None),
        (WIRE, "totals.paid <= fields.cap", None),
    ],
)
def test_one_rule(when, require, expected):
    assert cap((when, require)) == expected


def test_the_rule_must_cover_all_that_is_counted():
    rule = WIRE, "totals.paid <= 100"
    assert cap(rule, counted=f"fields.abroad && {WIRE}") == "<=100"
    assert cap(rule, counted=f"fields.abroad || {WIRE}") is None
    assert cap(rule, counted="") is None


def test_the_lowest_cap_counts_and_a_warning_is_none():
    warns = WIRE, "totals.paid <= 10", "warn = true"
    assert cap(warns) is None
    assert cap(warns, (WIRE, "totals.paid <= 900"), ("", "totals.paid <= 50")) == "<=50"
