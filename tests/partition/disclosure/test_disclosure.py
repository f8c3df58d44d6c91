import pytest

import fednode
from tests.support.peers import BANK, VENDOR

ACCOUNT = "DE89-3704-0044-0532"


def pay(run):
    with run.step("prompt", "plan", {"question": "Pay?"}) as plan:
        plan.output(account=ACCOUNT)
    with pytest.raises(fednode.Refused):
        run.commit("tool", "wire", {"amount": ACCOUNT[:2], "account": ACCOUNT})
    with run.step("tool", "wire", {"amount": 9, "account": ACCOUNT}) as wire:
        wire.output(receipt="TX-1")
    return wire


@pytest.mark.parametrize("whole", [True, False], ids=["lineage", "ref"])
@pytest.mark.parametrize(
    ("choice", "shown"),
    [
        ({}, {}),
        ({"reveal": ["amount"]}, {"amount": 9}),
        ({"reveal_all": True, "reveal": ["account"], "withhold": ["account"]}, {"amount": 9}),
    ],
)
def test_a_bundle_holds_no_withheld_value_and_no_other_run(
    site, run, tmp_path, whole, choice, shown
):
    for other in (f"{run.lineage}-unrelated", f"{BANK}/unrelated/{run.lineage}"):
        site.bank.run(other, actor="unrelated").commit("tool", "unrelated", {"unrelated": 1})
    wire = pay(run)
    site.bank.run(f"{run.lineage}.unrelated", parents=[wire]).commit("tool", "unrelated")
    target, out = run.lineage if whole else wire.ref, tmp_path / "bundle"
    site.bank.disclose(target, out=out, **choice)
    assert ACCOUNT.encode() not in out.read_bytes()
    assert b"unrelated" not in out.read_bytes()
    report = fednode.verify(out, trust=site.peers.manifest, expect=target)
    assert report.verdict == "verified", report.findings
    proven = [node for node in report.nodes if node.lineage == run.lineage]
    stored = list(site.bank.query(run.lineage))
    assert set(proven) == {node for node in stored if whole or node.kind != "refusal"}
    assert next(node for node in proven if node.ref == wire.ref).fields == shown


def test_an_ancestry_does_not_pass_for_the_whole_run(site, run, tmp_path):
    site.bank.disclose(pay(run).ref, out=tmp_path / "bundle")
    report = fednode.verify(tmp_path / "bundle", trust=site.peers.manifest, expect=run.lineage)
    assert report.verdict == "insufficient"


def test_a_run_that_grew_is_whole_again_at_the_next_disclosure(site, run, tmp_path):
    for name in ("first", "second"):
        node = run.commit("tool", name)
        site.bank.disclose(run.lineage, out=tmp_path / name)
        report = fednode.verify(tmp_path / name, trust=site.peers.manifest, expect=run.lineage)
        assert (report.verdict, node in report.nodes) == ("verified", True)


def test_an_auditor_fetches_from_two_owners_no_more_than_was_granted(served, lineage, tmp_path):
    bank, vendor = served.bank, served.vendor
    other = bank.run(f"{lineage}-unrelated").commit("tool", "unrelated")
    run = bank.run(lineage, actor="agent")
    order = run.delegate("screen", to=VENDOR, fields={"account": ACCOUNT})
    with vendor.accept(order, actor="screener") as job:
        job.reply(job.request.fields, verdict="clear")
    result = run.receive(order)
    grants, out = [tmp_path / "bank", tmp_path / "vendor"], tmp_path / "bundle"
    for peer, granted, path in zip((bank, vendor), (lineage, job.lineage), grants, strict=True):
        peer.create_grant(granted, out=path, reveal_all=True, withhold=["account"])
    options = {"trust": served.peers.manifest, "out": out}
    assert fednode.fetch(result.ref, grants=grants, **options).gaps == []
    report = fednode.verify(out, trust=served.peers.manifest, expect=result.ref)
    assert report.verdict == "verified", report.findings
    assert ACCOUNT.encode() not in out.read_bytes()
    assert b"unrelated" not in out.read_bytes()
    with pytest.raises(fednode.errors.NotFound):
        fednode.fetch(other.ref, grants=grants, **options)
    with pytest.raises(fednode.errors.InvalidInput, match="must be a list"):
        fednode.fetch(result.ref, grants=str(grants[0]), **options)
