"""A bundle brings what its decisions owe, and nothing that was withheld or did not apply."""

import json
from urllib.parse import quote

import msgspec
import pytest

import fednode
from fednode.errors import InvalidInput
from fednode.partition.disclosure.scope import Terms
from fednode.proof.editing import narrow
from tests.support import sites
from tests.support.audited import only_served, refs
from tests.support.governed import refusal
from tests.support.logs import codes
from tests.support.peers import BANK, VENDOR, cli

pytestmark = only_served

ACCOUNT = 'DE89 "Müller" 3704'
POLICY = """\
# INTERNAL: a watch-list
[[rule]]
name = "large-wires"
when = 'node.name == "wire"  // INTERNAL'
require = 'fields.amount <= 1000 || approved'

[[rule]]
name = "within-limit"
when = 'node.name == "spend"'
require = 'fields.amount <= state.spending'

[[rule]]
name = "unrelated-staff-rule"
when = 'node.name == "dismiss"'
require = 'fields.who != "Erika Mustermann"'

[[rule]]
name = "embargo"
when = 'node.name == "ship" && fields.country == "XX"'
require = 'approved'

[[gate]]
from = "default"
to = "vault"
require = 'node.actor == "keyholder"'
"""
UNRELATED = b"INTERNAL", b"Erika", b"unrelated-staff-rule", b"keyholder", b"embargo"


@pytest.fixture(autouse=True)
def policy(bank):
    yield bank.set_policy(POLICY)
    bank.set_policy(sites.POLICY)


def held(audit, *needles):
    return [needle for needle in needles if needle in audit.out.read_bytes()]


def test_an_honest_whole_run_leaves_nothing_unchecked(bank, run, audit):
    run.commit("tool", "wire", {"amount": 5})
    left = bank.disclose(run.lineage, out=audit.out, reveal=["amount"])
    assert held(audit, *UNRELATED) == []
    (shown,) = left.policies
    assert (shown.whole, shown.tables, shown.opened) == (False, 5, ["rule large-wires"])
    assert (left.lacking, left.runs, audit.out.stat().st_mode & 0o777) == ([], [run.lineage], 0o600)
    for report in (
        audit.verify(strict=True),
        audit.fetch(run.lineage, audit.grant(run.lineage, reveal_all=True)).report,
    ):
        assert (report.verdict, report.not_checked, report.runs) == ("verified", [], [run.lineage])
        assert (report.rechecked, report.decisions) == (1, 1)
    assert held(audit, *UNRELATED) == []
    assert audit.out.stat().st_mode & 0o777 == 0o600


def test_a_rules_text_does_not_tell_what_a_withheld_field_holds(bank, run, audit):
    run.commit("tool", "ship", {"country": "YY"})
    refusal(run.commit, "tool", "ship", {"country": "XX"}, by="embargo")
    assert bank.disclose(run.lineage, out=audit.out).policies[0].opened == []
    assert audit.verify()
    opened = bank.disclose(run.lineage, out=audit.out, reveal=["country"]).policies[0].opened
    assert opened == ["rule embargo"] and audit.verify(strict=True)


def test_the_source_leaves_only_by_name_and_the_rules_stay_when_it_is_withheld(bank, run, audit):
    run.commit("tool", "wire", {"amount": 5})
    bank.disclose(f"{BANK}/_policy", run.lineage, out=audit.out, reveal_all=True)
    assert held(audit, b"INTERNAL", b"Erika") == [b"Erika"]
    assert bank.disclose(run.lineage, out=audit.out, reveal=["source"]).policies[0].whole
    assert held(audit, b"INTERNAL") and audit.verify()

    left = bank.disclose(run.lineage, out=audit.out, reveal_all=True, withhold=["source"])
    assert (left.policies, held(audit, b"node.name", b"approved")) == ([], [])
    assert "text of a rule" in left.lacking[0]
    assert codes(audit.verify().findings) == {"rule-text"}

    run.commit("tool", "browse", {"source": "a web page"})
    bank.disclose(run.lineage, out=audit.out, reveal=["source"])
    assert held(audit, b"INTERNAL", b"a web page") == [b"a web page"]


