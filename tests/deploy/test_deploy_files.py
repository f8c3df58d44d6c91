"""deploy/, as far as it can be checked with no container engine and no running systemd."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import msgspec
import pytest

import fednode
from fednode.daemon.services.evaluator import CREDENTIAL
from fednode.file_writing import write_file
from fednode.peer.admin.manifest import SIGNED
from fednode.peer.admin.rotation import MOVE, Move
from fednode.rpc.credentials import OWNER_TOKEN
from tests.support.peers import BANK, VENDOR, cli, eventually
from tests.support.ports import free_addresses
from tests.support.postgres import execute, new_server
from tests.support.replicas import need_engine
from tests.support.web_callers import WebCaller

yaml = pytest.importorskip("yaml")

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
START, PREPARE = DEPLOY / "start.sh", DEPLOY / "replicas/prepare.sh"
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def tool(name, *arguments, **options):
    path = f"{ROOT}/build/kubernetes-validate/bin:{os.environ['PATH']}"
    if not (program := shutil.which(name, path=path)):
        pytest.skip(f"needs {name}: bash .ci/install-deploy")
    done = subprocess.run(
        [program, *arguments], capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def database():
    """Every role but the superuser must give its password."""
    with new_server() as server:
        rules = "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
        Path(server.folder, "pg_hba.conf").write_text(rules)
        execute(server.url(), "SELECT pg_reload_conf()")
        yield server


@pytest.fixture
def start():
    with ExitStack() as stack:

        def run(variables, *arguments):
            options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
            process = subprocess.Popen([START, *arguments], env=ENVIRONMENT | variables, **options)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield run


def is_ready(process):
    return any(line.startswith("ready") for line in process.stdout)


def services_of(file):
    return yaml.safe_load(tool("docker-compose", "-f", DEPLOY / file, "config"))["services"]


def mounted(volume):
    return volume.split(":")[:2] if type(volume) is str else (volume["source"], volume["target"])


def test_the_scripts_pass_shellcheck():
    assert tool("shellcheck", START, PREPARE) == ""


@pytest.mark.parametrize("drop_ins", [[], ["replicas/gateway.conf"]])
def test_the_unit_is_valid_and_confined(tmp_path, drop_ins):
    unit = tmp_path / "fednode.service"
    text = "".join((DEPLOY / name).read_text() for name in (unit.name, *drop_ins))
    unit.write_text(text.replace("/opt/fednode/bin/fednode-start", str(START)))
    # An unknown setting is only a warning.
    assert unit.name not in tool("systemd-analyze", "verify", unit)
    tool("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)


def test_the_script_finds_the_passphrase_where_systemd_247_puts_it(tmp_path, start):
    assert not re.search("^[^#].*%d", (DEPLOY / "fednode.service").read_text(), re.MULTILINE)
    write_file(tmp_path / "passphrase", b"a passphrase", private=True)
    sealed = os.environ | {"FEDNODE_PASSPHRASE": "a passphrase"}
    cli("init", tmp_path / "peer", "--prefix", BANK, env=sealed)
    variables = {"FEDNODE_DIR": f"{tmp_path}/peer"}
    assert start(variables).wait() != 0
    assert is_ready(start(variables | {"CREDENTIALS_DIRECTORY": str(tmp_path)}))


def test_the_image_is_not_root_and_copies_only_what_is_let_through():
    text = (DEPLOY / "Dockerfile").read_text()
    assert re.findall(r"(?m)^USER (.*)", text) == ["10001:10001"]
    copied = {name for line in re.findall(r"(?m)^COPY (\w.*) \S+$", text) for name in line.split()}
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if line[0] != "#"]
    assert rules[0] == "*"
    assert copied == {rule[1:] for rule in rules if rule[0] == "!"}
    assert all((ROOT / name).exists() for name in copied)


def test_the_image_of_replicas_has_the_pinned_engine_and_is_not_root():
    text = (DEPLOY / "replicas/Dockerfile").read_text()
    (engine,) = re.findall(r"ENGINE := (.*)", (ROOT / "Makefile").read_text())
    assert f"go install {engine}\n" in text
    assert re.findall(r"(?m)^USER (.*)", text)[-1] == "10001:10001"


def test_the_manifests_fit_the_schema():
    assert (
        tool("kubernetes-validate", "--strict", DEPLOY / "kubernetes/peer.yaml").count("INFO") == 2
    )


def test_the_script_never_replaces_a_damaged_directory(tmp_path, start):
    (tmp_path / "peer/keys").mkdir(parents=True)
    variables = {"FEDNODE_DIR": f"{tmp_path}/peer", "PEER_PREFIX": BANK, "PEER_HOST": "127.0.0.1"}
    assert start(variables).wait() == 2
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["keys", "peer"]


def test_the_script_leaves_a_backup_that_is_being_restored(tmp_path, start):
    key = tmp_path / "peer.new/keys/log.key"
    key.parent.mkdir(parents=True)
    key.write_text("the only copy")
    assert start({"FEDNODE_DIR": f"{tmp_path}/peer"}).wait() == 2
    assert key.read_text() == "the only copy"


def test_a_seed_without_its_keys_makes_no_peer_and_can_be_corrected(tmp_path, start):
    seed = tmp_path / "seed"
    cli("init", seed, "--prefix", BANK)
    variables = {"FEDNODE_DIR": f"{tmp_path}/peer", "PEER_SEED": str(seed)}
    assert start(variables).wait() == 2
    assert not (tmp_path / "peer").exists()
    for file in (seed / "keys").iterdir():
        shutil.copy(file, seed)
    assert is_ready(start(variables))


def test_a_seed_gives_every_file_of_a_peer_but_those_of_one_process(tmp_path, database, start):
    first, seed, second = (tmp_path / name for name in ("first", "seed", "second"))
    cli("init", first, "--prefix", BANK, "--store", database.new_store())
    otlp, moved = free_addresses(2)
    served = start({"FEDNODE_DIR": str(first), "FEDNODE_OTLP_LISTEN": otlp})
    assert is_ready(served)
    served.terminate()
    assert served.wait() == 0
    write_file(first / MOVE, msgspec.json.encode(Move(moved, moved, moved, moved)))
    for name in (SIGNED, CREDENTIAL):
        (first / name).write_text("{}")

    def files(folder):
        found = (one for one in folder.rglob("*") if one.is_file())
        own = ("lock", "store.place", ".gitignore", OWNER_TOKEN)
        return {one.relative_to(folder): one.read_bytes() for one in found if one.name not in own}

    seed.mkdir()
    (seed / "passphrase").write_text("not for the volume")
    for name in files(first).keys() - {Path("otlp.crt")}:
        shutil.copy(first / name, seed)
    variables = {"FEDNODE_DIR": str(second), "PEER_SEED": str(seed), "FEDNODE_OTLP_LISTEN": otlp}
    assert start(variables).wait() == 2
    shutil.copy(first / "otlp.crt", seed)
    assert is_ready(start(variables))
    assert files(second) == files(first)


def test_the_parties_of_the_compose_file_federate_and_restart(tmp_path, database, start):
    services, addresses = services_of("compose.yaml"), free_addresses(9)

    def variables_of(service):
        """Each volume becomes a folder."""
        variables = {"FEDNODE_DIR": "/var/lib/fednode/peer"} | services[service]["environment"]
        for volume in services[service]["volumes"]:
            name, target = mounted(volume)
            (tmp_path / name).mkdir(exist_ok=True)
            variables = {k: v.replace(target, str(tmp_path / name)) for k, v in variables.items()}
        return variables

    peers, passwords = {}, set()
    for name in ("bank", "vendor", "notary"):
        maker = (variables_of(f"{name}-password"), *services[f"{name}-password"]["command"])
        assert start(*maker).wait() == 0
        password = Path(variables_of(f"{name}-database")["POSTGRES_PASSWORD_FILE"]).read_text()
        passwords.add(password)
        # As at each later `up`. It must keep the password.
        assert start(*maker).wait() == 0
        execute(database.url(), f"CREATE ROLE {name} LOGIN PASSWORD '{password.strip()}'")
        execute(database.url(), f"CREATE DATABASE {name} OWNER {name}")
        peers[name] = variables_of(name) | {
            "PEER_HOST": "127.0.0.1",
            "FEDNODE_LISTEN": addresses.pop(),
            "FEDNODE_API": addresses.pop(),
            "FEDNODE_WEB_LISTEN": addresses.pop(),
            "FEDNODE_STORE": f"postgresql://{name}@127.0.0.1:{database.port}/{name}",
        }
    assert len(passwords) == 3

    interrupted = start(peers["vendor"])
    eventually((tmp_path / f"exchange/{VENDOR}.json").exists)
    interrupted.kill()
    running = {name: start(variables) for name, variables in peers.items()}
    assert all(map(is_ready, running.values()))
    running["vendor"].terminate()
    assert running["vendor"].wait() == 0
    assert is_ready(start(peers["vendor"]))

    bank, anchor = tmp_path / "bank/peer", tmp_path / "anchor"
    eventually(lambda: cli("anchor", "create", "--out", anchor, "-C", bank, expect=None).code == 0)
    cli("anchor", "verify", anchor, "--trust", tmp_path / "notary/peer/federation.txt")
    cli(*services["bank"]["healthcheck"]["test"][2:], env=ENVIRONMENT | peers["bank"])
    assert list(tmp_path.rglob("*.sqlite")) == []
    assert not any(b"PRIVATE" in file.read_bytes() for file in (tmp_path / "exchange").iterdir())


def test_the_replicas_of_the_compose_file_serve_through_their_gateway(tmp_path, start):
    need_engine()
    services, (web,) = services_of("replicas/compose.yaml"), free_addresses(1)
    # Their ports are fixed, so each gets a loopback address of its own.
    network = "127.{}.{}.".format(*os.urandom(2))
    places = {"--host=replica-": f"--host={network}", "0.0.0.0:7443": web, "localhost": "127.0.0.1"}

    def container(name):
        """Its files lie under a folder of its own, in which each volume is a link."""
        root, words = tmp_path / "containers" / name, services[name].get("command", [])
        for volume, target in map(mounted, services[name]["volumes"]):
            (tmp_path / volume).mkdir(exist_ok=True)
            if not (link := Path(f"{root}{target}")).exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(tmp_path / volume)
        for old, new in (places | {"/srv": f"{root}/srv"}).items():
            words = [word.replace(old, new) for word in words]
        return {"FEDNODE_DIR": f"{root}/var/lib/fednode/peer"}, *words

    def prepare_twice(name):
        variables, *words = container(name)
        for _ in range(2):
            subprocess.run([PREPARE, *words], env=ENVIRONMENT | variables, check=True)

    prepare_twice("lay-out")
    running = [start(*container(f"replica-{number}")) for number in range(1, 5)]
    prepare_twice("owner")
    running.append(start(*container("gateway")))
    assert all(map(is_ready, running))

    home, token = tmp_path / "home/peer", tmp_path / "token"
    assert [one.name for one in home.rglob("*.key")] == ["admin.key"]
    with fednode.connect(home, retry_for=60) as bank:
        bank.create_token("agent", "a", out=token)
        node = bank.commit(fednode.Proposal(kind="prompt", lineage=f"{BANK}/run", name="ask"))
    cli("gateway", "add", token, "-C", tmp_path / "gateway/peer")
    assert WebCaller(token).ask("GET", f"/v1/nodes/{node.ref}").json["name"] == "ask"
    for process in running:
        process.terminate()
    assert [process.wait() for process in running] == [0] * 5


def test_the_pods_standby_takes_over_with_the_joined_manifest(tmp_path, database, start):
    _, stateful = yaml.safe_load_all((DEPLOY / "kubernetes/peer.yaml").read_text())
    (container,) = stateful["spec"]["template"]["spec"]["containers"]
    srv, manifest = tmp_path / "srv", tmp_path / "manifest.txt"
    (srv / "seed").mkdir(parents=True)
    (srv / "secrets").mkdir()
    (srv / "secrets/passphrase").write_text("a passphrase\n")
    operator = {"cwd": tmp_path, "env": os.environ | {"FEDNODE_PASSPHRASE": "a passphrase"}}
    cli("init", "peer", "--prefix", BANK, "--store", database.new_store(), **operator)
    cli("init", "vendor", "--prefix", VENDOR, cwd=tmp_path)
    page = (ROOT / "docs/how-to/operate/containers.md").read_text()

    def make_secret():
        for name in re.findall(r"--from-file=(peer/\S+)", page):
            (srv / "seed" / Path(name).name).unlink(missing_ok=True)
            Path(shutil.copy(tmp_path / name, srv / "seed")).chmod(0o440)

    make_secret()
    cli("federation", "create", manifest, "peer/identity.json", "vendor/identity.json", **operator)
    for member in ("peer", "vendor"):
        cli("federation", "sign", manifest, "-C", member, **operator)

    pod = {one["name"]: one.get("value", "").replace("/srv", str(srv)) for one in container["env"]}
    first, second, third = (
        pod | {"FEDNODE_DIR": f"{tmp_path}/pod-{number}", "FEDNODE_METRICS_LISTEN": address}
        for number, address in enumerate(free_addresses(3))
    )
    active = start(first, *container["args"])
    assert is_ready(active)
    standby = start(second, *container["args"])
    eventually((tmp_path / "pod-1/lock").exists)
    in_pod = {"env": ENVIRONMENT | first}
    cli("federation", "join", "/dev/stdin", stdin=manifest.read_bytes(), **in_pod)
    cli("token", "create", "--scope=agent", "--actor=a", "--out", tmp_path / "token", **in_pod)
    with fednode.connect(tmp_path / "token") as peer:
        node = peer.commit(fednode.Proposal(kind="prompt", lineage=f"{BANK}/run", name="ask"))

    active.kill()
    assert is_ready(standby)
    with fednode.connect(tmp_path / "token") as peer:
        assert peer.get(node.ref).name == "ask"
    assert WebCaller(tmp_path / "token").ask("GET", f"/v1/nodes/{node.ref}").json["name"] == "ask"
    assert (tmp_path / "pod-1/federation.txt").read_bytes() == manifest.read_bytes()

    standby.terminate()
    assert standby.wait() == 0
    operator["env"] |= {"FEDNODE_DIR": "peer"}
    # Its witness is not running.
    cli("status", expect=1, **operator)
    for command in (
        "key rotate tls",
        "federation create next.txt peer/identity.json --from peer/federation.txt",
        "federation sign next.txt",
        "federation sign next.txt -C vendor",
        "federation join next.txt",
    ):
        cli(*command.split(), **operator)
    make_secret()
    assert is_ready(start(third, *container["args"]))
    assert cli("status", "--json", env=ENVIRONMENT | third, expect=1).json["manifest_version"] == 2
