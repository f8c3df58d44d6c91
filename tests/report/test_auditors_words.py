"""What a new auditor reads, in the terminal and on the page, of bundles that a real peer made."""

import json
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

import fednode
from fednode import Proposal
from fednode.cli.main import app
from fednode.daemon.local import LocalFederation
from tests.report.page.test_page import HOSTILE, browser, visit  # noqa: F401
from tests.support.peers import BANK, eventually

RUN, OTHER = f"{BANK}/pay/run-1", f"{BANK}/pay/run-2"
OLD = """\
[[rule]]
name = "old"
require = 'true'
"""
POLICY = f"""\
# A private comment.
[[rule]]
name = "big-wires"
when = 'node.name == "wire"'
require = 'fields.amount <= 1000 || approved'
reason = '''A big wire needs a person. {HOSTILE}'''

[[rule]]
name = "secret-deals"
when = 'node.name == "merge"'
require = 'fields.target != "Initech"'

[[gate]]
from = "default"
to = "eu"
require = 'node.actor == "agent"'
"""
ONCE = "This file does not prove that the approval was used only once."
NOT_RERUN = "A decision was not re-run, because the field 'amount'"


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    root = tmp_path_factory.mktemp("bank")
    with LocalFederation(root, [BANK, "notary.example"]) as peers:
        peers.start()
        with fednode.connect(peers[BANK]) as peer:

            def step(name, *parents, kind="tool", run=RUN, **more):
                proposal = Proposal(kind, run, name, parents, actor="agent", **more)
                return peer.commit_many([proposal])[0]

            old = peer.set_policy(OLD)
            step("early", run=OTHER)
            policy = peer.set_policy(POLICY)
            record = {"source": "default", "destination": "eu"}
            late = step("late", run=OTHER)
            move = step("move", late, kind="zone_transition", run=OTHER, record=record)
            plan = step("plan", kind="prompt")
            small = step("wire", plan, fields={"amount": 900, "memo": "first invoice"})
            refusal = step("wire", plan, fields={"amount": 25_000})
            approval = peer.approve(refusal, actor="treasurer")
            retry = step("wire", plan, approval, fields={"amount": 25_000})
            eventually(lambda: peer.anchor().witnessed)
            for name, target, terms in [
                ("whole", RUN, {}),
                ("ancestry", retry, {}),
                ("withheld", RUN, {"withhold": ["amount"]}),
                ("no-rules", RUN, {"withhold": ["source"]}),
                ("two-policies", OTHER, {}),
            ]:
                peer.disclose(target, out=root / name, reveal_all=True, **terms)
    changed = (root / "whole").read_bytes().replace(b"first invoice", b"firsT invoice")
    (root / "changed").write_bytes(changed)
    return SimpleNamespace(**locals(), trust=peers.manifest)


@pytest.fixture
def ask(bank):
    def run(command, name, *options, code=0):
        bundle = ["--bundle"] * (command == "why") + [bank.root / name, "--trust", bank.trust]
        words = [*command.split(), *bundle, *options]
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in options else result.stdout

    return run


@pytest.fixture
def page_of(ask, visit, tmp_path):  # noqa: F811
    def open_page(name, *options, code=0):
        ask("report", name, "--out", tmp_path / "page.html", *options, code=code)
        return visit()

    return open_page


def short(node):
    return node.ref.rpartition(":")[2][:8]


def label(node):
    return f"{node.name} #{node.index} at {node.partition}"


def card(page, node):
    return page.locator(".card", has=page.locator(".kind", has_text=f"#{node.index}")).first


def panel(page, node):
    card(page, node).click()
    return page.inner_text("#detail")


def drawn(text, node):
    """What `show` prints of one node."""
    return next(part for part in text.split("●")[1:] if f"  {short(node)}  " in part)


def test_an_honest_whole_run_has_nothing_under_not_checked(ask, page_of):
    assert "not checked" not in ask("verify", "whole")
    page = page_of("whole", "--expect", RUN, "--strict")
    expect(page.locator("#rerun")).to_have_text("5 of 5 decisions re-run")
    expect(page.locator("#as-of")).to_contain_text("True as of")
    expect(page.locator("#terms")).to_contain_text("Required, and proven")
    expect(page.locator("#terms")).to_contain_text("--strict")
    expect(page.locator("#not-checked, #why")).to_have_count(0)


def test_an_ancestry_says_what_to_ask_for(bank, ask, page_of):
    text = ask("verify", "ancestry")
    assert f"not checked [approval-currency]: {ONCE}" in text
    assert f"Ask {BANK} for the whole run." in text
    assert ONCE in drawn(ask("show", "ancestry"), bank.retry)
    page = page_of("ancestry")
    once = page.locator("#not-checked .finding", has_text=ONCE)
    expect(once.locator("> code")).to_have_text("approval-currency")
    assert once.locator("p").inner_text().endswith(f"Ask {BANK} for the whole run.")
    partial = page.locator(".finding", has_text="run-currency").locator(".link")
    assert partial.all_inner_texts() == list(map(label, (bank.plan, bank.approval, bank.retry)))
    assert ONCE in panel(page, bank.retry) and ONCE not in panel(page, bank.plan)


def test_one_changed_byte_is_first_called_damage(bank, ask, page_of):
    for command, *more in (["verify"], ["show"], ["why", short(bank.small)]):
        first = ask(command, "changed", *more, code=1).splitlines()[0]
        assert first == "invalid: this file was damaged or altered"
        finding = ask(command, "changed", *more, "--json", code=1)["findings"][0]
        assert finding["message"].startswith("This file was damaged or altered")
    header = page_of("changed", code=1).inner_text("header")
    assert header.split("Invalid")[1].strip().startswith("This file was damaged or altered.")


