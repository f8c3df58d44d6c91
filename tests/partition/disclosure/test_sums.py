"""A sum leaves only by name, and never where it would give a withheld amount away."""

import csv
import json

import pytest

import fednode
from fednode.errors import Forbidden, InvalidInput
from fednode.proof.editing import merge, narrow
from fednode.proof.trusted_core.framing import read_records
from fednode.report.exports import formats
from fednode.report.graph_view import GraphView
from fednode.report.page.data import page_data
from fednode.report.terminal_graph import draw
from fednode.report.why.explanation import explain_from_bundle
from fednode.report.why.prose import in_words
from tests.support import sites
from tests.support.audited import only_served
from tests.support.governed import refusal
from tests.support.logs import codes
from tests.support.peers import BANK, cli

pytestmark = only_served

POLICY = """\
[[total]]
name = "paid"
when = 'node.name == "wire"'
add = 'fields.amount'

[[total]]
name = "calls"
when = 'node.name == "wire"'
per = "run"

[[total]]
name = "ordered"
when = 'node.name == "order"'
add = 'fields.order.price'

[[total]]
name = "fee"
when = 'node.name == "charge"'
add = 'fields.fee'

[[rule]]
name = "cap"
when = 'node.name == "wire"'
require = 'totals.paid <= 5000000 || approved'

[[rule]]
name = "busy"
when = 'node.name == "wire" && totals.calls > 1'
require = 'has(fields.amount)'
"""


@pytest.fixture(autouse=True)
def policy(bank):
    yield bank.set_policy(POLICY)
    bank.set_policy(sites.POLICY)


def sums_in(path):
    with path.open("rb") as stream:
        records = read_records(stream)
        return [(one.name, one.value.decode()) for record in records for one in record.entry.sums]


def wire(run, amount, **more):
    return run.commit("tool", "wire", {"amount": amount, **more})


def test_a_sum_is_opened_only_by_name(bank, run, audit):
    wire(bank.run(f"{run.lineage}-other"), 600)
    wire(run, 300)
    assert bank.disclose(run.lineage, out=audit.out, reveal_all=True).sums == []
    assert (sums_in(audit.out), audit.verify().rechecked) == ([], 0)
    audit.fetch(run.lineage, audit.grant(run.lineage, reveal_all=True))
    assert sums_in(audit.out) == []

    assert bank.disclose(run.lineage, out=audit.out, reveal=["amount", "paid"]).sums == ["paid"]
    fetched = audit.fetch(run.lineage, audit.grant(run.lineage, reveal=["amount", "paid"]))
    for report in (audit.verify(), fetched.report):
        assert (report.verdict, report.rechecked) == ("verified", 1)
        assert codes(report.not_checked) == {"total"}
        assert {one.name: (one.sum, one.proven) for one in report.totals} == {
            "calls": (1, True),
            "paid": (900, False),
        }
    assert sums_in(audit.out) == [("paid", "900")]


def test_an_honest_bundle_has_the_tables_and_approvals_that_its_sums_call_for(bank, run, audit):
    wire(run, 1)
    refusal(wire, run, "no number", by="builtin:total")
    refused = refusal(wire, run, 6_000_000, by="cap")
    bank.approve(refused.ref, actor="cfo")
    wire(run, 6_000_000)
    bank.disclose(run.lineage, out=audit.out, reveal=["amount"])
    report = audit.verify()
    assert (report.verdict, report.rechecked) == ("verified", report.decisions)
    for kind in ("tool", "refusal"):
        bank.disclose(run.lineage, out=audit.out, reveal=["amount", "paid", "calls"], kinds=[kind])
        assert audit.verify().findings == []


def test_only_a_refusal_shows_the_table_of_the_total_that_refused_it(bank, run, audit):
    refusal(wire, run, -1, by="builtin:total")
    bank.disclose(run.lineage, out=audit.out, reveal=["amount"])
    assert (audit.verify().findings, audit.verify().rechecked) == ([], 1)


