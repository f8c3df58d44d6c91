"""The auditor's page, made by the command from real bundles and read in headless Chromium."""

import json
import shlex
from dataclasses import replace
from fractions import Fraction

import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

from fednode.cli.main import app
from fednode.graph.node import Node
from fednode.graph.times import SECOND
from fednode.integrations.common.call_values import arguments
from fednode.proof.verifier import verify
from fednode.report.page.data import EXCERPT_CHARACTERS, FIELD_CHARACTERS
from fednode.report.page.layout import lay_out
from fednode.report.page.render import render
from tests.support.browsers import browser  # noqa: F401
from tests.support.logs import COMMITTED_AT, RUN, Owner, check, to_bytes
from tests.support.trust import make_federation

POLICY = """\
[[rule]]
name = "limit"
when = 'node.name == "wire"'
require = 'fields.amount <= 1000 || approved'
reason = "A large wire needs a person."
"""
HOSTILE = '</script><!--<script>window.ran=1</script><img src=x onerror="window.ran=1">$style'


@pytest.fixture(scope="module")
def world():
    return make_federation("bank.example", "vendor.example", "third.example")


@pytest.fixture
def bank(world):
    return Owner(world, "bank.example")


@pytest.fixture
def visit(browser, tmp_path):  # noqa: F811
    """Opens the page. Each test also holds that it asks for nothing and logs no error."""
    page = browser.new_page(viewport={"width": 1300, "height": 900})
    url, requests, errors = (tmp_path / "page.html").as_uri(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("console", lambda message: errors.append(message.text))

    def open_page():
        page.goto(url)
        return page

    open_page.errors = errors
    yield open_page
    page.close()
    assert (set(requests), errors) == ({url}, [])


@pytest.fixture
def report(world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(data, *options, trust=world, out="page.html"):
        (tmp_path / "run.fedproof").write_bytes(data)
        (tmp_path / "federation.txt").write_bytes(trust.federation.to_bytes())
        words = ["report", "run.fedproof", "--trust", "federation.txt", "--out", out, *options]
        return CliRunner().invoke(app, words)

    return run


def payment(bank, **shown):
    bank.set_policy(POLICY)
    plan = bank.outcome(bank.step("plan", kind="prompt"), fields={"answer": "pay Acme"})
    refusal = bank.step("wire", [plan], fields={"amount": 25000, "account": "DE89-secret"})
    bank.retry(refusal, bank.approve(refusal))
    bank.close()
    bank.anchor()
    return to_bytes(bank.section(lineages=[RUN], **{"withhold": ["account"]} | shown))


def test_the_page_leads_with_the_verdict_and_explains_a_refusal(bank, report, visit, tmp_path):
    assert report(payment(bank), "--expect", RUN).exit_code == 0
    page = visit()
    expect(page.locator("h1")).to_have_text("Verified")
    expect(page.locator("#as-of")).to_contain_text("True as of")
    expect(page.locator("#checked")).to_contain_text(f"{RUN} (6 nodes), closed")
    cards = page.locator(".card").all_text_contents()
    assert len(cards) == 6
    assert ("✓ ok" in cards[1], "✕ refused" in cards[2], "unknown" in cards[4]) == (True,) * 3
    assert "★ approval" in cards[3] and "withheld" not in cards[3]
    page.locator(".card").nth(1).click()
    expect(page.locator("#detail")).to_contain_text("pay Acme")
    page.locator(".card.refusal").click()
    detail = page.inner_text("#detail")
    for words in ("Refused by limit", "needs a person", "<= 1000", "withheld", "third.example"):
        assert words in detail
    assert "DE89-secret" not in (tmp_path / "page.html").read_text()
    again = CliRunner().invoke(app, shlex.split(page.inner_text("footer pre"))[1:])
    assert (again.exit_code, again.stdout.split(":")[0]) == (0, "verified")


def test_a_refusal_shows_who_denied_it_and_why(bank, report, visit):
    bank.set_policy(POLICY)
    bank.deny(bank.step("wire", fields={"amount": 25000}), "risk", fields={"note": "Unknown payee"})
    bank.anchor()
    assert report(to_bytes(bank.section(lineages=[RUN]))).exit_code == 0
    page = visit()
    page.locator(".card.refusal").click()
    for words in ("✕ denied", "by risk", "Unknown payee"):
        expect(page.locator("#detail")).to_contain_text(words)


def test_a_steps_types_are_shown(bank, report, visit):
    bank.step("book", fields=arguments({"share": Fraction(1, 3)}))
    bank.anchor()
    assert report(to_bytes(bank.section(lineages=[RUN]))).exit_code == 0
    page = visit()
    page.locator(".card", has_text="book").click()
    expect(page.locator("#detail")).to_contain_text('"class": "Fraction"')


def test_a_policy_of_the_first_release_shows_its_rules_and_its_file(bank, report, visit):
    bank.set_policy(POLICY, fields={"source": f"# As typed.\n{POLICY}"})
    bank.step("wire", fields={"amount": 5})
    bank.anchor()
    assert report(to_bytes(bank.section(lineages=[RUN]))).exit_code == 0
    page = visit()
    assert "# As typed." in page.text_content("#detail")
    page.click(".card.tool")
    expect(page.locator("#detail .table")).to_contain_text("fields.amount <= 1000")


def test_a_rule_whose_when_reads_a_withheld_field_may_have_applied(bank, report, visit):
    bank.set_policy(POLICY.replace('node.name == "wire"', "fields.abroad"))
    bank.step("wire", fields={"amount": 5, "abroad": False})
    bank.anchor()
    report(to_bytes(bank.section(lineages=[RUN], withhold=["abroad"])))
    page = visit()
    page.click(".card.tool")
    expect(page.locator("#detail .table")).to_contain_text("rule limit may have applied")


def test_an_unread_timestamp_is_pointed_out(world, bank):
    bank.step("wire")
    bank.anchor()
    found = replace(check(world, bank.section(lineages=[RUN])), unread_timestamp=True)
    assert "which was not read" in render(found, command="", digests={}).decode()


def test_search_the_keyboard_print_and_dark(bank, report, visit):
    report(payment(bank))
    page = visit()
    chosen = page.locator(".card[aria-current]")
    page.keyboard.press("/")
    page.keyboard.type("ACME")
    expect(chosen).to_contain_text("plan")
    page.fill("#search", "wire")
    for key, status in [("Enter", "3 of 3"), ("Shift+Enter", "2 of 3")]:
        page.keyboard.press(key)
        expect(page.locator("#matches")).to_have_text(status)
    page.keyboard.press("ArrowDown")
    for key, name in [("ArrowRight", "approve"), ("ArrowLeft", "wire"), ("ArrowUp", "plan")]:
        page.keyboard.press(key)
        expect(page.locator(".card:focus .title")).to_have_text(name)
    page.keyboard.press("Tab")
    expect(page.locator("#detail:focus h3")).to_contain_text("plan")
    page.fill("#search", "nowhere")
    expect(page.locator("#matches")).to_have_text("No match")
    page.fill("#search", "")
    page.click("#filters [value=refused]")
    expect(page.locator(".card:not(.dim)")).to_have_count(1)

    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light
    page.pdf()
    page.emulate_media(media="print")
    expect(page.locator("#ledger article:visible")).to_have_count(6)


def test_hostile_text_stays_text_and_the_policy_stops_requests(bank, report, visit):
    fields = {"<b>": HOSTILE, "payee": "Acme\u202egpj.exe", "big": 2**53 + 1}
    bank.step(HOSTILE, fields=fields, actor="<i>x</i>")
    bank.anchor()
    assert report(to_bytes(bank.section())).exit_code == 0
    page = visit()
    expect(page.locator(".card .title")).to_have_text(HOSTILE)
    detail = page.inner_text("#detail")
    assert "Acme\\u202egpj.exe" in detail and str(2**53 + 1) in detail
    assert page.evaluate("[window.ran, document.querySelector('img, i')]") == [None, None]
    assert page.evaluate("fetch('data:,x').then(() => 'sent', () => 'stopped')") == "stopped"
    assert any("Content Security Policy" in error for error in visit.errors)
    visit.errors.clear()


def test_a_hostile_file_name_or_finding_is_escaped(world, bank):
    bank.step("wire")
    found = check(world, bank.section(bare=True), expect=RUN)
    found = replace(found, findings=[replace(found.findings[0], message=HOSTILE + "\u202e")])
    page = render(found, command=HOSTILE, digests={HOSTILE: "00"}).decode()
    assert "<img" not in page and "\u202e" not in page
    assert page.count("&lt;img") == 3


@pytest.mark.parametrize(("verdict", "code"), [("Invalid", 1), ("Untrusted", 4)])
def test_a_failed_bundle_draws_nothing(world, bank, report, visit, tmp_path, verdict, code):
    if verdict == "Invalid":
        done = report(payment(bank).replace(b"pay Acme", b"pay Evil"))
    else:
        stranger = make_federation("other.example", "vendor.example", "third.example")
        done = report(payment(bank), trust=stranger)
    assert done.exit_code == code
    page = visit()
    expect(page.locator("h1")).to_have_text(verdict)
    expect(page.locator("#why li").first).to_be_visible()
    expect(page.locator(".card, #checked")).to_have_count(0)
    assert "25000" not in (tmp_path / "page.html").read_text()


def test_gaps_are_plain_to_see(bank, report, visit):
    first = bank.step("plan", zone="eu")
    second = bank.step("wire", [first], fields={"amount": 1})
    bank.anchor()
    data = to_bytes(bank.section([second], lineages=[RUN], withhold=True))
    assert report(data, "--expect", RUN).exit_code == 3
    page = visit()
    expect(page.locator("h1")).to_have_text("Insufficient")
    for words in ("cut edge", "zone eu", "fields withheld", "outcome unknown"):
        expect(page.locator(".card")).to_contain_text(words)
    expect(page.locator("#detail")).to_contain_text("not in the bundle")
    assert "not shown whole" in page.inner_text("#checked")
    assert "proven" not in page.inner_text("#checked")


def test_an_observed_step_is_never_admitted_and_erased_is_not_withheld(
    world, bank, visit, tmp_path
):
    class Observed(Node):
        def to_json(self):
            return super().to_json() | {"observed": True}

    bank.step("wire", fields={"account": "DE89"})
    bank.anchor()
    found = check(world, bank.section(withhold=["account"]))
    (node,) = found.nodes
    nodes = [Observed(node.header, node.encoded_fields, index=0, erased=["account"])]
    (tmp_path / "page.html").write_bytes(
        render(replace(found, nodes=nodes), command="", digests={})
    )
    shown = visit().inner_text("#explorer")
    assert "observed afterwards" in shown and "1 erased" in shown
    assert "Admitted" not in shown and "withheld" not in shown


def test_absence_and_governance_are_stated(bank, report, tmp_path):
    order = bank.delegate("vendor.example")
    wire = str(bank.step("wire", [order]).ref)
    bank.anchor()
    gone = "bank.example/refunds"
    data = to_bytes(bank.section(lineages=[gone, "bank.example/payments"]), bank.histories())
    done = report(data, "--expect-absent", gone, "--expect-governance", wire, "--json")
    assert (done.exit_code, json.loads(done.stdout)["page"]) == (0, "page.html")
    page = (tmp_path / "page.html").read_text()
    for words in ("Absent:", "Whole list:</b> 1 run", "Governance:</b> 1 event"):
        assert words in page
    assert f"--expect-absent {gone}" in page


def test_five_thousand_nodes_and_a_huge_field(world, bank, visit, tmp_path):
    first = last = bank.step("read", fields={"document": "x" * 20_000_000})
    for number in range(4999):
        parents = [last, first] if number % 7 == 1 else [last]
        last = bank.record("tool", f"step-{number}", parents)
    nodes = [Node(h, bank.bodies[h.ref].fields, index=i) for i, h in enumerate(bank.log)]
    found = replace(check(world, bank.copy(1).section(bare=True)), nodes=nodes)
    assert (tmp_path / "page.html").write_bytes(render(found, command="", digests={})) < 6e6
    page = visit()
    assert page.evaluate("document.querySelectorAll('.card').length") == 5000
    assert "first 20,000 of 20,000,000" in page.inner_text("#detail")
    page.fill("#search", "step-4321")
    expect(page.locator(".card[aria-current]")).to_be_in_viewport()
    assert "step-4321" in page.inner_text("#detail")


def test_many_large_fields_cannot_swell_the_page(world, bank, monkeypatch):
    monkeypatch.setattr("fednode.report.page.data.PAGE_CHARACTERS", FIELD_CHARACTERS)
    bank.step("read", fields={"a": "x" * FIELD_CHARACTERS, "b": "y" * FIELD_CHARACTERS})
    page = render(check(world, bank.section(bare=True)), command="", digests={}).decode()
    assert f'"cut":[{EXCERPT_CHARACTERS},{FIELD_CHARACTERS}]' in page
    assert "y" * (EXCERPT_CHARACTERS + 1) not in page


def test_edges_run_down_whatever_the_clocks_say(world, bank):
    vendor = Owner(world, "vendor.example")
    order = bank.delegate("vendor.example")
    reply = vendor.reply(order, [order], time=COMMITTED_AT - SECOND)
    result = bank.outcome(order, reply)
    nodes = [Node(result), Node(reply), Node(order, outcome=result)]
    layout = lay_out(nodes)
    assert [(row.node.kind, row.lane) for row in layout.rows] == [
        ("delegation", 0),
        ("reply", 1),
        ("outcome", 0),
    ]
    assert {(edge.parent, edge.child) for edge in layout.edges} == {(0, 1), (0, 2), (1, 2)}


def test_the_page_never_replaces_the_bundle(bank, report):
    assert "would replace" in str(report(payment(bank), out="run.fedproof").exception)
    assert verify("run.fedproof", trust="federation.txt")
