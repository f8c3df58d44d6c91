"""One served peer with settings from the environment, and ways to look at it."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import grpc
import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from fednode.trust.certificate import TLS_NAME

INSTALLED = Path(__file__).parents[2] / "build/operations/bin"


def program(name):
    found = shutil.which(name) or shutil.which(name, path=INSTALLED)
    if found is None:
        pytest.skip(f"needs {name}: bash .ci/install-operations")
    return found


@contextmanager
def served(directory, prelude="", **settings):
    """`prelude` is Python that runs in the peer's process first. Its log is serve.log."""
    variables = {f"FEDNODE_{key.upper()}": str(value) for key, value in settings.items()}
    code = f"{prelude}\nfrom fednode.cli.main import main\nmain()"
    command = [sys.executable, "-c", code, "serve", "-C", directory]
    with (
        (directory / "serve.log").open("ab") as log,
        subprocess.Popen(
            command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=log
        ) as process,
    ):
        try:
            ready = process.stdout.readline()
            assert ready.startswith(b"ready"), (directory / "serve.log").read_text()
            yield process
        finally:
            process.terminate()


def scrape(address):
    """Samples by name, or by a tuple of the name and the labels' values."""
    text = httpx.get(f"http://{address}/metrics", trust_env=False, timeout=60).text
    return {
        (one.name, *one.labels.values()) if one.labels else one.name: one.value
        for family in text_string_to_metric_families(text)
        for one in family.samples
    }


def channel_to(token):
    credentials = grpc.ssl_channel_credentials(token.certificate.encode())
    options = [("grpc.ssl_target_name_override", TLS_NAME), ("grpc.enable_http_proxy", 0)]
    return grpc.secure_channel(token.address, credentials, options)
