"""Tokens, anchors, disclosures, grants and fetches, against served peers."""

import json
import os
import pty
import select
import stat
import sys
from contextlib import redirect_stderr

import pytest

import fednode
from fednode.cli.progress import progress
from fednode.daemon.local import LocalFederation
from tests.support.members import command
from tests.support.peers import BANK, VENDOR, cli, eventually

RUN = f"{BANK}/payments/run-1"


@pytest.fixture(scope="module")
def grants(paid):
    bank, vendor = paid.peers.root / "bank.grant", paid.peers.root / "vendor.grant"
    fields = ("--reveal-all", "--withhold", "account")
    cli("grant", "create", "--lineage", RUN, "--out", bank, *fields, "-C", paid.peers[BANK])
    paid.vendor.create_grant(f"{VENDOR}/delegated", out=vendor)
    return bank, vendor


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.fedproof"


def fetch(paid, target, grants, out, expect=0):
    given = [word for grant in grants for word in ("--grant", grant)]
    trust = ("--trust", paid.peers.manifest)
    return cli("fetch", target, *given, *trust, "--out", out, "--json", expect=expect)


def test_a_token_reaches_the_peer_within_its_scope(paid, lines, tmp_path):
    token = tmp_path / "agent.token"
    holder = ("--scope", "agent", "--actor", "clerk", "--lineage", f"{BANK}/run")
    cli("token", "create", *holder, "--out", token, "-C", paid.peers[BANK])
    assert stat.S_IMODE(token.stat().st_mode) == 0o600
    ref = cli("commit", "-", "--token", token, "--json", stdin=lines({})).json["ref"]
    assert paid.bank.get(ref).actor == "clerk"
    assert [row["ref"] for row in cli("query", "--token", token, "--json").rows] == [ref]
    wider = tmp_path / "wider.token"
    done = cli("token", "create", *holder, "--out", wider, "--token", token, expect=2)
    assert "error[forbidden]" in done.err
    assert not wider.exists()


def test_an_anchor_gets_each_verdict(paid, bank, tmp_path):
    file = tmp_path / "anchor.txt"
    made = cli("anchor", "create", "--out", file, "-C", paid.peers[BANK], "--json").json
    assert (made["cosignatures"], made["witnessed"]) == (1, True)
    note = file.read_bytes()

    def verdict(data, code, trust=paid.peers.manifest):
        file.write_bytes(data)
        return cli("anchor", "verify", file, "--trust", trust, "--json", expect=code).json[
            "verdict"
        ]

    assert verdict(note, 0) == "verified"
    assert verdict(note.replace(b"\n%d\n" % made["size"], b"\n999\n"), 1) == "invalid"
    assert verdict(b"".join(note.splitlines(keepends=True)[:-1]), 3) == "insufficient"
    assert verdict(note, 4, bank / "federation.txt") == "untrusted"


