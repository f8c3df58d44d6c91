"""A signed-in browser whose token expires, or whose peer freezes or is restored."""

import re
import signal

import httpx

import fednode
from fednode.peer.directory import init_directory
from tests.support.operations import served
from tests.support.peers import BANK, cli, eventually

PAGES = ("inbox", "runs", "policy", "federation", "evidence", "who")
# One signal puts the peer's clock two hours ahead, and the other freezes it.
ON_SIGNALS = """
import signal, threading, time
from fednode.federation.anchoring.signer import HeadSigner

now, make = time.time_ns, HeadSigner.__init__

def make_freezable(signer, *arguments, **named):
    make(signer, *arguments, **named)
    freeze = threading.Thread(target=signer.freeze, args=["a witness holds a later head"])
    signal.signal(signal.SIGUSR2, lambda *_: freeze.start())

HeadSigner.__init__ = make_freezable
signal.signal(signal.SIGUSR1, lambda *_: setattr(time, "time_ns", lambda: now() + 7200 * 10**9))
"""


def test_a_browser_is_served_only_while_its_token_would_be(tmp_path, client):
    bank, backup = init_directory(tmp_path / "bank", BANK).path, tmp_path / "backup"
    brief, lasting = tmp_path / "brief.token", tmp_path / "lasting.token"
    with served(bank, ON_SIGNALS) as process, fednode.connect(bank) as owner:
        owner.create_token("approver", "ann", out=brief, expires="1h")
        owner.create_token("approver", "bob", out=lasting)
        cli("backup", "--out", backup, "-C", bank)
        ann, bob = client(brief), client(lasting)
        assert ann.get("inbox").status_code == 200

        process.send_signal(signal.SIGUSR1)
        eventually(lambda: "this token expired" in ann.get("inbox").text)
        assert {ann.get(page).status_code for page in PAGES} == {401}
        assert {bob.get(page).status_code for page in PAGES} == {200}

        leaving = client(lasting)
        form = {
            "form_key": re.search(r'name="form_key" value="(.*?)"', leaving.get("inbox").text)[1]
        }
        process.send_signal(signal.SIGUSR2)
        eventually(lambda: bob.get("who").is_error)
        for page in PAGES:
            assert "The peer is frozen" in bob.get(page).text
        assert "you have signed out" in leaving.post("sign-out", data=form).text

    bank.rename(tmp_path / "lost")
    backup.rename(bank)
    with served(bank), fednode.connect(bank) as owner:
        assert {bob.get(page).status_code for page in PAGES} == {401}
        assert "until an operator confirms" in cli("console", "--token", lasting, expect=2).err

        # Its owner can still look at what is wrong.
        with httpx.Client(follow_redirects=True, trust_env=False, timeout=60) as owners:
            inbox = owners.get(cli("console", "-C", bank).out.strip())
            assert inbox.status_code == 200
            assert "waits to be confirmed" in owners.get(inbox.url.join("federation")).text
        owner.confirm()
        assert bob.get("inbox").status_code == 401
