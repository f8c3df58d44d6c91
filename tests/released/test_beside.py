"""An earlier release, really installed, beside today's code: its data, its clients, its peers.

To cover more, add a function to `programs.py`, and `call` it under `old` and `TODAY`.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

import fednode
from tests.released import programs
from tests.released.rows import as_recorded
from tests.released.versions import RELEASES, ROOT, TODAY, git, installed
from tests.support.peers import BANK, VENDOR

RUN = f"{BANK}/payments/run-1"


@pytest.fixture(scope="module", params=RELEASES, ids=lambda commit: commit[:7])
def commit(request):
    return request.param


@pytest.fixture(scope="module")
def old(commit):
    return installed(commit)


def assert_opens(report, rows):
    """The one judgement of evidence that an earlier release wrote, served or read."""
    # These are the codes for which the changelog gives a step.
    assert {one["code"] for one in report["findings"]} <= {
        *("policy-currency", "delegation-not-followed", "missing-node", "second-hand")
    }
    assert rows
    assert {row["ref"] for row in rows} <= {node["ref"] for node in report["nodes"]}


def report_of(finished):
    assert finished.out, finished.err
    return finished.json


def verify(version, bundle, pin, *options):
    return report_of(version.cli("verify", bundle, "--trust", pin, *options, "--json", expect=None))


def fetch(version, target, grants, pin, out):
    given = [word for grant in grants for word in ("--grant", grant)]
    command = ["fetch", target, *given, "--trust", pin, "--out", out, "--json"]
    return report_of(version.cli(*command, expect=None))


def federate(folder, versions):
    """Each member's own version makes its directory, signs and joins. Gives the manifest."""
    pin = folder / "federation.txt"
    for prefix, version in versions.items():
        version.cli("init", folder / prefix, "--prefix", prefix)
    identities = [folder / prefix / "identity.json" for prefix in versions]
    next(iter(versions.values())).cli("federation", "create", pin, *identities)
    for action in ("sign", "join"):
        for prefix, version in versions.items():
            version.cli("federation", action, pin, "-C", folder / prefix)
    return pin


def token(version, peer, scope):
    file = peer.parent / f"{scope}.token"
    version.cli("token", "create", "--scope", scope, "--actor", scope, "--out", file, "-C", peer)
    return file


def grant(version, lineage, out, *where):
    version.cli("grant", "create", "--lineage", lineage, "--reveal-all", "--out", out, *where)
    return out


def approved_wire(version, lineage, agent, approver):
    refused = version.call(programs.pay, agent, lineage)
    assert refused["rules"] == ["large-wires-need-a-person"]
    assert len(version.call(programs.approve, approver, lineage)) == 1
    paid = version.call(programs.pay, agent, lineage)
    assert paid["plan"] == refused["plan"]
    return paid["wire"]


def delegate(asker, asking, lineage, delegate_version, answering):
    """Gives the rows of both runs."""
    to = answering.name
    order = asker.call(programs.ask, asking, lineage, to)
    work = delegate_version.call(programs.answer, answering, order)
    assert asker.call(programs.receive, asking, lineage, to, work["reply"]) == {"verdict": "clear"}
    return [
        *asker.call(programs.rows, asking, lineage),
        *delegate_version.call(programs.rows, answering, work["lineage"]),
    ]


def test_each_version_imports_its_own_code(old, commit):
    files = [Path(file) for file in old.call(programs.loaded)]
    package = next(file.parent for file in files if file.match("fednode/__init__.py"))
    assert package.is_relative_to(ROOT / "build/released")
    assert package / "sdk/peer.py" in files
    for file in files:
        assert file.read_bytes() == git("show", f"{commit}:fednode/{file.relative_to(package)}")
    assert all(Path(file).is_relative_to(ROOT / "fednode") for file in TODAY.call(programs.loaded))


