"""`export graph --format csv`, from a peer and from a bundle."""

import csv
import io
import stat
from types import SimpleNamespace

import pytest

import fednode
from fednode.daemon.local import LocalFederation
from fednode.report.exports.spreadsheet import cell, csv_lines
from fednode.report.exports.step_table import COLUMNS, step_table
from fednode.report.graph_view import GraphView
from tests.support.peers import BANK, cli

RUN = f"{BANK}/pay"
POLICY = """\
[[rule]]
name = "big-wires"
when = 'node.name == "wire"'
require = 'fields.amount <= 1000 || approved'
reason = "A big wire needs a person."
"""
SIGNS = tuple("=+-@＝＋－＠")
CHANGED_BY_A_SPREADSHEET = [
    *(f"{lead}{sign}1+1" for sign in SIGNS for lead in ("", " ", "\u3000", "\ufeff")),
    *("007", "4111111111111111111", "1e5", "1/2", "50%", "$5", "(5)", "#N/A", "١٢٣"),
    *("2026-03-01", "TRUE", "MARCH1", "Jan 5, 2026", "'quoted", "[withheld]", "\tx", "\rx"),
]


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"), newline="")))


def pick(rows, *columns):
    return [tuple(row[column] for column in columns) for row in rows]


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    with LocalFederation(tmp_path_factory.mktemp("csv"), [BANK]) as peers:
        with fednode.open(peers[BANK]) as peer:
            peer.set_policy(POLICY)
            run = peer.run(RUN, actor="=agent")
            with run.step("prompt", "plan", {"ref": "Zoë 株式会社", "secret": "s"}) as plan:
                plan.output(ref="")
            payment = {"amount": 5000, "account": "00123"}
            with pytest.raises(fednode.Refused) as refused:
                run.commit("tool", "wire", fields=payment)
            approval = peer.approve(refused.value.refusal, actor="cfo")
            with run.step("tool", "wire", payment) as wire:
                wire.output(receipt="TX-1")
            peer.commit(fednode.Proposal("tool", RUN, "mail", [approval]))
            peer.erase(plan.ref, ["secret"])
        yield SimpleNamespace(
            home=peers[BANK], trust=peers.manifest, wire=wire.ref, refusal=refused.value.refusal.ref
        )


def test_a_row_for_each_step_with_its_outcome_and_approvers(bank, tmp_path):
    out = tmp_path / "steps.csv"
    cli("export", "graph", f"{RUN}/", "--format", "CSV", "--out", out, "-C", bank.home)
    assert stat.S_IMODE(out.stat().st_mode) == 0o600
    assert out.read_bytes().startswith(b"\xef\xbb\xbf")
    rows = rows_of(out.read_bytes().decode())
    assert pick(rows, "kind", "name", "decision", "outcome", "approvers", "refusal", "rules") == [
        ("prompt", "plan", "admitted", "ok", "", "", ""),
        ("tool", "wire", "refused", "refused", "cfo", bank.refusal, "big-wires"),
        ("approval", "approve", "admitted", "", "", bank.refusal, ""),
        ("tool", "wire", "admitted", "ok", "cfo", bank.refusal, ""),
        ("tool", "mail", "admitted", "unknown", "", "", ""),
    ]
    assert pick(rows[:1], "actor", "field:ref", "output:ref", "field:secret", "rechecked") == [
        ("'=agent", "Zoë 株式会社", "", "[erased]", "")
    ]
    assert [row["has_fields"] for row in rows] == ["yes", "yes", "no", "yes", "no"]
    assert pick(rows, "ref", "field:amount", "field:account")[3] == (bank.wire, "5000", "'00123")


def test_a_ref_brings_its_own_output(bank):
    rows = rows_of(cli("export", "graph", bank.wire, "--format", "csv", "-C", bank.home).out)
    assert pick(rows, "ref", "output:receipt")[-1] == (bank.wire, "TX-1")


def from_bundle(bank, file, *options):
    cli("disclose", RUN, "--reveal-all", *options, "--out", file, "-C", bank.home)
    report = fednode.verify(file, trust=bank.trust)
    export = ["export", "graph", file, "--trust", bank.trust, "--format", "csv"]
    rows = rows_of(cli(*export, expect=report.exit_code).out)
    assert {row["verdict"] for row in rows} == {report.verdict}
    return {row["ref"]: row for row in rows}


def test_a_bundle_says_what_was_withheld_and_what_was_run_again(bank, tmp_path):
    columns = ("field:amount", "field:secret", "rechecked", "approvers")
    whole = from_bundle(bank, tmp_path / "whole")
    assert pick([whole[bank.wire]], *columns) == [("5000", "", "yes", "cfo")]
    less = from_bundle(bank, tmp_path / "less", "--withhold", "amount")
    assert pick([less[bank.wire]], *columns) == [("[withheld]", "", "no", "cfo")]
    assert list(less.values())[-1]["has_fields"] == "unknown"
    assert next(iter(less.values()))["field:secret"] == "[erased]"


@pytest.mark.parametrize(
    ("left_out", "column", "says"),
    [("approval", "parents_not_shown", f"{BANK}@"), ("refusal", "approvers", "[not shown]")],
)
def test_a_selection_does_not_pass_for_a_step_that_nobody_approved(bank, left_out, column, says):
    with fednode.open(bank.home) as peer:
        view = GraphView(node for node in peer.query(RUN) if node.kind != left_out)
    rows = {row["ref"]: row for row in rows_of("\n".join(csv_lines(step_table(view))))}
    assert rows[bank.wire][column].startswith(says)


def test_no_field_can_take_a_fixed_column():
    assert not any(":" in column for column in COLUMNS)


@pytest.mark.parametrize("text", CHANGED_BY_A_SPREADSHEET)
def test_text_that_a_spreadsheet_would_change_gets_an_apostrophe(text):
    assert cell(text) == f"'{text}"


@pytest.mark.parametrize(
    ("value", "written"),
    [
        ("Marketing plan 5", "Marketing plan 5"),
        ('say "a, b"\nthen c', 'say "a, b"\nthen c'),
        (-12.5, -12.5),
        (10**15 - 1, 10**15 - 1),
        (10**15, "'1000000000000000"),
        (float("-inf"), "'-inf"),
        (True, "true"),
        (None, "null"),
        ({"é": [1]}, '{"é": [1]}'),
        (b"\x00\xff", "[base64] AP8="),
        ("a\0\x1b\u202e\ud800", r"a\x00\x1b\u202e\ud800"),
    ],
)
def test_other_values(value, written):
    assert cell(value) == written


@pytest.mark.parametrize("separator", ",;\t")
def test_no_separator_finds_a_formula(separator):
    texts = [f"a{cut}{quote}{sign}1" for cut in ",;\t\r\n" for quote in ("", '"') for sign in SIGNS]
    text = "\n".join(csv_lines([["x", text, [text]] for text in texts]))
    cells = [one for row in csv.reader(io.StringIO(text, ""), delimiter=separator) for one in row]
    assert len(cells) >= len(texts)
    assert [one for one in cells if one.lstrip(' "').startswith(SIGNS)] == []


@pytest.mark.parametrize("unit", ["a", "\U0001f600", "\0"])
def test_a_long_value_fits_a_cell_and_says_that_it_was_cut(unit):
    written = cell(unit * 40_000)
    assert written.endswith("[cut short]")
    assert len(written.encode("utf-16-le")) // 2 <= 32_767
