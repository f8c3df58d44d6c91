"""Signing in and out, and an open page, in a browser."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from playwright.sync_api import expect

from fednode import Proposal
from tests.support.accessibility import violations
from tests.support.consoles import link_for
from tests.support.peers import eventually

SOON = {"timeout": 30_000}
LOOK_NOW = "dispatchEvent(new Event('visibilitychange'))"
REGION = """<html><body><div id="live-status"></div><main><div id="list" data-live><p id="n">{}</p>
<details><summary>More</summary>Text</details><input name="note"><a href="runs">Runs</a>
<time datetime="2026-07-01T12:00:00+00:00">2026-07-01 12:00:00 UTC</time></div></main>
<script src="assets/live.js" type="module"></script></body></html>"""


def for_anyone(page, target):
    return str(httpx.URL(page.url).join(f"/console/{target}"))


@pytest.fixture
def neighbour():
    """A server on another port of loopback, which keeps the headers that it is sent."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.heard.append(self.headers)
            self.send_error(404)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.heard, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_page_follows_the_log_until_its_token_is_revoked(console_site, tab, token, lineage):
    page = tab(token("approver", "leaver", lineage=lineage))
    assert "code" not in page.url
    console_site.bank.commit_many([Proposal("tool", lineage, "wire", fields={"amount": 5000})])
    page.evaluate(LOOK_NOW)
    expect(page.get_by_role("article")).to_contain_text("wire", **SOON)
    (row,) = (row for row in console_site.bank.tokens() if row["actor"] == "leaver")
    console_site.bank.revoke_token(row["id"])
    expect(page.get_by_role("main")).to_contain_text("token was revoked", **SOON)
    assert violations(page) == []


def test_another_port_gets_no_cookie_and_a_lured_one_cannot_post(tab, token, neighbour):
    page = tab(token("approver"))
    inbox = httpx.URL(page.url)
    with page.expect_navigation():
        page.evaluate("url => { location = url }", f"{neighbour.url}/console/inbox")
    heard = "".join(map(str, neighbour.heard))
    assert "fednode" not in heard
    assert inbox.path.split("/")[2] not in heard

    # As if the approver had pasted their address bar where an agent reads.
    page.goto(neighbour.url + inbox.path)
    cookie = next(one["Cookie"] for one in neighbour.heard if one["Cookie"])
    headers = {"Cookie": cookie, "Sec-Fetch-Site": "same-origin"}
    with httpx.Client(headers=headers, trust_env=False, timeout=60) as thief:
        key = re.search(r'name="form_key" value="(.*?)"', thief.get(inbox).text)[1]
        eventually(lambda: thief.post(inbox.join("who"), data={"form_key": key}).is_error)
        for shown in (key, f"{key}.guess"):
            assert thief.post(inbox.join("sign-out"), data={"form_key": shown}).status_code == 403


def test_an_address_for_anyone_leads_on_and_never_picks_between_people(tab, token):
    page = tab(token("approver", "ann"))
    wanted = for_anyone(page, "runs?name=wire")
    page.get_by_role("button", name="Sign out").press("Enter")
    expect(page.get_by_role("main")).to_contain_text("signed out")

    # The link is opened in this tab, and the page asked for in that and another.
    waiting = page.context.new_page()
    for one in (waiting, page):
        one.goto(wanted)
        expect(one.get_by_role("heading", level=1)).to_contain_text("Sign in")
    page.goto(link_for(token("approver", "ann")))
    for one in (waiting, page):
        expect(one).to_have_url(re.compile(r"/[0-9a-f]{32}/runs\?name=wire$"), **SOON)

    # A link that a page leads to, as from a chat, asks first.
    link = link_for(token("approver", "bob"))
    page.evaluate("url => { location = url }", link)
    expect(page).to_have_url(link.partition("?")[0], **SOON)
    page.get_by_role("button", name="Sign in as bob").click()
    expect(page.get_by_role("banner")).to_contain_text("bob")
    page.goto(wanted)
    expect(page.get_by_role("link", name="Continue as")).to_have_count(2, **SOON)
    page.get_by_role("link", name="Continue as ann").click()
    expect(page.get_by_role("banner")).to_contain_text("ann")


def test_an_update_keeps_what_the_reader_was_doing(tab, token):
    page, served = tab(token("reader"), timezone_id="Asia/Tokyo", locale="en-GB"), ["1"]

    def answer(route):
        if served[0]:
            route.fulfill(body=REGION.format(served[0]), content_type="text/html")
        else:
            route.abort()

    def change(to):
        served[0] = to
        page.evaluate(LOOK_NOW)

    page.route("**/sample", answer)
    page.goto(page.url.replace("inbox", "sample"))
    number, status = page.locator("#n"), page.locator("#live-status")
    page.get_by_text("More").click()
    page.get_by_role("textbox").fill("half a no")
    change("2")
    expect(number).to_have_text("2", **SOON)
    page.keyboard.type("te")
    expect(page.get_by_role("textbox")).to_have_value("half a note")
    expect(page.locator("details")).to_have_attribute("open", "")
    expect(page.locator("time")).to_contain_text("21:00")

    number.select_text()
    change("3")
    expect(status).to_contain_text("once no text is selected", **SOON)
    assert page.evaluate("getSelection().toString()").strip() == "2"
    page.evaluate("getSelection().empty()")
    change("")
    expect(status).to_contain_text("out of reach", **SOON)
    page.get_by_role("link").focus()
    change("4")
    expect(number).to_have_text("4", **SOON)
    expect(page.get_by_role("link")).to_be_focused()
    expect(status).to_be_empty()


def test_a_forms_result_is_not_asked_for_again(tab, token):
    page = tab(token("reader"))
    page.locator(".who [name=form_key]").evaluate("input => input.remove()")
    with page.expect_navigation():
        page.locator("form.who").evaluate("form => { form.action = 'step'; form.submit() }")
    expect(page.get_by_role("heading", level=1)).to_have_text("This is not allowed")
    with page.expect_request(lambda request: request.resource_type == "fetch") as asked:
        page.evaluate(LOOK_NOW)
    assert asked.value.url.endswith("/who")
    assert violations(page) == []