def test_a_cited_node_of_another_run_comes_as_a_header_and_is_named(
    site, bank, run, audit, tmp_path
):
    limits = bank.run(f"{run.lineage}-limits", actor="risk")
    limit = limits.mutate("spending", 73519, prior=bank.state("spending"))
    run.commit("tool", "spend", {"amount": 5})
    assert bank.disclose(run.lineage, out=audit.out).other_runs == [limits.lineage]
    report = audit.fetch(run.lineage, audit.grant(run.lineage, reveal_all=True)).report
    assert report.verdict == "verified" and limit.ref in refs(*report.nodes)
    assert held(audit, b"73519", b"value") == []

    bank.create_token("operator", "ops", lineage=run.lineage, out=tmp_path / "ops.token")
    with fednode.connect(tmp_path / "ops.token") as confined:
        left = confined.disclose(run.lineage, out=audit.out)
        assert limit.ref in left.lacking[0] and held(audit, b"-limits") == []
        report = audit.fetch(run.lineage, audit.grant(run.lineage, by=confined)).report
    assert codes(report.findings) == {"citation"} and held(audit, b"-limits") == []


def test_a_whole_run_brings_its_parent_from_another_run_without_its_fields(bank, run, audit):
    other = bank.run(f"{run.lineage}-other", actor="agent")
    parent = other.commit("tool", "lookup", {"customer": "Globex"})
    run.commit("tool", "note", parents=[parent])
    assert bank.disclose(run.lineage, out=audit.out, reveal_all=True).other_runs == [other.lineage]
    assert audit.verify(expect=run.lineage) and held(audit, b"Globex", b"customer") == []


def test_a_filter_brings_an_approval_only_where_the_step_is_seen_to_need_it(bank, run, audit):
    refused = refusal(run.commit, "tool", "wire", {"amount": 5000})
    approval = bank.approve(refused, actor="treasurer", fields={"note": "between us"})
    wire = run.commit("tool", "wire", {"amount": 5000})
    bank.disclose(run.lineage, out=audit.out, kinds=["tool"])
    assert audit.verify() and audit.left() == refs(wire)
    bank.disclose(run.lineage, out=audit.out, kinds=["tool"], reveal_all=True)
    assert audit.verify() and audit.left() == refs(wire, approval, refused)
    assert held(audit, b"between us") == []


def test_the_summary_names_a_plan_and_a_predicate(site, bank, lineage, audit):
    topology = {"nodes": ["draft"], "parentEdges": {"draft": []}, "terminalNode": "draft"}
    run = bank.run(lineage, actor="agent", topology=topology)
    run.commit("tool", "draft", {"pages": 1}, predicate="fields.pages < 73519")
    said = cli("disclose", lineage, "--out", audit.out, "-C", site.peers[BANK]).out
    assert "own predicate of 1 step" in said and "applies (5 in all)" in said
    assert f"plan or topology of: {lineage}" in said
    left = bank.disclose(lineage, out=audit.out, withhold=["fednode:predicate"])
    assert (left.predicates, held(audit, b"73519")) == (0, [])
    assert left.lacking and codes(audit.verify().findings) == {"rule-text"}


@pytest.fixture
def spread(run):
    """The account is in one field by name, and in five others."""
    messages = [{"role": "user", "content": f"Pay {ACCOUNT} today"}]
    with run.step("prompt", "plan", {"messages": messages, "model": "small"}) as plan:
        plan.output(call=json.dumps({"to": ACCOUNT}), link=f"https://x.example/{quote(ACCOUNT)}")
    run.commit("tool", "check", {"args": {"account": "SOME-OTHER-ACCOUNT"}})
    with pytest.raises(RuntimeError), run.step("tool", "wire", {"amount": 5, "account": ACCOUNT}):
        raise RuntimeError(f"rejected {ACCOUNT!r}")
    return plan


SPELLINGS = b"3704", b"ller", b"SOME-OTHER"


def test_a_withheld_value_leaves_in_no_other_field(bank, run, audit, spread):
    left = bank.disclose(run.lineage, out=audit.out, reveal_all=True, withhold=["account"])
    assert held(audit, *SPELLINGS) == []
    assert left.copies == ["args", "call", "error", "link", "messages"]
    assert {"amount", "model"} <= {*left.opened} and audit.verify(strict=True)

    bank.disclose(spread.ref, out=audit.out, reveal_all=True, withhold=["account"])
    assert held(audit, *SPELLINGS) == []

    bank.disclose(run.lineage, out=audit.out, reveal_all=True)
    edited = narrow(audit.out, audit.out, keep=spread.ref, withhold="account")
    assert (held(audit, *SPELLINGS), edited.copies) == ([], ["call", "link", "messages"])


def test_a_grant_withholds_a_value_from_every_run_that_it_covers(bank, run, audit, spread):
    chat = bank.run(f"{run.lineage}/chat", actor="agent")
    chat.commit("prompt", "ask", {"question": f"Is {ACCOUNT} known?"})
    grant = audit.grant(run.lineage, reveal_all=True, withhold=["account"])
    assert "question" in audit.last_grant.copies
    assert audit.fetch(chat.lineage, grant).report and held(audit, *SPELLINGS) == []


