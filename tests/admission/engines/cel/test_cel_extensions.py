"""CEL's standard extensions: what they give, read and cost."""

import pytest

import fednode
from fednode.admission.engines.base import Verdict
from fednode.admission.engines.cel import engine
from fednode.admission.engines.cel.engine import compile_cel
from fednode.admission.own_predicate import _compiled
from fednode.errors import BadPolicy
from fednode.peer.directory import init_directory
from tests.support.peers import BANK


@pytest.mark.parametrize(
    "source",
    [
        "fields.to.lowerAscii().split('@')[1] == 'bank.example'",
        "fields.to.split('@', 1) == [fields.to] && ' a '.trim().upperAscii() == 'A'",
        "fields.to.replace('Ann', 'b').replace('@', fields.to.charAt(0), 1) == 'bABank.example'",
        "fields.to.indexOf('@') == 3 && fields.to.lastIndexOf('a', 6) == 5",
        "['a', 'b'].join() + ['c', 'd'].join('-') == 'abc-d'",
        "'%s'.format([fields.map]) == '{a: 2, b: 1}'",
        "fields.list.distinct().sort() == [1, 3] && lists.range(2) == [0, 1]",
        "fields.list.sortBy(x, -x) == [3, 3, 1] && fields.map.map(k, k).join() == 'ab'",
        "math.greatest(fields.list) == 3 && math.abs(-1) == 1",
        "base64.encode(b'a') == 'YQ=='",
        "cel.bind(m, fields.map, m.a == 2 && m.all(k, k.split('').size() == 1))",
    ],
)
def test_an_extension_works_and_is_named_in_the_engine(source):
    fields = {"to": "Ann@Bank.example", "list": [3, 1, 3], "map": {"b": 1, "a": 2}}
    predicate = compile_cel(source)
    assert predicate.evaluate({"fields": fields}) == Verdict(True)
    assert predicate.engine == compile_cel("true").engine + "+ext.1"


def test_a_rule_still_reads_only_the_fields_that_it_names():
    source = "cel.bind(f, fields, f.to.lowerAscii() == fields.cc.join())"
    assert compile_cel(source).reads.fields == {"to", "cc"}
    assert compile_cel("'%s'.format([fields]) == ''").reads.fields is None


@pytest.mark.parametrize(
    "source", ["cel.bind(node, 1, node == 1)", "cel.bind(n, node, n.nmae == '')", "fields.?a"]
)
def test_an_extension_is_no_way_round_the_checks_of_names(source):
    with pytest.raises(BadPolicy):
        compile_cel(source)


@pytest.mark.parametrize(
    "source",
    [
        "lists.range(9000000000000).size() > 0",
        "lists.range(-9000000000000) == [] || lists.range(9000000000000).size() > 0",
        "lists.range(100000).distinct().size() > 0",
        "fields.a.replace('', fields.a) != '' || true",
        "fields.a.split('').join(fields.a) != ''",
        "fields.a.indexOf(fields.a + 'b') < 0",
        "lists.range(1000).all(n, fields.a.split('').size() > n)",
    ],
)
def test_work_outside_loops_has_a_budget(source):
    assert compile_cel(source).evaluate({"fields": {"a": "a" * 100_000}}).cause == "budget"


def test_an_operand_of_the_wrong_type_is_an_error():
    assert compile_cel("fields.a.split(',') == []").evaluate({"fields": {"a": 1}}).cause == "error"


def test_a_predicate_refused_before_there_were_extensions_re_runs_the_same(tmp_path, monkeypatch):
    def forget():
        compile_cel.cache_clear()
        _compiled.cache_clear()

    step = fednode.Proposal("tool", f"{BANK}/run", "A", predicate="node.name.lowerAscii() == 'a'")
    plain = engine._runtime(extended=False)
    with fednode.open(init_directory(tmp_path, BANK).path) as bank:
        with monkeypatch.context() as earlier:
            earlier.setattr(engine, "_runtime", lambda extended: plain)
            forget()
            (then,) = bank.commit_many([step])
        forget()
        (now,) = bank.commit_many([step])
        review = bank.replay()
    assert (then.kind, now.kind) == ("refusal", "tool")
    assert (review.decisions, review.differing, review.not_rechecked) == (2, [], [])
