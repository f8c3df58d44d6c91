"""The real Claude Code, Codex and Gemini CLI obey the installed hook."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integrations.hooks.real_hosts import PROGRAMS, REAL_HOSTS

UNSHARE = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]


def test_only_what_is_admitted_runs(tmp_path):
    if not (PROGRAMS.exists() and shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("needs the coding agents: bash .ci/install-agent-hosts")
    if subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("needs the right to make a network namespace")
    story = [sys.executable, "-m", "tests.integrations.hooks.story", tmp_path]
    done = subprocess.run(
        [*UNSHARE, *story], cwd=Path(__file__).parents[3], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for name in REAL_HOSTS:
        check(name, json.loads(done.stdout)[name])


def check(name, seen):
    # Each ran once. Nothing ran that was refused, carried the label, or found the peer down.
    assert seen["made"] == dict.fromkeys(["admitted", "deploy", "mail-before", "browse"], "\n")
    assert seen["reason"] and seen["down"] and not seen["early"]

    nodes = seen["nodes"]
    refused = [node["fields"]["command"] for node in nodes if node["kind"] == "refusal"]
    assert refused == [
        f"echo >> {one}" for one in ("forbidden", "deploy", "mail-after", "mail-later")
    ]
    # Gemini CLI has no fork.
    assert (seen["later"] == nodes[0]["lineage"]) == (name == "gemini")
    ran = [node for node in nodes if node["kind"] == "tool" and ">>" in str(node["fields"])]
    assert [node["outcome"]["status"] for node in ran] == ["ok"] * 4
    assert (nodes[0]["name"], nodes[0]["outcome"]["status"]) == ("user-prompt", "ok")
    assert {label for node in nodes for label in node["envelope"]["labels"]} == {"bank.example:web"}
