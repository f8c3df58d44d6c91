"""Fixtures for outside material, and the rule that CI skips nothing."""

import compileall
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from fednode import ports as stored_ports
from fednode.daemon import local
from tests.support import ports, warm_commands
from tests.support.postgres import postgres, postgres_server, store_url  # noqa: F401
from tests.support.sites import on_postgresql  # noqa: F401

TESTS = Path(__file__).resolve().parent
GOPATH = Path("/usr/share/gocode")

# No framework may upload a trace.
os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false"
)

# Among thousands of peers, two would pick one port at random before either had bound it.
stored_ports.free_addresses = ports.free_addresses
# A peer's start is mostly imports.
local.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": warm_commands.start})

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=50,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_sessionstart(session):
    # Tests start hundreds of processes. Where Python writes no bytecode, each would compile anew.
    if not hasattr(session.config, "workerinput"):
        compileall.compile_dir(TESTS.parent / "fednode", quiet=2)


def fail_if_skipped(report):
    if report.skipped and os.environ.get("FEDNODE_REQUIRE_ALL") == "1":
        if hasattr(report, "wasxfail"):
            return report
        report.outcome = "failed"
        report.longrepr = f"FEDNODE_REQUIRE_ALL=1 allows no skip. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (folder := getattr(item, "funcargs", {}).get("tmp_path")):
        for log in sorted([*folder.glob("serve.log"), *folder.glob("*/serve.log")]):
            tail = log.read_text(errors="replace")[-3000:]
            report.sections.append((f"end of {log.relative_to(folder)}", tail))
    return fail_if_skipped(report)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))


@pytest.fixture(scope="session")
def shared():
    path = TESTS.parent.parent / "shared"
    if not (path / "vectors").is_dir():
        pytest.skip("needs the vectors and samples in ../shared, beside the checkout")
    return path


@pytest.fixture(scope="session")
def go_verifier(tmp_path_factory):
    """The path of the program in tests/go. `tests.go.driver` speaks to it."""
    go = shutil.which("go")
    if go is None or not (GOPATH / "src/golang.org/x/mod/sumdb").is_dir():
        pytest.skip("needs Go and x/mod: apt install golang-go golang-golang-x-mod-dev")
    folder = tmp_path_factory.mktemp("go")
    environment = os.environ | {"GO111MODULE": "off", "GOPATH": str(GOPATH), "CGO_ENABLED": "0"}
    if "HOME" not in environment:
        environment["GOCACHE"] = str(folder / "cache")
    program = folder / "verifier"
    subprocess.run([go, "build", "-o", program, TESTS / "go/main.go"], env=environment, check=True)
    return program
