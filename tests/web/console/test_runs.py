"""The list of runs: what it shows, to whom, and how it is searched."""

import re
from datetime import timedelta
from functools import partial
from html import unescape
from unittest.mock import MagicMock
from urllib.parse import unquote
from zoneinfo import ZoneInfo

import pytest

import fednode
from fednode import Proposal
from fednode.sdk.client.runs import RunsPage
from fednode.web.console.pages import runs as runs_page
from fednode.web.console.rendering import html
from tests.support.accessibility import violations
from tests.support.peers import BANK

HOSTILE = "<img src=x>\u202e"


def listed(answer):
    assert answer.status_code == 200, answer.text
    return [unquote(one) for one in re.findall(r'href="run\?lineage=(.*?)"', answer.text)]


@pytest.fixture
def three(console_site, lineage):
    """A closed run, one with a failure and one that waits, in that order."""
    bank = console_site.bank
    done, failed, waits = (f"{lineage}/{name}" for name in ("done", "Failed", "waits"))
    run = bank.run(done, actor="clerk")
    run.call("tool", "lookup", lambda: 1)
    run.close()
    with pytest.raises(ZeroDivisionError):
        bank.run(failed, actor=HOSTILE).call("tool", HOSTILE, lambda: 1 / 0)
    with pytest.raises(fednode.Refused):
        bank.run(waits, actor="clerk").commit("tool", "wire", {"amount": 5000})
    return done, failed, waits


def test_searches_mix(three, lineage, client, token):
    done, failed, waits = three
    reader = client(token("reader"))
    assert listed(reader.get("runs"))[:3] == [waits, failed, done]
    for asked, expected in [
        ({"status": "waiting"}, [waits]),
        ({"status": "refused"}, [waits]),
        ({"status": "failed"}, [failed]),
        ({"status": "open"}, [waits, failed]),
        ({"status": "closed", "actor": " clerk "}, [done]),
        ({"name": "wire", "actor": "clerk"}, [waits]),
        ({"name": "wire", "status": "closed"}, []),
        ({"lineage": f"{lineage.rpartition('/')[2]}/FAIL"}, [failed]),
        ({"lineage": f" {lineage.capitalize()}/done/"}, [done]),
    ]:
        assert listed(reader.get("runs", params={"lineage": lineage} | asked)) == expected, asked


def test_the_peers_own_lineages_show_only_when_named(three, console_site):
    bank = console_site.bank
    assert not [run for run in bank.runs() if "/_" in run.lineage]
    assert [run.lineage for run in bank.runs(f"{BANK}/_policy")] == [f"{BANK}/_policy"]


def test_a_confined_token_sees_only_its_lineage(three, client, token, lineage):
    done, failed, _ = three
    confined = token("reader", lineage=done)
    reader = client(confined)
    for text in ("", BANK, lineage, "e"):
        assert listed(reader.get("runs", params={"lineage": text})) == [done]
    for asked in ({"lineage": failed}, {"lineage": "waits"}, {"status": "waiting"}):
        answer = reader.get("runs", params=asked)
        assert listed(answer) == [] and "You see only the runs under" in answer.text
    with fednode.connect(confined) as peer, pytest.raises(fednode.errors.Forbidden):
        peer.runs(failed)
    assert "No runs yet" in client(token("reader", lineage=f"{lineage}/none")).get("runs").text


def test_pages_hold_each_run_once_while_more_begin(console_site, client, token, lineage):
    runs = [f"{lineage}/{number}" for number in range(50)]
    console_site.bank.commit_many(Proposal("tool", run, "work") for run in runs)
    reader = client(token("reader"))
    first = reader.get("runs", params={"lineage": lineage})
    console_site.bank.commit(Proposal("tool", f"{lineage}/late", "work"))
    second = reader.get(unescape(re.search(r'href="([^"]*)" rel="next"', first.text)[1]))
    assert listed(first) + listed(second) == runs[::-1]
    assert 'rel="next"' not in second.text


def test_a_search_that_pauses_offers_to_look_further(console_site, monkeypatch):
    visit = MagicMock(peer=console_site.bank, query={"status": "open"})
    visit.page = partial(html, visit=visit)
    monkeypatch.setattr(runs_page, "page_of_runs", lambda *_: RunsPage([], 70))
    shown = runs_page.ROUTES[0].answer(visit).body.decode()
    assert 'href="runs?status=open&amp;before=70" rel="next">Look further' in shown
    assert "No run matches" not in shown


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"status": "<b>"}, "is not the status of a run"),
        ({"since": "soon"}, "is not a time"),
        ({"since": "2026-03-02T00:00", "until": "2026-03-01T00:00"}, "must be earlier"),
        ({"since": "2026-03-02T00:00", "zone": "Europe"}, "is not a time zone"),
        ({"since": "2026-03-02T00:00", "zone": "../x"}, "is not a time zone"),
        ({"lineage": f"{BANK}/a b"}, "is not a lineage"),
        ({"before": "-1"}, "names no page"),
        ({"before": "9" * 30}, "names no page"),
    ],
)
def test_a_bad_search_keeps_its_form_and_says_why(client, token, asked, words):
    answer = client(token("reader")).get("runs", params=asked)
    assert answer.status_code == 400 and words in answer.text and 'role="search"' in answer.text
    assert "<b>" not in answer.text


def test_in_a_browser(three, console_site, lineage, tab, token):
    done, _, waits = three
    zone = "Asia/Kathmandu"
    page = tab(token("reader"), timezone_id=zone, viewport={"width": 390, "height": 800})
    page.get_by_role("link", name="Runs").click()
    page.get_by_label("Lineage").focus()
    page.keyboard.type(lineage)
    with page.expect_navigation():
        page.keyboard.press("Enter")
    rows = page.locator("#runs tbody tr")
    assert rows.count() == 3 and "1 waiting for a person" in rows.first.inner_text()
    assert "<img src=x>" in rows.nth(1).inner_text() and "\u202e" not in page.content()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert violations(page) == []

    console_site.bank.run(waits).close()
    rows.first.get_by_text("Closed").first.wait_for()

    began = next(console_site.bank.runs(done)).first.time.astimezone(ZoneInfo(zone))
    for minutes, expected in ((0, 3), (10, 0)):
        page.get_by_label("From").fill(f"{began + timedelta(minutes=minutes):%Y-%m-%dT%H:%M}")
        with page.expect_navigation():
            page.get_by_role("button", name="Search").click()
        assert rows.count() == expected
    assert violations(page) == []
