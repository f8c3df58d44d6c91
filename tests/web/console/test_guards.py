"""What the console refuses, asked with no browser."""

import json
import re
import socket
import ssl
from contextlib import closing

import httpx
import pytest

from fednode import Proposal
from fednode.errors import Frozen, Overloaded, Unauthenticated, Unconfirmed
from fednode.web.console.addresses import page_or_first
from fednode.web.console.guards import MOST_FORM_BYTES
from fednode.web.console.rendering import html
from fednode.web.console.sign_in.sessions import ShortLived
from tests.support.consoles import link_for
from tests.support.json_callers import JsonCaller
from tests.support.peers import BANK, eventually


@pytest.fixture
def stranger(console_site):
    """Over HTTPS, unless it is given a whole address."""
    owner = json.loads((console_site.peers[BANK] / "owner.token").read_text())
    verify = ssl.create_default_context(cadata=owner["url_certificate"])
    with httpx.Client(base_url=owner["url"], verify=verify, trust_env=False, timeout=60) as made:
        made.plain = owner["url"].replace("https:", "http:")
        yield made


def form_key(signed_in):
    return re.search(r'name="form_key" value="(.*?)"', signed_in.get("inbox").text)[1]


def test_a_link_outlives_previews_and_works_once(stranger, token):
    link = link_for(token("reader"))
    assert stranger.head(link).status_code == 200
    for headers in (
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "none", "Sec-Purpose": "prefetch"},
        {"X-Moz": "prefetch"},
        {"Referer": "https://chat.example/"},
        {"User-Agent": "Slackbot-LinkExpanding 1.0"},
        {"User-Agent": "Mozilla/5.0 (compatible; Discordbot/2.0)"},
        {"User-Agent": "Mozilla/5.0 SkypeUriPreview Preview/0.5"},
    ):
        assert "Sign in as" in stranger.get(link, headers=headers).text
    assert stranger.post(link, headers={"Origin": "http://127.0.0.1:1"}).status_code == 403
    assert not stranger.cookies
    assert stranger.get(link).status_code == 303
    again = stranger.get(link)
    assert again.status_code == 401
    assert "has been used" in again.text


def test_a_cookie_is_for_one_folder_and_over_https_for_https_alone(stranger, token):
    answer = stranger.get(link_for(token("reader")).replace("http:", "https:"))
    inbox, cookie = answer.headers["Location"], answer.headers["Set-Cookie"]
    assert re.fullmatch("/console/[0-9a-f]{32}/inbox", inbox)
    assert {f"Path={inbox.removesuffix('inbox')}", "Secure", "HttpOnly"} < set(cookie.split("; "))
    assert stranger.get(inbox).status_code == 200
    shown = {"Cookie": cookie.partition(";")[0]}
    assert stranger.get(stranger.plain + inbox, headers=shown).status_code == 401
    assert stranger.get("/v1/nodes", headers=shown).status_code == 401
    assert stranger.post("/console/links", headers=shown).status_code == 401


def test_another_sign_ins_cookie_is_nothing_in_this_folder(client, token, stranger):
    mine, other = client(token("approver")), client(token("approver", "mallory"))
    ((name, _),), ((_, secret),) = mine.cookies.items(), other.cookies.items()
    who = mine.base_url.join("who")
    assert stranger.get(who, headers={"Cookie": f"{name}={secret}"}).status_code == 401


def test_a_token_is_not_taken_over_plain_http(stranger, token):
    bearer = {"Authorization": f"Bearer {json.loads(token('reader').read_text())['secret']}"}
    for method, path in (("POST", "/console/links"), ("GET", "/v1/nodes")):
        answer = stranger.request(method, stranger.plain + path, headers=bearer)
        assert "only over HTTPS" in answer.json()["message"]
    assert stranger.get("/", headers=bearer).json()["code"] == "not-found"


@pytest.mark.parametrize("host", ["rebound.example", "127.0.0.1.example:80", "[", ""])
def test_another_host_name_is_refused(stranger, host):
    for origin in ("", stranger.plain):
        assert stranger.get(f"{origin}/console/inbox", headers={"Host": host}).status_code == 403


@pytest.mark.parametrize("header", ["Forwarded", "Via", "X-Forwarded-For", "X-Real-IP"])
def test_a_proxy_must_reach_the_peer_over_https(stranger, token, header):
    link, relayed = link_for(token("reader")), {header: "192.0.2.7"}
    assert "A proxy must" in stranger.get(link, headers=relayed).text
    assert not stranger.cookies
    answer = stranger.get(link.replace("http:", "https:"), headers=relayed)
    assert "Secure" in answer.headers["Set-Cookie"].split("; ")