@pytest.fixture(scope="class")
def kept(old, tmp_path_factory):
    """Two peers that the old release made and filled, and that today's code now serves."""
    folder = tmp_path_factory.mktemp("upgraded")
    bank, vendor = folder / BANK, folder / VENDOR
    kept = SimpleNamespace(bank=bank, anchor=folder / "anchor", bundle=folder / "bundle")
    kept.pin = federate(folder, {BANK: old, VENDOR: old})
    with old.serving(bank), old.serving(vendor):
        old.call(programs.set_policy, bank)
        kept.agent, kept.approver = token(old, bank, "agent"), token(old, bank, "approver")
        kept.revoked = token(old, bank, "operator")
        newest = old.cli("token", "list", "-C", bank, "--json").rows[-1]
        old.cli("token", "revoke", newest["id"], "-C", bank)
        kept.wire = approved_wire(old, RUN, kept.agent, kept.approver)
        old.call(programs.erase, bank, kept.wire, "account")
        kept.waiting = old.call(programs.pay, kept.agent, f"{BANK}/waiting")
        kept.delegated = delegate(old, bank, f"{BANK}/screened", old, vendor)
        kept.grants = [
            grant(old, peer.name, folder / f"{peer.name}.grant", "-C", peer)
            for peer in (bank, vendor)
        ]
        old.cli("anchor", "create", "--out", kept.anchor, "-C", bank)
        old.call(programs.disclose, bank, RUN, kept.bundle)
        kept.rows = old.call(programs.rows, bank)
        kept.run = [row for row in kept.rows if row["lineage"] == RUN]
    with TODAY.serving(bank), TODAY.serving(vendor):
        yield kept
    for peer in (bank, vendor):
        TODAY.cli("fsck", "-C", peer)


class TestUpgradedInPlace:
    def test_every_node_reads_as_it_did_and_every_decision_replays(self, kept):
        rows = {row["ref"]: row for row in TODAY.call(programs.rows, kept.bank)}
        assert [as_recorded(rows[row["ref"]], row) for row in kept.rows] == kept.rows
        assert rows[kept.wire]["erased"] == ["account"]
        TODAY.cli("replay", "-C", kept.bank)

    def test_its_bundle_and_anchor_open_under_its_manifest(self, kept):
        report = verify(TODAY, kept.bundle, kept.pin, "--expect", RUN, "--since", kept.anchor)
        assert_opens(report, kept.run)
        wire = next(node for node in report["nodes"] if node["ref"] == kept.wire)
        assert (wire["fields"], wire["erased"]) == ({"amount": 5000}, ["account"])
        TODAY.cli("anchor", "verify", kept.anchor, "--trust", kept.pin)

    def test_its_grants_still_fetch(self, kept, tmp_path):
        report = fetch(TODAY, f"{BANK}/screened", kept.grants, kept.pin, tmp_path / "bundle")
        assert_opens(report, kept.delegated)

    def test_a_revoked_token_stays_revoked(self, kept):
        assert "revoked" in TODAY.cli("query", "--token", kept.revoked, expect=2).err

    def test_a_waiting_refusal_is_approved_and_retried(self, kept):
        waiting = f"{BANK}/waiting"
        assert TODAY.call(programs.pay, kept.agent, waiting) == kept.waiting
        assert len(TODAY.call(programs.approve, kept.approver, waiting)) == 1
        assert "wire" in TODAY.call(programs.pay, kept.agent, waiting)

    def test_the_log_goes_on_with_its_tokens_and_policy_and_extends_its_anchor(
        self, kept, tmp_path
    ):
        lineage, bundle = f"{BANK}/payments/run-2", tmp_path / "bundle"
        approved_wire(TODAY, lineage, kept.agent, kept.approver)
        both = [f"{BANK}/payments", "--since", kept.anchor]
        TODAY.cli("disclose", *both, "--reveal-all", "--out", bundle, "-C", kept.bank)
        report = verify(TODAY, bundle, kept.pin, "--expect", *both)
        assert report["verdict"] == "verified", report["findings"]
        assert_opens(report, [*kept.run, *TODAY.call(programs.rows, kept.bank, lineage)])


@pytest.fixture(scope="class")
def new(tmp_path_factory):
    folder = tmp_path_factory.mktemp("client")
    bank = folder / BANK
    TODAY.cli("init", bank, "--prefix", BANK, "--web", "")
    with TODAY.serving(bank):
        TODAY.call(programs.set_policy, bank)
        tokens = {one: token(TODAY, bank, one) for one in ("agent", "approver", "operator")}
        yield SimpleNamespace(bank=bank, pin=bank / "federation.txt", **tokens)
    TODAY.cli("fsck", "-C", bank)


