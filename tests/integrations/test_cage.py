"""CAGE bundles in and out, and what observed nodes may not do."""

import json
import uuid

import pytest
from typer.testing import CliRunner

import fednode
from fednode import Proposal
from fednode.cli.main import app
from fednode.graph.node import Node
from fednode.integrations.cage import import_bundle
from fednode.integrations.cage_export import export_run
from fednode.integrations.importing import import_file
from fednode.peer.directory import init_directory
from fednode.structure.topology.cage import check_bundle
from tests.support.peers import BANK
from tests.support.sites import POLICY, rejected

RUN = f"{BANK}/imported"
TOPOLOGY = {
    "terminalNode": "wire",
    "nodes": ["plan", "check", "wire"],
    "parentEdges": {"check": ["plan"], "wire": ["plan", "check"]},
}


def step_id(number):
    return str(uuid.UUID(int=0xABC0 + number, version=4))


def sample():
    steps = [
        {
            "nodeName": name,
            "stepId": step_id(number),
            "parentStepIds": [step_id(parent) for parent in reversed(range(number))],
            "timestampUtc": f"2026-01-01T00:00:0{number}.250000+00:00",
            "stateHash": "ab" * 32,
            "durationMs": 7.25,
            "signals": {"z": [1, 1.0, None], "amount": 5000, "é": "\u202e"},
            "metadata": {},
        }
        for number, name in enumerate(TOPOLOGY["nodes"])
    ]
    return {
        "terminalPath": "happy_path",
        "steps": steps,
        "threadId": "thread",
        "bundleId": step_id(9),
        "startedAt": "2026-01-01T00:00:00Z",
        "completedAt": "2026-01-01T00:00:03.0Z",
    }


def spelling(text):
    def number(digits):
        return ("number", digits)

    return json.loads(text, object_pairs_hook=list, parse_float=number, parse_int=number)


