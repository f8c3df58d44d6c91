"""What is downloaded is what was shown."""

import hashlib
import html
import io
import os
import re
import shlex
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest
from playwright.sync_api import expect

import fednode
from fednode import Proposal
from fednode.daemon.local import LocalFederation
from fednode.web.console.evidence_bundle import (
    MOST_BYTES,
    MOST_NODES,
    EvidenceBundle,
    EvidenceChoice,
)
from tests.support.accessibility import violations
from tests.support.peers import BANK, VENDOR, cli

ACCOUNT = "DE89 3704 0044 0532 0130 00"
TOTAL_POLICY = """\
[[total]]
name = "amount"
when = 'node.name == "wire"'
add = 'fields.amount'
"""


@pytest.fixture
def paid(console_site, lineage):
    fields = {"amount": 750, "account": ACCOUNT, "memo": f"To {ACCOUNT}", "payee": "Acme Ltd"}
    with console_site.bank.run(lineage, actor="treasury") as run, run.step("tool", "wire", fields):
        pass
    return lineage


@pytest.fixture
def operator(client, token):
    return client(token("operator"))


def preview(operator, lineage, **choice):
    return operator.submit("evidence", f"evidence?lineage={lineage}", lineage=lineage, **choice)


def press(operator, page, **button):
    """Sends the page's own form."""
    hidden = re.findall(r'type="hidden" name="(.*?)" value="(.*?)"', page.text)
    form = {html.unescape(name): html.unescape(value) for name, value in hidden}
    origin = str(operator.base_url.join("/")).rstrip("/")
    return operator.post("evidence", data=form | button, headers={"Origin": origin})


def commands(page):
    return list(map(html.unescape, re.findall(r'<pre class="command">(.*?)</pre>', page.text)))


def test_the_download_verifies_by_the_command_shown(console_site, operator, paid, tmp_path):
    shown = preview(operator, paid, reveal="amount\r\n memo \r\n", withhold="account")
    assert "will find it verified" in shown.text
    assert ">750<" in shown.text and "treasury" in shown.text and "rule large-wires" in shown.text
    assert ACCOUNT not in shown.text and "Acme" not in shown.text
    # Another run, and a later anchor, change nothing that this bundle tells.
    console_site.bank.commit(Proposal("tool", f"{paid}-other", "browse"))
    console_site.bank.anchor()
    got = press(operator, shown, download="fedproof")
    assert ACCOUNT.encode() not in got.content and b"Acme" not in got.content
    name = re.fullmatch(r'attachment; filename="(.*)"', got.headers["Content-Disposition"])[1]
    (tmp_path / name).write_bytes(got.content)
    manifest = operator.get("manifest").content
    assert manifest == console_site.peers.manifest.read_bytes()
    (tmp_path / "federation.txt").write_bytes(manifest)
    report = cli(*shlex.split(commands(shown)[0])[1:], "--json", cwd=tmp_path).json
    assert (report["verdict"], report["runs"]) == ("verified", [paid])
    assert [one["fields"] for one in report["nodes"] if one["kind"] == "tool"] == [{"amount": 750}]


def test_the_page_is_only_ever_a_file_and_names_its_bundle(operator, paid):
    shown = preview(operator, paid, reveal="payee")
    page = press(operator, shown, download="html")
    assert page.headers["Content-Type"] == "application/octet-stream"
    assert page.headers["Content-Disposition"].startswith("attachment;")
    assert "Acme Ltd" in page.text and "Verified" in page.text and ACCOUNT not in page.text
    with ZipFile(io.BytesIO(press(operator, shown, download="zip").content)) as both:
        bundle, its_page = map(both.read, both.namelist())
    assert hashlib.sha256(bundle).hexdigest().encode() in its_page


@pytest.mark.parametrize(
    ("change", "download"),
    [
        ("grown", "fedproof"),
        ("erased", "fedproof"),
        ("erased", "html"),
        ("run under it", "zip"),
        ("more revealed", "html"),
        ("unseen", "fedproof"),
    ],
)
def test_nothing_leaves_that_was_not_shown(console_site, operator, paid, change, download):
    bank, form = console_site.bank, {}
    shown = preview(operator, paid, reveal="payee")
    if change == "erased":
        bank.erase(paid, ["payee"])
    elif change == "more revealed":
        form = {"reveal": "account"}
    elif change == "unseen":
        form = {"seen": ""}
    else:
        bank.commit(Proposal("tool", paid if change == "grown" else f"{paid}/sub", "late"))
    again = press(operator, shown, download=download, **form)
    assert again.status_code == 409 and "Content-Disposition" not in again.headers
    assert "Look again" in again.text
    assert ("Acme Ltd" in again.text) == (change != "erased")
    assert "Content-Disposition" in press(operator, again, download=download).headers


