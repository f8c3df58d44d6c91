"""In a git work tree, a secret file is ignored or warned of."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.integrations.hooks.conversations import run_command
from tests.support.peers import BANK

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
WARNING = "git would add it"


def git(*words):
    return subprocess.run(["git", *words], capture_output=True, text=True, check=True).stdout


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    git("init")


def test_only_public_files_are_added_with_no_warning():
    assert not run_command("init", "peer", "--prefix", BANK).stderr
    token = ("token", "create", "--scope", "agent", "--actor", "coder", "-C", "peer", "--out")
    assert WARNING not in run_command(*token, "peer/a.token").stderr
    run_command("backup", "--out", "copy", "-C", "peer")
    git("add", "-A")
    public = (".gitignore", "federation.txt", "identity.json")
    assert git("ls-files").split() == [f"{top}/{one}" for top in ("copy", "peer") for one in public]

    assert WARNING in run_command(*token, "a.token").stderr
    grant = ("grant", "create", "--lineage", BANK, "--out", "a.grant", "-C", "peer")
    assert WARNING in run_command(*grant).stderr


def test_a_folder_with_other_files_is_not_hidden():
    assert WARNING in run_command("init", ".", "--prefix", BANK).stderr
    assert not Path(".gitignore").exists()
