"""The released interface, name by name. Outside programs rest on all that is spelt out here.

It uses public names only, and no other file of the tests. Add to it; change nothing in it.
"""

import asyncio
import io
import json
import subprocess
import sys
from contextlib import ExitStack, chdir, redirect_stdout
from importlib.metadata import entry_points
from pathlib import Path
from shlex import split
from types import SimpleNamespace
from unittest import mock

import pytest
import trio

import fednode
from tests.support.ports import free_addresses

BANK, VENDOR = "bank.example", "vendor.example"
RUN = f"{BANK}/payments/run-42"
TRUST = "--trust federation.txt"
POLICY = """
[[rule]]
name = "vendor-advice-needs-a-person"
when = 'node.kind == "tool" && node.name == "wire"'
require = '!("from:vendor.example" in labels) || fields.amount <= 1000 || approved'
reason = "A wire above 1,000 that rests on the vendor's output needs an approval."

[[gate]]
from = "default"
to = "payments"
require = 'node.actor == "treasury-agent"'
"""
NODE_NAMES = {"ref", "kind", "lineage", "name", "parents", "fields", "envelope"}


def rows(line, code=0):
    """Calls the installed entry point in this process, which saves starting Python each time."""
    (program,) = entry_points(group="console_scripts", name="fednode")
    out = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    with (
        mock.patch("sys.argv", ["fednode", *split(line), "--json"]),
        redirect_stdout(out),
        pytest.raises(SystemExit) as ended,
    ):
        program.load()()
    assert (ended.value.code or 0) == code
    return [json.loads(row) for row in out.buffer.getvalue().splitlines()]


def one(line, code=0):
    (row,) = rows(line, code)
    return row


def module(line):
    return [sys.executable, "-m", "fednode", *split(line)]


def save(name, document):
    Path(name).write_text(json.dumps(document))
    return name


def screen(vendor, ref):
    with vendor.accept(ref, actor="screener") as job:
        with job.step("tool", "lookup-payee", fields=job.request.fields) as lookup:
            lookup.output(hits=0)
        return job.reply(verdict="clear").ref


def federate():
    listen, api, web = free_addresses(3)
    one(f"init vendor --prefix {VENDOR} --hash sha3-512")
    one(
        f"init bank --prefix {BANK} --listen {listen} --api {api} --web {web} --advertise 127.0.0.1"
    )
    one("federation create federation.txt bank/identity.json vendor/identity.json")
    for action in ("sign", "join"):
        for peer in ("bank", "vendor"):
            one(f"federation {action} federation.txt -C {peer}")


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """Two served peers, and one payment that rests on the vendor's answer."""
    with ExitStack() as stack:
        stack.enter_context(chdir(tmp_path_factory.mktemp("interface")))
        federate()
        servers = []
        for peer in ("bank", "vendor"):
            command = module(f"serve --anchor-every 3600 -C {peer}")
            servers.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)))
            stack.callback(servers[-1].terminate)
        assert all(server.stdout.readline().startswith(b"ready") for server in servers)
        Path("policy.toml").write_text(POLICY)
        one("policy set policy.toml -C bank")
        one("anchor create --out older.txt -C bank")

        bank = stack.enter_context(fednode.connect("bank"))
        vendor = stack.enter_context(fednode.connect("vendor"))
        with bank.run(RUN, actor="treasury-agent") as run:
            with run.step("prompt", "plan", fields={"question": "Pay?"}) as plan:
                plan.output(answer="yes")
            order = run.delegate("screen", to=VENDOR, scope=["lookup-*"], fields={"payee": "Acme"})
            result = run.receive(screen(vendor, order.ref))
            with run.step("tool", "wire", fields={"amount": 900, "account": "DE89"}) as wire:
                wire.output(receipt="TX-1")
        yield SimpleNamespace(bank=bank, vendor=vendor, result=result, wire=wire.ref)