def test_another_verdict_and_other_parties_nodes_are_shown_first(console_site, operator, lineage):
    bank, vendor = console_site.bank, console_site.vendor
    with bank.run(lineage, actor="treasury") as run:
        delegation = run.delegate("price", to=VENDOR)
        with vendor.accept(delegation.ref, actor="pricer") as job:
            job.reply({"quote": "12 euros"})
        run.receive(delegation)
    shown = preview(operator, lineage, reveal="quote").text
    assert shown.index("will find it insufficient") < shown.index("Download the bundle")
    assert f"from {VENDOR}: 1 record" in shown
    assert f"from <bdi>{VENDOR}</bdi>" in shown and "pricer" in shown and "12 euros" in shown


def test_long_runs_are_paged_and_long_values_cut(console_site, operator, lineage):
    notes = [f"note {number}." for number in range(30)] + ["x" * 5000 + "the end"]
    console_site.bank.commit_many(Proposal("tool", lineage, "say", fields={"n": n}) for n in notes)
    first = preview(operator, lineage, reveal="n")
    second = press(operator, first, start="25")
    assert [note in first.text for note in notes[:30]] == [True] * 25 + [False] * 5
    assert all(note in second.text for note in notes[25:30]) and "the end" not in second.text
    (number,) = re.findall(r'name="whole" value="(\d+)"', second.text)
    assert notes[-1] in press(operator, second, whole=number).text


