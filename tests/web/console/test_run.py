"""One run's graph in the console."""

import json
import re

import pytest
from playwright.sync_api import expect

from fednode import Proposal
from fednode.integrations.importing import import_file
from fednode.web.console.run_window import MOST_NODES, OPENS_WITH
from fednode.web.console.visit import STAMP
from tests.support.accessibility import violations
from tests.support.drawings import PHONE, clipped, is_in_sight
from tests.support.peers import BANK, VENDOR

HOSTILE = '</script><img src=x onerror="window.ran=1">'
CHOSEN = ".card[aria-current]"


@pytest.fixture
def bank(console_site):
    return console_site.bank


def step(bank, lineage, name, *parents, **fields):
    return bank.commit_many([Proposal("tool", lineage, name, parents=parents, fields=fields)])[0]


def many(bank, lineage, count):
    return bank.commit_many(Proposal("tool", lineage, f"step-{n}") for n in range(count))


def drawn(answer):
    return json.loads(re.search(r'id="data" data-live>(.*?)</script>', answer.text)[1])


def places(answer):
    found = [row["node"]["seq"] for row in drawn(answer)["rows"]]
    return min(found), max(found) + 1


def opened(tab, token, lineage, **context):
    page = tab(token, **context)
    page.goto(f"{page.url.rpartition('/')[0]}/run?lineage={lineage}")
    return page


def refresh(page):
    with page.expect_response(re.compile(r"/run\?")):
        page.evaluate("dispatchEvent(new Event('online'))")


def test_a_run_is_drawn_with_its_links_and_claims_no_proof(console_site, bank, lineage, tab, token):
    run = bank.run(lineage, actor="agent")
    order = run.delegate("screen", to=VENDOR, scope=["lookup-*"], fields={"payee": "Acme\u202e"})
    with console_site.vendor.accept(order.ref) as job:
        reply = job.reply(verdict="clear")
    result = run.receive(reply.ref)
    own = run.delegate("book", to=BANK)
    step(bank, lineage, HOSTILE, note=HOSTILE)
    refusal = step(bank, lineage, "wire", result.ref, amount=25000)
    step(bank, f"{lineage}/fees", "fee")
    page = opened(tab, token("reader"), lineage)
    expect(page.locator("#lanes div")).to_have_text([BANK, VENDOR])
    expect(page.locator(CHOSEN)).to_contain_text("waiting")
    href = page.get_by_role("link", name="Open the waiting step").get_attribute("href")
    assert href == "step?ref=" + refusal.ref.replace("@", "%40").replace(":", "%3A")
    expect(page.locator("#below a")).to_have_text("fees")
    assert page.get_attribute("#about p a", "href").startswith("evidence?lineage=bank.example")
    said = ""
    for card in page.locator(".card").all():
        card.click()
        said += page.inner_text("main")
    assert "Acme\\u202e" in said and HOSTILE in said and "verdict: clear" in said
    assert not re.search("verified|proven|proof|re-run|bundle|null|undefined", said, re.I)
    assert page.evaluate("[window.ran, document.querySelector('img')]") == [None, None]
    assert violations(page) == []
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size(PHONE)
    expect(page.locator("#lanes")).to_be_hidden()
    page.locator(".card", has_text="book").click()
    assert is_in_sight(page.locator("#panel")) and is_in_sight(page.locator(CHOSEN))
    assert (clipped(page), violations(page)) == ([], [])
    page.get_by_role("link", name="the delegated run").click()
    expect(page.locator("h1")).to_contain_text(f"{BANK}/delegated/{own.ref[-64:]}")


def test_new_steps_keep_the_selection_the_search_and_the_scroll(bank, lineage, tab, token):
    page = opened(tab, token("reader"), lineage)
    expect(page.locator(".empty")).to_contain_text("Nothing is recorded")
    nodes = many(bank, lineage, OPENS_WITH - 1)
    refresh(page)
    page.fill("#search", "step-12")
    page.click("#next")
    page.locator(CHOSEN).focus()
    page.evaluate("scrollBy(0, 150)")
    before = page.locator(CHOSEN).bounding_box()
    bank.commit(
        Proposal("outcome", lineage, "step-120", parents=[nodes[120]], record={"status": "ok"})
    )
    many(bank, lineage, 13)
    refresh(page)
    expect(page.locator("#matches")).to_have_text("2 of 12")
    expect(page.locator(CHOSEN)).to_contain_text("✓ ok")
    expect(page.locator(f"{CHOSEN}:focus mark")).to_have_text("step-12")
    expect(page.locator(".card")).to_have_count(OPENS_WITH + 12)
    assert page.locator(CHOSEN).bounding_box() == before
    page.reload()
    expect(page.locator(f"{CHOSEN} .title")).to_have_text("step-120")


def test_large_fields_load_when_selected_and_go_when_erased(bank, lineage, tab, token, client):
    large = step(bank, lineage, "read", text="word " * 400_000, account="DE89-3704")
    step(bank, lineage, "small", account="FR14-2004")
    reader = client(token("reader"))
    assert len(reader.get("run", params={"lineage": lineage}).content) < 20_000
    page = opened(tab, token("reader"), lineage)
    expect(page.locator("#detail")).to_contain_text("first 20,000 of 2,000,000")
    whole = reader.get(page.get_by_role("link", name="Download all").get_attribute("href"))
    assert whole.text == "word " * 400_000 and "attachment" in whole.headers["Content-Disposition"]
    bank.erase(lineage, ["account"])
    refresh(page)
    expect(page.locator("#detail")).to_contain_text("account⌫ erased")
    expect(page.locator(".card", has_text="small")).to_contain_text("1 erased")
    assert not re.search("DE89|FR14", page.inner_text("main"))
    gone = reader.get("run-field", params={"ref": large.ref, "name": "account"})
    assert gone.is_error and "was erased" in gone.text