class TestOldClient:
    def test_the_sdk(self, old, new, tmp_path):
        lineage, bundle = f"{BANK}/sdk", tmp_path / "bundle"
        wire = approved_wire(old, lineage, new.agent, new.approver)
        rows = old.call(programs.rows, new.agent, lineage)
        today = TODAY.call(programs.rows, new.agent, lineage)
        assert [as_recorded(*pair) for pair in zip(today, rows, strict=True)] == rows

        assert "account" in old.call(programs.disclose, new.operator, lineage, bundle)
        assert programs.PAYMENT["account"].encode() not in bundle.read_bytes()
        for version in (old, TODAY):
            assert_opens(verify(version, bundle, new.pin, "--expect", lineage), rows)

        file = grant(TODAY, lineage, tmp_path / "grant", "-C", new.bank)
        assert_opens(old.call(programs.fetch, lineage, file, new.pin, bundle), rows)

        assert old.call(programs.erase, new.operator, wire, "account")
        assert TODAY.cli("get", wire, "-C", new.bank, "--json").json["erased"] == ["account"]

    def test_the_command_line(self, old, new, tmp_path):
        lineage, bundle = f"{BANK}/cli", tmp_path / "bundle"
        operator, approver = ("--token", new.operator), ("--token", new.approver)
        (tmp_path / "policy.toml").write_text(programs.POLICY)
        old.cli("policy", "set", tmp_path / "policy.toml", *operator)
        assert old.cli("status", *operator, "--json").json["partition"] == BANK

        refusal = old.call(programs.pay, new.agent, lineage)["refusal"]
        waiting = old.cli("approve", "--lineage", lineage, *approver, "--json").rows
        assert [row["ref"] for row in waiting] == [refusal]
        old.cli("approve", refusal, *approver)
        wire = old.call(programs.pay, new.agent, lineage)["wire"]
        rows = old.cli("query", "--lineage", lineage, *operator, "--json").rows
        old.cli("replay", "--lineage", lineage, *operator)

        old.cli("anchor", "create", "--out", tmp_path / "anchor", *operator)
        old.cli("anchor", "verify", tmp_path / "anchor", "--trust", new.pin)
        old.cli("disclose", lineage, "--reveal-all", "--out", bundle, *operator)
        for version in (old, TODAY):
            assert_opens(verify(version, bundle, new.pin, "--expect", lineage), rows)
        file = grant(old, lineage, tmp_path / "grant", *operator)
        assert_opens(fetch(old, lineage, [file], new.pin, bundle), rows)

        old.cli("erase", wire, "--field", "account", *operator)
        assert old.cli("get", wire, *operator, "--json").json["erased"] == ["account"]


@pytest.fixture(scope="class")
def mixed(old, tmp_path_factory):
    folder, versions = tmp_path_factory.mktemp("mixed"), {BANK: TODAY, VENDOR: old}
    pin = federate(folder, versions)
    with TODAY.serving(folder / BANK), old.serving(folder / VENDOR):
        grants = []
        for prefix, version in versions.items():
            version.call(programs.set_policy, folder / prefix)
            out = folder / f"{prefix}.grant"
            grants.append(grant(version, prefix, out, "-C", folder / prefix))
        yield SimpleNamespace(folder=folder, versions=versions, pin=pin, grants=grants)
    for prefix, version in versions.items():
        version.cli("fsck", "-C", folder / prefix)


class TestMixedFederation:
    both_ways = pytest.mark.parametrize(
        ("own", "other"), [(BANK, VENDOR), (VENDOR, BANK)], ids=["new", "old"]
    )

    @both_ways
    def test_a_delegation_and_one_fetch_across_both(self, mixed, own, other, tmp_path):
        lineage, folder, versions = f"{own}/asks", mixed.folder, mixed.versions
        rows = delegate(versions[own], folder / own, lineage, versions[other], folder / other)
        assert {row["ref"].partition("@")[0] for row in rows} == {own, other}
        for prefix, version in versions.items():
            version.cli("anchor", "create", "--out", tmp_path / "anchor", "-C", folder / prefix)
        for prefix, auditor in versions.items():
            bundle = tmp_path / prefix
            assert_opens(fetch(auditor, lineage, mixed.grants, mixed.pin, bundle), rows)
            assert_opens(verify(TODAY, bundle, mixed.pin, "--expect", lineage), rows)

    @both_ways
    def test_the_other_cosigns_an_anchor(self, mixed, own, other, tmp_path):
        anchor = tmp_path / "anchor"
        mixed.versions[own].cli("anchor", "create", "--out", anchor, "-C", mixed.folder / own)
        assert f"\n\u2014 {other}/_witness " in anchor.read_text()
        for version in mixed.versions.values():
            version.cli("anchor", "verify", anchor, "--trust", mixed.pin)


