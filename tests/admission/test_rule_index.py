"""Leaving out the rules that do not apply changes no decision."""

import itertools
from decimal import Decimal

import pytest

import fednode
from fednode.admission.engines.cel.engine import compile_cel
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
    monkeypatch.setattr("fednode.admission.rule_index.node_keys_read", lambda _when: None)
    monkeypatch.setattr(RuleIndex, "left_for", RuleIndex._select)
    assert decisions(tmp_path / "plain") == indexed


def test_the_verifiers_time_limit_holds_between_one_when_and_the_next(monkeypatch):
    def spent(allowance):
        raise Spent(allowance.out_of_time())

    index = RuleIndex([Rule("r", compile_cel('node.name == "a"'), None, "")])
    monkeypatch.setattr(Allowance, "check_time", spent)
    with pytest.raises(LimitExceeded, match="processor time"), limited():
        index.left_for(pb.Core(name="b"), frozenset())
