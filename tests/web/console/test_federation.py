"""Real peers that stop, hang and fork."""

import html
import re
import shlex
import signal
from contextlib import closing

from playwright.sync_api import expect

import fednode
from fednode.daemon.local import LocalFederation
from fednode.federation.gossip import Gossip
from fednode.web.console.paging import Slice
from tests.support.accessibility import violations
from tests.support.consoles import ConsoleClient
from tests.support.faults import peers  # noqa: F401
from tests.support.peers import BANK, NOTARY, VENDOR, cli, eventually
from tests.support.sites import NEVER


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<.*?>", " ", page.text)).split())


def commands(page):
    return "\n".join(re.findall(r'(?s)<pre class="command">(.*?)</pre>', page.text)).splitlines()


def test_it_follows_a_member_that_hangs_and_one_that_stops(peers, tab):  # noqa: F811
    peers.work("first")
    with fednode.connect(peers[BANK]) as bank:
        own, *others = bank.members()
        assert own["anchored_size"] == bank.status()["anchored_size"] and own["time"]
        assert all(own["witnesses"].values()) and set(own["witnesses"]) == {VENDOR, NOTARY}
        assert [one["partition"] for one in others] == [NOTARY, VENDOR]
    page = tab(peers[BANK] / "owner.token", viewport={"width": 390, "height": 800})
    page.get_by_role("link", name="Federation").click()
    main, card = page.get_by_role("main"), page.get_by_role("article", name=BANK)
    expect(main).to_contain_text("Nothing is wrong", timeout=30_000)
    expect(card).to_contain_text(f"{own['anchored_size']} entries")
    expect(card).to_contain_text("2 cosigned, 2 needed")

    peers.stop(NOTARY)
    expect(page.get_by_role("article", name=NOTARY)).to_contain_text("unreachable", timeout=30_000)
    expect(main).to_contain_text("Too few witnesses can cosign")
    expect(main.get_by_role("heading", name=f"{NOTARY} does not answer")).to_be_visible()
    expect(card).to_contain_text("has a problem")
    with fednode.connect(peers[BANK]) as bank:
        bank.commit(fednode.Proposal("tool", f"{BANK}/run", "second"))
        bank.anchor()
        concerns = bank.status()["concerns"]
    assert [one["code"] for one in concerns] == ["no-quorum", "unreachable"]
    said = cli("status", "-C", peers[BANK], expect=1).out
    for words in (one for each in concerns for one in (each["next_step"], *each["commands"])):
        assert words in said
        expect(main).to_contain_text(words)
    with closing(ConsoleClient(peers[BANK] / "owner.token")) as owner:
        shown = owner.submit("evidence", f"evidence?lineage={BANK}/run", lineage=f"{BANK}/run")
    assert "will find it insufficient" in shown.text and "no quorum" in shown.text

    peers.processes[VENDOR].send_signal(signal.SIGSTOP)
    try:
        page.reload()
    finally:
        peers.processes[VENDOR].send_signal(signal.SIGCONT)
    expect(card).to_contain_text("1 cosigned, 2 needed")
    expect(card.get_by_role("listitem").filter(has_text=NOTARY)).to_contain_text("has not cosigned")
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert violations(page) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_listing_the_members_calls_none(tmp_path, monkeypatch):
    called = []
    monkeypatch.setattr(Gossip, "exchange", lambda _, peer: called.append(peer.prefix))
    with fednode.open(LocalFederation(tmp_path, [BANK, VENDOR])[BANK]) as bank:
        assert len(bank.members()) == 2 and called == []
        bank.status()
        assert called == [VENDOR]


def test_a_fork_and_a_freeze_come_with_commands_that_work(peers, tmp_path):  # noqa: F811
    peers.work("early")
    old = peers.copy_bank("old")
    peers.work("one history")
    peers.stop()
    with fednode.open(old) as copy:
        copy.commit(fednode.Proposal("tool", f"{BANK}/run", "another history"))
        copy.anchor(unwitnessed=True)
    peers.start(BANK, VENDOR, anchor_every=NEVER)
    peers.restore_bank(old)

    with closing(ConsoleClient(peers[VENDOR] / "owner.token")) as vendor:
        eventually(lambda: f"{BANK} has forked" in vendor.get("federation").text)
        page = vendor.get("federation")
    assert f"{BANK} forked" in text_of(page)
    cli(*shlex.split(commands(page)[0])[1:], cwd=peers[VENDOR])
    proof = cli("verify", peers[VENDOR] / "fork.fedproof", "--trust", peers.manifest, expect=1)
    assert "fork" in proof.out

    eventually(lambda: peers.status(BANK)["frozen"])
    with closing(ConsoleClient(peers[BANK] / "owner.token")) as bank:
        page = bank.get("federation")
    assert "This peer is frozen" in page.text
    assert commands(page)[0] == "fednode recover --out recovery.txt"


def test_a_lone_member_is_told_how_to_add_one(tmp_path):
    with LocalFederation(tmp_path, [BANK]) as alone:
        alone.start(anchor_every=NEVER)
        with closing(ConsoleClient(alone[BANK] / "owner.token")) as bank:
            *drafting, sign, join = (
                shlex.split(one)[1:] for one in commands(bank.get("federation"))
            )
            for command in drafting:
                cli(*command, cwd=alone[BANK])
            for command in (sign, join):
                cli(*command, "-C", "new", cwd=alone[BANK])
                cli(*command, cwd=alone[BANK])
            after = text_of(bank.get("federation"))
    assert "2 members in version 2" in after and "Add a member" not in after


def test_a_confined_token_sees_no_count(client, token, lineage):
    assert VENDOR in client(token("reader")).get("federation").text
    page = client(token("operator", lineage=lineage)).get("federation")
    assert page.status_code == 200 and "not limited to a lineage" in page.text
    assert VENDOR not in page.text and "entries" not in page.text


def test_a_list_is_paged_from_any_start():
    pages = [Slice.of(range(5), start, 2) for start in (None, "2", "4", "5", "-1", "x", "9" * 5000)]
    assert [(list(page.rows), page.next) for page in pages[:3]] == [
        ([0, 1], 2),
        ([2, 3], 4),
        ([4], 0),
    ]
    assert pages[3:] == [pages[0]] * 4
