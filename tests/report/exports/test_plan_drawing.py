import pytest

from fednode.report.exports.plan_drawing import DRAWINGS
from fednode.structure.contract import parse_contract
from fednode.structure.plan_analysis import analyse
from tests.support.plan_documents import node, plan


def draw(kind, document):
    return list(DRAWINGS[kind](analyse(parse_contract(document))))


@pytest.mark.parametrize(
    ("kind", "data", "control", "blocked"),
    [
        ("mermaid", 'n0 -->|"a.out"| n1', "n1 -.-> n2", ":::blocked"),
        (
            "dot",
            'n0 -> n1 [label="a.out", style=solid];',
            'n1 -> n2 [label="", style=dashed];',
            "fillcolor",
        ),
    ],
)
def test_edge_kinds_and_blocked_nodes_stand_out(kind, data, control, blocked):
    lines = draw(
        kind, plan(node("a"), node("b", after="a"), node("c", "loop", control_after=["b"]))
    )
    assert {f"  {data}", f"  {control}"} <= set(lines)
    assert [line[:4] for line in lines if blocked in line] == ["  n2"]


@pytest.mark.parametrize("kind", DRAWINGS)
def test_authors_text_stays_in_its_label(kind):
    def drawn(text):
        nodes = node(text, label=f"{text}!"), node("b", after=[text])
        document = plan(*nodes, graph_id=text)
        document["anchors"][0]["id"] = text
        return draw(kind, document)

    odd, tame = drawn('x"]\n\x1b[2J\u202e<b>&lt;\\'), drawn("x")
    assert [line.count('"') for line in odd] == [line.count('"') for line in tame]
    assert all(line.isprintable() for line in odd)
    assert ("<b>" if kind == "mermaid" else "&lt;") not in "".join(odd)
