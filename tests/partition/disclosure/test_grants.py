"""Nothing leaves past a grant's terms: no value, no name, and no sign that a node exists."""

import json

import pytest

import fednode
from fednode import Proposal
from fednode.rpc.credentials import Grant, read_credential
from fednode.sdk.client.endpoint import Remote
from fednode.v1 import api_pb2 as api
from tests.support.audited import files_holding, only_served, refs
from tests.support.governed import policy  # noqa: F401
from tests.support.peers import BANK, VENDOR, eventually
from tests.support.sites import rejected

pytestmark = only_served


def hints(grant, target, **ask):
    owner = Remote(read_credential(grant, Grant))
    request = api.FetchRequest(ask=api.Ask(targets=[target], **ask))
    first, *_ = owner.stream(request, api.FetchResponse)
    owner.close()
    return first.behind, list(first.elsewhere)


def test_a_lineage_ends_the_ancestry(bank, run, audit):
    before = bank.commit(Proposal("tool", f"{run.lineage}-hidden", "unnamed"))
    step = run.commit("tool", "work", parents=[before])
    grant = audit.grant(run.lineage, reveal_all=True)
    assert audit.fetch(step, grant).gaps[0].target == before.ref
    assert audit.left() == refs(step)
    assert b"hidden" not in audit.out.read_bytes()


def test_a_ref_gives_its_ancestors_and_their_outcomes(bank, run, audit):
    with run.step("prompt", "plan") as plan:
        pass
    aside = run.commit("tool", "aside", parents=[plan.ref])
    work = run.commit("tool", "work", parents=[plan.ref])
    later = run.commit("tool", "later")
    grant = audit.grant(ref=work)
    for target in (work, run.lineage, BANK):
        audit.fetch(target, grant)
        assert audit.left() == refs(plan, plan.outcome, work)
        assert {record.census.lineage for record in audit.records()} == {"", f"{BANK}/_policy"}
    assert {audit.refused(one, grant).code for one in (aside, later)} == {"not-found"}
    assert audit.refused(run.lineage, grant, show="runs").code == "not-found"
    with rejected(bank, "invalid-input", "is not under"):
        audit.grant(f"{run.lineage}-other", ref=work)


@pytest.mark.parametrize("where", ["grant", "fetch", "disclose"])
def test_zone_kind_and_time_select(bank, run, audit, where):
    plan = run.commit("prompt", "plan")
    move = run.transition("payments")
    with run.step("tool", "pay") as pay:
        pass
    whole = audit.grant(run.lineage)
    for only, expected in [
        ({"kinds": ["tool"]}, [pay, pay.outcome]),
        ({"zones": ["default"]}, [plan]),
        ({"after": move.time, "before": pay.outcome.time}, [move, pay]),
        ({"zones": ["payments"], "kinds": ["prompt", "zone_transition"]}, [move]),
    ]:
        if where == "grant":
            assert audit.fetch(run.lineage, audit.grant(run.lineage, **only)).gaps
        elif where == "fetch":
            assert audit.fetch(run.lineage, whole, **only).report
        else:
            bank.disclose(run.lineage, out=audit.out, **only)
        assert audit.left() == refs(*expected)
        assert audit.verify()
        assert audit.verify(expect=run.lineage).verdict == "insufficient"
    with rejected(bank, "not-found"):
        bank.disclose(plan, out=audit.out, kinds=["tool"])


@pytest.mark.parametrize(
    ("terms", "opened"),
    [
        ({}, ""),
        ({"reveal": ["a"]}, "a"),
        ({"reveal_all": True, "withhold": ["a"]}, "b"),
        ({"reveal": ["a"], "withhold": ["a"]}, ""),
    ],
)
def test_only_the_granted_fields_open(run, audit, terms, opened):
    step = run.commit("tool", "work", {name: f"value-of-{name}" for name in "ab"})
    assert audit.fetch(step, audit.grant(run.lineage, **terms)).report
    data = audit.out.read_bytes()
    assert "".join(name for name in "ab" if f"value-of-{name}".encode() in data) == opened


def test_a_cited_node_outside_the_grant_leaves_as_a_header(bank, run, audit):
    limits = bank.run(f"{run.lineage}-hidden", actor="hidden-officer")
    limit = limits.mutate("limit", 50, prior=bank.state("limit"))
    spend = run.commit("tool", "spend", {"amount": 1})
    report = audit.fetch(run.lineage, audit.grant(run.lineage, reveal_all=True)).report
    assert report.verdict == "verified" and audit.left() == refs(spend, limit)
    assert spend.ref not in report.rechecked_refs
    assert [node.encoded_fields for node in report.nodes if node == limit] == [()]
    assert spend.ref in audit.fetch(spend, audit.grant(BANK, reveal_all=True)).report.rechecked_refs
    report = audit.fetch(spend, audit.grant(BANK, kinds=["tool"], reveal_all=True)).report
    assert [node.encoded_fields for node in report.nodes if node == limit] == [()]


