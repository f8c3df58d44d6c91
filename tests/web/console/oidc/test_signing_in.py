"""A served peer and the scripted provider, with no browser."""

import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import pytest

import fednode
from fednode.daemon.local import LocalFederation
from fednode.errors import Forbidden, Unconfirmed
from fednode.partition.auth.caller import Caller
from fednode.partition.auth.people import SignedInPeople
from fednode.peer.directory_lock import SERVING
from fednode.peer.open import OpenPeer
from tests.support.identity_providers import CLIENT_SECRET, use_provider
from tests.support.peers import BANK, cli, eventually
from tests.support.ports import free_address

ALLOW = f"""\
session_seconds = 900
allow = [
  {{claim = "groups", value = "pay", scope = "approver", lineage = "{BANK}/pay", roles = ["r"]}},
  {{email_domain = "audit.example", scope = "reader"}},
]
"""
PAYER = {"name": "Ada Quill", "groups": ["pay"]}
AUDITOR = {"email": "ada@audit.example", "email_verified": True}
PSEUDONYM = "person:[0-9a-f]{16}"


@pytest.fixture(scope="module")
def site(tmp_path_factory, running_provider):
    running_provider.reset()
    with LocalFederation(tmp_path_factory.mktemp("oidc"), [BANK]) as peers:
        url = use_provider(peers[BANK], running_provider.issuer, ALLOW)
        peers.start()
        with fednode.connect(peers[BANK]) as bank:
            yield SimpleNamespace(url=url, bank=bank, log=peers.log(BANK).read_text)
        assert not re.search(
            f"(?i)Quill|ada@|{re.escape(CLIENT_SECRET)}", peers.log(BANK).read_text()
        )


def new_browser(url):
    return httpx.Client(
        base_url=url, follow_redirects=True, trust_env=False, timeout=60, verify=False
    )


@pytest.fixture
def visitor(site):
    with new_browser(site.url) as client:
        yield client


def way_back(visitor, scripted, **query):
    started = visitor.get("oidc", params=query, follow_redirects=False)
    return scripted.authorize(started.headers["Location"])


def who(visitor, landed):
    return visitor.get(landed.url.join("who")).json()


@pytest.mark.parametrize(
    ("asked", "landing"), [("runs?name=a+b%26", "runs?name=a+b%26"), ("//127.0.0.1:1/", "inbox")]
)
def test_a_person_lands_where_they_were_going(visitor, scripted, asked, landing):
    scripted.claims = PAYER
    landed = visitor.get(way_back(visitor, scripted, next=asked))
    assert re.fullmatch(f"/console/[0-9a-f]+/{re.escape(landing)}", landed.url.raw_path.decode())
    assert who(visitor, landed) == {
        "name": "Ada Quill",
        "scope": "approver",
        "lineage": f"{BANK}/pay",
    }


def test_somebody_who_matches_nothing_is_told_and_the_log_says_why(site, visitor, scripted):
    scripted.claims = {"name": "<b>Ada Quill", "groups": ["Quill"], "email": "ada@audit.example"}
    page = visitor.get(way_back(visitor, scripted))
    assert (page.status_code, list(visitor.cookies)) == (403, [])
    assert "&lt;b&gt;Ada Quill" in page.text
    assert (
        f"{re.search(PSEUDONYM, page.text)[0]} was turned away by oidc.allow: entry 1: the claim "
        "groups lacks the value; entry 2: the provider sent no verified email"
    ) in site.log()


def test_somebody_with_two_kinds_of_rights_chooses_once(site, visitor, scripted):
    scripted.claims = PAYER | AUDITOR
    page = visitor.get(way_back(visitor, scripted))
    _, reader = (one.replace("&amp;", "&") for one in re.findall('formaction="(.*?)"', page.text))
    assert visitor.post(reader, headers={"Origin": "http://127.0.0.1:1"}).status_code == 403
    own = {"Origin": site.url.removesuffix("/console/")}
    assert who(visitor, visitor.post(reader, headers=own))["scope"] == "reader"
    assert visitor.post(reader, headers=own).status_code == 401


def test_the_way_back_works_once_and_only_in_the_browser_that_set_out(site, visitor, scripted):
    scripted.claims = PAYER
    back, second_tab = way_back(visitor, scripted), way_back(visitor, scripted)
    with new_browser(site.url) as other:
        way_back(other, scripted)
        assert other.get(back).status_code == 401
    for wrong in (back[:-1], back.partition("&state")[0], back + "é"):
        assert visitor.get(wrong).status_code == 401
    assert "/token" not in scripted.asked
    kept = httpx.Cookies(visitor.cookies)
    assert [visitor.get(one).status_code for one in (back, back, second_tab)] == [200, 401, 200]
    visitor.cookies = kept
    assert visitor.get(back).status_code == 401


