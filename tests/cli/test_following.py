"""`query --follow`, as a process whose output is a pipe."""

import json
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

import fednode
from fednode.daemon.local import LocalFederation
from tests.support.peers import BANK, cli

RUN = f"{BANK}/run"


@pytest.fixture(scope="module")
def peers(tmp_path_factory):
    with LocalFederation(tmp_path_factory.mktemp("following"), [BANK]) as peers:
        peers.start()
        yield peers


@pytest.fixture
def follow(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)

    def follow(*arguments):
        command = [sys.executable, "-m", "fednode", "query", "--follow", *map(str, arguments)]
        # A shell's background job ignores Ctrl-C, and its children would too.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        signal.signal(signal.SIGINT, before)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        yield follow


def commit(peers, name, actor):
    with fednode.connect(peers[BANK]) as bank:
        return bank.commit(fednode.Proposal("tool", RUN, name, actor=actor)).ref


def test_it_prints_each_match_once_across_restarts_until_ctrl_c(peers, follow):
    filters = "--actor", "ann", "--name", "pay", "--json", "-C", peers[BANK]
    expected = [commit(peers, "pay", "ann")]
    process = follow(*filters)
    printed = [json.loads(process.stdout.readline())]
    for kill in (False, True):
        peers.stop(kill=kill)
        assert "Waiting to follow" in process.stderr.readline()
        with fednode.open(peers[BANK]) as bank:
            expected.append(bank.commit(fednode.Proposal("tool", RUN, "pay", actor="ann")).ref)
        peers.start()
        commit(peers, "pay", "bob")
        commit(peers, "read", "ann")
        expected.append(commit(peers, "pay", "ann"))
        printed += [json.loads(process.stdout.readline()) for _ in range(2)]
    process.send_signal(signal.SIGINT)
    assert (process.wait(60), process.stdout.read(), process.stderr.read()) == (0, "", "")
    assert [row["ref"] for row in printed] == expected
    assert printed == cli("query", *filters).rows


def test_it_ends_once_nobody_reads_although_nothing_more_matches(peers, follow):
    commit(peers, "lone", "ann")
    process = follow("--name", "lone", "-C", peers[BANK])
    assert "lone" in process.stdout.readline()
    process.stdout.close()
    assert (process.wait(60), process.stderr.read()) == (0, "")


def test_it_ends_when_its_token_is_revoked(peers, follow, tmp_path):
    commit(peers, "watched", "ann")
    with fednode.connect(peers[BANK]) as bank:
        token_id = bank.create_token("reader", "watcher", out=tmp_path / "token")
        process = follow("--name", "watched", "--token", tmp_path / "token")
        assert "watched" in process.stdout.readline()
        bank.revoke_token(token_id)
    commit(peers, "watched", "ann")
    assert (process.wait(60), process.stdout.read()) == (2, "")
    assert "error[unauthenticated]" in process.stderr.read()


@pytest.mark.parametrize("option", [["--at", "0"], ["--until", "1h"], ["--queued"]])
def test_it_refuses_what_cannot_be_followed(peers, option):
    refused = cli("query", "--follow", *option, "-C", peers[BANK], expect=2)
    assert f"--follow cannot be combined with {option[0]}" in refused.err


def test_with_no_peer_running_it_says_what_to_do(tmp_path):
    refused = cli("query", "--follow", "-C", LocalFederation(tmp_path, [BANK])[BANK], expect=2)
    assert "needs a running peer" in refused.err
    assert "fednode serve -C" in refused.err
