"""Leaving out the rules that do not apply changes no decision."""

import itertools
from decimal import Decimal
from random import Random

import pytest

import fednode
from fednode.admission.engines.cel.engine import compile_cel
from fednode.admission.judge import Judge
from fednode.admission.policy import Rule
from fednode.admission.rule_index import RuleIndex
from fednode.daemon.local import LocalFederation
from fednode.errors import LimitExceeded
from fednode.graph.limits.allowance import Allowance, Spent, limited
from fednode.v1 import node_pb2 as pb
from tests.support.peers import BANK

WHENS = [
    'node.name == "a"',
    'node.name == "b" && node.actor == "x"',
    'node.name.upperAscii() == "C"',
    "fields.n > 1.5",
    'node.name == "d"',
    'node.kind == "prompt"',
    "node.seq % 2 == 0",
    'node.name == "e" && int(node.name) > 0',
    'node.actor == "boss" && node.name == "never"',
]
POLICY = "".join(
    f"[[rule]]\nname = 'r{number}'\nwhen = '{when}'\n"
    f"require = 'fields.n < 2 || approved'\nwarn = {str(number == 4).lower()}\n"
    for number, when in enumerate(WHENS)
)


def decisions(folder):
    steps = itertools.product(["tool", "prompt"], "abcdef", "xy", [1, Decimal("2.5")])
    with fednode.open(LocalFederation(folder, [BANK])[BANK]) as peer:
        peer.set_policy(POLICY, warn=lambda _: None)
        nodes = peer.commit_many(
            fednode.Proposal(kind, f"{BANK}/run", name, [], {"n": n}, actor=actor)
            for kind, name, actor, n in steps
        )
        nodes += peer.commit_many(
            fednode.Proposal("approval", one.lineage, "ok", [one], {"n": 1}, actor="boss")
            for one in nodes
            if one.kind == "refusal"
        )
        assert not peer.replay().differing
    return [said_by(node) for node in nodes]


def said_by(node):
    decision, failures = node.header.judged.decision, node.header.core.refusal.failures
    return node.kind, decision.engines[:], decision.warnings[:], failures[:]


def test_decisions_are_those_of_judging_every_rule(tmp_path, monkeypatch):
    indexed = decisions(tmp_path / "indexed")
    assert {kind for kind, *_ in indexed} == {"tool", "prompt", "refusal", "approval"}
    monkeypatch.setattr("fednode.admission.rule_index.opening_of", lambda _when: None)
    assert decisions(tmp_path / "plain") == indexed


OPENINGS = [
    'node.name == "a" && fields.n > 1',
    'node.name == "b" && fields.n > 2 && node.actor == "x"',
    'node.name == "a" && (node.kind == "tool" && has(fields.m))',
    'node.name == "c" && fields.m == "text"',
    'node.name == "c" && fields.m + fields.m == fields.n',
    'node.name.upperAscii() == "A" && fields.n > 0.1',
    'node.name == "a" && fields.n.exists(one, one == 1)',
    'node.name == "a" || fields.n > 1',
    'has(fields.m) && node.name == "a"',
    '!(node.name == "a" && has(fields.n))',
    'node["name"] == "b" && node.seq % 2 == 0',
    "int(node.name) > 0 && fields.n > 1",
    f'node.lineage.startsWith("{BANK}/eu") && fields.n > 1',
    f'node.lineage == "{BANK}/eu"',
    f'node.lineage in ["{BANK}/us/1", "{BANK}/eu/1"]',
    'node.lineage.endsWith("/1") || node.name == "b"',
    '!node.lineage.contains("us")',
    'node.lineage.matches("2$")',
    "node.lineage.endsWith(node.name)",
    f'node.name == "a" && size(node.lineage) > {len(BANK) + 3}',
    f'"{BANK}/eu/2" == node.lineage',
]
VALUES = [1, 3, "text", "a\0", 2**70, [1], Decimal("2.5"), Decimal("0.10000000000000000001")]


