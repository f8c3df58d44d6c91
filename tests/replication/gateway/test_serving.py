"""One served gateway before four real replicas. Its last test takes two of them away."""

import html
import itertools
import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import httpx
import pytest
from msgspec.structs import replace

import fednode
from fednode.replication.gateway.directory import GatewayDirectory
from fednode.replication.gateway.lookout import Lookout
from fednode.replication.gateway.relay import Relay
from fednode.replication.local import LocalReplicas
from fednode.replication.packets import new_secret
from tests.integrations.hooks import conversations
from tests.support.consoles import ConsoleClient
from tests.support.json_callers import JsonCaller
from tests.support.peers import BANK, cli, eventually
from tests.support.ports import free_address
from tests.support.replicas import POLICY, replicas_in, wire
from tests.test_docs import follow, page
from tests.typescript.packages import CLIENT, run

_numbers = itertools.count()


class Gated(NamedTuple):
    replicas: LocalReplicas
    bank: fednode.Peer
    gateway: GatewayDirectory
    folder: Path

    def token(self, scope, actor, **limits):
        out = self.folder / f"{next(_numbers)}.token"
        self.bank.create_token(scope, actor, out=out, **limits)
        self.gateway.add(out)
        return out


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    with replicas_in(folder) as replicas:
        replicas.start()
        with fednode.connect(replicas.home, retry_for=120) as bank:
            bank.commit(wire("first"))
            bank.set_policy(POLICY + conversations.POLICY)
            bank.create_token("reader", "gateway", out=folder / "own.token")
            gateway = GatewayDirectory.create(folder / "served", folder / "own.token", None, None)
            command = [sys.executable, "-m", "fednode", "gateway", "serve", "-C", gateway.path]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                try:
                    assert process.stdout.readline().startswith(b"ready")
                    yield Gated(replicas, bank, gateway, folder)
                finally:
                    process.terminate()
            assert process.returncode == 0


@pytest.fixture
def closed():
    with ExitStack() as stack:
        yield lambda client: stack.enter_context(closing(client))


@pytest.fixture(scope="module")
def clerk(gated):
    with closing(JsonCaller(gated.token("agent", "clerk", lineage=f"{BANK}/pay"))) as caller:
        yield caller


@pytest.fixture(scope="module")
def treasurer(gated):
    return gated.token("approver", "treasurer", roles=["treasury"])


def submit(console, shown, target, **button):
    """Sends the page's own form."""
    hidden = re.findall(r'type="hidden" name="(.*?)" value="(.*?)"', shown.text)
    form = {html.unescape(name): html.unescape(value) for name, value in hidden}
    return console.post(target, data=form | button)


def test_a_step_waits_for_its_approval_and_each_acts_as_themselves(gated, clerk, treasurer, closed):
    lineage, approver = f"{BANK}/pay/large", closed(JsonCaller(treasurer))
    refusal = clerk.step(lineage, "wire", {"amount": 5000}, key="k").expect(403, "refused")["ref"]
    clerk.post("approvals", refusal=refusal).expect(403, "forbidden")
    clerk.get(f"approvals/{refusal}?wait=0").expect(409, "still-waiting")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(clerk.get, f"approvals/{refusal}?wait=30")
        assert [one["ref"] for one in approver.nodes("pending=waiting")] == [refusal]
        approver.post("approvals", refusal=refusal).expect(201)
        assert waiting.result().expect(200)["approvers"] == ["treasurer"]
    step = clerk.step(lineage, "wire", {"amount": 5000}, key="k").expect(201)["ref"]
    clerk.post("outcomes", step=step, fields={"receipt": "TX-1"}).expect(201)
    again = clerk.step(lineage, "wire", {"amount": 5000}, key="k").expect(201)
    assert (again["ref"], again["replayed"], again["outcome"]["status"]) == (step, True, "ok")
    assert [(one.kind, one.actor) for one in gated.bank.query(lineage)] == [
        ("refusal", "clerk"),
        ("approval", "treasurer"),
        ("tool", "clerk"),
        ("outcome", "clerk"),
    ]


