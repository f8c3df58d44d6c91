"""The client's own tests, in clients/typescript/test, against two served peers."""

import ipaddress
import json
import os
import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import fednode
from fednode.daemon.local import LocalFederation
from fednode.graph.fields.exact_json import exact_fields
from tests.typescript.packages import CLIENT, run

BANK = "bank.example"
SUITES = sorted({path.stem for path in CLIENT.glob("test/*.ts")} - {"support"})


def write_relay_identity(folder):
    """For the server that the tests put before the bank, to lose and spoil its answers."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=relay")
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    times = now - timedelta(days=1), now + timedelta(days=1)
    unsigned = x509.CertificateBuilder(name, name, key.public_key(), 1, *times)
    certificate = unsigned.add_extension(host, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    (folder / "relay.pem").write_bytes(certificate.public_bytes(pem))
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    (folder / "relay.key").write_bytes(key.private_bytes(pem, *plain))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("peers")
    with LocalFederation(root, [BANK, "vendor.example"]) as peers:
        peers.start()
        with fednode.connect(peers[BANK]) as bank:
            bank.set_policy((CLIENT / "test/policy.toml").read_text())
            bank.create_token("agent", "clerk", out=root / "agent.token")
            bank.create_token("approver", "treasurer", out=root / "approver.token")
        write_relay_identity(root)
        yield root


def node(folder, *arguments):
    return run("node", *arguments, cwd=CLIENT, env={**os.environ, "FEDNODE_TEST_PEERS": folder})


@pytest.mark.parametrize("suite", SUITES)
def test_a_suite_passes(folder, suite):
    printed = node(folder, "--test-reporter=spec", f"build/{suite}.js")
    assert re.search(r" pass [1-9]", printed)
    assert " skipped 0" in printed


def test_a_label_outlives_a_crash_and_an_operator_can_ask_for_a_retry(folder):
    def program(key, work):
        return f"""
            import {{ connect }} from "fednode";
            const run = connect({json.dumps(str(folder / "agent.token"))}).run("{BANK}/crash");
            await run.step("tool", "read", {{}}, {work}, {{ key: "{key}" }});
        """

    crash = """async (step) => {
        await step.label("pii");
        await run.step("tool", "read", {}, () => process.exit(), { key: "inner" });
    }"""
    node(folder, "--input-type=module", "-e", program("outer", crash))
    with fednode.connect(folder / BANK) as bank:
        outer, inner = bank.query(f"{BANK}/crash")
        bank.resolve(inner, "retry")
        assert bank.resolve(outer, "failed").envelope.labels == [f"{BANK}:pii"]
    again = program("inner", '() => console.log("ran")')
    assert node(folder, "--input-type=module", "-e", again) == "ran\n"


def test_python_and_typescript_give_the_same_record(folder):
    def fail():
        raise TypeError("no funds")

    token = folder / "agent.token"
    with fednode.connect(token) as bank:
        python = bank.run(f"{BANK}/same/python")
        exact = {"big": 2**64 + 1, "long": Decimal("0.12345678901234567890123"), "raw": b"\xff"}
        python.call("tool", "read", lambda **_: {"rows": [1.5, None]}, exact, labels=["pii"])
        with pytest.raises(fednode.Refused):
            python.call("tool", "mail", fail)
        with pytest.raises(TypeError):
            python.call("prompt", "plan", fail)
        python.close()

        program = f"""
            import {{ connect, Decimal }} from "fednode";
            const run = connect({json.dumps(str(token))}).run("{BANK}/same/typescript");
            const fail = () => {{ throw new TypeError("no funds") }};
            const long = new Decimal("0.12345678901234567890123");
            const exact = {{ big: 2n ** 64n + 1n, long, raw: Uint8Array.of(255) }};
            const rows = [1.5, null];
            await run.step("tool", "read", exact, () => ({{ rows }}), {{ labels: ["pii"] }});
            await run.step("tool", "mail", {{}}, fail).catch(() => {{}});
            await run.step("prompt", "plan", {{}}, fail).catch(() => {{}});
            await run.close();
        """
        node(folder, "--input-type=module", "-e", program)

        def record_of(name):
            nodes = list(bank.query(f"{BANK}/same/{name}"))
            refs = [one.ref for one in nodes]
            return [
                (
                    (one.kind, one.name, one.actor, one.record.get("status")),
                    (exact_fields(one), one.envelope.labels, [*map(refs.index, one.parents)]),
                )
                for one in nodes
            ]

        assert len(record_of("python")) == 6
        assert record_of("typescript") == record_of("python")
