"""Which edges a trace proves, worked out from mapped fields alone."""

from datetime import UTC, datetime
from itertools import pairwise

import pytest

from fednode import Proposal
from fednode.graph.fields.values import decode_fields
from fednode.partition.trace_flow.data_flow import MappedSpan, with_data_flow
from fednode.v1 import api_pb2 as api


def mapped(id, kind, name, start, end, sent, got, parent):
    started, ended = (datetime.fromtimestamp(one, UTC).isoformat() for one in (start, end))
    step = Proposal(kind, "a.example/t", name, (), sent | {"span": {"started": started}})
    outcome = Proposal("outcome", "a.example/t", name, (), got | {"span": {"ended": ended}})
    return MappedSpan(id, parent, api.CommitRequest(proposals=[step.encode(), outcome.encode()]))


def call(id, arguments="a", name="look"):
    return {"type": "tool_call", "id": id, "name": name, "arguments": {"q": arguments}}


def result(id, response="r"):
    return {"type": "tool_call_response", "id": id, "response": response}


def prompt(id, start, sent=(), answer=(), *, end=None, parent=""):
    fields = [{"messages": [{"role": "any", "parts": list(one)}]} for one in (sent, answer)]
    return mapped(id, "prompt", "chat", start, end or start + 0.5, *fields, parent)


def tool(id, start, call_id, arguments="a", output="r", *, name="look", parent=""):
    sent = {"call_id": call_id, "input": {"q": arguments}}
    return mapped(id, "tool", name, start, start + 0.5, sent, {"output": output}, parent)


def edges(*spans, **options):
    found, met = {}, set()
    for span in with_data_flow(spans[::-1], **options):
        sources = [key.removeprefix("otel:").removesuffix(":end") for key in span.rests_on]
        assert met >= set(sources)
        met.add(span.id)
        if sources:
            found[span.id] = sources
    return found


def chat(turns, id_of, arguments_of):
    history, spans = [], []
    for turn in range(turns):
        asked = call(id_of(turn), arguments_of(turn))
        spans.append(prompt(f"p{turn}", 2 * turn, history, [asked]))
        spans.append(tool(f"t{turn}", 2 * turn + 1, id_of(turn), arguments_of(turn)))
        history = [*history, asked, result(id_of(turn))]
    return spans


@pytest.mark.parametrize("arguments_of", [str, lambda _: "same"])
@pytest.mark.parametrize("id_of", ["call_{}".format, lambda _: "call_0", lambda _: ""])
def test_a_long_chat_is_one_chain(id_of, arguments_of):
    spans = chat(80, id_of, arguments_of)
    ids = [span.id for span in spans]
    assert edges(*spans) == {id: [before] for before, id in pairwise(ids)}


def test_parallel_calls_with_no_ids_are_told_by_their_contents():
    asked = [call("", "a"), call("", "b")]
    assert edges(
        prompt("p", 0, [], asked),
        tool("ta", 1, "x", "a", "ra"),
        tool("tb", 1, "y", "b", "rb"),
        prompt("q", 2, [*asked, result("", "ra"), result("", "rb")]),
    ) == {"ta": ["p"], "tb": ["p"], "q": ["ta", "tb"]}


@pytest.mark.parametrize(
    "spans",
    [
        [prompt("p", 0, [], [call("", "a")]), tool("t", 1, "", "b")],
        [prompt("p", 0, [], [call("x")]), tool("t", 1, "y")],
        [prompt("p", 0, [], [call("x")]), prompt("q", 0, [], [call("x")]), tool("t", 1, "x")],
        [prompt("p", 0, [], [call("x")], end=5), tool("t", 1, "x", "other")],
        [prompt("p", 0, [], [call("")], end=5), tool("t", 1, "")],
        [tool("t", 0, "x"), prompt("p", 1, [], [call("x")])],
        [prompt("p", 0, [], [call("x")], end=1.01), tool("t", 1, "x", "other", parent="p")],
        [prompt("p", 0, [], [call("x", "a")]), prompt("q", 1, [call("x", "b"), result("x")])],
        [tool("a", 0, "x", parent="b"), tool("b", 1, "x", parent="a")],
    ],
    ids=[
        "name",
        "other id",
        "rivals",
        "unfinished",
        "no id",
        "later",
        "around",
        "old turn",
        "ring",
    ],
)
def test_no_edge_is_guessed(spans):
    assert edges(*spans) == {}


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("parent", ["", "p"])
def test_a_tool_may_start_while_the_answer_streams(parent, whole):
    spans = prompt("p", 0, [], [call("x")], end=5), tool("t", 1, "x", parent=parent)
    assert edges(*spans, whole=whole) == {"t": ["p"]}


