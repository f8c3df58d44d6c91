import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fednode
from fednode.peer.directory import init_directory
from tests.support.peers import BANK


@pytest.fixture(scope="session")
def fork_server():
    if sys.platform != "linux":
        pytest.skip("needs Linux, which enforces RLIMIT_AS")
    command = [sys.executable, "-c", "from tests.limits.capped import serve; serve()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    # Otherwise each thread sets aside 64 MiB of address space that it never uses.
    variables = os.environ | {"MALLOC_ARENA_MAX": "1"}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], env=variables, **pipes) as server:
        yield server


@pytest.fixture(scope="session")
def new_peer(tmp_path_factory):
    return init_directory(tmp_path_factory.mktemp("limits") / "bank", BANK).path


@pytest.fixture
def capped(fork_server, new_peer, tmp_path):
    """Calls a function under the cap, in a folder with a peer `bank`. Gives what it printed."""
    folder = tmp_path / "capped"
    shutil.copytree(new_peer, folder / "bank")

    def call(function, *arguments, code=2):
        pickle.dump((folder, pickle.dumps((function, arguments))), fork_server.stdin)
        fork_server.stdin.flush()
        exited = int(fork_server.stdout.readline())
        printed = (folder / "output").read_text()
        assert exited == code and "Traceback" not in printed, (exited, printed[-3000:])
        assert len(printed) < 10_000, "the input was echoed"
        if code:
            with fednode.open(folder / "bank") as peer:
                assert list(peer.query(f"{BANK}/run")) == []
        return printed

    call.folder = folder
    yield call
    # pytest would keep these large files.
    shutil.rmtree(folder)
