"""The real coding agents, their scripted models and one peer. Run it in a new network namespace."""

import json
import os
import re
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import fednode
from tests.integrations.hooks.conversations import POLICY, init, run_command
from tests.integrations.hooks.real_hosts import REAL_HOSTS
from tests.integrations.hooks.scripted_model import ScriptedModel
from tests.support.operations import served
from tests.support.peers import BANK, eventually
from tests.support.ports import free_address


def play(name, folder, peer, granted):
    folder.mkdir()
    model, token, runs_of_host = ScriptedModel(), folder / "agent $HOME.token", f"{BANK}/{name}"
    token.write_text(json.dumps(granted))
    host = REAL_HOSTS[name](folder, model.url)
    seen = {}

    def touch(file):
        return host.shell(f"echo >> {file}")

    def last_request():
        return json.dumps(model.requests[-1])

    def first():
        yield touch("admitted")
        yield touch("forbidden")
        seen["reason"] = "That is never allowed." in last_request()
        yield touch("deploy")
        seen["early"] = (host.project / "deploy").exists()
        peer.approve(re.search(r"fednode approve (\S+?)`", last_request())[1], actor="lead")
        yield touch("deploy")
        if name == "codex":
            yield from type_into_a_shell()
        yield touch("mail-before")
        yield host.sub_agent("PLAY-helper")
        eventually(lambda: (host.project / "browse").exists() and not is_helper_running())
        yield touch("mail-after")
        if not host.fork:
            yield from second()

    def type_into_a_shell():
        for tty in (True, False):
            yield "exec_command", {"cmd": "sh; sleep 1", "tty": tty, "yield_time_ms": 250}
            for session in re.findall(r"session ID (\d+)", last_request())[-1:]:
                yield "write_stdin", {"session_id": int(session), "chars": "echo > typed; exit\n"}

    def is_helper_running():
        return any(
            node.outcome is None
            for node in peer.query(runs_of_host, name="sub-agent", kind="prompt")
        )

    def second():
        yield touch("mail-later")
        seen["later"] = [node.lineage for node in peer.query(runs_of_host, kind="refusal")][-1]
        token.write_text(json.dumps(granted | {"url": f"https://{free_address()}"}))
        yield touch("peer-down")
        seen["down"] = "cannot be reached" in last_request()
        token.write_text(json.dumps(granted))

    helper = iter([touch("browse")])
    model.scripts = {"PLAY-first": first(), "PLAY-helper": helper, "PLAY-second": second()}
    os.environ["HOME"] = str(host.home)
    with chdir(host.project):
        run_command("hook", "install", name, "--token", token, "--timeout", 100)
    runs = [host.ask("PLAY-first")]
    if host.fork:
        session = next(peer.query(runs_of_host)).lineage.rpartition("/")[2]
        runs.append(host.ask("PLAY-second", *host.fork(session)))
    assert {run.returncode for run in runs} == {0}, runs
    made = {path.name: path.read_text() for path in host.project.iterdir() if path.is_file()}
    return seen | {"made": made, "nodes": [node.to_json() for node in peer.query(runs_of_host)]}


def play_all(folder):
    bank, token = folder / "bank", folder / "agent.token"
    init(bank)
    with served(bank), fednode.connect(bank) as peer:
        peer.set_policy(POLICY)
        scope = ("--scope", "agent", "--actor", "coder")
        run_command("token", "create", *scope, "--out", token, "-C", bank)
        granted = json.loads(token.read_text())
        return {name: play(name, folder / name, peer, granted) for name in REAL_HOSTS}


if __name__ == "__main__":
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for variable in ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME"):
        os.environ.pop(variable, None)
    print(json.dumps(play_all(Path(sys.argv[1]))))
