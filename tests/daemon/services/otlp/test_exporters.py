"""The real SDKs deliver with nothing but the variables that the docs show."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.daemon.services.otlp.test_receiver import RUNS

HERE = Path(__file__).parent / "exporters"
PROGRAMS = {"python": [sys.executable, HERE / "send.py"], "node": ["node", HERE / "send.js"]}


@pytest.mark.parametrize("compression", ["none", "gzip"])
@pytest.mark.parametrize(
    ("sdk", "protocol"),
    [
        ("python", "http/protobuf"),
        ("python", "grpc"),
        ("node", "http/protobuf"),
        ("node", "http/json"),
    ],
)
def test_a_span_and_its_log_record_arrive(documented, sdk, protocol, compression):
    if sdk == "node" and not (HERE / "node_modules").is_dir():
        pytest.skip("needs OpenTelemetry's SDK for Node: bash .ci/install-npm-otel")
    exports = documented.over_grpc if protocol == "grpc" else documented.over_http
    script = exports.replace("=http/protobuf", f"={protocol}") + 'exec "$@"'
    variables = {"PATH": os.environ["PATH"], "OTEL_LOG_LEVEL": "warn"}
    if compression != "none":
        variables["OTEL_EXPORTER_OTLP_COMPRESSION"] = compression
    sent = subprocess.run(
        ["sh", "-c", script, "sh", *PROGRAMS[sdk]],
        cwd=documented.folder,
        env=variables,
        capture_output=True,
        text=True,
    )
    assert (sent.returncode, sent.stderr) == (0, "")
    nodes = list(documented.peer.query(f"{RUNS}/{sent.stdout.strip()}"))
    assert (nodes[0].name, nodes[0].fields["input"]) == ("look", "in the span: é")
    assert all(node.observed and node.actor == "tracer" for node in nodes)
    assert str([dict(node.fields) for node in nodes]).count("in the record: é") == 1