def test_a_bundle_gets_each_verdict(paid, bank, out):
    cli("disclose", paid.wire, "--reveal", "amount", "--out", out, "-C", paid.peers[BANK])
    data = out.read_bytes()
    assert b"DE89" not in data
    assert b"hiring" not in data

    def verify(code, *more, trust=paid.peers.manifest):
        return cli("verify", out, "--trust", trust, "--json", *more, expect=code).json

    report = verify(0)
    assert report["verdict"] == "verified"
    assert {row["ref"]: row["fields"] for row in report["nodes"]}[paid.wire] == {"amount": 900}
    assert verify(3, "--expect", paid.other.ref)["verdict"] == "insufficient"
    assert verify(4, trust=bank / "federation.txt")["verdict"] == "untrusted"
    for damaged in (b"", data[: len(data) // 2], data[:-1], data.replace(b"wire", b"wirf")):
        out.write_bytes(damaged)
        report = verify(1)
        assert (report["verdict"], report["nodes"]) == ("invalid", [])
        assert report["findings"]


def test_a_real_run_is_committed_disclosed_and_verified(bank, shared, out):
    sample, run = shared / "samples/real-run.jsonl", f"{BANK}/assistant/run-1"
    given = [json.loads(line) for line in sample.read_text().splitlines()]
    refs = [row["ref"] for row in cli("commit", sample, "-C", bank, "--json").rows]
    cli("disclose", run, "--reveal-all", "--out", out, "-C", bank)
    report = cli("verify", out, "--trust", bank / "federation.txt", "--expect", run, "--json").json
    shown = {row["ref"]: row["fields"] for row in report["nodes"]}
    assert [shown[ref] for ref in refs] == [row["fields"] for row in given]


def test_a_fetch_from_two_owners_is_whole_and_writes_no_node(paid, grants, out):
    sizes = [peer.status()["size"] for peer in (paid.bank, paid.vendor)]
    assert fetch(paid, paid.wire, grants, out).json["gaps"] == []
    assert [peer.status()["size"] for peer in (paid.bank, paid.vendor)] == sizes
    report = fednode.verify(out, trust=paid.peers.manifest, expect=paid.wire)
    assert report.verdict == "verified"
    assert paid.lookup in [node.ref for node in report.nodes]
    assert b"DE89" not in out.read_bytes()
    assert b"sanctions" not in out.read_bytes()


def test_a_fetch_names_the_grant_that_it_lacked(paid, grants, out):
    done = fetch(paid, paid.wire, grants[:1], out, expect=3)
    assert "Ask vendor.example for a grant" in done.json["findings"][0]["message"]
    assert {gap["partition"] for gap in done.json["gaps"]} == {VENDOR}
    assert f"lacks the part from {VENDOR}: no grant" in done.err
    report = fednode.verify(out, trust=paid.peers.manifest, expect=paid.wire)
    assert report.verdict == "insufficient"


def test_a_grant_reaches_no_further_than_its_lineage(paid, grants, out, tmp_path):
    widened = tmp_path / "widened.grant"
    widened.write_text(json.dumps(json.loads(grants[0].read_text()) | {"lineage": BANK}))
    for target in (paid.other.ref, paid.other.lineage):
        assert "error[not-found]" in fetch(paid, target, [widened], out, expect=2).err
    assert not out.exists()


def test_a_grant_expires(paid, out, tmp_path):
    grant = tmp_path / "brief.grant"
    create = ("grant", "create", "--lineage", RUN, "--out", grant, "-C", paid.peers[BANK])
    assert "in the past" in cli(*create, "--expires", "2020-01-01", expect=2).err
    assert not grant.exists()
    cli(*create, "--expires", "2s")
    eventually(lambda: "expired at" in fetch(paid, paid.wire, [grant], out, expect=None).err)


def test_a_fetch_names_an_owner_that_is_down(paid, grants, out):
    paid.peers.stop(VENDOR)
    try:
        gaps = fetch(paid, paid.wire, grants, out, expect=3).json["gaps"]
        assert {gap["partition"] for gap in gaps} == {VENDOR}
        assert "cannot be reached" in gaps[0]["reason"]
        assert "error[unreachable]" in fetch(paid, paid.lookup, grants, out, expect=2).err
    finally:
        paid.peers.start(VENDOR, anchor_every=3600)


def test_with_no_witness_in_reach_an_anchor_must_be_forced(tmp_path, lines):
    peers, file = LocalFederation(tmp_path, [BANK, VENDOR]), tmp_path / "anchor.txt"
    cli("commit", "-", "-C", peers[BANK], stdin=lines({}))
    create = ("anchor", "create", "--out", file, "-C", peers[BANK])
    assert "error[witnesses-absent]" in cli(*create, expect=2).err
    cli(*create, "--unwitnessed")
    assert cli("anchor", "verify", file, "--trust", peers.manifest, expect=3).out.startswith(
        "insuff"
    )


def test_a_preview_an_erasure_and_a_revocation_by_short_refs(paid, out, tmp_path):
    here, grant = ("-C", paid.peers[BANK]), tmp_path / "one.grant"
    step = paid.bank.commit(fednode.Proposal("tool", f"{BANK}/cards", "a", fields={"pan": "4111"}))
    short = step.header.ref.id.hex()[:8]
    preview = command("disclose", short, "--reveal", "pan", "--preview", *here)
    assert [row["fields"] for row in preview["nodes"]] == [{"pan": "4111"}]
    made = command("grant", "create", "--ref", short, "--out", grant, *here)["ref"]
    (erased,) = command("erase", short, "--field", "pan", *here)["erased"]
    assert (erased["ref"], erased["fields"]) == (step.ref, ["pan"])
    command("grant", "revoke", made.rpartition(":")[2][:8], *here)
    assert "was revoked" in fetch(paid, step.ref, [grant], out, expect=2).err


def test_progress_shows_on_a_terminal_and_not_on_a_pipe(monkeypatch):
    monkeypatch.setattr("fednode.cli.progress._QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    stdout = sys.stdout
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as seen, open(terminal, "w") as stderr:
        with redirect_stderr(stderr), progress("Erasing"):
            shown = b""
            while b"Erasing" not in shown:
                assert select.select([seen], [], [], 60)[0]
                shown += seen.read(1000)
            assert shown.rfind(b"\x1b[?25h") > shown.rfind(b"\x1b[?25l"), "the cursor is hidden"
            assert sys.stdout is stdout
        shown = b""
        while select.select([seen], [], [], 0.1)[0]:
            shown += seen.read(1000)
        assert shown.endswith(b"\x1b[2K")
    reader, writer = os.pipe()
    with open(reader, "rb") as seen:
        with open(writer, "w") as stderr, redirect_stderr(stderr), progress("Erasing"):
            assert not select.select([seen], [], [], 0.1)[0]
        assert seen.read() == b""