def test_a_filter_brings_the_header_of_the_delegation(site, run, audit):
    order = run.delegate("screen", to=VENDOR)
    job = site.vendor.accept(order, actor="screener")
    step = job.commit("tool", "lookup")
    assert audit.fetch(step, audit.grant(job.lineage, by=site.vendor, kinds=["tool"])).report
    assert audit.left() == refs(step, order)


def test_an_erasure_is_shown_only_within_the_grant(bank, run, audit):
    step = run.commit("tool", "work", {"account": "DE89"})
    (record,) = bank.erase(step, ["account"]).records
    for terms, expected in [
        ({"ref": step}, [step, record]),
        ({"kinds": ["tool"]}, [step, record]),
        ({"before": record.time}, [step]),
    ]:
        assert audit.fetch(step, audit.grant(run.lineage, **terms)).report
        assert audit.left() == refs(*expected)


def test_governance_outside_the_grant_is_not_counted_or_hinted(site, bank, run, audit):
    hidden = bank.run(f"{run.lineage}-hidden", actor="agent")
    job = site.vendor.accept(hidden.delegate("screen", to=VENDOR), actor="screener")
    job.delegate("onward")
    step = run.commit("tool", "work", parents=[hidden.receive(job.reply().ref)])
    assert hints(audit.grant(BANK), step.ref, show="governance")[1]
    for grant in (audit.grant(run.lineage), audit.grant(BANK, kinds=["tool"], after=step.time)):
        assert hints(grant, step.ref, show="governance") == (False, [])
        assert audit.fetch(step, grant, show="governance").report.verdict == "insufficient"
        assert audit.left() == refs(step)
        assert not any(record.history.event for record in audit.records())


def test_behind_tells_only_of_granted_nodes(bank, run, audit):
    run.commit("tool", "work")
    grant = audit.grant(run.lineage)
    bank.commit(Proposal("tool", f"{run.lineage}-hidden", "work"))
    assert not hints(grant, run.lineage, since=[bank.status()["size"]])[0]
    run.commit("tool", "more")
    assert hints(grant, run.lineage)[0]


@pytest.mark.parametrize("show", ["nodes", "governance"])
def test_forbidden_and_absent_look_alike(bank, run, audit, show):
    run.commit("tool", "work")
    anchored = bank.commit(Proposal("tool", f"{run.lineage}-hidden", "work"))
    grant = audit.grant(run.lineage)
    fresh = bank.commit(Proposal("tool", anchored.lineage, "work"))
    targets = [anchored, fresh, f"{BANK}@sha256:{'0' * 64}"]
    errors = [audit.refused(target, grant, show=show) for target in targets]
    assert len({(error.code, str(error), error.remedy) for error in errors}) == 1
    grant.write_text(json.dumps(json.loads(grant.read_text()) | {"lineage": BANK}))
    for listing in ("nodes", "runs"):
        lineages = (anchored.lineage, f"{BANK}/nowhere")
        assert len({str(audit.refused(one, grant, show=listing)) for one in lineages}) == 1


def test_a_grant_ends_and_every_use_is_logged(site, bank, run, audit):
    step = run.commit("tool", "work")
    brief, brief_ref = audit.grant(run.lineage, expires="0.5s"), audit.last_grant
    grant, ref = audit.grant(run.lineage), audit.last_grant
    size = bank.status()["size"]
    audit.fetch(step, grant)
    audit.refused(f"{run.lineage}/none", grant)
    assert bank.status()["size"] == size
    revocation = bank.revoke_grant(ref.rpartition(":")[2][:12])
    assert (bank.get(ref).kind, revocation.kind) == ("grant", "revocation")
    assert revocation.parents == [ref]
    assert bank.revoke_grant(ref) == revocation
    assert "was revoked" in str(audit.refused(step, grant))
    eventually(lambda: {one["ref"]: one["state"] for one in bank.grants()}[brief_ref] == "expired")
    assert f"expired at {bank.get(brief_ref).record['expires']}" in str(audit.refused(step, brief))
    log = [(row["grant"], row["targets"], row["error"]) for row in bank.access_log()]
    assert log[-4:] == [
        (ref, [step.ref], ""),
        (ref, [f"{run.lineage}/none"], "not-found"),
        (ref, [step.ref], "unauthenticated"),
        (brief_ref, [step.ref], "unauthenticated"),
    ]
    assert bank.status()["size"] == size + 1
    secrets = [read_credential(one, Grant).secret.encode() for one in (grant, brief)]
    assert files_holding(site.peers[BANK], secrets) == []


def test_a_confined_operator_grants_and_erases_only_its_own(bank, run, audit, tmp_path):
    other = bank.commit(Proposal("tool", f"{run.lineage}-hidden", "work", fields={"a": 1}))
    bank.create_token("operator", "ada", lineage=run.lineage, out=tmp_path / "token")
    with fednode.connect(tmp_path / "token") as peer:
        for target, code in ((other, "not-found"), (other.lineage, "forbidden")):
            with rejected(bank, code):
                peer.erase(target, ["a"])
        with rejected(bank, "not-found"):
            audit.grant(ref=other, by=peer)
        with rejected(bank, "forbidden"):
            audit.grant(BANK, by=peer)
        with rejected(bank, "forbidden"):
            list(peer.access_log())
