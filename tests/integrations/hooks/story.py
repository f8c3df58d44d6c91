"""One real coding agent, its scripted model and a peer. Run it in a new network namespace."""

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


def play(name, folder):
    model, bank, token = ScriptedModel(), folder / "bank", folder / "agent $HOME.token"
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

    def type_into_a_shell():
        for tty in (True, False):
            yield "exec_command", {"cmd": "sh; sleep 1", "tty": tty, "yield_time_ms": 250}
            for session in re.findall(r"session ID (\d+)", last_request())[-1:]:
                yield "write_stdin", {"session_id": int(session), "chars": "echo > typed; exit\n"}

    def is_helper_running():
        return any(
            node.outcome is None for node in peer.query(BANK, name="sub-agent", kind="prompt")
        )

    def second():
        yield touch("mail-later")
        seen["later"] = [node.lineage for node in peer.query(BANK, kind="refusal")][-1]
        seen["nodes"] = [node.to_json() for node in peer.query(f"{BANK}/{name}")]
        process.terminate()
        process.wait()
        yield touch("peer-down")
        seen["down"] = "cannot be reached" in last_request()

    helper = iter([touch("browse")])
    model.scripts = {"PLAY-first": first(), "PLAY-helper": helper, "PLAY-second": second()}
    init(bank)
    with served(bank) as process, fednode.connect(bank) as peer:
        peer.set_policy(POLICY)
        run_command(
            "token", "create", "--scope", "agent", "--actor", "coder", "--out", token, "-C", bank
        )
        os.environ["HOME"] = str(host.home)
        for variable in ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME"):
            os.environ.pop(variable, None)
        with chdir(host.project):
            run_command("hook", "install", name, "--token", token, "--timeout", 100)
        runs = [host.ask("PLAY-first")]
        session = next(peer.query(f"{BANK}/{name}")).lineage.rpartition("/")[2]
        runs.append(host.ask("PLAY-second", *host.carry_on(session)))
    assert [run.returncode for run in runs] == [0, 0], runs
    made = {path.name: path.read_text() for path in host.project.iterdir() if path.is_file()}
    return seen | {"made": made}


if __name__ == "__main__":
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    print(json.dumps(play(sys.argv[1], Path(sys.argv[2]))))