@pytest.fixture
def alone(story, request):
    """The directory of a one-member peer that is not served."""
    name = request.node.name
    one(f"init {name} --prefix {BANK} --store sqlite://")
    return name


def test_demo(story):
    subprocess.run(module("demo --dir demo"), check=True)
    assert one("verify demo/decision.fedproof --trust demo/federation.txt")["verdict"] == "verified"


def test_init_and_the_default_directory(alone, monkeypatch):
    made = {path.name for path in Path(alone).iterdir()}
    assert made >= {"fednode.toml", "keys", "identity.json", "federation.txt"}
    with chdir(alone):
        assert one("status")["partition"] == BANK
    monkeypatch.setenv("FEDNODE_DIR", "vendor")
    assert one("status")["partition"] == VENDOR


def test_the_next_manifest_is_drafted_from_the_old(story):
    one("init notary --prefix notary.example")
    one("federation create next.txt notary/identity.json --from federation.txt -C bank")
    assert Path("next.txt").read_text().startswith(Path("federation.txt").read_text())


def test_status(story):
    status = one("status -C bank")
    assert (status["partition"], status["frozen"]) == (BANK, False)
    assert status["size"] == len(rows("query -C bank"))
    (other,) = status["peers"]
    assert (other["partition"], other["state"], type(other["size"])) == (VENDOR, "ok", int)


@pytest.mark.parametrize("scope", ["agent", "approver", "operator"])
def test_tokens(story, scope):
    one(f"token create --scope {scope} --actor a --lineage {RUN} --out {scope}.token -C bank")
    assert rows(f"query --lineage {RUN} --kind prompt --token {scope}.token")[0]["name"] == "plan"
    with fednode.connect(f"{scope}.token") as peer:
        assert peer.get(story.wire).name == "wire"


def test_a_refusal_is_approved_and_repeated(story):
    assert story.result.fields == {"verdict": "clear"}
    run = story.bank.run(f"{BANK}/large", actor="treasury-agent")
    wire = {"fields": {"amount": 5000}, "parents": [story.result.ref]}
    with pytest.raises(fednode.Refused) as raised, run.step("tool", "wire", **wire):
        pytest.fail("a refused block ran")
    refused = raised.value
    assert (list(refused.rules), refused.code) == (["vendor-advice-needs-a-person"], "refused")
    assert refused.reason.startswith("A wire above 1,000")
    assert [row["ref"] for row in rows("approve -C bank")] == [refused.refusal.ref]
    one(f"approve {refused.refusal.ref} -C bank")
    with run.step("tool", "wire", **wire) as retry:
        assert story.bank.get(retry.ref).kind == "tool"
    run.close()
    with pytest.raises(fednode.Refused), run.step("tool", "late", key="late"):
        pytest.fail("a closed run went on")


def test_commit_and_revoke(alone):
    step = {"kind": "tool", "lineage": RUN, "name": "work"}
    lines = [step | {"key": "a"}, step | {"key": "b", "parents": ["a"]}]
    text = "".join(f"{json.dumps(line)}\n" for line in lines)
    done = subprocess.run(
        module(f"commit - -C {alone} --json"), input=text, text=True, capture_output=True
    )
    committed = [json.loads(line) for line in done.stdout.splitlines()]
    assert done.returncode == 0
    assert committed == [
        {"key": key, "ref": node["ref"], "kind": "tool"}
        for key, node in zip("ab", rows(f"query --kind tool -C {alone}"), strict=True)
    ]
    one(f"policy revoke {one(f'policy set policy.toml -C {alone}')['ref']} -C {alone}")
    assert one(f"commit {save('late.jsonl', step)} -C {alone}", 1)["kind"] == "refusal"