def test_a_code_is_of_no_use_in_another_sign_in(site, visitor, scripted):
    scripted.claims = PAYER
    stolen, own = (way_back(visitor, scripted).partition("&") for _ in range(2))
    assert visitor.get(f"{stolen[0]}&{own[2]}").status_code == 401
    assert "the token endpoint answered 400: invalid_grant" in site.log()


def test_the_providers_refusal_is_shown_without_its_words(visitor, scripted):
    back = re.sub(
        "code=[^&]*", "error=access_denied&error_description=Quill", way_back(visitor, scripted)
    )
    page = visitor.get(back)
    assert (page.status_code, "access_denied" in page.text, "Quill" in page.text) == (
        401,
        True,
        False,
    )


def test_a_stuck_provider_holds_up_no_commit_and_no_page(site, visitor, scripted):
    scripted.claims, over = PAYER, threading.Event()
    inbox = visitor.get(way_back(visitor, scripted)).url
    backs, scripted.asked = [way_back(visitor, scripted) for _ in range(6)], []
    scripted.instead["/token"] = lambda: (over.wait(60), (500, b""))[1]
    with ThreadPoolExecutor(6) as pool:
        stuck = [pool.submit(visitor.get, back) for back in backs]
        eventually(lambda: scripted.asked.count("/token") == 4)
        site.bank.run(f"{BANK}/pay/1", actor="agent").call("tool", "look", lambda: 1)
        assert visitor.get(inbox).status_code == 200
        assert not any(one.done() for one in stuck)
        over.set()
    assert {one.result().status_code for one in stuck} == {503}


def test_no_token_and_no_owner_takes_a_pseudonym(site, tmp_path):
    actor = "person:3f9c0a7be1d24c58"
    with pytest.raises(Forbidden, match="pseudonym"):
        site.bank.create_token("approver", actor, out=tmp_path / "a.token")
    with pytest.raises(Forbidden, match="pseudonym"):
        site.bank.run(f"{BANK}/pay/2", actor=actor).call("tool", "look", lambda: 1)


def test_a_peer_serves_while_its_provider_is_down_but_not_with_a_mistake(tmp_path):
    with LocalFederation(tmp_path, [BANK]) as peers:
        url = use_provider(peers[BANK], f"http://{free_address()}", "", secret="")
        assert "secret is missing" in cli("serve", "-C", peers[BANK], expect=None).err
        (peers[BANK] / "oidc.secret").write_text("hush")
        peers.start()
        eventually(lambda: "single sign-on: discovery: no answer" in peers.log(BANK).read_text())
        assert "nobody can get in" in peers.log(BANK).read_text()
        with new_browser(url) as visitor:
            assert visitor.get("oidc").status_code == 503
        cli("health", "-C", peers[BANK])


def test_a_sign_in_ends(tmp_path, scripted):
    scripted.claims = PAYER
    with LocalFederation(tmp_path, [BANK]) as peers:
        url = use_provider(peers[BANK], scripted.issuer, ALLOW.replace("900", "1"))
        peers.start()
        with new_browser(url.replace("http:", "https:")) as visitor:
            page = visitor.get(way_back(visitor, scripted)).url.join("who")
            eventually(lambda: "your sign-in has ended" in visitor.get(page).text)


@contextmanager
def people_of(directory):
    peer = OpenPeer(directory, SERVING)
    partition = peer.coordinator.partition
    try:
        yield SignedInPeople(partition.store, partition.events, partition.hold)
    finally:
        peer.close()


def pseudonym_in(directory):
    with people_of(directory) as people:
        return people.pseudonym("https://login.example", "u1")


def test_a_pseudonym_goes_with_the_store(tmp_path, store_url):
    with LocalFederation(tmp_path, [BANK, "other.example"]) as peers:
        peers.start(BANK)
    bank, backup = peers[BANK], tmp_path / "backup"
    # Nobody has signed in yet, and single sign-on is off.
    cli("backup", "--out", backup, "-C", bank)
    first = pseudonym_in(bank)
    assert first == pseudonym_in(backup) != pseudonym_in(peers["other.example"])
    with people_of(backup) as people:
        assert first != people.pseudonym("https://login.example", "u2")
        assert first != people.pseudonym("https://login.example/", "u1")
        with pytest.raises(Unconfirmed):
            people.current(Caller("reader", first, expires=people.after(60)))
    cli("key", "rotate", "log", "-C", bank)
    cli("migrate", "--to", store_url or "sqlite://moved.sqlite", "-C", bank)
    assert pseudonym_in(bank) == first
    assert pseudonym_in(shutil.copytree(bank, tmp_path / "standby")) == first
