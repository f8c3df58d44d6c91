"""People sign in through npm's certified oidc-provider, in Chromium, and approve a wire."""

import json
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

import fednode
from fednode.daemon.local import LocalFederation
from tests.support.accessibility import violations
from tests.support.audited import files_holding
from tests.support.identity_providers import use_provider
from tests.support.peers import BANK, VENDOR
from tests.support.ports import free_port

PROVIDER = Path(__file__).parent / "provider"
GUIDE = (Path(__file__).parents[4] / "docs/how-to/operate/single-sign-on.md").read_text()
SECRET = "hush: 100% +"
RUN = f"{BANK}/payments/run-1"
PEOPLE = {
    "ada": {"name": "Ada Quill", "groups": ["treasury"]},
    "bo": {
        "name": "Bo Marsh",
        "groups": ["treasury"],
        "email": "bo@audit.bank.example",
        "email_verified": True,
    },
    "eve": {"name": "Eve Stray", "email": "eve@audit.bank.example", "email_verified": False},
}
READ_FORM = "Object.fromEntries(new FormData(document.querySelector('main form')))"
SEND_FORM = """async (form) =>
  (await fetch(location, { method: "POST", body: new URLSearchParams(form) })).text()"""
POLICY = """\
[[rule]]
name = "two-treasurers"
when = 'node.name == "wire"'
require = 'approved'
approvals = 2
approver = '"treasurer" in approver.roles'
reason = "A wire needs two treasurers."
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    if not (PROVIDER / "node_modules").is_dir():
        pytest.skip("needs oidc-provider: bash .ci/install-oidc-provider")
    with ExitStack() as stack:
        peers = stack.enter_context(LocalFederation(tmp_path_factory.mktemp("sso"), [BANK, VENDOR]))
        port, settings = free_port(), re.search("(request_scopes.*?)```", GUIDE, re.DOTALL)[1]
        url = use_provider(peers[BANK], f"http://localhost:{port}", settings, SECRET)
        command = ["node", "serve.js", str(port), f"{url}oidc-callback", SECRET, json.dumps(PEOPLE)]
        node = stack.enter_context(subprocess.Popen(command, cwd=PROVIDER, stdout=subprocess.PIPE))
        stack.callback(node.terminate)
        assert node.stdout.readline() == b"listening\n"
        peers.start()
        bank = stack.enter_context(fednode.connect(peers[BANK]))
        bank.set_policy(POLICY)
        yield SimpleNamespace(url=url, peers=peers, bank=bank)


@pytest.fixture
def sign_in(site, browser):
    with ExitStack() as stack:

        def as_person(login, page="inbox"):
            tab = stack.enter_context(browser.new_context()).new_page()
            tab.goto(site.url + page)
            tab.get_by_role("link", name="Sign in with your work account").click()
            tab.fill("[name=login]", login)
            tab.fill("[name=password]", "any")
            tab.get_by_role("button", name="Sign-in").click()
            tab.get_by_role("button", name="Continue").click()
            tab.wait_for_url(f"{site.url}**")
            return tab

        yield as_person


def wire(site):
    return site.bank.run(RUN, actor="agent").call("tool", "wire", lambda **_: "sent", {"amount": 9})


def test_two_people_approve_and_one_has_her_name_erased(site, sign_in, tmp_path, monkeypatch):
    with pytest.raises(fednode.Refused) as raised:
        wire(site)
    step = f"step?ref={raised.value.refusal.ref}"

    def approvals():
        return list(site.bank.query(RUN, kind="approval"))

    ada, ada_again = sign_in("ada", step), sign_in("ada", step)
    form = ada_again.evaluate(READ_FORM)
    ada.get_by_role("button", name="Approve", exact=True).click()
    ada.locator("main").get_by_text("Ada Quill").first.wait_for()
    # Her other browser now offers no button, so its form is sent as it was.
    again = ada_again.evaluate(SEND_FORM, form | {"answer": "approve", "seen": "1"})
    assert "every approval that you could give" in again
    assert len(approvals()) == len(list(site.bank.waiting(RUN))) == 1

    bo = sign_in("bo", step)
    assert violations(bo) == []
    bo.get_by_role("button", name="Approver for bank.example/payments").press("Enter")
    bo.get_by_role("button", name="Approve", exact=True).click()
    bo.locator("main article").get_by_text("Bo Marsh").first.wait_for()
    first, second = approvals()
    assert [one.fields["person"] for one in (first, second)] == ["Ada Quill", "Bo Marsh"]
    assert first.actor != second.actor
    assert wire(site) == "sent"
    assert files_holding(site.peers[BANK], [b"Ada Quill"])
    ada.goto(f"{ada.url.rpartition('/')[0]}/run?lineage={RUN}")
    expect(ada.get_by_text("by Ada Quill").first).to_be_visible()

    erase = re.search("```python(.*?)```", GUIDE, re.DOTALL)[1].replace('"bank"', f'"{BANK}"')
    monkeypatch.chdir(site.peers.root)
    for _ in range(2):
        exec(re.sub("person:[0-9a-f]+", first.actor, erase))  # noqa: S102
    assert files_holding(site.peers[BANK], [b"Ada Quill"]) == []
    assert site.bank.get(second.ref).fields["person"] == "Bo Marsh"
    folder = bo.url.partition("step?")[0]
    for page in (step, "inbox", "runs", f"run?lineage={RUN}&node={first.ref}"):
        shown = bo.request.get(folder + page)
        assert (shown.status, "Quill" in shown.text()) == (200, False), page
    assert first.actor in bo.request.get(folder + step).text()

    site.bank.anchor()
    site.bank.disclose(RUN, reveal=["person"], out=(bundle := tmp_path / "run.fedproof"))
    assert fednode.verify(bundle, trust=site.peers.manifest).verdict == "verified"
    assert first.actor.encode() in bundle.read_bytes()
    assert [name in bundle.read_bytes() for name in (b"Quill", b"Marsh")] == [False, True]


def test_an_address_that_is_not_verified_gets_nobody_in(sign_in):
    eve = sign_in("eve")
    expect(eve.get_by_role("heading")).to_have_text("You have no access to this console")
    assert violations(eve) == []
    eve.get_by_role("link", name="Use another account").click()
    eve.wait_for_selector("[name=login]")