def test_query(story):
    size = one("status -C bank")["size"]
    times = {"since": "2000-01-01T00:00:00Z", "until": "2200-01-01T00:00:00Z"}
    filters = {"lineage": RUN, "kind": "tool", "zone": "default", "at": size, **times}
    row = one("query -C bank " + " ".join(f"--{key} {value}" for key, value in filters.items()))
    (node,) = story.bank.query(**filters)
    assert (node.ref, type(node.ref)) == (story.wire, str)
    assert list(node.parents) == row["parents"] == [story.result.ref]
    assert node.fields == row["fields"] == {"amount": 900, "account": "DE89"}
    assert row.keys() >= NODE_NAMES
    assert all(hasattr(node, name) for name in NODE_NAMES)


def test_anchors(story):
    one("anchor create --out newer.txt --unwitnessed -C bank")
    one("anchor create --out newer.txt -C bank")
    rows("anchor publish --to tiles -C bank")
    checked = one(f"anchor verify newer.txt {TRUST} --since older.txt --tiles tiles")
    assert checked["verdict"] == "verified"


def test_disclose_verify_report_and_each_exit_code(story, alone):
    one(f"disclose {RUN} --out run.fedproof --reveal amount --since older.txt -C bank")
    expecting = f"verify run.fedproof {TRUST} --expect {RUN} --since older.txt"
    assert [each["code"] for each in one(expecting, 3)["findings"]] == ["delegation-not-followed"]
    assert one(f"{expecting} --allow delegation-not-followed --strict", 3)["findings"]
    found = one(f"{expecting} --allow delegation-not-followed")
    assert (found["verdict"], found["findings"]) == ("verified", [])
    assert [node["fields"] for node in found["nodes"] if node["ref"] == story.wire] == [
        {"amount": 900}
    ]
    report = fednode.verify("run.fedproof", trust="federation.txt")
    assert (report.verdict, list(report.findings)) == ("verified", [])
    assert [node.ref for node in report.nodes] == [node["ref"] for node in found["nodes"]]
    assert report.not_checked and found["not_checked"]
    one(f"report run.fedproof {TRUST} --out page.html")
    assert story.wire in Path("page.html").read_text()

    Path("cut.fedproof").write_bytes(Path("run.fedproof").read_bytes()[:-9])
    for code, verdict, line in (
        (1, "invalid", f"cut.fedproof {TRUST}"),
        (3, "insufficient", f"run.fedproof {TRUST} --expect {BANK}/another"),
        (4, "untrusted", f"run.fedproof --trust {alone}/federation.txt"),
    ):
        found = one(f"verify {line}", code)
        assert found["verdict"] == verdict
        assert found["findings"][0].keys() >= {"code", "ref", "message"}
    for line in (f"verify absent.fedproof {TRUST}", "verify", "status -C nowhere"):
        assert rows(line, 2) == []


def test_grants_and_fetch(story):
    fields = "--reveal-all --withhold account --expires 2200-01-01T00:00:00Z"
    one(f"grant create --lineage {BANK} --out bank.grant {fields} -C bank")
    one(f"grant create --lineage {VENDOR} --out vendor.grant --reveal verdict -C vendor")
    fetch = f"fetch {story.wire} {TRUST} --out got.fedproof --since older.txt --grant bank.grant"
    assert {gap["partition"] for gap in one(fetch, 3)["gaps"]} == {VENDOR}
    one(f"{fetch} --grant vendor.grant")
    nodes = one(f"verify got.fedproof {TRUST} --expect {story.wire}")["nodes"]
    assert "lookup-payee" in {node["name"] for node in nodes}
    assert all("account" not in node["fields"] for node in nodes)


