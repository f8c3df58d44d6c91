"""Metrics, alerts, certificates near their end, and grpcurl, against one served federation."""

import json
import re
import socket
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

import fednode
from fednode.daemon.local import LocalFederation
from fednode.peer import certificates
from fednode.peer.directory import PeerDirectory, init_directory
from fednode.trust.expiry import expiry_warnings
from tests.support.operations import program, scrape, served
from tests.support.peers import BANK, VENDOR, cli, eventually
from tests.support.ports import free_address

ROOT = Path(__file__).parents[3]
ALERTS = ROOT / "deploy/alerts.yml"
RUN = f"{BANK}/run"
END = datetime.now(UTC).replace(microsecond=0) + timedelta(days=10)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(certificates, "NO_END", END)
        peers = LocalFederation(tmp_path_factory.mktemp("monitored"), [BANK, VENDOR])
    address = free_address()
    with peers:
        peers.start(VENDOR)
        settings = {"metrics_listen": address, "anchor_every": 0.2, "claim_within": 0.01}
        with (
            served(peers[BANK], publish_to="public", **settings),
            fednode.connect(peers[BANK]) as bank,
        ):
            bank.commit(fednode.Proposal("tool", RUN, "first"))
            bank.anchor()
            yield SimpleNamespace(peers=peers, bank=bank, address=address)


def test_commits_refusals_and_overdue_steps_are_counted_once(site):
    before = scrape(site.address)
    for _ in range(2):
        site.bank.commit(fednode.Proposal("tool", RUN, "later", key="a", queued=True))
        with pytest.raises(fednode.Refused):
            site.bank.commit(fednode.Proposal("tool", RUN, "no", key="b", predicate="false"))
    eventually(lambda: scrape(site.address)["fednode_overdue_steps"] == 1)
    after = scrape(site.address)
    counted = ("commits_total", "refusals_total", "commit_seconds_count")
    assert [after[f"fednode_{one}"] - before[f"fednode_{one}"] for one in counted] == [2, 1, 4]
    assert after["fednode_log_entries"] >= before["fednode_log_entries"] + 2
    assert (after["fednode_frozen"], after["fednode_forked", VENDOR]) == (0, 0)


def test_witness_lag_rises_while_the_witness_is_away(site):
    site.peers.stop(VENDOR)
    try:
        site.bank.commit(fednode.Proposal("tool", RUN, "alone"))
        eventually(lambda: scrape(site.address)["fednode_peer_state", VENDOR, "unreachable"])
        eventually(lambda: scrape(site.address)["fednode_anchor_lag_seconds"] == 0)
        now = scrape(site.address)
        assert now["fednode_witness_lag_entries"] >= 2
        assert now["fednode_witness_lag_seconds"] > now["fednode_anchor_age_seconds"] > 0
    finally:
        site.peers.start(VENDOR)
    eventually(lambda: scrape(site.address)["fednode_witness_lag_seconds"] == 0)


def test_the_alerts_and_the_docs_name_what_is_exported(site):
    def names():
        return {key if isinstance(key, str) else key[0] for key in scrape(site.address)}

    # This series appears only with its first failure.
    site.peers.stop(VENDOR)
    try:
        eventually(lambda: "fednode_background_errors_total" in names())
    finally:
        site.peers.start(VENDOR)
    exported = names()
    named = set(re.findall(r"fednode_\w+", ALERTS.read_text()))
    assert len(named) > 10
    page, _, of_replicas = (
        (ROOT / "docs/reference/metrics.md").read_text().partition("## On a replica")
    )
    assert named <= exported | set(re.findall(r"`(fednode_\w+)", of_replicas))
    families = {
        re.sub(r"_(bucket|count|sum)$", "", name)
        for name in exported
        if name.startswith("fednode_") and not name.endswith("_created")
    }
    assert set(re.findall(r"`(fednode_\w+)", page)) == families


