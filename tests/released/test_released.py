"""What release 1 stored and signed must open for ever. Never change those files to pass these."""

import json
import shutil
from pathlib import Path

import pytest

import fednode
from tests.released.rows import as_recorded
from tests.support.peers import cli
from tests.support.ports import free_address

RELEASED = Path(__file__).parent / "1"
PIN, ANCHOR = RELEASED / "federation.txt", RELEASED / "anchor.txt"
RUN = "bank.example/payments/run-42"
NO_DELEGATE = "delegation-not-followed"
*OWN, REPLY = map(json.loads, (RELEASED / "nodes.jsonl").read_text().splitlines())


def named(kind, name):
    return next(row for row in OWN if (row["kind"], row["name"]) == (kind, name))


@pytest.fixture
def directory(tmp_path):
    copy = Path(shutil.copytree(RELEASED / "peer", tmp_path / "peer"))
    # Git keeps no modes, and a peer refuses keys that others can read.
    for path in (copy / "fednode.toml", *(copy / "keys").iterdir()):
        path.chmod(0o600)
    (copy / "keys").chmod(0o700)
    return copy


def test_the_fixture_holds_what_it_is_kept_for():
    kinds = {"policy", "refusal", "approval", "delegation", "erasure", "compaction", "census"}
    assert kinds <= {row["kind"] for row in OWN}
    assert REPLY["ref"].startswith("vendor.example@sha3-512:")
    assert named("tool", "wire")["erased"] == ["account"]
    for folder, value in (("objects", bytes(range(256))), ("cold", b"kept in a pack")):
        files = [path for path in (RELEASED / "peer" / folder).rglob("*") if path.is_file()]
        assert any(value in path.read_bytes() for path in files)


def test_every_node_reads_as_recorded_and_the_store_is_sound(directory):
    with fednode.open(directory) as peer:
        rows = [node.to_json() for node in (*peer.query(), peer.get(REPLY["ref"]))]
    for row, recorded in zip(rows, [*OWN, REPLY], strict=True):
        assert as_recorded(row, recorded) == recorded
    cli("fsck", "-C", directory)


def test_it_has_no_web_port_until_its_owner_asks(directory, tmp_path):
    create = ("token", "create", "--scope=agent", "--actor=a", "-C", directory, "--out")
    assert "has no `url`" in cli(*create, tmp_path / "without").err
    assert "url" not in json.loads((tmp_path / "without").read_text())
    assert not list(directory.rglob("web.*"))

    with (directory / "fednode.toml").open("a") as settings:
        settings.write(f'[web]\nlisten = "{free_address()}"\n')
    assert cli(*create, tmp_path / "with").err == ""
    certificate = json.loads((tmp_path / "with").read_text())["url_certificate"]
    assert certificate == (directory / "keys/web.crt").read_text()


def test_the_log_goes_on_under_its_policy_and_extends_the_old_anchor(directory, tmp_path):
    bundle = tmp_path / "new.fedproof"
    with fednode.open(directory) as peer:
        plan = named("prompt", "plan")
        again = {key: plan[key] for key in ("kind", "lineage", "name", "fields", "actor")}
        assert peer.commit(fednode.Proposal(**again, key="plan#1")).ref == plan["ref"]
        run = peer.run(RUN, actor="treasury-agent")
        with pytest.raises(fednode.Refused, match="large-wires-need-a-person"):
            run.commit("tool", "wire", key="large", fields={"amount": 1001})
        small = run.commit("tool", "wire", key="small", fields={"amount": 5})
        peer.disclose("bank.example", out=bundle, reveal_all=True, since=ANCHOR)
    # The vendor's own log was not kept.
    report = fednode.verify(bundle, trust=PIN, expect=RUN, since=ANCHOR, allow=[NO_DELEGATE])
    assert (report.verdict, report.findings) == ("verified", [])
    shown = {node.ref: node.to_json()["fields"] for node in report.nodes}
    assert shown[small.ref] == {"amount": 5}
    for row in (*(row for row in OWN if "/_" not in row["lineage"]), REPLY):
        assert shown[row["ref"]] == row["fields"]
    cli("fsck", "-C", directory)


@pytest.mark.parametrize("pin", [PIN, RELEASED / "peer/federation.txt"], ids=["first", "later"])
def test_the_old_bundle_and_anchor_verify(pin):
    bundle, options = RELEASED / "run.fedproof", {"trust": pin, "expect": RUN, "since": ANCHOR}
    lacks = {NO_DELEGATE, "policy-currency"}
    short = fednode.verify(bundle, **options)
    assert (short.verdict, {one.code for one in short.findings}) == ("insufficient", lacks)
    report = fednode.verify(bundle, **options, allow=sorted(lacks))
    assert short.nodes == report.nodes
    assert (report.verdict, report.findings) == ("verified", [])
    shown = {node.ref: node for node in report.nodes}
    assert {row["ref"] for row in OWN if row["lineage"] == RUN} <= shown.keys()
    wire, plan = shown[named("tool", "wire")["ref"]], shown[named("prompt", "plan")["ref"]]
    assert (wire.fields, wire.erased, plan.withheld) == (
        {"amount": 5000},
        ["account"],
        ["question"],
    )
    cli("anchor", "verify", ANCHOR, "--trust", pin)