def test_an_embedded_peer_and_erasure(alone):
    first = fednode.Proposal(
        kind="tool",
        lineage=RUN,
        name="a",
        parents=[],
        fields={"account": "DE89"},
        key="a",
        actor="clerk",
        zone="default",
        labels=["pii"],
        share_with=[],
        record=None,
        predicate="size(parents) == 0 && envelope.depth >= 0 && size(state) == 0",
    )
    refused = fednode.Proposal(kind="tool", lineage=RUN, name="b", parents=["a"], predicate="false")
    with fednode.open(alone) as peer:
        node = peer.commit(first)
        assert [each.kind for each in peer.commit_many([first, refused])] == ["tool", "refusal"]
        with pytest.raises(fednode.FednodeError) as raised:
            peer.commit(fednode.Proposal(kind="tool", lineage=f"{VENDOR}/run", name="a"))
        assert (raised.value.code, bool(raised.value.remedy)) == ("lineage-not-owned", True)
    assert isinstance(node, fednode.Node)
    one(f"disclose {node.ref} --out all.fedproof --reveal-all --withhold account -C {alone}")
    one(f"erase {node.ref} --field account -C {alone}")
    assert one(f"query --kind tool -C {alone}")["fields"] == {}
    one(f"fsck -C {alone}")


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_the_async_forms(story, loop):
    lineage = f"{BANK}/{loop}"

    async def work():
        async with fednode.connect("bank") as bank, bank.run(lineage, actor="a") as run:
            order = await run.adelegate("screen", to=VENDOR, scope=["*"], fields={})
            async with story.vendor.accept(order.ref, actor="screener") as job:
                async with job.step("tool", "lookup", fields={}) as lookup:
                    lookup.output(hits=0)
                reply = await job.areply(verdict="clear")
            result = await run.areceive(reply.ref)
            await bank.acommit(fednode.Proposal(kind="tool", lineage=lineage, name="one"))
            await bank.acommit_many([fednode.Proposal(kind="tool", lineage=lineage, name="two")])
            await run.aclose()
            assert (await bank.aget(result.ref)).fields == {"verdict": "clear"}
            await bank.adisclose(lineage, out="async.fedproof")
            assert (await fednode.averify("async.fedproof", trust="federation.txt")).nodes
            return [node.kind async for node in bank.aquery(lineage=lineage)]

    kinds = asyncio.run(work()) if loop == "asyncio" else trio.run(work)
    assert kinds == ["delegation", "outcome", "tool", "tool", "close"]


def test_import_and_topology_check(alone):
    time, uuid = "2026-01-01T00:00:00Z", "00000000-0000-4000-8000-000000000001"
    step = {"nodeName": "a", "stepId": uuid, "parentStepIds": [], "timestampUtc": time}
    step |= {"stateHash": "ab" * 32, "durationMs": 1, "signals": {}, "metadata": {}}
    bundle = {"bundleId": uuid, "threadId": "t", "startedAt": time, "completedAt": time}
    cage = save("cage.json", bundle | {"terminalPath": "happy_path", "steps": [step]})
    assert one(f"topology check {cage}") == {"valid": True, "errors": []}
    other = save("topology.json", {"nodes": ["b"], "parentEdges": {}, "terminalNode": "b"})
    found = one(f"topology check {cage} --topology {other}", 1)
    assert (found["valid"], found["errors"][0].keys()) == (False, {"code", "path", "message"})

    span = {"traceId": "ab" * 16, "spanId": "cd" * 8, "name": "span"}
    trace = save("trace.json", {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]})
    one(f"import {cage} --lineage {BANK}/cage -C {alone}")
    one(f"import {trace} --lineage {BANK}/traces -C {alone}")
    assert {node["name"] for node in rows(f"query --kind tool -C {alone}")} >= {"a", "span"}


def test_plan_check(story):
    plan = {"schema": "szl.governed-graph/v1", "graph_id": "g", "goal": "Work"}
    plan["nodes"] = [{"id": "a", "role": "worker"}]
    found = one(f"plan check {save('plan.json', plan)}", 1)
    assert found.keys() >= {"decision", "plan_id", "contract_digest", "advisories"}
    assert found["blockers"][0].keys() >= {"code", "nodes", "message"}
    assert (found["layers"], found["critical_path"]) == ([["a"]], ["a"])
    assert len(found["batches"]) == 1