def test_a_proxy_that_speaks_http_1_0_is_known_by_that(stranger):
    with socket.create_connection((stranger.base_url.host, stranger.base_url.port), 60) as proxy:
        proxy.sendall(b"GET /console/inbox HTTP/1.0\r\nHost: localhost\r\n\r\n")
        assert b" 403 " in proxy.recv(64)


def test_a_form_is_utf_8_even_if_a_script_did_not_escape_it(console_site, client, token, lineage):
    approver, bank = client(token("approver", lineage=lineage)), console_site.bank
    bank.commit_many([Proposal("tool", lineage, "wire", fields={"amount": 5000})])
    (refusal,) = bank.query(kind="refusal", lineage=lineage)
    form = f"form_key={form_key(approver)}&answer=approve&seen=0&note=Zoë agreed"
    approver.post("step", params={"ref": refusal.ref}, content=form.encode())
    (approval,) = bank.query(kind="approval", lineage=lineage)
    assert bank.get(approval.ref).fields["note"] == "Zoë agreed"


def test_the_bare_addresses_lead_to_the_inbox(stranger):
    for path in ("/", "/console", "/console/"):
        answer = stranger.get(
            stranger.plain + path, headers={"Accept": "text/html"}, follow_redirects=True
        )
        assert (answer.url.path, answer.status_code) == ("/console/inbox", 401)


def test_every_kind_of_answer_forbids_framing(client, token):
    reader = client(token("reader"))
    for page in ("inbox", "nowhere", "assets/console.css", "../inbox"):
        headers = reader.get(page).headers
        assert "frame-ancestors 'none'" in headers["Content-Security-Policy"]
        assert headers["Cross-Origin-Resource-Policy"] == "same-origin"
        assert headers["Referrer-Policy"] == "strict-origin"


def test_a_form_needs_its_origin_its_key_and_a_small_size(client, token, stranger):
    reader, own = client(token("reader")), {"Origin": stranger.plain}
    form = {"form_key": form_key(reader)}
    for headers, data, status in (
        ({}, {}, 403),
        ({"Origin": "null"}, form, 403),
        ({"Origin": "http://127.0.0.1:1"}, form, 403),
        (own | {"Sec-Fetch-Site": "same-site"}, form, 403),
        (own, {}, 403),
        (own, {"form_key": form_key(client(token("reader")))}, 403),
        (own, form | {"note": "x" * MOST_FORM_BYTES}, 413),
    ):
        assert reader.post("sign-out", data=data, headers=headers).status_code == status
    kept = {"Cookie": "=".join(*reader.cookies.items())}
    assert "you have signed out" in reader.post("sign-out", data=form).text
    assert reader.get("inbox", headers=kept).status_code == 401


def test_an_unchanged_page_is_not_drawn_again(console_site, client, token, lineage):
    reader = client(token("reader"))

    def unchanged():
        seen = {"Fednode-Stamp": reader.get("inbox").headers["Fednode-Stamp"]}
        return reader.get("inbox", headers=seen).status_code == 204 and seen

    seen = eventually(unchanged)
    console_site.bank.run(lineage).commit("tool", "look")
    assert reader.get("inbox", headers=seen).status_code == 200


def test_a_token_pushes_out_only_its_own_links(stranger, token):
    other, greedy = link_for(token("reader")), token("reader")
    first = link_for(greedy)
    with closing(JsonCaller(greedy)) as caller:
        for _ in range(64):
            caller.send("POST", "/console/links").expect(200)
    assert [stranger.get(link).status_code for link in (other, first)] == [303, 401]


@pytest.mark.parametrize(
    ("kind", "advice"),
    [(Frozen, "fednode recover"), (Unconfirmed, "fednode confirm"), (Overloaded, "reload this")],
)
def test_an_ailing_peers_page_gives_the_next_step_and_its_reason_as_text(kind, advice):
    page = html("error.html", 503, error=kind("<b>\u202e"), home="inbox").body.decode()
    assert advice in page
    assert "&lt;b&gt;" in page
    assert "\u202e" not in page


def test_a_secret_ends_with_its_time():
    kept = ShortLived(0, "too old")
    with pytest.raises(Unauthenticated, match="too old"):
        kept.get(kept.add("value"))


def test_the_page_to_come_back_to_stays_in_the_folder():
    assert page_or_first("step?ref=a%40b") == "step?ref=a%40b"
    for hostile in ("//evil.example", "../x", "https://evil.example", "a\r\nb", "run\\..", ""):
        assert page_or_first(hostile) == "inbox"