def test_an_old_peer_takes_commits_in_quick_succession_though_it_has_no_streams(old, tmp_path):
    old.cli("init", tmp_path, "--prefix", BANK)
    with old.serving(tmp_path), fednode.connect(tmp_path, retry_for=0) as peer:
        refs = [peer.commit(fednode.Proposal("tool", RUN, "work")).ref for _ in range(10)]
        assert [node.ref for node in peer.query(RUN)] == refs


def test_nothing_is_withheld_through_an_old_peer(old, tmp_path):
    bank, out = tmp_path / BANK, tmp_path / "out"
    old.cli("init", bank, "--prefix", BANK)
    with old.serving(bank):
        old.call(programs.pay, bank, RUN)
        options = "--reveal-all", "--out", out, "-C", bank
        for command in ("disclose", RUN), ("grant", "create", "--lineage", RUN):
            refused = TODAY.cli(*command, *options, "--withhold", "account", expect=2)
            assert "too old to withhold" in refused.err and not out.exists()
        (made,) = TODAY.cli("grant", "list", "-C", bank, "--json").rows
        assert made["state"] == "revoked"
        TODAY.cli("disclose", RUN, *options)


def test_a_labelled_run_resumes_and_its_approval_still_works(old, tmp_path):
    old.cli("init", tmp_path, "--prefix", BANK)
    before = old.call(programs.research, tmp_path, RUN)
    assert before == {"ran": ["plan", "browse", "note"], "labels": []}
    after = TODAY.call(programs.research, tmp_path, RUN)
    assert after == {"ran": ["wire"], "labels": [f"{BANK}:web"]}
    TODAY.cli("fsck", "-C", tmp_path)


def test_an_old_release_reads_a_token_once_its_url_is_deleted(old, tmp_path):
    TODAY.cli("init", bank := tmp_path / BANK, "--prefix", BANK)
    with TODAY.serving(bank):
        file = token(TODAY, bank, "operator")
        assert "url" in old.cli("status", "--token", file, expect=2).err
        keys = json.loads(file.read_text())
        del keys["url"], keys["url_certificate"]
        file.write_text(json.dumps(keys))
        assert old.cli("status", "--token", file, "--json").json["partition"] == BANK


def test_an_old_release_reads_tokens_nodes_and_a_policy_of_no_rules(old, tmp_path):
    bank, bundle, policy = tmp_path / BANK, tmp_path / "bundle", tmp_path / "policy.toml"
    TODAY.cli("init", bank, "--prefix", BANK, "--web", "")
    with TODAY.serving(bank):
        operator = "--token", token(old, bank, "operator")
        policy.write_text("")
        assert "rule = []" in old.cli("policy", "set", policy, *operator, expect=2).err
        policy.write_text("rule = []\n")
        old.cli("policy", "set", policy, *operator)
        assert old.cli("grant", "list", "--json", *operator).rows == []
        (made,) = TODAY.cli("token", "list", "--json", *operator).rows
        TODAY.cli("token", "revoke", made["id"], "-C", bank)
        rows = old.cli("query", "--lineage", f"{BANK}/_token", "--json", "-C", bank).rows
        TODAY.cli("disclose", BANK, "--reveal-all", "--out", bundle, "-C", bank)
    assert [row["kind"] for row in rows] == ["grant", "revocation"]
    report = verify(old, bundle, bank / "federation.txt")
    assert (report["verdict"], report["findings"]) == ("verified", [])
    assert {row["ref"] for row in rows} <= {node["ref"] for node in report["nodes"]}


def test_a_chat_reaches_an_old_peer_whole(old, tmp_path):
    old.cli("init", bank := tmp_path / BANK, "--prefix", BANK)
    with old.serving(bank):
        assert TODAY.call(programs.chat, bank, RUN) is True