@pytest.mark.parametrize(("id", "sources"), [("call_0", ["q"]), ("", None)])
def test_an_old_answer_does_not_stand_in_for_one_that_streams(id, sources):
    again = prompt("q", 2, [call(id), result(id)], [call(id)], end=5)
    found = edges(prompt("p", 0, [], [call(id)]), tool("t", 1, id), again, tool("u", 3, id))
    assert found.get("u") == sources


def test_clocks_may_differ_a_little():
    assert edges(prompt("p", 0, [], [call("x")], end=1.05), tool("t", 1, "x")) == {"t": ["p"]}


@pytest.mark.parametrize("inner_answer", [[], [call("x")]])
def test_two_spans_of_one_model_call_are_no_rivals(inner_answer):
    assert edges(
        prompt("outer", 0, [], [call("x")], end=3),
        prompt("inner", 0.1, [], inner_answer, parent="outer"),
        tool("t", 1, "x"),
        prompt("q", 4, [call("x"), result("x")]),
    ) == {"t": ["inner"], "q": ["t"]}


def test_a_call_with_no_span_is_read_from_messages_once():
    history = [call("x"), result("x", "sunny")]
    spans = [prompt("p", 0, [], [call("x")]), prompt("q", 1, history), prompt("r", 2, history)]
    assert edges(*spans) == {"p:call:0": ["p"], "q": ["p:call:0"], "r": ["p:call:0"]}
    step, outcome = with_data_flow(spans)[1].pair.proposals
    assert (step.name, list(step.labels)) == ("look", ["read-from-messages"])
    assert decode_fields(step.fields) == {"call_id": "x", "input": {"q": "a"}}
    assert decode_fields(outcome.fields) == {"output": "sunny"}
    assert len(with_data_flow(spans, whole=False)) == 3
    assert len(with_data_flow(spans, lambda id: None if "call" in id else [])) == 3


def test_a_span_that_may_be_the_call_is_not_doubled():
    spans = prompt("p", 0, [], [call("x")]), tool("t", 1, "", "written otherwise")
    assert edges(*spans, prompt("q", 2, [call("x"), result("x")])) == {"q": ["p"]}


def test_a_stored_step_passes_on_only_what_it_rests_on():
    spans = chat(2, "call_{}".format, str)
    assert edges(*spans, stored={"t0": []}.get)["p1"] == ["p0", "t0"]


def bare(id, start, call_id, parent=""):
    return mapped(id, "tool", "look", start, start + 0.5, {"call_id": call_id}, {}, parent)


def contents(*spans, **options):
    pairs = {one.id: one.pair.proposals for one in with_data_flow(spans, **options)}
    step, outcome = (decode_fields(one.fields) for one in pairs["t"])
    return step.get("input"), outcome.get("output")


def test_a_bare_span_gets_its_contents_from_messages():
    asked = [call("y", "b"), call("x")]
    after = prompt("q", 2, [*asked, result("y", "other"), result("x")])
    spans = prompt("p", 0, [], asked), bare("t", 1, "x"), bare("u", 1, "y"), after
    assert contents(*spans) == ({"q": "a"}, "r")
    assert contents(*spans, whole=False) == (None, None)
    assert contents(*spans, may_copy=lambda id: id != "p") == (None, "r")
    assert contents(spans[0], tool("t", 1, "x", "own", "own"), after) == ({"q": "own"}, "own")


@pytest.mark.parametrize(
    ("asked", "ran", "expected"),
    [
        ("a", ["adk-1"], ({"q": "a"}, "r")),
        ("ab", ["adk-1", "adk-2"], (None, None)),
        ("a", ["adk-1", "adk-2"], (None, None)),
        ("ab", ["adk-1"], (None, None)),
        ("a", ["other"], (None, None)),
    ],
)
def test_with_no_common_id_only_the_one_call_of_a_turn_is_filled(asked, ran, expected):
    calls = [call("", one) for one in asked]
    assert expected == contents(
        mapped("agent", "tool", "agent", 0, 9, {}, {}, ""),
        prompt("p", 0, [], calls, parent="agent"),
        *(bare(id, 1, one, "agent") for id, one in zip("tu", ran, strict=False)),
        prompt("q", 2, [*calls, *(result("look_0") for _ in calls)], parent="agent"),
    )