def test_too_much_expected_is_named_and_has_no_date(ask, page_of):
    text = ask("verify", "whole", "--expect", f"{BANK}/pay", code=3)
    assert f"You required every run under {BANK}/pay, and this file does not prove" in text
    assert "as of" not in text
    page = page_of("whole", "--expect", f"{BANK}/pay", code=3)
    shown = page.inner_text("body")
    assert f"Required, and not proven: every run at or under {BANK}/pay" in shown
    assert "True as of" not in shown and "Required, and proven" not in shown


def test_what_was_only_allowed_is_not_called_proven(ask, page_of):
    assert "allowed by you: rule-text" in ask("verify", "no-rules", "--allow", "rule-text")
    page = page_of("no-rules", "--expect", RUN, "--allow", "rule-text")
    assert "only because some missing evidence was allowed" in page.inner_text("header")
    terms = page.inner_text("#terms")
    assert "Allowed by you: rule-text" in terms and "proven" not in terms


def test_every_wire_says_that_it_was_not_rerun(bank, ask, page_of):
    page, text = page_of("withheld"), ask("show", "withheld")
    expect(page.locator("#rerun")).to_have_text("2 of 5 decisions re-run")
    assert ask("verify", "withheld").count(NOT_RERUN) == 1
    for wire in (bank.small, bank.refusal, bank.retry):
        expect(card(page, wire)).to_contain_text("not re-run")
        assert NOT_RERUN in panel(page, wire)
        assert "[decision NOT re-run]" in drawn(text, wire) and NOT_RERUN in drawn(text, wire)
        assert NOT_RERUN in ask("why", "withheld", short(wire)).partition("was NOT re-run")[2]
        facts = ask("why", "withheld", short(wire), "--json")
        assert (facts["rechecked"], facts["caveats"][0]["code"]) == (False, "decision")
        for command in ("verify", "show"):
            rows = {row["ref"]: row for row in ask(command, "withheld", "--json")["nodes"]}
            assert rows[wire.ref]["not_checked"] == facts["caveats"]
    assert "was re-run, with the same result" in panel(page, bank.plan)
    assert "[decision re-run]" in drawn(text, bank.plan) and NOT_RERUN not in drawn(text, bank.plan)


def test_a_refusal_its_approval_and_the_retry_name_each_other(bank, ask, page_of):
    page, text = page_of("whole"), ask("show", "whole")
    three = (bank.refusal, bank.approval, bank.retry)
    for node in three:
        others = [one for one in three if one != node]
        card(page, node).click()
        section = page.locator("#detail section", has=page.locator("h4", has_text="Approval"))
        assert section.locator(".link").all_inner_texts() == list(map(label, others))
        expect(section).to_contain_text("given by treasurer")
        for said in (drawn(text, node), ask("why", "whole", short(node))):
            assert all(word in said for word in ("treasurer", *map(short, others)))
        (one,) = ask("why", "whole", short(node), "--json")["approvals"]
        assert [one["refusal"], one["ref"], one["retries"][0]["ref"]] == [n.ref for n in three]
    assert "treasurer" not in panel(page, bank.small)


def test_a_decision_shows_the_rules_that_judged_it(bank, ask, page_of):
    page = page_of("whole")
    wire = panel(page, bank.small)
    for words in ("big-wires", "<= 1000", HOSTILE, "2 other rules did not apply", "2 is withheld"):
        assert words in wire
    assert page.evaluate("[window.ran, document.querySelector('img')]") == [None, None]
    assert "None of its rules applied" in panel(page, bank.plan)
    why = ask("why", "whole", short(bank.small))
    assert "require: fields.amount <= 1000" in why and "2 rules that did not apply" in why
    for name, node, key, value in [
        ("whole", bank.small, "name", "big-wires"),
        ("two-policies", bank.move, "to", "eu"),
    ]:
        (rule,) = ask("why", name, short(node), "--json")["rules"]
        assert (rule[key], rule["applied"]) == (value, "yes")


def test_a_policy_shows_its_tables_and_idle_ones_are_not_drawn(bank, ask, page_of):
    page, text = page_of("whole"), ask("show", "whole")
    expect(page.locator(".card.policy")).to_have_count(1)
    shown = panel(page, bank.policy)
    assert "<= 1000" in shown and "gate default -> eu" in shown and "text withheld" in shown
    assert "3 rules, 2 withheld" in drawn(text, bank.policy) and short(bank.old) not in text
    for said in (shown, text, ask("why", "whole", short(bank.policy))):
        assert "source" not in said and "Initech" not in said
    for said in (page.inner_text("#legend"), text):
        assert "Not drawn: 1 policy" in said
    rows = {row["ref"]: row for row in ask("verify", "whole", "--json")["nodes"]}
    assert [rule["withheld"] for rule in rows[bank.policy.ref]["rules"]] == [False, True, True]
    assert rows[bank.old.ref]["rules"] == []


def test_two_policies_are_pointed_out(ask, page_of):
    said = f"2 judged the steps of {BANK}"
    assert said in ask("verify", "two-policies")
    page = page_of("two-policies")
    assert said in page.inner_text("#terms")
    expect(page.locator(".card.policy")).to_have_count(2)


def test_one_lack_is_explained_once(ask, page_of):
    options = [word for n in range(9) for word in ("--expect", f"{BANK}/other-{n}")]
    text = ask("verify", "whole", *options, code=3)
    assert text.count("Any of them may be missing") == 1
    assert f"{BANK}/other-1" in text and "4 more of this kind" in text
    findings = page_of("whole", *options, code=3).text_content("#why")
    assert findings.count("Any of them may be missing") == 1 and f"{BANK}/other-8" in findings