def test_a_value_in_a_name_is_said_to_leave(bank, run, audit):
    step = run.commit("tool", "pay-DE893704", {"account": "DE893704"})
    told = bank.disclose(run.lineage, out=audit.out, withhold=["account"])
    assert (told.in_headers, told.in_headers_from) == ([step.ref], ["account"])


def test_a_misspelt_name_writes_nothing(site, run, audit, spread):
    where = "-C", site.peers[BANK], "--out", audit.out, "--reveal-all", "--withhold", "acount"
    for command in ("disclose", run.lineage), ("grant", "create", "--lineage", run.lineage):
        assert "Did you mean 'account'?" in cli(*command, *where, expect=2).err
        assert not audit.out.exists()
    cli("grant", "create", "--lineage", run.lineage, *where, "--yes")
    run.commit("tool", "note", {"acount": "a later value", "text": "It is a later value."})
    grant = audit.out.rename(audit.out.with_suffix(".grant"))
    assert audit.fetch(run.lineage, grant).report and held(audit, b"later value") == []


def test_what_judged_a_bare_header_stays_home(bank, run, audit):
    bank.set_policy(
        POLICY + "[[rule]]\nname='who-sets'\nwhen='node.kind == \"mutation\"'\nrequire='true'"
    )
    bank.run(f"{run.lineage}-limits", actor="risk").mutate(
        "spending", 9, prior=bank.state("spending")
    )
    run.commit("tool", "spend", {"amount": 5})
    bank.disclose(run.lineage, out=audit.out, reveal=["amount"])
    report = audit.fetch(run.lineage, audit.grant(run.lineage, reveal_all=True)).report
    assert report and held(audit, b"who-sets") == []
    assert any("governed field 'spending'" in one.message for one in report.not_checked)


def test_no_output_replaces_an_input(run, audit):
    run.commit("tool", "note")
    grant = audit.grant(run.lineage)
    assert audit.fetch(run.lineage, grant).report
    cli(
        "export",
        "graph",
        audit.out,
        "--trust",
        audit.trust,
        "--format",
        "csv",
        "--out",
        audit.out,
        expect=2,
    )
    assert audit.verify()
    audit.out = grant
    assert "would replace" in str(audit.refused(run.lineage, grant))


def test_either_side_of_two_owners_bundle_can_be_kept(site, run, audit, tmp_path):
    job = site.vendor.accept(run.delegate("screen", to=VENDOR), actor="screener")
    job.commit("tool", "lookup")
    run.receive(job.reply(verdict="clear"))
    grants = audit.grant(run.lineage), audit.grant(job.lineage, by=site.vendor, reveal_all=True)
    assert audit.fetch(run.lineage, *grants).report
    for lineage in run.lineage, job.lineage:
        narrow(audit.out, tmp_path / "one", keep=lineage)
        report = fednode.verify(tmp_path / "one", trust=audit.trust)
        assert (report.findings, report.runs) == ([], [lineage])


def test_a_field_opens_in_the_steps_of_one_name_alone(bank, run, audit):
    run.commit("tool", "mcp:pay", {"to": "OPEN-1", "memo": "SHUT-1"})
    run.commit("tool", "mcp", {"to": "SHUT-2", "pay:to": "SHUT-3"})
    refusal(run.commit, "tool", "wire", {"amount": 5000, "to": "OPEN-2"}, by="large-wires")
    reveal, shown = ["step:mcp:pay:to", "step:wire:to"], [b"OPEN-1", b"OPEN-2"]
    bank.disclose(run.lineage, out=audit.out, reveal=reveal)
    assert held(audit, *shown, b"SHUT") == shown
    audit.fetch(run.lineage, audit.grant(run.lineage, reveal=reveal))
    assert held(audit, *shown, b"SHUT") == shown
    audit.fetch(run.lineage, audit.grant(run.lineage, reveal=reveal, withhold=["to"]))
    assert held(audit, *shown, b"SHUT") == []


def test_a_stored_grant_for_a_field_named_like_a_steps_opens_only_that_field(run):
    header = run.commit("tool", "pay", {"to": "x"}).header
    terms = msgspec.convert({"lineage": BANK, "reveal": ["step:pay:to"]}, Terms)
    assert (terms.reveals(header, "step:pay:to"), terms.reveals(header, "to")) == (True, False)


def test_no_grant_pretends_to_withhold_a_field_in_the_steps_of_one_name(run, audit):
    run.commit("tool", "pay", {"to": "x"})
    with pytest.raises(InvalidInput, match="keep nothing back"):
        audit.grant(run.lineage, reveal_all=True, withhold=["step:pay:to"], yes=True)
