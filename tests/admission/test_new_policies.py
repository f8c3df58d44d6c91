"""What a new policy is held to, beyond that it compiles."""

import pytest

from fednode.admission.engines.base import VARIABLES
from fednode.admission.engines.cel.mistakes import DOMAINS
from fednode.admission.engines.header_views import (
    ENVELOPE_KEYS,
    NODE_KEYS,
    PARENT_ENVELOPE_KEYS,
    PARENT_KEYS,
)
from fednode.admission.new_policies import vet
from fednode.admission.policy import parse_policy
from fednode.errors import BadPolicy
from fednode.graph import kinds
from fednode.graph.node import record_view
from fednode.v1 import node_pb2 as pb


def rule(when):
    return f"[[rule]]\nname = 'r'\nrequire = 'false'\nwhen = '''{when}\n'''\n"


@pytest.mark.parametrize("source", ["", " \n", "\ufeff", "# [[rule]]\n", "gate = []"])
def test_an_empty_policy_is_refused_but_still_compiles(source):
    assert parse_policy(source).rules == ()
    with pytest.raises(BadPolicy, match="empty") as raised:
        vet(source)
    assert "rule = []" in raised.value.remedy


def test_a_policy_can_say_that_it_has_no_rules():
    assert vet("# On purpose.\nrule = []\n") == []


@pytest.mark.parametrize(
    ("when", "words"),
    [
        ('node.kind == "tools"', "Did you mean 'tool'"),
        ('"Tool" != node["kind"]', "never 'Tool'"),
        ('node.kind == "outcome"', "never 'outcome'"),
        ('node.kind in ["tool", "refusal"]', "never 'refusal'"),
        ('node.kind in {"tools": 1}', "never 'tools'"),
        ('node.kind.startsWith("Tool")', "is never true"),
        ("node.name == 5", "is text, never a number"),
        ("node.name in [1, 2]", "is text, never a number"),
        ("node.name in []", "empty list"),
        ('node.name == ["wire"]', "never a list"),
        ('node.name == ""', "never empty"),
        ("node.name == node.seq", "never a number"),
        ("node.under != null", "never null"),
        ('node.seq == "0"', "never text"),
        ('envelope.depth > "3"', "never text"),
        ('node.time > timestamp("2030-01-01T00:00:00Z")', "never a timestamp"),
        ('node.labels == "web"', "is a list"),
        ('"wire" in node.name', "contains"),
        ('"web" in envelope.labels', "PARTITION:NAME"),
        ('"from:vendor.example" in envelope.labels', "PARTITION:NAME"),
        ('envelope.zones == ["payments"]', "PARTITION:NAME"),
        ('envelope.labels.exists(l, l == "web")', "PARTITION:NAME"),
        ('"Vendor.example" in node.audience', "never 'Vendor.example'"),
        ('node.lineage == "bank.example/*"', "never 'bank.example/*'"),
        ("node.name in parents", "is a map, never text"),
        ('parents.exists(p, p.kind == "outcome")', "never 'outcome'"),
        ('parents.exists(p, "web" in p.envelope.labels)', "PARTITION:NAME"),
        ('parents[0].outcome == "okay"', "Did you mean 'ok'"),
        ('parents.filter(p, p.seq > 0).all(q, q.kind == "tools")', "never 'tools'"),
        ('cel.bind(k, node.kind, k == "tools")', "never 'tools'"),
        ("has(node.record.expiry)", "Did you mean 'expires'"),
        ('node.record.status == "ok"', "never 'ok'"),
        ("has(node.under)", "always has"),
        ("has(node.name.first)", "has no key"),
        ('node.name.lowerAscii() == "Wire"', "lower case"),
        ('node.name == "a" && approved && node.name == "b"', "never both"),
        ('fields.to != "a" || "b" != fields.to', "always differs"),
    ],
)
def test_a_test_with_one_answer_is_refused_but_still_compiles(when, words):
    assert parse_policy(rule(when)).rules
    with pytest.raises(BadPolicy, match=r"^line 4: `when`") as raised:
        vet(rule(when))
    assert words in str(raised.value)


@pytest.mark.parametrize(
    "when",
    [
        "false",
        "fields.kind == 5 && state.kind == 'tools'",
        "node.record.expires == null || node.seq < 1.5",
        "has(node.record.to) && 'to' in node.record",
        "parents.exists(p, p.kind == 'refusal' && p.outcome == '' && p.record.approvable)",
        "parents.map(p, p.seq).all(n, n == 1)",
        "parents.map(p, p.seq > 0, p.seq).all(n, n == 1)",
        "parents.exists(p, p.kind == 'tool') && parents.exists(p, p.kind == 'prompt')",
        "parents.exists(p, fields.list.exists(p, p.kind == 'tools'))",
        "'bank.example:from:vendor.example' in envelope.labels",
        "node.name != 'a' && node.name != 'b' || node.name == 'a' || node.name == 'c'",
        "node.actor == '' && node.labels == [] && node.kind.endsWith('tion')",
        "(approved ? node.name : node.seq) == 5",
    ],
)
def test_what_can_go_either_way_is_taken(when):
    assert {one.table for one in vet(rule(when))} <= {"rule r"}


def test_it_lists_the_names_that_a_policy_looks_for():
    source = rule("node.name in ['a', 'b'] && 'web' in labels && parents.all(p, p.actor != 'c')")
    found = vet(source + "[[gate]]\nfrom = '*'\nto = 'pay'\n")
    assert [one[:2] for one in found] == [
        *(("name", "a"), ("name", "b"), ("label", "web"), ("actor", "c"), ("zone", "pay"))
    ]


def test_the_domains_have_every_key_that_a_rule_is_given():
    node, parent = DOMAINS["node"].keys, DOMAINS["parents"].item.keys
    assert set(DOMAINS) == set(VARIABLES)
    assert (node.keys(), parent.keys()) == (NODE_KEYS.keys(), PARENT_KEYS.keys())
    assert DOMAINS["envelope"].keys.keys() == ENVELOPE_KEYS.keys()
    assert parent["envelope"].keys.keys() == PARENT_ENVELOPE_KEYS.keys()
    for keys, of in ((node, kinds.STEPS), (parent, kinds.ALL)):
        given = {key for kind in of for key in record_view(pb.Core(kind=kind))}
        assert keys["record"].keys.keys() == given
