"""Each language in a policy, a step's own predicate, and the examples in the manual."""

import re
import sys
from pathlib import Path

import pytest

from fednode.admission import own_predicate
from fednode.admission.case import PREDICATE_FIELD
from fednode.admission.decide import decide
from fednode.admission.engines.base import Reads, Verdict
from fednode.admission.policy import module_names, parse_policy
from fednode.admission.policy_fields import PolicyFields, policy_values
from fednode.admission.replay import DIFFERS, NOT_RECHECKED, SAME, replay
from fednode.errors import BadPolicy
from fednode.graph import kinds
from fednode.graph.body import withholding
from fednode.graph.hashing import SHA256
from fednode.graph.kinds import ABSENT
from fednode.graph.names import own_lineage
from fednode.v1 import node_pb2 as pb

MANUAL = (Path(__file__).parents[3] / "docs/how-to/policy/other-languages.md").read_text(
    encoding="utf-8"
)
DATALOG, GATE, MODULE, OWN = re.findall(r"```\w+\n(.*?)```", MANUAL, re.DOTALL)
MODULES = {"gates/small.wat": MODULE.encode()}
NO_WIRES = "[[rule]]\nname = 'no-wires'\nrequire = 'node.name != \"wire\"'"


def set_policy(bank, source, modules=None):
    lineage, fields = own_lineage(bank.prefix, "policy"), policy_values(source, modules)
    header = bank.commit(kinds.POLICY, "policy", lineage=lineage, fields=fields)
    bank.policy = header.ref.id, PolicyFields(bank.bodies[header.ref]).compiled()
    return header


class Auditor:
    folds = property(lambda self: {})

    def __init__(self, bank, *withheld):
        self.bank, self.withheld = bank, withheld

    def header(self, ref):
        return self.bank.headers.get(ref)

    def body(self, ref):
        return withholding(self.bank.bodies[ref], SHA256, lambda name: name not in self.withheld)

    def precedes(self, earlier, later):
        return self.header(earlier).core.seq < self.header(later).core.seq


def rerun(bank, header, *withheld):
    return replay(header, Auditor(bank, *withheld)).result


def wire(bank, source, language="cel", **fields):
    return bank.commit(
        "tool", "wire", predicate=language, fields={PREDICATE_FIELD: source} | fields
    )


def failures(header):
    return [(failure.rule, failure.cause) for failure in header.core.refusal.failures]


def enter(bank, **fields):
    move = pb.ZoneTransition(source="default", destination="payments")
    start = bank.admit("tool", "read")
    return bank.commit(
        kinds.ZONE_TRANSITION, "enter", start, zone="payments", zone_transition=move, fields=fields
    )


def test_the_datalog_example(bank, vendor):
    set_policy(bank, DATALOG)
    small = bank.admit("tool", "wire", fields={"amount": 1000, "memo": 0.5})
    large = bank.commit("tool", "wire", fields={"amount": 1001})
    assert failures(large) == [("spending-limits", "")]
    assert large.core.refusal.approvable
    bank.admit("tool", "wire", actor="treasurer", fields={"amount": 1001})
    assert bank.failed("tool", "wire", vendor.admit("tool", "advise"), fields={"amount": 1})
    assert rerun(bank, small, "memo") == rerun(bank, large) == SAME
    assert rerun(bank, small, "amount") == NOT_RECHECKED


def test_the_wasm_example(bank):
    assert module_names(GATE) == list(MODULES)
    set_policy(bank, GATE, MODULES)
    small = enter(bank, amount=999, memo="private")
    assert failures(small) == []
    assert small.core.decision.engines[0].startswith("wasmtime/")
    for fields in ({"amount": 1000}, {"amount": -1}, {"amount": 1.5}, {"amount": "1"}, {}):
        refusal = enter(bank, **fields)
        assert failures(refusal) == [("gate:default->payments", "")]
        assert rerun(bank, refusal) == SAME
    assert rerun(bank, small, "memo") == SAME
    assert rerun(bank, small, "fednode:module/0") == NOT_RECHECKED


def test_the_example_of_a_steps_own_predicate(bank):
    small, large = wire(bank, OWN, amount=500, memo="m"), wire(bank, OWN, amount=501)
    assert (failures(small), failures(large)) == ([], [("predicate", "")])
    assert rerun(bank, small, "memo") == rerun(bank, large) == SAME
    assert rerun(bank, small, PREDICATE_FIELD) == NOT_RECHECKED
    assert b"fields.amount" not in small.raw + large.raw


