import hashlib
import re

import pytest

from fednode.errors import InvalidInput
from fednode.structure.contract import parse_contract
from tests.support.plan_documents import evidence, node, plan

A = node("a")


def test_the_digest_covers_the_normalised_contract():
    given = plan({"id": " a ", "role": " scope", "reads": None}, goal="é ", anchors=[])
    normalised = (
        '{"anchors":[],"budget":{"max_depth":12,"max_nodes":32,"max_parallel":6,'
        '"max_total_iterations":48},"external_inputs":[],"goal":"\\u00e9","graph_id":"release",'
        '"nodes":[{"authority":"READ_ONLY","consumes":[],"control_after":[],"depends_on":[],'
        '"exit_conditions":[],"fresh_context":false,"id":"a","label":"a","max_iterations":null,'
        '"produces":[],"reads":[],"resources":[],"role":"scope","side_effecting":false,'
        '"verifier_for":[],"writes":[]}],"schema":"szl.governed-graph/v1"}'
    )
    contract = parse_contract(given)
    assert contract.digest == hashlib.sha256(normalised.encode()).hexdigest()
    assert contract.plan_id == "ggp-" + contract.digest[:20]


def test_a_contract_survives_json_and_keeps_its_order():
    contract = parse_contract(plan(A, node("b")))
    assert parse_contract(contract.to_json()) == contract
    assert (contract.anchors[0].required, contract.anchors[0].description) == (True, "test")
    swapped = {**contract.to_json(), "nodes": [node("b"), A]}
    assert parse_contract(swapped).digest != contract.digest
    with pytest.raises(InvalidInput, match="no node 'z'"):
        contract.node("z")


def test_values_at_their_limits_are_read():
    nodes = [node(f"{number:064}", max_iterations=32) for number in range(64)]
    assert len(parse_contract(plan(*nodes, goal=" " + "g" * 2048)).nodes) == 64


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([], "$: must be an object"),
        ({}, "$.schema: is required"),
        (plan(A, schema=" szl.governed-graph/v1"), "$.schema"),
        (plan(A, owner="x"), "$: unknown key 'owner'"),
        (plan(A, goal=" "), "$.goal"),
        (plan(A, goal="g" * 2049), "$.goal"),
        (plan(A, graph_id=7), "$.graph_id: must be text"),
        (plan(), "$.nodes: must be a list"),
        (plan(*(node(str(n)) for n in range(65))), "$.nodes: must be a list"),
        (plan(A, A, anchors=[]), "$.nodes: the id 'a' appears"),
        (plan(node("a" * 65)), "$.nodes[0].id"),
        (plan(node("a", "boss")), "$.nodes[0].role"),
        (plan(node("a", colour=1)), "$.nodes[0]: unknown key"),
        (plan(node("a", authority=" HUMAN")), "$.nodes[0].authority"),
        (plan(node("a", authority=["HUMAN"])), "$.nodes[0].authority"),
        (plan(node("a", side_effecting=1)), "$.nodes[0].side_effecting"),
        (plan(node("a", max_iterations=33)), "$.nodes[0].max_iterations"),
        (plan(node("a", max_iterations=0)), "$.nodes[0].max_iterations"),
        (plan(node("a", reads="f")), "$.nodes[0].reads: must be a list"),
        (plan(node("a", reads=["f", " f"])), "$.nodes[0].reads: 'f' appears"),
        (plan(node("a", reads=["f" * 129])), "$.nodes[0].reads[0]"),
        (plan(node("a", after="a")), "depends on itself"),
        (plan(node("a", after="z")), "$.nodes[0].depends_on: no node"),
        (plan(node("a", control_after=["z"])), "$.nodes[0].control_after: no node"),
        (plan(A, node("b", after="a", control_after=["a"])), "$.nodes[1]: 'a' is in both"),
        (plan(node("a", after="b"), node("b", control_after=["a"])), "cycle: "),
        (plan(node("a", "verifier", verifier_for=["z"])), "$.nodes[0].verifier_for"),
        (plan(A, anchors=None), "$.anchors"),
        (plan(A, anchors=[evidence("test", "z")]), "$.anchors[0].nodes"),
        (plan(A, anchors=[evidence("rumour")]), "$.anchors[0].type"),
        (plan(A, anchors=[evidence("test")] * 2), "$.anchors: the id"),
        (plan(A, budget=None), "$.budget"),
        (plan(A, budget={"max_nodes": True}), "$.budget.max_nodes"),
        (plan(A, budget={"max_parallel": 17}), "$.budget.max_parallel"),
        (plan(A, budget={"max_depth": 2.0}), "$.budget.max_depth"),
    ],
)
def test_a_malformed_contract_is_refused_at_its_place(document, message):
    with pytest.raises(InvalidInput, match=re.escape(message)):
        parse_contract(document)
