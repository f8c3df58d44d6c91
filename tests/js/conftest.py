import json
import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def node():
    """Runs a script of this folder, and gives its exit code and the JSON that it prints."""
    program = shutil.which("node")
    if program is None:
        pytest.skip("needs Node.js 20 or later: run .ci/install-node")

    def run(script, *arguments):
        command = [program, Path(__file__).parent / script, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert not done.stderr
        return done.returncode, json.loads(done.stdout)

    return run