def test_a_name_of_both_a_field_and_a_total_must_say_which(bank, run, audit):
    with pytest.raises(InvalidInput, match="both a field and a total"):
        audit.grant(run.lineage, reveal=["fee"])
    wire(run, 5, paid=True)
    for name, why in (("paid", "both a field and a total"), ("total:piad", "no policy has had")):
        with pytest.raises(InvalidInput, match=why):
            bank.disclose(run.lineage, out=audit.out, reveal=[name])
    for name, opened, sums in (("field:paid", ["paid"], []), ("total:paid", [], ["paid"])):
        left = bank.disclose(run.lineage, out=audit.out, reveal=[name])
        assert (left.opened, left.sums) == (opened, sums)


def test_a_grant_opens_no_total_that_is_named_after_it_was_made(bank, run, audit):
    grant = audit.grant(run.lineage, reveal=["later"])
    bank.set_policy('[[total]]\nname = "later"\n')
    wire(run, 5)
    bank.anchor()
    audit.fetch(run.lineage, grant)
    assert sums_in(audit.out) == []


@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("amount", {"calls", "ordered"}),
        ("price", {"calls", "paid"}),
        ("quote", {"calls", "ordered"}),
        ("paid", {"calls", "ordered"}),
        ("total:calls", {"paid", "ordered"}),
        ("memo", {"calls", "ordered", "paid"}),
    ],
)
def test_withholding_keeps_back_each_sum_that_would_tell(bank, run, audit, tmp_path, name, left):
    wire(run, 7, memo="for the roof")
    run.commit("tool", "ask", {"quote": 1234567})
    wire(run, 1234567)
    run.commit("tool", "order", {"order": {"price": 12}})
    options = {"reveal_all": True, "reveal": ["paid", "calls", "ordered"]}
    bank.disclose(run.lineage, out=tmp_path / "all", **options)
    for make in (
        lambda: bank.disclose(run.lineage, out=audit.out, withhold=[name], **options),
        lambda: audit.fetch(run.lineage, audit.grant(run.lineage, withhold=[name], **options)),
        lambda: narrow(tmp_path / "all", audit.out, withhold=name),
    ):
        make()
        assert {total for total, _ in sums_in(audit.out)} == left
        assert audit.verify().verdict == "verified"


def test_a_withheld_sum_is_closed_where_a_field_quotes_it(bank, run, audit):
    wire(run, 1200000)
    wire(run, 34567)
    run.commit("prompt", "report", {"text": "So far we paid 1234567."})
    left = bank.disclose(run.lineage, out=audit.out, reveal_all=True, withhold=["total:paid"])
    assert "text" in left.copies
    assert b"1234567" not in audit.out.read_bytes()


def test_a_revealed_total_is_no_misspelt_field(site, run, audit):
    wire(run, 5)
    names = (f"--reveal={name}" for name in ("paid", "total:calls", "field:amount", "piad"))
    said = cli("disclose", run.lineage, *names, "--out", audit.out, "-C", site.peers[BANK]).err
    assert said.count("Check the spelling") == 1 and "'piad'" in said


def test_an_opened_sum_is_in_every_view(bank, run, audit):
    wire(run, 300)
    refused = refusal(wire, run, 5000000, by="cap")
    bank.disclose(run.lineage, out=audit.out, reveal=["paid"])
    report = audit.verify()
    view, words = GraphView(report.nodes, report), "total paid would have stood at 5000300"
    drawn = "\n".join(draw(view, colour=False, ascii_only=True))
    assert words in drawn and "total paid stands at 300" in drawn
    assert words in "\n".join(in_words(explain_from_bundle(report, refused.ref)))
    assert any(words in row["node"]["sums"] for row in page_data(report)["rows"])
    table = csv.DictReader(formats.csv(view))
    assert [float(row["total:paid"]) for row in table] == [300, 5000300]
    rows = {row["ref"]: row for row in map(json.loads, formats.jsonl(view))}
    assert rows[refused.ref]["sums"]["paid"] == "5000300"