def command(*arguments, expect=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result.stdout


def exported(peer, lineage=RUN):
    return export_run(peer.query(lineage), lineage)


@pytest.fixture
def folder(tmp_path):
    return init_directory(tmp_path / "bank", BANK).path


@pytest.fixture
def peer(folder):
    with fednode.open(folder) as opened:
        opened.set_policy(POLICY)
        yield opened


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "run.json"
    path.write_text(json.dumps({"bundle": sample(), "topology": TOPOLOGY}))
    return path


def test_published_bundles_round_trip_or_are_refused(peer, shared):
    vectors = shared / "vectors/lineage"
    fixtures = sorted(vectors.glob("0*.json"))
    assert len(fixtures) == 4
    for path in fixtures:
        lineage = f"{RUN}/{path.stem}"
        import_file(peer, path, lineage)
        assert spelling(exported(peer, lineage).bundle) == spelling(path.read_text())
    for number, line in enumerate((vectors / "cases.jsonl").read_text().splitlines()):
        case, lineage = json.loads(line), f"{RUN}/{number}"
        text = json.dumps({"bundle": case["bundle"], "topology": case["topology"]})
        if case["valid"]:
            import_bundle(peer, text, lineage)
            back = exported(peer, lineage)
            assert spelling(back.bundle) == spelling(json.dumps(case["bundle"]))
            assert json.loads(back.topology or "null") == case["topology"]
        else:
            with rejected(peer, "invalid-cage-bundle"):
                import_bundle(peer, text, lineage)


@pytest.mark.parametrize("number", ["7.250", "1E+2", "-0", "0.12345678901234567890123"])
def test_spelling_survives(peer, number):
    bundle = sample()
    bundle["steps"][0]["nodeName"] = "long\0" * 200
    text = json.dumps(bundle).replace("7.25", number)
    head, plan, check, wire = import_bundle(peer, text, RUN).nodes
    assert wire.parents == [check.ref, plan.ref]
    assert head.fields["steps"] == 3
    assert spelling(exported(peer).bundle) == spelling(text)


def test_a_repeat_changes_nothing_and_another_bundle_is_an_error(peer, file):
    first = import_file(peer, file, RUN)
    pretty = json.dumps(json.loads(file.read_text()), indent=4).replace("\n", "\r\n")
    file.write_text(f"\ufeff\n{pretty}\n\n")
    assert import_file(peer, file, RUN) == first._replace(replayed=True) != first
    changed, shorter = sample(), sample()
    changed["steps"][2]["durationMs"] = 8
    shorter["steps"].pop()
    shorter["terminalPath"] = "unknown"
    for other, topology in ((changed, json.dumps(TOPOLOGY)), (shorter, None), (sample(), None)):
        with rejected(peer, "key-conflict", "already has an import"):
            import_bundle(peer, json.dumps(other), RUN, topology=topology)
    peer.commit(Proposal("tool", f"{BANK}/native", "work"))
    with rejected(peer, "key-conflict", "another run"):
        import_file(peer, file, f"{BANK}/native")


@pytest.mark.parametrize("text", ["", "[]", '{"a": 1}', '{"steps":1,"steps":2}', '{"steps":NaN}'])
def test_other_files_are_told_what_is_read(peer, file, text):
    file.write_text(text)
    with rejected(peer, "bad-file") as raised:
        import_file(peer, file, RUN)
    assert "CAGE" in raised.value.remedy


def test_the_commands(folder, file, tmp_path):
    strict = tmp_path / "topology.json"
    strict.write_text(json.dumps(TOPOLOGY | {"parentEdges": {}}))
    file.write_text(json.dumps(sample()))
    importing = ("import", file, "--lineage", RUN, "-C", folder, "--topology", strict)
    assert "ILLEGAL_EXECUTED_EDGE" in command(*importing, expect=1)
    strict.write_text(json.dumps(TOPOLOGY))
    assert "Imported 4 observed nodes" in command(*importing)
    assert "Nothing changed" in command(*importing)
    export = ("export", "graph", RUN, "-C", folder, "--format")
    assert spelling(command(*export, "cage")) == spelling(file.read_text())
    assert spelling(command(*export, "cage-topology")) == spelling(strict.read_text())


def test_an_auditor_sees_observed_and_never_admitted(peer, folder, file, tmp_path):
    nodes = import_file(peer, file, RUN).nodes
    proof, page = tmp_path / "run.fedproof", tmp_path / "page.html"
    trust = ("--trust", folder / "federation.txt")
    peer.disclose(RUN, out=proof, reveal_all=True)
    report = fednode.verify(proof, trust=trust[1])
    assert (report.verdict, report.rechecked) == ("verified", 0)
    assert "observed" in {finding.code for finding in report.not_checked}
    assert all(node.observed and node.decision is None for node in report.nodes if node in nodes)
    assert command("show", proof, *trust).count("with no decision") == 4
    why = command("why", nodes[-1].ref, "--bundle", proof, *trust)
    assert "only observed" in why
    assert "was admitted" not in why
    command("report", proof, *trust, "--out", page)
    assert "no gate judged it" in page.read_text()
    export = ("export", "graph", proof, *trust, "--format", "cage")
    assert spelling(command(*export)) == spelling(json.dumps(sample()))
    peer.disclose(RUN, out=proof, reveal_all=True, withhold=["signals"])
    with pytest.raises(fednode.FednodeError, match="not open"):
        command(*export)
    with pytest.raises(fednode.FednodeError, match="only a part"):
        export_run(nodes[:-1], RUN)


def test_a_native_run_exports_as_a_valid_bundle(peer):
    run = peer.run(RUN, actor="agent")
    with run.step("prompt", "plan", {"secret": "hunter2"}) as plan:
        plan.output(answer="hunter2")
    with pytest.raises(fednode.Refused):
        run.commit("tool", "wire", {"amount": 5000})
    run.commit("tool", "wire", {"amount": 5})
    text = exported(peer).bundle
    bundle = json.loads(text)
    assert check_bundle(bundle, None) == []
    first, second = bundle["steps"]
    assert second["parentStepIds"] == [first["stepId"]]
    assert first["signals"]["outcome"] == "ok"
    assert first["signals"]["refusals"][0]["rules"] == ["small-wires"]
    assert first["durationMs"] > 0 == second["durationMs"]
    assert "hunter2" not in text
    assert exported(peer).bundle == text


def test_times_never_invert(peer):
    first = peer.commit(Proposal("tool", RUN, "plan"))
    second = peer.commit(Proposal("tool", RUN, "check", [first]))
    second.header.core.time = 1
    assert (
        check_bundle(json.loads(export_run([first, Node(second.header)], RUN).bundle), None) == []
    )


def test_a_bound_run_exports_with_its_topology_and_takes_no_observed_node(peer):
    run = peer.run(RUN, topology=TOPOLOGY)
    run.commit("tool", "plan")
    run.commit("tool", "wire", {"amount": 5})
    back = exported(peer)
    bundle = json.loads(back.bundle)
    assert (json.loads(back.topology), bundle["terminalPath"]) == (TOPOLOGY, "happy_path")
    assert check_bundle(bundle, TOPOLOGY) == back.warnings == []
    with rejected(peer, "invalid-input", "closed or bound"):
        peer.commit(Proposal("tool", RUN, "check", observed=True))


def test_a_bound_run_with_an_approval_keeps_to_its_topology(peer):
    peer.set_policy(POLICY.replace("<= 1000", "<= 1000 || approved"))
    run = peer.run(RUN, actor="agent", topology=TOPOLOGY)
    run.commit("tool", "plan")
    with pytest.raises(fednode.Refused) as refused:
        run.commit("tool", "wire", {"amount": 5000})
    peer.approve(refused.value.refusal.ref, actor="treasurer")
    run.commit("tool", "wire", {"amount": 5000})
    bundle = json.loads(exported(peer).bundle)
    assert [step["nodeName"] for step in bundle["steps"]] == ["plan", "wire"]
    assert check_bundle(bundle, TOPOLOGY) == []


def test_observed_nodes_get_round_nothing(peer):
    def refuse(match, lineage, *parents, kind="tool", **more):
        with rejected(peer, "invalid-input", match):
            peer.commit(Proposal(kind, lineage, "wire", parents, observed=True, **more))

    secret = peer.commit(Proposal("tool", RUN, "read", zone="secret", labels=["pii"]))
    refuse("zone", RUN, secret, zone="public")
    refuse("plain", RUN, secret, clears=["pii"])
    refuse("exactly if", RUN, secret, kind="outcome")
    order = peer.run(f"{BANK}/asking").delegate("screen", to=BANK, scope=["lookup"])
    delegated = f"{BANK}/delegated/{order.ref.rpartition(':')[2]}"
    refuse("delegation", delegated, order.ref)
    refuse("delegation", delegated)
    refuse("delegation", RUN, under=order.ref)
    lookup = peer.accept(order.ref).commit("tool", "lookup")
    refuse("delegation", delegated, lookup)
    assert peer.commit(Proposal("tool", RUN, "seen", [secret], observed=True)).envelope.labels == [
        f"{BANK}:observed",
        f"{BANK}:pii",
    ]
    closed = peer.run(f"{BANK}/closed")
    closed.commit("tool", "work")
    closed.close()
    refuse("closed", closed.lineage)
