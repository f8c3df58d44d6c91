import json

import pytest

from fednode.errors import InvalidInput
from fednode.structure.contract import parse_contract
from fednode.structure.plan_analysis import FanIn, analyse
from tests.support.plan_documents import evidence, node, plan

A, B = node("a"), node("b")
LOOP = {"role": "loop", "max_iterations": 3, "exit_conditions": ["done"]}
VERIFIER = {"role": "verifier", "fresh_context": True, "verifier_for": ["a"]}
EFFECT = {"side_effecting": True, "authority": "WRITE_GOVERNED"}
RECEIPTED = [evidence("test", "a"), evidence("receipt", "a")]


def check(document, **options):
    return analyse(parse_contract(document), **options)


def brief(findings):
    return "; ".join(" ".join([one.code, *one.nodes]) for one in findings)


@pytest.mark.parametrize(
    ("document", "blockers"),
    [
        (plan(A, B, budget={"max_nodes": 2, "max_depth": 1, "max_parallel": 1}), ""),
        (plan(A, B, budget={"max_nodes": 1}), "NODE_BUDGET_EXCEEDED a b"),
        (plan(A, node("b", after="a"), budget={"max_depth": 1}), "DEPTH_BUDGET_EXCEEDED a b"),
        (plan(node("a", "loop", max_iterations=2)), "UNBOUNDED_LOOP a"),
        (plan(node("a", "loop", exit_conditions=["done"])), "UNBOUNDED_LOOP a"),
        (
            plan(A | LOOP, node("b", "loop", max_iterations=9), budget={"max_total_iterations": 3}),
            "UNBOUNDED_LOOP b",
        ),
        (
            plan(A | LOOP, B | LOOP, budget={"max_total_iterations": 5}),
            "ITERATION_BUDGET_EXCEEDED a b",
        ),
        (plan(node("a", consumes=["k"]), external_inputs=["k"]), ""),
        (plan(A, node("b", control_after=["a"], consumes=["a.out"])), "INPUT_CONTRACT_GAP b"),
        (
            plan(A, node("b", after="a"), node("c", after="b", consumes=["a.out"])),
            "INPUT_CONTRACT_GAP c",
        ),
        (plan(A, B, node("c", "reducer", "ab", consumes=["a.out"])), "FAN_IN_INCOMPLETE a b c"),
        (plan(A, B, node("c", "synthesizer", "ab", consumes=[])), "FAN_IN_INCOMPLETE a b c"),
        (plan(A, B, node("c", "worker", "ab", consumes=[])), ""),
        (plan(A, node("c", "reducer", "a", consumes=[])), ""),
        *(
            (plan(A | {one: ["f"]}, B | {other: ["f"]}), "HIDDEN_RESOURCE_EDGE a b")
            for one, other in [
                ("writes", "writes"),
                ("writes", "reads"),
                ("reads", "writes"),
                ("resources", "resources"),
            ]
        ),
        (plan(node("a", reads=["f"]), node("b", reads=["f"])), ""),
        (plan(A, node("v", after="a") | VERIFIER), ""),
        (plan(node("v", "verifier")), "VERIFIER_CONTEXT_NOT_FRESH v; VERIFIER_TARGET_MISSING v"),
        (plan(A, node("v", control_after=["a"]) | VERIFIER), "VERIFIER_ARTIFACT_NOT_BOUND a v"),
        (plan(A, node("v", depends_on=["a"]) | VERIFIER), "VERIFIER_ARTIFACT_NOT_BOUND a v"),
        (plan(A, anchors=[evidence("receipt", "a")]), "EXTERNAL_TRUTH_ANCHOR_MISSING a"),
        (
            plan(A, anchors=[evidence("test", "a", required=False)]),
            "EXTERNAL_TRUTH_ANCHOR_MISSING a; TERMINAL_NOT_ANCHORED a",
        ),
        (plan(A, B, node("c"), anchors=[evidence("test", "a")]), "TERMINAL_NOT_ANCHORED b c"),
        (plan(node("a", side_effecting=True), anchors=RECEIPTED), "WRITE_AUTHORITY_MISSING a"),
        (plan(A | EFFECT), "WRITE_RECEIPT_ANCHOR_MISSING a"),
        (
            plan(A | EFFECT, anchors=[RECEIPTED[0], evidence("receipt", "a", required=False)]),
            "WRITE_RECEIPT_ANCHOR_MISSING a",
        ),
    ],
)
def test_blockers(document, blockers):
    analysis = check(document)
    assert brief(analysis.blockers) == blockers
    assert analysis.decision == ("REVISE" if blockers else "READY_TO_ORCHESTRATE")


