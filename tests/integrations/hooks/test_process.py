"""Every failure blocks, and the usual way loads little."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

import fednode
from fednode.cli.options import reach
from fednode.integrations.hooks import hosts
from fednode.integrations.hooks.process import MOST_INPUT_BYTES
from tests.integrations.hooks.conversations import POLICY, init
from tests.support.peers import BANK, cli, eventually
from tests.support.ports import free_address

CALL = b'{"hook_event_name":"PreToolUse","session_id":"s","tool_name":"t","tool_input":%s}'
HOOK = [sys.executable, "-m", "fednode", "hook"]


def token_with(bank, tmp_path, **changes):
    path = tmp_path / "changed.token"
    path.write_text(json.dumps(json.loads(bank.token.read_text()) | changes))
    return path


UNREADABLE = {
    "empty": b"",
    "a list": b"[]",
    "not UTF-8": b"\xff",
    "cut short": CALL[:40],
    "a repeated key": CALL % b'{"a":1,"a":2}',
    "NaN": CALL % b'{"a":NaN}',
    "deep": CALL % (b"[" * 100_000 + b"]" * 100_000),
    "a reserved field": CALL % b'{"fednode:framework":null}',
    "no session": (CALL % b"{}").replace(b'"s"', b"7"),
    "no tool": (CALL % b"{}").replace(b'"t"', b'""'),
    "an unknown event": (CALL % b"{}").replace(b"PreToolUse", b"PreNewToolUse"),
    "huge": None,
}


@pytest.mark.parametrize("case", UNREADABLE)
def test_input_that_cannot_be_judged_blocks(bank, case):
    data = CALL % b"{}" + b" " * MOST_INPUT_BYTES if case == "huge" else UNREADABLE[case]
    done = cli("hook", "codex", "--token", bank.token, stdin=data, expect=2)
    assert done.out == "" and done.err.startswith("fednode: ")


@pytest.mark.parametrize(
    "words", ["vim", "codex --fast", "codex --wait soon", "codex --token", "codex --token absent"]
)
def test_wrong_usage_blocks_a_call_but_never_makes_a_stop_loop(words):
    assert cli("hook", *words.split(), stdin=CALL % b"{}", expect=2).err
    stop = b'{"hook_event_name":"Stop","session_id":"s"}'
    assert cli("hook", *words.split(), stdin=stop, expect=1).err


def test_cursor_is_never_told_allow_where_that_could_be_the_users_consent(bank):
    event = b'{"hook_event_name":"beforeShellExecution","conversation_id":"c","command":"ls"}'
    done = cli("hook", "cursor", "--token", bank.token, stdin=event, expect=2)
    assert done.json["permission"] == "deny"


def test_a_token_with_no_peer_or_a_wrong_secret_blocks(bank, talk_by_process, tmp_path):
    chat = talk_by_process()
    chat.options = ["--token", token_with(bank, tmp_path, url=f"https://{free_address()}")]
    assert "cannot be reached" in chat.call("ls", expect=2).err
    chat.options = ["--token", token_with(bank, tmp_path, secret="wrong")]
    assert "unauthenticated" in chat.call("ls", expect=2).err


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, None])
def test_a_signal_or_a_silent_peer_blocks(bank, tmp_path, ending):
    (tmp_path / "event").write_bytes(CALL % b"{}")
    with socket.create_server(("127.0.0.1", 0)) as silent, (tmp_path / "event").open() as event:
        token = token_with(bank, tmp_path, url=f"https://127.0.0.1:{silent.getsockname()[1]}")
        command = [*HOOK, "codex", "--token", token, "--timeout", "60" if ending else "0.2"]
        with subprocess.Popen(command, stdin=event, stderr=subprocess.PIPE, text=True) as hook:
            if ending:
                with silent.accept()[0]:
                    hook.send_signal(ending)
                    hook.wait()
            assert (ending.name if ending else "no decision") in hook.stderr.read()
    assert hook.returncode == 2


@pytest.mark.parametrize("module", ["json", "ssl"])
def test_a_broken_installation_blocks(bank, tmp_path, module):
    (tmp_path / f"{module}.py").write_text("raise ImportError('broken')")
    done = cli("hook", "codex", "--token", bank.token, stdin=CALL % b"{}", cwd=tmp_path, expect=2)
    assert "broken" in done.err


@pytest.mark.parametrize("by", ["--token", "-C"])
def test_a_served_peer_is_asked_with_no_library_and_through_no_proxy(bank, by):
    place = bank.token if by == "--token" else bank.directory
    more = {"PYTHONPROFILEIMPORTTIME": "1", "HTTPS_PROXY": f"http://{free_address()}"}
    done = cli("hook", "codex", by, place, stdin=CALL % b"{}", env=os.environ | more)
    loaded = {line.rpartition("|")[2].strip() for line in done.err.splitlines()}
    assert "ssl" in loaded
    assert not {"typer", "grpc", "google", "msgspec", "fednode.graph", "fednode.cli"} & loaded


def test_a_token_with_no_json_port_goes_by_grpc(bank, talk_by_process, tmp_path):
    chat = talk_by_process()
    chat.options = ["--token", token_with(bank, tmp_path, url="", url_certificate="")]
    assert "never allowed" in chat.call("forbidden", expect=2).err


def test_parallel_hooks_share_a_directory_that_is_not_served(talk_by_process, tmp_path):
    init(tmp_path)
    with fednode.open(tmp_path) as peer:
        peer.set_policy(POLICY)
    chat = talk_by_process()
    chat.options = ["-C", tmp_path, "--lineage", f"{BANK}/dev", "--timeout", "100"]
    with ThreadPoolExecutor() as pool:
        assert [*pool.map(chat.call, ["browse", "ls"])]
    with fednode.open(tmp_path) as peer:
        assert [node.actor for node in peer.query(chat.lineage)] == [hosts.CLAUDE_CODE.name] * 2
        assert "holds" in chat.call("ls", expect=2).err


def test_a_wait_leaves_the_directory_to_the_approver(talk, tmp_path):
    """The first release's directory also has no token with a URL."""
    directory = shutil.copytree(Path(__file__).parents[2] / "released/1/peer", tmp_path / "peer")
    for key in (directory / "keys").iterdir():
        key.chmod(0o600)
    with fednode.open(directory) as peer:
        peer.set_policy(POLICY)
    chat = talk()
    chat.options = ["-C", directory, "--lineage", f"{BANK}/dev", "--wait", "100"]

    def approved():
        with reach(directory, None) as peer:
            return [peer.approve(one, actor="lead") for one in peer.query(chat.lineage)]

    with ThreadPoolExecutor() as pool:
        held = pool.submit(chat.call, "deploy")
        eventually(approved)
        held.result()


@pytest.mark.parametrize(
    ("event", "redirection"),
    [(b"", "<&-"), (b"", "2>&-"), (CALL % b"{}", ">&-"), (CALL % b"{}", ">/dev/full")],
)
def test_a_stream_that_cannot_be_used_blocks(bank, event, redirection):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", *HOOK, "codex", "--token", bank.token]
    assert subprocess.run(command, input=event).returncode == 2


def test_a_pipe_that_nobody_reads_does_not_outlast_the_host():
    ends = os.pipe()
    with open(ends[0], "rb"), open(ends[1], "wb") as full:
        os.set_blocking(ends[1], False)
        with suppress(BlockingIOError):
            while True:
                os.write(ends[1], bytes(4096))
        os.set_blocking(ends[1], True)
        assert subprocess.run([*HOOK, "codex"], input=b"", stderr=full, timeout=60).returncode == 2
