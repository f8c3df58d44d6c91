"""Whole runs, lists of runs and governance, from one owner or fetched from several."""

import pytest

import fednode
from fednode import Proposal
from fednode.peer.directory import init_directory
from tests.support.audited import Audit, only_served, refs
from tests.support.governed import policy  # noqa: F401
from tests.support.members import Members, command
from tests.support.peers import BANK, VENDOR, eventually
from tests.support.sites import Site, rejected


def test_a_preview_is_what_leaves(bank, run, audit):
    with run.step("tool", "work", {"a": "open", "b": b"\xff", "c": "shut"}) as step:
        step.output(a=1)
    scope = {"reveal_all": True, "withhold": ["c"]}
    summary, nodes = bank.preview(run.lineage, **scope)
    assert not audit.out.exists()
    assert bank.disclose(run.lineage, out=audit.out, **scope) == summary
    assert (summary.opened, summary.withheld, summary.runs) == (["a", "b"], ["c"], [run.lineage])
    shown = audit.verify(expect=run.lineage).nodes
    assert {n.ref: (n.fields, n.withheld) for n in nodes} == {
        n.ref: (n.fields, n.withheld) for n in shown
    }


def test_a_short_ref_is_enough_for_its_owner(bank, run, audit):
    step = run.commit("tool", "work", {"a": 1})
    digits = step.header.ref.id.hex()[:10]
    for short in (digits, f"{BANK}@{digits}", f"{BANK}@sha256:{digits}"):
        bank.disclose(short, out=audit.out)
        assert audit.left() == refs(step)
    grant = audit.grant(ref=digits)
    assert bank.grants()[-1]["terms"]["ref"] == step.ref
    assert "short ref" in str(audit.refused(digits, grant))
    assert bank.erase(digits, ["a"]).records[0].parents == [step.ref]


def test_runs_are_listed_or_proven_absent(bank, lineage, audit):
    runs = [f"{lineage}/a", f"{lineage}/b/c"]
    bank.commit_many(Proposal("tool", run, "work") for run in [*runs, f"{lineage}-hidden"])
    bank.disclose(lineage, lineage + "/", out=audit.out, show="runs")
    report = audit.verify(expect_runs=[lineage])
    assert (report.verdict, sorted(report.listed), report.nodes) == ("verified", runs, [])
    assert b"hidden" not in audit.out.read_bytes()
    assert not audit.verify(expect_absent=[runs[0]])
    bank.disclose(f"{lineage}/none", out=audit.out, show="runs")
    assert audit.verify(expect_absent=[f"{lineage}/none"])
    with rejected(bank, "invalid-input"):
        bank.disclose(lineage, out=audit.out, show="everything")


@only_served
def test_a_fetch_follows_delegations(site, bank, run, audit):
    local = bank.accept(run.delegate("check"), actor="clerk")
    remote = site.vendor.accept(local.delegate("screen", to=VENDOR), actor="screener")
    work = [remote.commit("tool", "lookup"), remote.reply(), local.commit("tool", "note")]
    idle = [run.delegate("idle", to=to) for to in (BANK, VENDOR)]
    own, delegated = audit.grant(run.lineage), audit.grant(f"{BANK}/delegated")
    theirs = audit.grant(f"{VENDOR}/delegated", by=site.vendor)
    for grants in ([own, delegated, theirs], [audit.grant(BANK), theirs]):
        fetched = audit.fetch(run.lineage, *grants)
        assert (fetched.report.verdict, fetched.gaps) == ("verified", [])
        assert refs(*work) <= audit.left()
        assert "delegation-not-followed" not in [one.code for one in fetched.report.not_checked]
    never = f"{VENDOR}/delegated/{idle[1].header.ref.id.hex()}"
    assert audit.verify(expect_absent=[never])

    partial = audit.grant(f"{VENDOR}/delegated", by=site.vendor, kinds=["tool"])
    for more in ([], [partial]):
        gaps = audit.fetch(run.lineage, own, delegated, *more).gaps
        assert {(VENDOR, remote.lineage), (VENDOR, never)} <= {
            (g.partition, g.target) for g in gaps
        }


@only_served
@pytest.mark.parametrize("through", ["reply", "tool"])
def test_governance_crosses_partitions_without_the_work(site, run, audit, through):
    run.commit("prompt", "plan")
    order = run.delegate("screen", to=VENDOR)
    job = site.vendor.accept(order, actor="screener")
    holder = job.commit("prompt", "think")
    onward = job.delegate("onward")
    lookup = job.commit("tool", "lookup", parents=[onward], share_with=[BANK])
    joined = run.receive(job.reply().ref) if through == "reply" else lookup
    run.commit("tool", "note", parents=[joined])
    move = run.transition("payments")
    wire = run.commit("tool", "pay")
    grants = audit.grant(run.lineage), audit.grant(job.lineage, by=site.vendor)
    fetched = audit.fetch(wire, *grants, show="governance")
    assert (fetched.report.verdict, fetched.gaps) == ("verified", [])
    assert audit.left() == refs(order, holder, onward, move, wire)
    fetched = audit.fetch(wire, grants[0], show="governance")
    assert fetched.report.verdict == "insufficient"
    assert [gap.partition for gap in fetched.gaps] == [VENDOR]


@pytest.mark.parametrize("site", ["embedded"], indirect=True)
def test_a_prefix_needs_the_partition_that_was_split_off_it(tmp_path):
    top, split = f"{BANK}/payments", f"{BANK}/payments/eu"
    with Members(tmp_path, [BANK]) as members:
        members.serve(BANK)
        ref = command("federation", "handover", split, "-C", members[BANK])["ref"]
        init_directory(members[split], split, admin_key=members[BANK] / "keys/admin.key")
        members.draft(split, options=["--handover", f"{split}={ref}"])
        members.sign(BANK, split)
        command("federation", "join", members.next, "-C", members[split])
        members.join(BANK)
        members.serve(split)
        with fednode.connect(members[BANK]) as bank, fednode.connect(members[split]) as eu:
            audit = Audit(Site(members, bank, eu), tmp_path)
            bank.commit(Proposal("tool", f"{top}/a", "work"))
            eu.commit(Proposal("tool", f"{split}/b", "work"))
            eventually(lambda: bank.anchor(unwitnessed=True).witnessed)
            own, theirs = audit.grant(top), audit.grant(split, by=eu)
            for show in ("nodes", "runs"):
                alone = audit.fetch(top, own, show=show)
                assert alone.report.verdict == "insufficient"
                assert [gap.partition for gap in alone.gaps] == [split]
                both = audit.fetch(top, own, theirs, show=show)
                assert (both.report.verdict, both.gaps) == ("verified", [])
                assert {f"{top}/a", f"{split}/b"} <= both.report.listed.keys()
            audit.fetch(f"{split}/none", own, theirs, show="runs")
            assert audit.verify(expect_absent=[f"{split}/none"])