def test_a_confined_visitor_learns_nothing_of_a_parent_outside(bank, lineage, token, client, tab):
    secret = step(bank, f"{lineage}/merger", "buy-initech", price=7)
    beside = step(bank, f"{lineage}/open/other", "quote")
    own = f"{lineage}/open/run"
    step(bank, own, "pay", secret, beside)
    confined = token("reader", lineage=f"{lineage}/open")
    reader = client(confined)
    for query in ({}, {"node": secret.ref}):
        shown = reader.get("run", params={"lineage": own, **query}).text
        assert not re.search(f"merger|initech|{secret.ref[-64:]}", shown)
    for page in ("run-fields", "run-field"):
        assert reader.get(page, params={"ref": secret.ref, "name": "price"}).status_code == 404
    for outside in (secret.lineage, lineage):
        answer = reader.get("run", params={"lineage": outside})
        assert answer.is_success and "you would need" in answer.text and "quote" not in answer.text
    page = opened(tab, confined, own)
    expect(page.locator(".card")).to_contain_text("from outside this run")
    expect(page.locator("#detail section").first).to_contain_text("outside what you may see")
    page.get_by_role("link", name=re.compile("^quote #")).click()
    expect(page.locator(f"{CHOSEN} .title")).to_have_text("quote")


def test_a_long_run_is_paged_and_an_unchanged_one_is_not_sent(bank, lineage, token, client):
    nodes, reader = many(bank, lineage, 700), client(token("reader"))

    def get(headers=None, **query):
        return reader.get("run", params={"lineage": lineage, **query}, headers=headers)

    def follow(answer, name):
        return reader.get(
            re.search(f'href="([^"]*)">{name}<', answer.text)[1].replace("&amp;", "&")
        )

    newest = get()
    assert places(newest) == (700 - OPENS_WITH, 700) and "501 to 700 of 700" in newest.text
    assert places(follow(newest, "Earlier")) == (300, 700)
    first = follow(newest, "First")
    assert (places(first), places(follow(first, "Later"))) == ((0, MOST_NODES), (MOST_NODES, 700))
    assert places(get(node=nodes[250].ref)) == (50, 450)
    assert "not in this run" in get(node="nonsense").text
    assert "stay in its own log" in get(lineage=f"{VENDOR}/work").text
    assert get(**{"from": "-1"}).status_code == 400

    step(bank, f"{lineage}-beside", "other")
    # A minute may end between two requests, but not twice.
    answers = [get({STAMP: get().headers[STAMP]}), get({STAMP: newest.headers[STAMP]})]
    assert 204 in [one.status_code for one in answers]
    for where in (lineage, f"{lineage}/below"):
        stamp = get().headers[STAMP]
        step(bank, where, "more")
        assert get({STAMP: stamp}).status_code == 200


def test_a_run_of_large_headers_comes_in_small_parts(bank, lineage, token, client):
    labels = [f"{number:0120}" for number in range(1000)]
    heavy = bank.commit_many(Proposal("tool", lineage, "read", labels=labels) for _ in range(24))
    last = step(bank, f"{lineage}/sum", "sum", *heavy)
    reader = client(token("reader"))

    def get(**query):
        answer = reader.get("run", params={"lineage": lineage, **query})
        assert len(answer.content) < 2_000_000
        return answer

    assert places(get())[1] == 24
    assert places(get(node=heavy[15].ref))[0] == 15
    end = 0
    while end < 24:
        start, later = places(get(**{"from": end}))
        assert start == end < later
        end = later
    # What there was no room to look up is not called hidden.
    parents = drawn(get(lineage=last.lineage))["rows"][0]["node"]["parents"]
    assert "not-looked-up" in parents and "unreadable" not in parents


def test_a_large_reply_goes_when_erased_in_another_run(console_site, bank, lineage, tab, token):
    run = bank.run(f"{lineage}/ask")
    with console_site.vendor.accept(run.delegate("screen", to=VENDOR).ref) as job:
        reply = job.reply(account="DE89-3704", text="word " * 2000)
    run.receive(reply.ref)
    step(bank, f"{lineage}/pay", "pay", reply.ref)
    page = opened(tab, token("reader"), f"{lineage}/pay")
    expect(page.locator("#detail")).to_contain_text("DE89-3704")
    bank.erase(run.lineage, ["account"])
    step(bank, f"{lineage}/pay", "next")
    refresh(page)
    expect(page.locator("#detail")).to_contain_text("account⌫ erased")
    assert "DE89" not in page.inner_text("main")


def test_a_traces_data_flow_is_told_from_its_nesting(bank, lineage, tab, token, shared):
    imported = import_file(bank, shared / "samples/traces/openai-content-in-logs.json", lineage)
    page = opened(tab, token("reader"), imported.summary.runs[0])
    expect(page.locator(".edge path:not(.nesting)")).to_have_count(2)
    expect(page.locator(".card").nth(2)).to_contain_text("read from messages")
    page.locator(".card").last.click()
    expect(page.locator("#detail")).to_contain_text("Ran inside agent_run")
    sources = page.locator("#detail dt:has-text('rests on') + dd")
    expect(sources).to_contain_text("get_weather")
    expect(sources).not_to_contain_text("agent_run")
