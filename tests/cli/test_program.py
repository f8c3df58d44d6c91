"""The demo, and what the program loads."""

import os
import re

import pytest

import fednode
from tests.support.peers import cli
from tests.support.replicas import need_engine


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    return folder, cli("demo", "--dir", folder, "--json")


def check_story(folder, done, processes):
    assert sorted(os.listdir(folder)) == ["decision.fedproof", "federation.txt", "report.html"]
    assert done.json["bundle"] == str(folder / "decision.fedproof")
    assert all(word in done.err for word in ("refused:", "admitted:", "verified:", "invalid:"))
    pids = set(re.findall(r"process ([0-9]+)", done.err))
    assert len(pids) == processes
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


def test_the_demo_tells_its_story_and_leaves_no_process(demo):
    check_story(*demo, processes=3)


def test_a_replicated_bank_pays_and_is_audited_without_its_first_replica(tmp_path):
    need_engine()
    done = cli("demo", "--replicas", "4", "--dir", tmp_path, "--json")
    check_story(tmp_path, done, processes=6)
    assert re.search("(?s)replica-1, process [0-9]+, is killed.*admitted:", done.err)
    report = fednode.verify(done.json["bundle"], trust=done.json["manifest"], strict=True)
    assert report.verdict == "verified"


def test_help_and_verify_load_neither_grpc_nor_trio(demo):
    made = demo[1].json
    verify = ["verify", made["bundle"], "--trust", made["manifest"], "--expect", made["wire"]]
    for arguments in (["--help"], verify):
        trace = cli(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).err
        loaded = {line.rpartition("|")[2].strip() for line in trace.splitlines()}
        assert "typer" in loaded
        assert not loaded & {"grpc", "trio"}
