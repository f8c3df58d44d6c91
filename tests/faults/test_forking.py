"""A forked child works or raises, and never harms its parent."""

import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

import fednode
from fednode.daemon.local import LocalFederation
from fednode.peer.directory import init_directory
from tests.support.peers import BANK, cli, configure
from tests.test_docs import ROOT, page

PROGRAM = [sys.executable, "-m", "tests.faults.forking"]


def run(name, *arguments, **environment):
    done = subprocess.run(
        [*PROGRAM, name, *arguments],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr


@pytest.fixture
def directory(tmp_path, store_url):
    init_directory(tmp_path / "bank", BANK)
    configure(tmp_path / "bank", store=store_url if store_url.startswith("postgres") else "")
    yield tmp_path / "bank"
    cli("fsck", "-C", tmp_path / "bank")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with LocalFederation(tmp_path_factory.mktemp("served"), [BANK]) as peers:
        peers.start()
        yield peers[BANK]


def test_every_use_of_an_embedded_peer_raises(directory):
    run("every_use_of_an_embedded_peer", directory)


@pytest.mark.parametrize(
    "name", ["a_child_opens_once_the_parent_has_closed", "a_fork_in_a_transaction"]
)
def test_what_a_child_may_open(name, directory, tmp_path):
    run(name, directory, init_directory(tmp_path / "other", BANK).path)


@pytest.mark.parametrize("reopened", [True, False])
def test_a_child_that_outlives_its_parent_holds_no_lock_and_deletes_no_log(directory, reopened):
    command = [*PROGRAM, "a_child_outlives_a_killed_parent", directory]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as parent:
        acknowledged = [parent.stdout.readline().strip()]
        assert parent.wait() == -signal.SIGKILL
        if reopened:
            with fednode.open(directory) as peer:
                acknowledged.append(peer.commit(fednode.Proposal("tool", f"{BANK}/r", "t")).ref)
        files = {file: file.read_bytes() for file in directory.iterdir() if file.is_file()}
        parent.stdin.close()
        # The pipe ends with the child.
        parent.stdout.read()
    assert {file: file.read_bytes() for file in files} == files
    with fednode.open(directory) as peer:
        assert [node.ref for node in peer.query(kind="tool")] == acknowledged


@pytest.mark.parametrize("state", ["unused", "used", "streaming", "busy"])
@pytest.mark.parametrize("environment", [{}, {"GRPC_ENABLE_FORK_SUPPORT": "1"}], ids=str)
def test_a_client_connects_again(served, state, environment):
    run("a_client", served, state, **environment)


@pytest.mark.parametrize(
    "name",
    [
        "a_query_that_is_half_read",
        "another_library_has_used_grpc",
        "grpc_hangs_in_the_child",
        "a_run",
    ],
)
def test_what_a_child_of_a_client_inherits(served, name):
    run(name, served)


def test_without_grpcs_fork_support_a_child_raises(served):
    run("fork_support_is_off", served, GRPC_ENABLE_FORK_SUPPORT="0")


@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_a_child_has_threads_of_its_own(served, library):
    run("an_event_loop", served, library)


@pytest.fixture
def example(served, tmp_path):
    """The folder in which a reader has saved the page's programs."""
    saved = re.findall(
        r"as `(\S+\.py)`[^`]*```python\n(.*?)```", page("how-to/agents/python", "Forks"), re.DOTALL
    )
    for name, code in saved:
        (tmp_path / name).write_text(code)
    (tmp_path / "bank").symlink_to(served)
    return tmp_path


def test_the_docs_server_under_gunicorn(example, served):
    def pay(_):
        return httpx.post(url, trust_env=False, timeout=60).raise_for_status().text

    (line,) = re.findall(r"^gunicorn .*", page("how-to/agents/python", "Forks"), re.MULTILINE)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        command = [sys.executable, "-m", *line.split(), "--bind", f"fd://{descriptor}"]
        # Workers are replaced as it goes. Its control socket would lie in the user's home.
        command += ["--max-requests", "8", "--no-control-socket"]
        server = subprocess.Popen(command, cwd=example, pass_fds=[descriptor])
    try:
        with ThreadPoolExecutor(4) as pool:
            refs = set(pool.map(pay, range(40)))
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(60)
        server.kill()
    assert server.returncode == 0
    with fednode.connect(served) as bank:
        outcomes = [bank.get(ref) for ref in refs]
    assert len(outcomes) == 40
    assert len({outcome.fields["worker"] for outcome in outcomes}) > 1


def test_the_docs_pool(example, served):
    printed = subprocess.check_output([sys.executable, "pool.py"], cwd=example, timeout=120)
    with fednode.connect(served) as bank:
        assert [bank.get(ref).kind for ref in set(printed.decode().split())] == ["outcome"] * 8
