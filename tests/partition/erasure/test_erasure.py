"""After an erasure no file holds the value, its salt or a hash of it, and every proof holds."""

import hashlib
import json
import os
import subprocess
import sys

import pytest

import fednode
from fednode import Proposal
from fednode.peer.directory import init_directory
from tests.support import sites
from tests.support.audited import files_holding, only_served, refs
from tests.support.governed import policy, refusal  # noqa: F401
from tests.support.peers import BANK, VENDOR
from tests.support.sites import rejected


def secret(size=24):
    return os.urandom(size // 2).hex()


def traces(value):
    """Pieces short enough that a page's edge cannot hide them all, and the unsalted hashes."""
    digests = [hashlib.sha256(text.encode()).digest() for text in (value, json.dumps(value))]
    pieces = [value[at : at + 16].encode() for at in range(0, len(value) - 15, 2000)]
    return [*pieces, *digests, *(digest.hex().encode() for digest in digests)]


def salts(peer, audit, target, name="account"):
    peer.disclose(target, out=audit.out, reveal=[name])
    found = [f.salt for one in audit.records() for f in one.entry.body.fields if f.name == name]
    assert found
    assert all(found)
    return found


def churn(peer, lineage):
    peer.commit_many(
        Proposal("tool", f"{lineage}-other-{n % 7}", "work", fields={"text": secret(n * 4)})
        for n in range(200)
    )


@pytest.mark.parametrize("size", [24, 30_000])
@pytest.mark.parametrize("whole", [False, True], ids=["node", "lineage"])
def test_no_file_holds_what_was_erased(site, bank, run, audit, size, whole):
    fields = {"amount": 5000, "account": secret(size)}
    attempts = [refusal(run.commit, "tool", "wire", fields) for _ in range(2)]
    churn(bank, run.lineage)
    bank.approve(attempts[-1], actor="ada")
    wire = run.commit("tool", "wire", fields)
    run.close()
    churn(bank, run.lineage)
    needles = [*traces(fields["account"]), *salts(bank, audit, run.lineage)]
    assert files_holding(site.data_folder(), needles)

    erased = bank.erase(run.lineage if whole else wire, ["account"])
    assert files_holding(site.data_folder(), needles) == []
    assert {record.parents[0] for record in erased.records} == refs(*attempts, wire)
    assert erased.still_held == []
    assert (bank.get(wire).fields, bank.get(wire).erased) == ({"amount": 5000}, ["account"])
    assert list(bank.waiting(run.lineage)) == []
    assert bank.erase(wire, ["account"]).records == []
    assert audit.verify(expect=run.lineage)
    bank.disclose(run.lineage, out=audit.out, reveal_all=True)
    report = audit.verify(expect=run.lineage)
    assert (report.verdict, report.closed) == ("verified", {run.lineage: "done"})
    assert {node.ref for node in report.nodes if node.erased} == refs(*attempts, wire)


@pytest.mark.parametrize("which", [0, 1])
def test_a_retry_is_reached_and_another_step_is_only_named(bank, lineage, which):
    fields = {"account": secret()}

    def program():
        run = bank.run(lineage, actor="agent")
        run.call("tool", "send", lambda account: None, fields)
        return run

    first = bank.commit(
        Proposal("tool", lineage, "send", fields=fields, key="send#1", actor="agent")
    )
    bank.resolve(first, "retry", actor="ada")
    run = program()
    attempts = list(bank.query(lineage, kind="tool"))
    others = run.commit("tool", "send", fields), run.commit("tool", "log", {"to": f"{fields}"})
    erased = bank.erase(attempts[which], ["account"])
    assert len(attempts) == 2
    assert {record.parents[0] for record in erased.records} == refs(*attempts)
    assert set(erased.still_held) == refs(*others)


def test_a_local_delegates_copy_is_named_and_its_reply_is_reached(bank, run):
    asked, answer = secret(), secret()
    order = run.delegate("screen", fields={"account": asked})
    job = bank.accept(order, actor="clerk")
    copy = job.commit("tool", "lookup", job.request.fields)
    reply = job.reply(account=answer)
    run.receive(order)
    assert bank.erase(run.lineage, ["account"]).still_held == [copy.ref]
    assert bank.get(reply).erased == ["account"]


@only_served
@pytest.mark.parametrize("target", ["lineage", "outcome", "reply"])
def test_each_party_erases_its_own_copy(site, bank, run, audit, target):
    asked, answer = secret(), secret()
    order = run.delegate("screen", to=VENDOR, fields={"payee": asked})
    job = site.vendor.accept(order, actor="screener")
    job.commit("tool", "lookup", job.request.fields)
    reply = job.reply(account=answer)
    outcome = run.receive(reply.ref)
    needles = [*traces(answer), *traces(asked), *salts(bank, audit, run.lineage)]
    bank.erase({"lineage": run.lineage, "outcome": outcome, "reply": reply}[target], ["account"])
    bank.erase(order, all_fields=True)
    with rejected(bank, "erased"):
        run.receive(reply.ref)
    assert files_holding(site.peers[BANK], needles) == []
    assert files_holding(site.peers[VENDOR], traces(asked))
    site.vendor.erase(job.lineage, all_fields=True)
    assert files_holding(site.peers[VENDOR], needles) == []
    grants = audit.grant(run.lineage), audit.grant(job.lineage, by=site.vendor)
    fetched = audit.fetch(run.lineage, *grants)
    assert (fetched.report.verdict, fetched.gaps) == ("verified", [])
    assert refs(order, reply, outcome) <= {node.ref for node in fetched.report.nodes if node.erased}


@only_served
def test_a_step_that_rests_on_a_foreign_approval_is_erased(site, bank, run):
    theirs = site.vendor.run(f"{VENDOR}/approved", actor="agent")
    site.vendor.set_policy('[[rule]]\nname = "ask"\nrequire = \'node.name != "risky" || approved\'')
    refused = refusal(theirs.commit, "tool", "risky", by="ask")
    approval = site.vendor.commit(
        Proposal("approval", theirs.lineage, "ok", [refused], actor="ada", share_with=[BANK])
    )
    site.vendor.set_policy(sites.POLICY)
    step = run.commit("tool", "work", {"a": 1}, parents=[approval])
    assert len(bank.erase(step, ["a"]).records) == 1


def test_replay_says_what_it_could_not_check_again(bank, run):
    wire = run.commit("tool", "wire", {"amount": 5})
    bank.erase(wire, ["amount"])
    review = bank.replay(run.lineage)
    assert (review.differing, [one.node.ref for one in review.not_rechecked]) == ([], [wire.ref])


def test_a_mistake_erases_nothing(bank, run):
    step = run.commit("tool", "work", {"a": 1})
    for target, names, code, why in [
        (step, ["a", "typo"], "not-found", "no field 'typo'"),
        (f"{run.lineage}-none", ["a"], "not-found", "no node under"),
        (step, [], "invalid-input", "name the fields"),
        (next(bank.query(kind="policy")), ["source"], "invalid-input", "own events"),
    ]:
        with rejected(bank, code, why):
            bank.erase(target, names)
    assert bank.get(step).fields == {"a": 1}


KILLED_BEFORE_THE_SCRUB = """
import os, signal, sys
import fednode
from fednode.store.store import Store

peer = fednode.open(sys.argv[1])
Store.scrub = lambda _: os.kill(os.getpid(), signal.SIGKILL)
peer.erase(sys.argv[2], ["account"])
"""


@pytest.mark.parametrize("site", ["embedded"], indirect=True)
def test_the_next_open_finishes_an_erasure_that_was_killed(tmp_path, lineage):
    directory, value = init_directory(tmp_path / "bank", BANK).path, secret(30_000)
    with fednode.open(directory) as peer:
        step = peer.commit(Proposal("tool", lineage, "work", fields={"account": value}))
    command = [sys.executable, "-c", KILLED_BEFORE_THE_SCRUB, directory, step.ref]
    assert subprocess.run(command, timeout=60).returncode == -9
    assert files_holding(directory, traces(value))
    with fednode.open(directory) as peer:
        assert files_holding(directory, traces(value)) == []
        assert peer.get(step).erased == ["account"]
