"""Runs the command line and `programs.py` under today's code, or under an earlier release's."""

import fcntl
import select
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.peers import Finished

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(__file__).with_name("programs.py")
# To cover another release, add its commit.
RELEASES = ["76abc6f210dac6489145a59e9bf94df18e020e5e"]

_PATIENCE_SECONDS = 120


@dataclass(frozen=True)
class Version:
    python: tuple

    def run(self, *arguments, expect=0):
        command = [*self.python, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=_PATIENCE_SECONDS)
        finished = Finished(done.returncode, done.stdout, done.stderr)
        assert "Traceback" not in finished.err, finished.err
        assert expect in (None, finished.code), finished
        return finished

    def cli(self, *arguments, expect=0):
        return self.run("-m", "fednode", *arguments, expect=expect)

    def call(self, program, *arguments):
        """The result of a function in `programs.py`, whose arguments are all text."""
        return self.run(PROGRAMS, program.__name__, *arguments).json

    @contextmanager
    def serving(self, directory):
        """No anchor comes unasked."""
        command = [*self.python, "-m", "fednode", "serve", "-C", directory, "--anchor-every=3600"]
        log = directory / "serve.log"
        with (
            log.open("ab") as errors,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors) as process,
        ):
            try:
                spoke = select.select([process.stdout], [], [], _PATIENCE_SECONDS)[0]
                assert spoke and process.stdout.readline().startswith(b"ready"), log.read_text()
                yield
                process.terminate()
                assert process.wait(_PATIENCE_SECONDS) == 0, log.read_text()
            finally:
                process.kill()


TODAY = Version((sys.executable,))


def git(*arguments):
    return subprocess.check_output(["git", "-C", ROOT, *arguments], stderr=subprocess.DEVNULL)


def installed(commit):
    """That commit with the dependencies that it pinned, in an environment kept under build/."""
    try:
        git("cat-file", "-e", f"{commit}^{{commit}}")
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs commit {commit:.7} in this clone's history: git fetch --unshallow")
    home = ROOT / "build/released" / f"{commit:.7}-{sys.implementation.cache_tag}"
    # -I keeps PYTHONPATH and the working directory, and so today's code, off its path.
    version = Version((home / "bin/python", "-I"))
    home.parent.mkdir(parents=True, exist_ok=True)
    with (home.parent / "lock").open("w") as lock:
        # Several pytest workers may get here at once.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / "whole").exists():
            shutil.rmtree(home, ignore_errors=True)
            subprocess.run([sys.executable, "-m", "venv", home], check=True)
            with tempfile.TemporaryDirectory() as source:
                subprocess.run(["tar", "-x"], input=git("archive", commit), cwd=source, check=True)
                install = ["-m", "pip", "install", "--quiet", "-c", "constraints.txt", "."]
                subprocess.run([*version.python, *install], cwd=source, check=True)
            (home / "whole").touch()
    return version