def test_a_withheld_total_is_said_to_follow_from_open_amounts(site, run, audit):
    wire(run, 1200000)
    wire(run, 34567)
    terms = ("--reveal", "amount", "--withhold", "paid", "--out", audit.out)
    said = cli("disclose", run.lineage, *terms, "-C", site.peers[BANK]).err
    assert "first amount" in said and "can still be added up" in said
    amounts = [node.fields.get("amount") for node in audit.verify().nodes if node.name == "wire"]
    assert amounts == [None, 34567]


def test_merging_unites_sums_and_narrowing_drops_them(bank, run, audit, tmp_path):
    first = wire(run, 5)
    wire(run, 6)
    parts = [tmp_path / name for name in ("paid", "calls")]
    for part in parts:
        bank.disclose(run.lineage, out=part, reveal=[part.name])
    merge(parts, audit.out)
    assert audit.verify().sums[str(first.ref)] == {"paid": 5, "calls": 1}
    narrow(parts[0], audit.out, keep=first.ref)
    assert sums_in(audit.out) == [("paid", "5")]
    assert "total:paid" in narrow(parts[0], audit.out, withhold_all=True).withheld
    assert sums_in(audit.out) == []


def test_a_confined_token_gives_only_the_totals_of_its_runs(bank, run, audit, tmp_path):
    wire(run, 5)
    token = tmp_path / "confined.token"
    bank.create_token(scope="operator", actor="olga", lineage=run.lineage, out=token)
    with fednode.connect(token) as confined:
        with pytest.raises(Forbidden, match="counts other runs too"):
            confined.disclose(run.lineage, out=audit.out, reveal=["paid"])
        with pytest.raises(Forbidden, match="counts other runs too"):
            confined.create_grant(run.lineage, out=tmp_path / "grant", reveal=["paid"])
        assert confined.disclose(run.lineage, out=audit.out, reveal=["calls"]).sums == ["calls"]
        bank.set_policy('[[total]]\nname = "calls"\n')
        wire(run, 6)
        confined.disclose(run.lineage, out=audit.out, reveal=["calls"])
        assert sums_in(audit.out) == [("calls", "1")]


def test_the_commands_name_opened_sums_and_proven_totals(bank, site, run, audit, tmp_path):
    wire(run, 600)
    wire(run, 300)
    where = "--reveal", "total:paid", "-C", site.peers[BANK]
    said = cli("disclose", BANK, "--reveal", "amount", "--out", audit.out, *where).out
    assert "opened sums, which also tell of steps that are not shown: paid" in said
    said = cli("grant", "create", "--lineage", run.lineage, "--out", tmp_path / "g", *where).out
    assert "It opens no field" in said
    assert "steps that are not shown: paid" in said
    proven = [one for one in audit.verify().totals if one.name == "paid"][-1]
    assert (proven.sum, proven.proven) == (900, True)
    sentence = "is proven: 900 from 2 steps"
    assert sentence in cli("verify", audit.out, "--trust", audit.trust, expect=None).out
    cli("report", audit.out, "--trust", audit.trust, "--out", tmp_path / "page", expect=None)
    assert sentence in (tmp_path / "page").read_text()


def test_a_setting_comes_with_the_step_that_cites_it(bank, run, audit, tmp_path):
    bank.set_total("paid", 40, by="olga")
    step = wire(run, 2)
    bank.disclose(run.lineage, out=tmp_path / "run", reveal=["amount", "total:paid"])
    narrow(tmp_path / "run", audit.out, keep=run.lineage)
    [gap] = audit.verify().not_checked
    assert (gap.code, gap.refs) == ("total", (step.ref,))
    assert "'olga' set it by hand" in gap.message
    assert sums_in(audit.out) == [("paid", "42")]


def test_no_sum_leaves_that_would_give_an_erased_amount_away(bank, run, audit):
    wire(run, 5)
    erased = wire(run, 70)
    wire(run, 1)
    bank.erase(erased, ["amount"])
    wire(run, 2)
    bank.disclose(run.lineage, out=audit.out, reveal=["amount", "total:paid"])
    assert {sum for _, sum in sums_in(audit.out)} <= {"5"}
    report = audit.verify()
    assert report.verdict == "verified"
    assert [(one.sum, one.proven) for one in report.totals if one.name == "paid"] == [(None, False)]