@pytest.mark.parametrize(
    ("document", "blockers"),
    [
        (
            plan(node("a", resources=["r"]), B, node("c", after="b", resources=["r"])),
            "UNORDERED_RESOURCE_CONFLICT a c",
        ),
        (
            plan(
                node("a", resources=["r"]),
                node("b", control_after=["a"]),
                node("c", after="b", resources=["r"]),
            ),
            "",
        ),
        (plan(node("a", "publisher", writes=["prod"])), "UNDECLARED_EFFECT a"),
        (
            plan(
                A | EFFECT,
                node("h", "human_gate", "a"),
                anchors=[*RECEIPTED, evidence("human", "h")],
            ),
            "EFFECT_NOT_GATED a",
        ),
        (
            plan(
                node("h", "human_gate"),
                node("b", control_after=["h"]),
                node("a", after="b", writes=["prod"]) | EFFECT,
                anchors=RECEIPTED,
            ),
            "",
        ),
        (
            plan(A, anchors=[evidence("test"), evidence("receipt", "a")]),
            "EVIDENCE_LISTS_NO_NODE; TERMINAL_WITHOUT_TRUTH a",
        ),
        (plan(A, node("b", after="a"), anchors=[RECEIPTED[0], evidence("receipt", "b")]), ""),
        (
            plan(A, node("b", produces=["a.out"]), node("c", "reducer", "ab", consumes=["a.out"])),
            "AMBIGUOUS_PRODUCER a b c",
        ),
        (plan(node("a", verifier_for=["z"])), "VERIFIER_FOR_ON_NON_VERIFIER a"),
    ],
)
def test_strict_blocks_what_the_format_lets_through(document, blockers):
    assert check(document).ready
    assert brief(check(document, strict=True).blockers) == blockers


def test_advisories_do_not_block():
    analysis = check(plan(node("a", max_iterations=2), node("b", depends_on=["a"])))
    assert brief(analysis.advisories) == "FAKE_DATA_EDGE a b; LOOP_FIELDS_ON_NON_LOOP a"
    assert analysis.ready


def test_the_schedule_and_fan_in():
    join = node("j", "reducer", "abc", consumes=["a.out", "c.out"])
    late = node("d", control_after=["a"])
    analysis = check(plan(node("c"), B, A, join, late, node("z"), budget={"max_parallel": 3}))
    assert analysis.layers == (("a", "b", "c", "z"), ("d", "j"))
    assert analysis.batches == (("a", "b", "c"), ("z",), ("d", "j"))
    assert analysis.critical_path == ("c", "j")
    assert analysis.terminals == ("d", "j", "z")
    assert analysis.fan_in == (FanIn("j", expected=3, received=2, missing=("b",)),)


@pytest.mark.parametrize("name", ["named", "random"])
def test_every_case_gets_the_reference_answer(shared, name):
    lines = (shared / f"vectors/plans/{name}.jsonl").read_text().splitlines()
    assert lines
    for case in map(json.loads, lines):
        if case["decision"] == "REJECTED":
            with pytest.raises(InvalidInput):
                parse_contract(case["contract"])
            continue
        ours = check(case["contract"]).to_json()
        for kind in ("blockers", "advisories"):
            ours[kind] = [[one["code"], one["nodes"]] for one in ours[kind]]
        for key in case.keys() - {"name", "contract"}:
            assert ours[key] == case[key], (case["name"], key)
        if case["name"].startswith("gap_"):
            assert not check(case["contract"], strict=True).ready, case["name"]
