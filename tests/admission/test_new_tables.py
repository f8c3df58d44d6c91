"""Mistakes in totals, labels and approval terms, and the variables that came with them."""

import pytest

import fednode
from fednode.admission.new_policies import parse_new_policy, vet
from fednode.admission.policy_fields import policy_values
from fednode.errors import BadPolicy
from fednode.graph.fields.values import encode_fields
from fednode.peer.directory import init_directory
from fednode.report.applied_rules import Rulebook, table_terms
from fednode.report.policy_diff import PolicyDiff, PolicyVersion
from tests.support.governed import refusal
from tests.support.peers import BANK

TOTAL = "[[total]]\nname = 'paid'\n"
RULE = "[[rule]]\nname = 'r'\n"
ASKS = RULE + "require = 'approved'\n"
DATALOG = RULE + "language = 'datalog'\n"
# True if its input ends in `1}}`.
MODULE = b"""(module (@custom "fednode.reads" "tool_call totals.paid") (memory (export "memory") 1)
  (func (export "alloc") (param i32) (result i32) i32.const 0)
  (func (export "decide") (param i32 i32) (result i32)
    (i32.eq (i32.load8_u (i32.sub (local.get 1) (i32.const 3))) (i32.const 49))))"""


@pytest.fixture
def bank(tmp_path):
    with fednode.open(init_directory(tmp_path / "bank", BANK).path) as peer:
        yield peer


def label(when, name="web"):
    return f"[[label]]\nname = '{name}'\nwhen = '{when}'\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (TOTAL + "per = 'actors'", "line 3: `per` cannot be 'actors'. Did you mean 'actor'"),
        (TOTAL + "window = 'week'", "line 3: `window` cannot be 'week'. Use one of"),
        (TOTAL + "add = 1", "line 3: `add` must be text"),
        (TOTAL + "add = 'true'", "line 3: .*not a number"),
        (TOTAL + "add = 'node.name'", "line 3: .*node.name is text, never a number"),
        (TOTAL + "add = '-1'", "line 3: .*never negative"),
        (TOTAL + "add = 'totals.paid'", "line 3: this `add` cannot read `totals`"),
        (TOTAL + "when = 'node.kind == \"tools\"'", "line 3: `when` cannot be right"),
        (TOTAL + TOTAL, "line 4: there is already"),
        (TOTAL + RULE + "require = 'totals.payd < 5'", "line 5: .*Did you mean 'paid'"),
        (TOTAL + RULE + "require = 'totals.paid == \"5\"'", "line 5: .*a number, never text"),
        (TOTAL + DATALOG + "require = 'allow if total(\"x\", 1)'", "line 6: there is no total"),
        (RULE + "require = 'totals.paid < 5'", r"line 3: .*no \[\[total"),
        (RULE + "require = 'approver.actor == \"a\"'", "line 3: .*cannot read `approver`"),
        (RULE + "require = 'true'\napprovals = 2", "line 4: `approvals` has no effect"),
        (ASKS + "approvals = 0", "line 4: `approvals` must be from 1"),
        (ASKS + "approvals = '2'", "line 4: `approvals` must be a whole number"),
        (ASKS + "approval_expires = 'soon'", "line 4: .*a length of time"),
        (ASKS + "approval_expires = '0s'", "line 4: .*a length of time"),
        (ASKS + "approver = 'approver.role == \"a\"'", "line 4: .*Did you mean 'roles'"),
        (ASKS + "approver = 'approver.roles == \"a\"'", "line 4: .*a list, never text"),
        (label("approved"), "line 3: this `when` cannot read `approved`"),
    ],
)
def test_a_mistake_names_its_line(source, message):
    with pytest.raises(BadPolicy, match=message):
        parse_new_policy(source, {})
        vet(source)


@pytest.mark.parametrize(
    "rule",
    [
        DATALOG + "require = 'allow if tool_call(true), total(\"paid\", $n), $n < 2'",
        RULE + "language = 'wasm'\nrequire = 'first.wat'",
    ],
)
def test_other_languages_read_the_new_variables(bank, rule):
    bank.set_policy(TOTAL + rule, {"first.wat": MODULE} if "wasm" in rule else None)
    bank.run(f"{BANK}/a").commit("tool", "pay")
    refusal(bank.run(f"{BANK}/b").commit, "tool", "pay", by="r")


def test_a_datalog_program_keeps_relations_of_its_own_with_those_names(bank):
    program = 'total($n) <- field("n", $n); tool_call("x", 1); allow if total(1), tool_call("x", 1)'
    bank.set_policy(f"{DATALOG}require = '{program}'")
    bank.run(f"{BANK}/a").commit("prompt", "ask", {"n": 1})
    refusal(bank.run(f"{BANK}/b").commit, "tool", "pay", {"n": 2}, by="r")


def test_a_label_that_the_policy_gives_is_known(bank):
    bank.run(f"{BANK}/a").commit("tool", "browse")
    source = label("true") + RULE + 'require = \'"web" in labels || "wbe" in labels\''
    (warning,) = bank.test_policy(source).warnings
    assert "'wbe'. The nearest that it has is 'web'" in warning


def test_a_diff_shows_each_new_table_and_key():
    old = label("false") + label("true") + TOTAL + ASKS
    new = label("tool_call") + label("true") + TOTAL + "per = 'run'\n" + ASKS + "approvals = 2"
    versions = (PolicyVersion.of(encode_fields(policy_values(one))) for one in (old, new))
    assert [(one.table, *one.keys) for one in PolicyDiff.of(*versions).changes] == [
        ("label web", "when"),
        ("total paid", "per"),
        ("rule r", "approvals"),
    ]


def test_a_report_names_the_totals_and_labels_that_applied(bank):
    unused = "[[total]]\nname = 'other'\nwhen = 'false'\n"
    policy = bank.set_policy(label("false") + label("true") + TOTAL + "per = 'run'\n" + unused)
    step = bank.run(f"{BANK}/a").commit("tool", "pay")
    book = Rulebook({node.ref: bank.get(node) for node in (policy, step)})
    assert book.judging(step) == {1: "yes", 2: "yes"}
    assert table_terms(book.tables[policy.ref][2]) == [("per", "run")]
