"""What a refused caller is told of a total, and where that does not go."""

import copy
import json
from decimal import Decimal

import pytest

import fednode
from fednode.admission.engines.cel.total_limits import limits_in
from fednode.daemon.local import LocalFederation
from fednode.errors import Forbidden
from tests.support.peers import BANK, cli
from tests.support.totals import RUN, cap, pay, refused


def test_the_answer_has_the_sum_what_is_left_and_the_end_also_on_a_resend(bank):
    bank.set_policy(cap(window="day"))
    pay(bank, 873.25)
    for _ in range(2):
        error = copy.copy(refused(bank, 200, key="same"))
        told = error.totals["paid"]
        assert (told.sum, told.left) == (Decimal("873.25"), Decimal("126.75"))
        assert "counted 873.25, 126.75 left, until 2026-03-11T00:00:00Z" in str(error)
        assert b"873.25" not in error.refusal.header.raw
        pay(bank, 1)


@pytest.mark.parametrize(
    ("when", "require", "limit"),
    [
        ("", "totals.x <= 10 || approved", (10, True)),
        ("", "2.5 > totals['x'] && fields.a", (2.5, False)),
        ("", "!(totals.x > 10)", (10, True)),
        ("totals.x >= 10", "approved", (10, False)),
        ("", "totals.x <= 10 || (approved && totals.x <= 99)", (10, True)),
        ("", "approved ? totals.x <= 99 : totals.x <= 10", (10, True)),
        ("", "fields.a ? totals.x <= 99 : totals.x <= 10", None),
        ("", "totals.x >= 10", None),
        ("", "totals.x <= state.limit", None),
        ("", "totals.x + totals.y <= 10", None),
        # The refused step was not urgent, and so is held to it.
        ("", "totals.x <= 10 || fields.urgent", (10, True)),
        ("totals.x > 10", "totals.x >= 1 && approved", (10, True)),
        ("", "totals.x <= 10 || totals.x <= state.limit", None),
        ("", "fields.vip ? totals.x <= state.limit : totals.x <= 10", None),
        ("", "totals.x <= 10 && totals.x + totals.y <= 12", None),
    ],
)
def test_a_limit_is_the_one_literal_that_a_total_must_stay_under(when, require, limit):
    assert limits_in(when, require).get("x") == limit


def test_what_is_left_of_a_count_is_whole_and_never_negative(bank):
    bank.set_policy(cap("totals.paid < 3", add=""))
    pay(bank, 50)
    pay(bank, 50)
    assert refused(bank, 50).totals["paid"].left == 0
    bank.set_total("paid", 9)
    assert refused(bank, 50).totals["paid"].left == 0


def test_no_field_stores_the_figures(bank):
    bank.set_policy(cap())
    pay(bank, 873.25)
    run = bank.run(f"{BANK}/agent", actor="ada")
    with pytest.raises(fednode.Refused) as raised, run.step("tool", "outer"):
        run.commit("tool", "pay", {"amount": 200})
    run.commit("prompt", "model", {"messages": [{"content": str(raised.value)}]})
    stored = json.dumps([node.to_json()["fields"] for node in bank.query(run.lineage)])
    assert stored.count("[fednode: not shown]") == 2
    assert "873.25" not in stored
    assert "126.75" not in stored
    # A run that resumes has only the refusal, and must store the same text.
    untold = str(fednode.Refused(raised.value.refusal))
    assert list(bank.query(run.lineage))[-1].fields == {"messages": [{"content": untold}]}


def test_an_argument_in_the_form_of_the_figures_is_judged_as_it_is(bank):
    bank.set_policy("[[rule]]\nname = 'cards'\nrequire = '!fields.body.contains(\"4111\")'")
    run = bank.run(f"{BANK}/agent", actor="ada")
    with pytest.raises(fednode.Refused, match="cards"):
        run.commit("tool", "mail", {"body": "[fednode: counted 4111111111111111]"})


def test_tokens_and_commands(tmp_path):
    quoting = "{1: true}[totals.paid]"
    with LocalFederation(tmp_path, [BANK]) as peers:
        peers.start(BANK)
        with fednode.connect(peers[BANK]) as bank:
            bank.set_policy(cap(quoting))
            bank.set_total("paid", 87300)
            bank.create_token("agent", "ada", out=tmp_path / "wide")
            bank.create_token("agent", "ada", out=tmp_path / "narrow", lineage=RUN)
            bank.create_token("operator", "op", out=tmp_path / "operator", lineage=RUN)
            with fednode.connect(tmp_path / "wide") as wide:
                error = refused(wide, 21)
                assert "87321" in error.totals["paid"].detail
                assert "87321" not in str(error)
                for call in (wide.totals, lambda: wide.set_total("paid", 0)):
                    with pytest.raises(Forbidden):
                        call()
            with fednode.connect(tmp_path / "narrow") as narrow:
                error = refused(narrow, 21)
                assert (error.totals, error.detail) == ({}, "")
            with fednode.connect(tmp_path / "operator") as operator:
                assert [row.sum for row in operator.totals()] == [None]
                with pytest.raises(Forbidden):
                    operator.accept_total("paid")
        (tmp_path / "policy").write_text(cap() + "[[total]]\nname = 'steps'\n")
        said = cli("policy", "set", tmp_path / "policy", "-C", peers[BANK]).err
        assert "The total 'paid' carries on.\nThe total 'steps' starts at zero." in said
        cli("total", "set", "paid", "990.50", "-C", peers[BANK])
        assert "paid  per partition  990.5  for ever" in cli("total", "list", "-C", peers[BANK]).out
        line = {"kind": "tool", "lineage": RUN, "name": "pay", "fields": {"amount": 10}}
        done = cli(
            "commit", "-", "--json", "-C", peers[BANK], stdin=json.dumps(line).encode(), expect=1
        )
        assert done.json["totals"][0]["left"] == "9.5"
        assert "counted 990.5, 9.5 left" in done.err


WAITS = cap("totals.paid <= 1000 || approved") + "[[total]]\nname = 'steps'\n"


def refused_in(run, name="pay", **options):
    with pytest.raises(fednode.Refused) as raised:
        run.commit("tool", name, {"amount": 200}, **options)
    return raised.value


def test_a_repeat_is_told_the_same_and_a_note_comes_last(bank):
    bank.set_policy(WAITS)
    pay(bank, 873.25)
    run = bank.run(f"{BANK}/agent", actor="ada")
    first, again = refused_in(run), refused_in(run, wait=0)
    assert (again.refusal, again.totals, str(again)) == (first.refusal, first.totals, str(first))
    bank.deny(first.refusal, actor="cfo", note="Who")
    denied = refused_in(run)
    for text in (denied.args[0], denied.for_model):
        assert text.endswith("counted 873.25, 126.75 left] Denied by cfo: Who")
        assert "'steps'" not in text


def test_a_model_is_told_the_rules_name_and_no_total_that_it_did_not_read(bank):
    bank.set_policy(WAITS + "[[rule]]\nname = 'listed'\nrequire = 'false'")
    error = refused_in(bank.run(f"{BANK}/agent", actor="ada"))
    assert error.for_model == "The step does not meet the rule 'listed'."
    assert "Total" not in str(error)