def test_prometheus_scrapes_the_peer_and_evaluates_every_alert(site, tmp_path):
    web, config = free_address(), tmp_path / "prometheus.yml"
    targets = [{"targets": [site.address], "labels": {"owner": BANK}}]
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "fednode", "static_configs": targets}],
    }
    config.write_text(json.dumps(settings))
    command = [program("prometheus"), f"--config.file={config}", f"--web.listen-address={web}"]

    def rules_once_firing():
        assert prometheus.poll() is None
        try:
            answer = httpx.get(f"http://{web}/api/v1/rules", trust_env=False).raise_for_status()
        except httpx.HTTPError:
            return None
        rules = [rule for group in answer.json()["data"]["groups"] for rule in group["rules"]]
        return rules if any(rule["state"] == "firing" for rule in rules) else None

    with subprocess.Popen(command, cwd=tmp_path) as prometheus:
        try:
            rules = eventually(rules_once_firing)
        finally:
            prometheus.terminate()
    assert [rule["health"] for rule in rules] == ["ok"] * ALERTS.read_text().count("- alert:")
    assert [rule["name"] for rule in rules if rule["state"] == "firing"] == [
        "FednodeCertificateExpiring"
    ]


def test_only_metrics_are_served(site):
    assert httpx.get(f"http://{site.address}/", trust_env=False).status_code == 404


def test_a_busy_metrics_port_is_named(tmp_path, monkeypatch):
    init_directory(tmp_path, BANK)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        monkeypatch.setenv("FEDNODE_METRICS_LISTEN", f"127.0.0.1:{busy.getsockname()[1]}")
        monkeypatch.setenv("FEDNODE_LOG_FORMAT", "json")
        last = json.loads(cli("serve", "-C", tmp_path, expect=2).err)
    assert (last["code"], last["message"][:8]) == ("port-busy", "metrics:")


def test_an_embedded_peer_and_the_command_line_load_no_metrics(tmp_path):
    init_directory(tmp_path, BANK)
    code = (
        "import sys, fednode, fednode.cli.main; fednode.open('.').status();"
        "sys.exit('prometheus_client' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0


def test_a_certificate_near_its_end_is_in_status_the_log_and_the_metrics(site):
    shown = cli("status", "-C", site.peers[BANK]).out
    for prefix in (BANK, VENDOR):
        warning = f"the TLS certificate of {prefix} expires at {END:%Y-%m-%d}"
        assert f"WARNING: {warning}" in shown
        assert site.peers.log(BANK).read_text().count(warning) == 1
        metric = scrape(site.address)["fednode_certificate_expiry_timestamp_seconds", prefix]
        assert metric == END.timestamp()


def test_the_warning_starts_thirty_days_ahead(site):
    federation = PeerDirectory.load(site.peers[BANK]).federation()

    def warnings(days):
        return expiry_warnings(federation, int((END + timedelta(days)).timestamp() * 1e6))

    assert warnings(-31) == []
    assert "expires" in warnings(-29)[0]
    assert "expired" in warnings(1)[0]


def test_the_documented_grpcurl_commands_work(site, tmp_path):
    grpcurl = Path(program("grpcurl"))
    site.bank.create_token("agent", "clerk", out=tmp_path / "agent.token")
    section = (ROOT / "docs/reference/grpc.md").read_text().partition("## grpcurl")[2]
    script = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]
    path = f"{grpcurl.parent}:{Path(sys.executable).parent}:/usr/bin:/bin"

    def run(script):
        options = {"cwd": tmp_path, "env": {"PATH": path}, "capture_output": True, "text": True}
        return subprocess.run(["sh", "-ec", script], **options)

    done = run(script)
    assert done.returncode == 0, done.stderr
    for expected in ("fednode.v1.ApiService\n", '"SERVING"', f'"partition": "{BANK}"', '"header"'):
        assert expected in done.stdout
    assert "Unauthenticated" in run(script.replace("Bearer ", "Bearer x")).stderr