@pytest.mark.parametrize(("language", "source"), [("cel", "true"), ("datalog", "allow if true")])
def test_an_own_predicate_only_restricts(bank, language, source):
    assert failures(wire(bank, source, language)) == []
    set_policy(bank, NO_WIRES)
    assert failures(wire(bank, source, language)) == [("no-wires", "")]


@pytest.mark.parametrize(
    ("language", "source"),
    [("cel", "secret +"), ("cel", 7), ("cel", "\ud800"), ("datalog", "secret")],
    ids=lambda value: ascii(value)[:12],
)
def test_an_own_predicate_that_cannot_be_used_is_an_error(bank, language, source):
    refusal = wire(bank, source, language)
    assert failures(refusal) == [("predicate", "error")]
    assert b"secret" not in refusal.raw
    assert rerun(bank, refusal) == SAME


def test_a_step_cannot_bring_a_module(bank):
    assert failures(wire(bank, MODULE, "wasm", amount=1)) == [("predicate", "absent")]


def test_withholding_an_own_predicate_hides_no_other_breach(bank):
    policy = set_policy(bank, NO_WIRES)
    bank.policy = policy.ref.id, parse_policy("")
    assert rerun(bank, wire(bank, "true"), PREDICATE_FIELD) == DIFFERS


def test_a_verifier_without_the_extra_does_not_recheck(bank, monkeypatch):
    own = wire(bank, "allow if true", "datalog")
    set_policy(bank, GATE, MODULES)
    gated = enter(bank, amount=1)
    own_predicate._compiled.cache_clear()
    monkeypatch.setitem(sys.modules, "biscuit_auth", None)
    monkeypatch.setitem(sys.modules, "wasmtime", None)
    assert rerun(bank, own) == rerun(bank, gated) == NOT_RECHECKED
    assert failures(wire(bank, "allow if true", "datalog")) == [("predicate", "absent")]
    with pytest.raises(BadPolicy, match=r"fednode\[datalog\]"):
        parse_policy(DATALOG)


def test_an_absent_evaluator_is_not_recorded_as_an_engine(bank):
    class Remote:
        engine, reads = "remote/1", Reads(frozenset(), frozenset(), frozenset())

        def evaluate(self, variables):
            return Verdict(False, ABSENT)

    case = bank.case("tool", "wire", predicate="cel", fields={PREDICATE_FIELD: "true"})
    case.compile = lambda language, source: Remote()
    ruling = decide(case)
    assert ([one.cause for one in ruling.failures], ruling.decision.engines) == ([ABSENT], [])


def test_a_withheld_module_is_unavailable(bank):
    policy = set_policy(bank, GATE, MODULES)
    (gate,) = (
        PolicyFields(Auditor(bank, "fednode:module/0").body(policy.ref)).compiled().gates.values()
    )
    assert gate.lack.field == "fednode:module/0"


@pytest.mark.parametrize(
    "name", ["/a.wat", "../a.wat", "b/../../a.wat", "C:a.wat", "a\\b.wat", "a"]
)
def test_a_module_lies_inside_the_policys_folder(name):
    with pytest.raises(BadPolicy, match=r"^line 5: "):
        module_names(GATE.replace('"gates/small.wat"', f"'{name}'"))


@pytest.mark.parametrize(
    ("text", "modules", "message"),
    [
        (GATE, {}, "line 5: .* was not supplied"),
        (GATE, {"gates/small.wat": b"(module\n\n(oops))"}, "line 5: .*its line 3"),
        (GATE.replace('"wasm"', '"wsam"'), {}, "line 4: .*Did you mean 'wasm'"),
        (DATALOG.replace("label(", "lable("), {}, "line 14: .*Did you mean 'label'"),
        (NO_WIRES.replace("no-wires", "predicate"), {}, "line 2: .*reserved"),
        ("[[gate]]\nfrom = 'a'\nto = 'b'\nlanguage = 'cel'", {}, "line 4: .*no `require`"),
    ],
    ids=range(6),
)
def test_a_fault_is_reported_with_its_line_in_the_policy(text, modules, message):
    with pytest.raises(BadPolicy, match=message):
        parse_policy(text, modules)