@pytest.mark.parametrize("seed", range(4))
def test_an_opening_changes_no_decision_whatever_the_values(seed, tmp_path, monkeypatch):
    random = Random(seed)
    policies = [
        "".join(
            f"[[rule]]\nname = 'r{number}'\nwhen = '{when}'\nrequire = 'false'\n"
            for number, when in enumerate(random.choices(random.sample(OPENINGS, 3), k=8))
        )
        for _ in range(10)
    ]
    steps = [
        fednode.Proposal(
            "tool",
            f"{BANK}/{random.choice(['eu', 'eu/1', 'eu/2', 'us/1', 'us/a'])}",
            random.choice("abcd"),
            [],
            {name: random.choice(VALUES) for name in "nm" if random.random() < 0.8},
            actor=random.choice("xy"),
        )
        for _ in range(60)
    ]

    def said(folder):
        nodes = []
        with fednode.open(LocalFederation(folder, [BANK])[BANK]) as peer:
            for policy in policies:
                peer.set_policy(policy, warn=lambda _: None)
                nodes += peer.commit_many(steps)
        return [said_by(node) for node in nodes]

    indexed = said(tmp_path / "indexed")
    monkeypatch.setattr("fednode.admission.rule_index.opening_of", lambda _when: None)
    assert said(tmp_path / "plain") == indexed


@pytest.mark.parametrize(
    "when",
    [
        'node.name == "tool-{0}"',
        'node.name in ["tool-{0}", "other-{0}"]',
        'node.name.startsWith("tool-{0}")',
        'node.name == "tool-{0}" && fields.amount > {0}',
        'node.name == "tool-{0}" && has(fields.f{0})',
        'node.lineage.startsWith("bank.example/team-{0}/")',
        'node.lineage.contains("/team-{0}/") && node.kind == "tool" && fields.amount > {0}',
    ],
)
def test_few_of_many_rules_are_judged(when, tmp_path, monkeypatch):
    policy = "".join(
        f"[[rule]]\nname = 'r{number}'\nwhen = '{when.format(number)}'\nrequire = 'false'\n"
        for number in range(10, 60)
    )
    judged, judge = [], Judge.judge
    monkeypatch.setattr(
        Judge, "judge", lambda *given, **how: judged.append(given[1].name) or judge(*given, **how)
    )
    fields = {"amount": Decimal("99.50"), "f30": 1}
    with fednode.open(LocalFederation(tmp_path, [BANK])[BANK]) as peer:
        peer.set_policy(policy, warn=lambda _: None)
        with pytest.raises(fednode.Refused) as refused:
            peer.commit(fednode.Proposal("tool", f"{BANK}/team-30/run", "tool-30", [], fields))
    assert list(refused.value.rules) == ["r30"]
    assert set(judged) == {"r10", "r30", "r31"}


def test_a_rule_is_left_while_a_field_that_it_reads_is_withheld():
    when = compile_cel('node.name == "a" && fields.n > 1')
    index = RuleIndex([Rule(name, when, None, "") for name in "xyz"])
    core, closed = pb.Core(name="b"), pb.Field(name="n", commitment=bytes(32))
    opened = pb.Body(fields=[pb.Field(name="n", value=b"2")])
    assert index.left_out(core, opened, frozenset()) == {"y", "z"}
    assert not index.left_out(core, pb.Body(fields=[closed]), frozenset())
    assert not index.left_out(core, None, frozenset())


def test_a_rule_that_names_fields_but_reads_none_is_left_while_they_are_withheld():
    when = compile_cel('node.name == "a" && cel.bind(given, fields, true)')
    index = RuleIndex([Rule(name, when, None, "") for name in "xy"])
    assert not index.left_out(pb.Core(name="b"), None, frozenset())


def test_the_verifiers_time_limit_holds_between_one_when_and_the_next(monkeypatch):
    def spent(allowance):
        raise Spent(allowance.out_of_time())

    index = RuleIndex([Rule("r", compile_cel('node.name == "a"'), None, "")])
    monkeypatch.setattr(Allowance, "check_time", spent)
    with pytest.raises(LimitExceeded, match="processor time"), limited():
        index.left_for(pb.Core(name="b"), None, frozenset())


@pytest.mark.parametrize(
    ("test", "passed", "met"),
    [
        (' == "a/a"', "a/a/a", "a/a"),
        ('.startsWith("a/")', "b/a/b", "a/b"),
        ('.endsWith("/a")', "b/a/b", "b/a"),
        ('.contains("/a/")', "b/c/b", "b/a/b"),
    ],
)
def test_a_rule_that_one_run_passes_by_is_left_for_another(test, passed, met):
    index = RuleIndex([Rule(name, compile_cel(f"node.lineage{test}"), None, "") for name in "xy"])
    assert index.left_out(pb.Core(lineage=passed), None, frozenset()) == {"y"}
    assert not index.left_out(pb.Core(lineage=met), None, frozenset())