def test_a_caller_has_its_own_rights_and_never_the_gateways(gated, clerk, closed):
    other = gated.bank.commit(wire("elsewhere"))
    assert clerk.get(f"nodes/{other.ref}").status in (403, 404)
    clerk.step(f"{BANK}/elsewhere", "look").expect(403, "forbidden")
    clerk.step(f"{BANK}/pay/as", "look", actor="treasurer").expect(403, "forbidden")
    gated.gateway.add(own := gated.folder / "own.token")
    reader = closed(JsonCaller(own))
    assert reader.node(other.ref)["ref"] == other.ref
    reader.step(f"{BANK}/pay/as", "look").expect(403, "forbidden")
    (forged := gated.folder / "forged").write_text(
        json.dumps(clerk.token | {"secret": new_secret()})
    )
    closed(JsonCaller(forged)).get("nodes").expect(401, "unauthenticated")


def test_callers_who_share_connections_are_never_mixed_up(gated, clerk, closed):
    other = closed(JsonCaller(gated.token("agent", "other")))
    turns = [*enumerate([clerk, other] * 8)]
    with ThreadPoolExecutor(len(turns)) as pool:
        for answer in pool.map(lambda at: at[1].step(f"{BANK}/pay/many/{at[0]}", "look"), turns):
            answer.expect(201)
    assert {one.lineage: one.actor for one in gated.bank.query(f"{BANK}/pay/many")} == {
        f"{BANK}/pay/many/{at}": caller.token["actor"] for at, caller in turns
    }


def test_a_revoked_token_ends_at_once(gated, closed):
    token_id = gated.bank.create_token("agent", "leaver", out=(path := gated.folder / "leaver"))
    gated.gateway.add(path)
    caller, console = closed(JsonCaller(path)), closed(ConsoleClient(path))
    caller.step(f"{BANK}/leaver", "look").expect(201)
    gated.bank.revoke_token(token_id)
    caller.step(f"{BANK}/leaver", "look").expect(401, "unauthenticated")
    caller.get("nodes").expect(401, "unauthenticated")
    assert console.get("runs").status_code == 401


def test_a_stale_list_of_replicas_is_brought_up_to_date(gated, tmp_path):
    current = gated.gateway.token()
    gone = replace(current.replicas[0], name="gone", address=free_address())
    stale = replace(current, replicas=(gone, *current.replicas[1:]), manifest_version=0)
    (tmp_path / "stale").write_bytes(stale.to_bytes())
    made = GatewayDirectory.create(tmp_path / "gateway", tmp_path / "stale", None, None)
    with closing(Relay(made.token(), lambda: None)) as relay:
        # Even another token's request teaches the shared connections.
        assert relay.identify(current.secret).actor == "gateway"
        assert relay.own.quorum.manifest_version == current.manifest_version
        Lookout(relay, made).look()
        assert tuple(one.listed for one in relay.for_waits.quorum.lines) == current.replicas
    assert made.token() == current


def test_otlp_is_told_that_it_does_not_work(clerk):
    assert "OTLP does not work" in clerk.post("traces").expect(404, "not-with-replicas")["message"]


def test_a_hook_is_installed_and_judges_calls(gated, tmp_path):
    token = gated.token("agent", "coder", lineage=f"{BANK}/dev")
    done = cli("hook", "install", "claude-code", "--token", token, "--json", cwd=tmp_path)
    assert done.json["lineage"] == f"{BANK}/dev/claude-code"
    talk = conversations.Conversation(conversations.Served(gated.bank, None, token), "claude-code")
    talk.call("browse", "1")
    talk.result("browse", "1")
    assert "No mail after a web page" in talk.call("mail", expect=2).err
    assert talk.steps() == [("browse", "ok")]


def test_the_typescript_client(gated, tmp_path):
    if not (compiler := CLIENT / "node_modules/.bin/tsc").exists():
        pytest.skip("needs Node.js 20 and npm's packages: run .ci/install-typescript")
    run(compiler, "--noCheck", "--outDir", tmp_path, cwd=CLIENT)
    (tmp_path / "package.json").write_text('{"type": "module"}')
    (tmp_path / "agent.js").write_text(f"""
        import {{ connect }} from "./index.js";
        const run = connect(process.argv[2]).run("{BANK}/typed");
        const pay = (amount) => run.step("tool", "wire", {{ amount }}, () => "sent");
        console.log(await pay(900), await pay(5000).catch((error) => error.code));
    """)
    printed = run("node", "agent.js", gated.token("agent", "typist"), cwd=tmp_path)
    assert printed.split() == ["sent", "refused"]
    assert [one.kind for one in gated.bank.query(f"{BANK}/typed")] == ["tool", "outcome", "refusal"]


