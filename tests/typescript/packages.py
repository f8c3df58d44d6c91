"""The two npm packages of the repository."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
CLIENT, EXAMPLE = ROOT / "clients/typescript", ROOT / "examples/typescript"


def run(*command, cwd, **options):
    """What it printed. It must succeed."""
    done = subprocess.run(command, cwd=cwd, capture_output=True, timeout=240, **options)
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
    return done.stdout.decode(errors="replace")