def test_too_many_nodes_are_refused_before_any_anchor(console_site, operator, paid):
    shown = preview(operator, paid, reveal="payee")
    bank = console_site.bank
    with bank.run(f"{paid}/sub", actor="treasury") as run:
        job = bank.accept(run.delegate("count", to=BANK).ref, actor="counter")
    # Half of them are in the work that it delegated.
    with job:
        for under in (f"{paid}/more", f"{job.lineage}/more"):
            bank.commit_many([Proposal("tool", under, "t")] * (MOST_NODES // 2))
        job.reply({})
    size = console_site.bank.status()["size"]
    assert "too large" in operator.get(f"evidence?lineage={paid}").text
    (command,) = commands(press(operator, shown, download="fedproof"))
    assert command.startswith(f"fednode disclose {paid} --reveal=payee --out ")
    assert console_site.bank.status()["size"] == size


def test_large_values_are_too_large_only_if_revealed(console_site, operator, lineage):
    for _ in range(3):
        scan = {"scan": bytes(MOST_BYTES // 3 + 1)}
        console_site.bank.commit(Proposal("tool", lineage, "read", fields=scan))
    assert "too large" in preview(operator, lineage, reveal="scan").text
    assert "will find it verified" in preview(operator, lineage).text


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_copy_outlives_its_request(console_site, operator, lineage):
    def unnamed_files():
        opened = Path(f"/proc/{console_site.peers.processes[BANK].pid}/fd").iterdir()
        return {one for one in map(os.path.realpath, opened) if one.endswith("(deleted)")}

    # Large enough for the verifier to keep it in a file.
    console_site.bank.commit(Proposal("tool", lineage, "read", fields={"scan": "x" * 2**21}))
    before = unnamed_files()
    shown = preview(operator, lineage, reveal="scan")
    assert unnamed_files() <= before
    assert press(operator, shown, download="zip").status_code == 200
    assert unnamed_files() <= before


def test_looking_at_fields_writes_nothing(console_site, operator, paid):
    size = console_site.bank.status()["size"]
    page = operator.get(f"evidence?lineage={paid}&download=fedproof")
    assert "payee" in page.text and "Acme" not in page.text
    assert console_site.bank.status()["size"] == size


@pytest.mark.parametrize("scope", ["reader", "approver", "agent"])
def test_only_an_operator_may(client, token, paid, scope):
    signed_in = client(token(scope))
    page = signed_in.get(f"evidence?lineage={paid}")
    assert page.status_code == 200 and "needs a sign-in with the scope" in page.text
    assert "payee" not in page.text
    assert signed_in.get("manifest").status_code == 403


def test_a_confined_operator_keeps_to_its_lineage(console_site, client, token, paid):
    own = f"{paid}-own"
    console_site.bank.commit(Proposal("tool", own, "browse"))
    confined = client(token("operator", lineage=own))
    shown = preview(confined, own)
    assert press(confined, shown, download="fedproof").status_code == 200
    for other in (paid, BANK, f"{BANK}/absent"):
        assert press(confined, shown, lineage=other).status_code == 403
        assert confined.get(f"evidence?lineage={other}").status_code == 403
    assert re.findall(r"<li>.*<bdi>(.*)</bdi>", confined.get("evidence").text) == [own]


def test_mistakes_are_named_and_lose_no_choice(operator, paid):
    assert "there is no run" in operator.get(f"evidence?lineage={paid}x").text
    assert operator.get("evidence?lineage=%00<b>").status_code == 400
    assert "payee" in operator.get("evidence", params={"lineage": f" B{paid[1:]}/ "}).text
    misspelt = preview(operator, paid, withhold="acount", reveal="amount").text
    assert "Did you mean &#39;account&#39;?" in misspelt
    assert 'name="field:amount" value="reveal" checked' in misspelt
    assert "No disclosed node has a field" in preview(operator, paid, reveal="amout").text


@pytest.mark.parametrize("lineage", ['a/"\r\nX: é', "-/../..", "a/" + "b" * 500])
def test_a_file_name_is_plain(lineage):
    assert re.fullmatch(r"\w[\w.-]{0,79}", EvidenceChoice(lineage).stem, re.ASCII)


def test_by_keyboard_with_hostile_fields(console_site, tab, token, lineage):
    fields = {"<i>to</i> & 100%": "<img src=x>\u202eevil", "secret": ACCOUNT}
    console_site.bank.commit(Proposal("tool", lineage, "<b>mail</b>", fields=fields))
    narrow = {"width": 390, "height": 800}
    page = tab(token("operator", lineage=lineage), viewport=narrow)

    def activate(role, name):
        target = page.get_by_role(role, name=name, exact=True).first
        target.wait_for()
        page.wait_for_load_state()
        # The fields' page is met twice, so it gets both schemes.
        page.emulate_media(color_scheme="dark" if role == "radio" else "light")
        assert violations(page) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= narrow["width"]
        for _ in range(40):
            page.keyboard.press("Tab")
            if target.evaluate("(one) => one === document.activeElement"):
                return page.keyboard.press("ArrowRight" if role == "radio" else "Enter")
        pytest.fail(f"Tab never reaches {name}")

    page.get_by_role("link", name="Evidence").click()
    page.get_by_role("textbox").fill(lineage)
    activate("button", "Choose its fields")
    activate("radio", "Closed")
    activate("button", "See what would leave")
    expect(page.get_by_role("article").first).to_contain_text("<img src=x>\\u202eevil")
    with page.expect_download() as download:
        activate("button", "Download the bundle")
    report = fednode.verify(download.value.path(), trust=console_site.peers.manifest)
    (mail,) = (node for node in report.nodes if node.kind == "tool")
    assert report and mail.withheld == ["secret"] and len(mail.fields) == 1
    page.emulate_media(color_scheme="dark")
    assert violations(page) == []
    page.get_by_role("button", name="Change the fields").click()
    expect(page.get_by_role("radio", name="Reveal").first).to_be_checked()


def test_a_totals_sums_are_shown_if_they_would_leave(client, tmp_path):
    with LocalFederation(tmp_path, [BANK]) as alone:
        alone.start()
        with fednode.connect(alone[BANK]) as bank:
            bank.set_policy(TOTAL_POLICY)
            for run, amount in (("earlier", 4000), ("paid", 321)):
                bank.commit(Proposal("tool", f"{BANK}/{run}", "wire", fields={"amount": amount}))
            fields = {"amount": 55, "total:amount": 66}
            bank.commit(Proposal("tool", f"{BANK}/quoted", "quote", fields=fields))
        owner = client(alone[BANK] / "owner.token")
        # The field and the total have one name, and the field's own button means the field.
        fields = owner.get(f"evidence?lineage={BANK}/paid").text
        (key,) = set(re.findall(r'type="radio" name="(.*?)"', fields))
        shown = preview(owner, f"{BANK}/paid", **{key: "reveal"}).text
        assert ">321<" in shown and ">4321<" not in shown
        assert ">4321<" in preview(owner, f"{BANK}/paid", reveal="total:amount").text
        # So it does in a run that adds to no total.
        fields = owner.get(f"evidence?lineage={BANK}/quoted").text
        keys = re.findall(r'type="radio" name="(.*?)"', fields)
        shown = preview(owner, f"{BANK}/quoted", **dict.fromkeys(keys, "reveal")).text
        assert ">55<" in shown and ">66<" in shown


def test_a_peer_that_lacks_an_engine_does_not_speak_for_the_auditor(tmp_path, monkeypatch):
    """As when only its evaluator has the extra."""

    def verdict():
        facts = EvidenceBundle.make(bank, EvidenceChoice(f"{BANK}/run")).facts()
        return facts.verdict, facts.lacks_engine

    with fednode.open(LocalFederation(tmp_path, [BANK])[BANK]) as bank:
        bank.set_policy('[[rule]]\nname = "a"\nlanguage = "datalog"\nrequire = "allow if true"')
        bank.commit(Proposal("tool", f"{BANK}/run", "wire"))
        assert verdict() == ("verified", False)
        monkeypatch.setitem(sys.modules, "biscuit_auth", None)
        assert verdict() == ("insufficient", True)