@pytest.mark.parametrize("who", ["treasurer", "owner"])
def test_a_person_approves_in_the_console(gated, clerk, treasurer, who):
    lineage, home = f"{BANK}/pay/{who}", gated.replicas.home
    refusal = clerk.step(lineage, "wire", {"amount": 7000}).expect(403)["ref"]
    gated.gateway.add(home / "owner.token")
    way = ("--token", treasurer) if who == "treasurer" else ("-C", home, "--actor", who)
    with httpx.Client(follow_redirects=True, trust_env=False, timeout=60) as console:
        inbox = console.get(cli("console", *way).out.strip())
        assert refusal.rpartition(":")[2] in inbox.text and 'value="approve"' in inbox.text
        step = inbox.url.join("step").copy_set_param("ref", refusal)
        assert submit(console, console.get(step), step, answer="approve").status_code == 200
    assert [one.actor for one in gated.bank.query(lineage, kind="approval")] == [who]
    clerk.step(lineage, "wire", {"amount": 7000}).expect(201)


def test_the_other_pages_of_the_console(gated, clerk, closed, tmp_path):
    lineage = f"{BANK}/pay/shown"
    step = clerk.step(lineage, "wire", {"amount": 750}).expect(201)["ref"]
    clerk.post("outcomes", step=step).expect(201)
    console = closed(ConsoleClient(gated.token("operator", "ops")))
    for target, words in {
        "runs": "pay/shown",
        f"run?lineage={lineage}": "wire",
        f"run-field?ref={step}&name=amount": "750",
        "policy": "large-wires-need-a-person",
        "policy-source": "large-wires-need-a-person",
        "policy-history": "History",
        "policy-totals": "Totals",
        "policy-refusals": "Refusals",
    }.items():
        shown = console.get(target)
        assert (shown.status_code, words in shown.text) == (200, True), target

    def heights():
        rows = r'<bdi>(replica-\d)</bdi></td>.*?class="count">([\d,]*)<'
        return dict(re.findall(rows, console.get("federation").text, re.DOTALL))

    eventually(
        lambda: [name for name, height in heights().items() if height] == gated.replicas.names
    )
    chosen = {"lineage": lineage, "reveal": "amount"}
    preview = console.submit("evidence", f"evidence?lineage={lineage}", **chosen)
    assert "will find it verified" in preview.text
    (tmp_path / "run").write_bytes(
        submit(console, preview, "evidence", download="fedproof").content
    )
    (tmp_path / "trust").write_bytes(console.get("manifest").content)
    assert fednode.verify(tmp_path / "run", trust=tmp_path / "trust").verdict == "verified"


@pytest.mark.skipif(not all(map(shutil.which, ("curl", "jq"))), reason="needs curl and jq")
def test_the_how_to(gated, tmp_path):
    (tmp_path / "bank").symlink_to(gated.replicas.home)
    text = page("how-to/operate/gateway").replace("curl ", "curl --noproxy '*' ")
    assert gated.bank.get(json.loads(follow(text, tmp_path))["ref"]).actor == "clerk"


def test_nothing_runs_without_a_quorum(gated, clerk):
    token, lineage = gated.token("agent", "coder", lineage=f"{BANK}/dev"), f"{BANK}/pay/outage"
    talk = conversations.Conversation(conversations.Served(gated.bank, None, token), "claude-code")
    eventually(lambda: clerk.send("GET", "/health").status == 200)
    gated.replicas.stop("replica-1", kill=True)
    eventually(lambda: clerk.step(lineage, "look", key="one down").status == 201)
    gated.replicas.stop("replica-2", kill=True)
    clerk.step(lineage, "look", key="two down").expect(503, "replicas-away")
    clerk.get("nodes").expect(503, "replicas-away")
    assert "replicas-away" in talk.call("ls", expect=2).err
    eventually(lambda: clerk.send("GET", "/health").json == {"code": "replicas-away"})
    gated.replicas.start("replica-2")
    eventually(lambda: clerk.step(lineage, "look", key="two down").status == 201, 120)
    assert len([*gated.bank.query(lineage)]) == 2
