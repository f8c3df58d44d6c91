"""The runs of a period, from served peers, across a change of the log's key."""

import time
from types import SimpleNamespace

import pytest

import fednode
from fednode import Proposal
from tests.support.members import Members, command
from tests.support.peers import BANK, NOTARY, VENDOR, cli, eventually

TOP = f"{BANK}/payments"


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    with Members(tmp_path_factory.mktemp("period"), [BANK, VENDOR, NOTARY]) as members:

        def work(*runs):
            """Returns a second that starts after these were anchored."""
            for run in runs:
                members.ask(BANK, "commit", Proposal("tool", f"{TOP}/{run}", "wire"))
            eventually(lambda: members.ask(BANK, "anchor").witnessed)
            second = int(time.time()) + 1
            eventually(lambda: time.time() > second)
            return second

        members.serve(*members.listed)
        after = work("early", "both")
        before = work("both", "inside")
        work("edge")
        command("key", "rotate", "log", "-C", members[BANK])
        members.change(BANK)
        work("late")
        yield SimpleNamespace(members=members, after=after, before=before)


def active(report):
    assert report.verdict == "verified", report.findings
    (period,) = report.periods
    return {run.removeprefix(f"{TOP}/") for run in period.runs}


def test_disclose_verify_and_report(story, tmp_path):
    members, out, page = story.members, tmp_path / "list.fedproof", tmp_path / "list.html"
    period = ("--after", story.after, "--before", story.before)
    cli("disclose", TOP, "--runs", *period, "--out", out, "-C", members[BANK])
    assert b"late" not in out.read_bytes()
    report = fednode.verify(out, trust=members.manifest)
    assert (active(report), report.nodes, report.not_checked) == (
        {"both", "inside", "edge"},
        [],
        [],
    )
    checked = (out, "--trust", members.manifest, "--expect-runs", TOP)
    said = cli("report", *checked, *period, "--out", page).out
    for text in (said, page.read_text()):
        assert "witnesses" in text
        assert f"{TOP}/inside" in text
    assert f"{TOP}/early" not in said
    cli("verify", *checked, "--after", "1h", "--before", story.before, expect=3)


def test_fetch_an_early_an_open_and_an_idle_period(story, tmp_path):
    members, grant = story.members, tmp_path / "bank.grant"
    members.ask(BANK, "create_grant", TOP, out=grant)

    def fetch(**period):
        files = {"grants": [grant], "trust": members.manifest, "out": tmp_path / "list.fedproof"}
        return fednode.fetch(TOP, show="runs", **files, **period).report

    assert active(fetch(after="1h", before=story.after)) == {"early", "both", "inside"}
    assert active(fetch(after=story.before)) == {"edge", "late"}
    second = int(time.time()) + 1
    eventually(lambda: time.time() > second + 1)
    assert active(fetch(after=second, before=second + 1)) == set()
    unfinished = fetch(after=story.after, before=second + 3600)
    assert [one.code for one in unfinished.findings] == ["too-old"]

    members.ask(BANK, "create_grant", TOP, out=grant, after=story.after)
    with pytest.raises(fednode.FednodeError, match="covers nothing"):
        fetch(after=story.after)
