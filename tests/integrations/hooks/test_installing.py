"""`hook install` keeps what is there, can be undone, and writes a command that fails closed."""

import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from fednode.errors import BadFile, FednodeError
from fednode.integrations.hooks import hosts
from fednode.integrations.hooks.options import parse
from fednode.integrations.hooks.setup.codex_config import CodexConfig
from fednode.integrations.hooks.setup.installing import entries_for
from fednode.integrations.hooks.setup.settings_file import SettingsFile
from tests.integrations.hooks.conversations import init, run_command
from tests.support.operations import served
from tests.support.peers import BANK
from tests.support.ports import free_address

THEIRS = {"matcher": "x", "hooks": [{"type": "command", "command": "lint // é"}]}
FULL = {"env": {"A": 1.5}, "hooks": {"BeforeTool": [THEIRS], "AfterTool": [], "Other": [THEIRS]}}
SAVED = {
    "empty": "",
    "blank": "\n",
    "no keys": "{}\n",
    "no keys on two lines": "{\n}\n",
    "a byte order mark": "\ufeff{}",
    "only a version": '{\n  "version": 1\n}\n',
    "no hooks": '{"hooks": {}}',
    "one line": json.dumps(FULL),
    "tabs": json.dumps(FULL, indent="\t", ensure_ascii=False),
    "CRLF": json.dumps(FULL, indent=4).replace("\n", "\r\n") + "\r\n",
    "comments": '// top\n{\n  /* a, "b */ "a": 1.10 // last, ]\n}\n// end',
    "only a comment": "// nothing yet",
    "a comment inside": '{"hooks": { // none\n}}',
}


@pytest.fixture(scope="module")
def entries():
    return {name: entries_for(parse([name])) for name in hosts.HOSTS}


@pytest.mark.parametrize("form", SAVED)
def test_what_is_there_stays_and_undoing_gives_the_same_bytes(entries, tmp_path, form):
    path, saved = tmp_path / "settings.json", SAVED[form].encode()
    path.write_bytes(saved)
    before = SettingsFile(hosts.GEMINI, path).settings
    assert SettingsFile(hosts.GEMINI, path).put(entries["gemini"])
    events = before.get("hooks", {})
    added = {name: [*events.get(name, []), entry] for name, entry in entries["gemini"].items()}
    assert SettingsFile(hosts.GEMINI, path).settings == before | {"hooks": events | added}
    assert form != "CRLF" or b"\n" not in path.read_bytes().replace(b"\r\n", b"")
    assert not SettingsFile(hosts.GEMINI, path).put(entries["gemini"])
    assert SettingsFile(hosts.GEMINI, path).take_out()
    assert path.read_bytes() == saved


@pytest.mark.parametrize("form", ["no keys", "only a version", "a byte order mark"])
def test_cursors_version_is_taken_out_only_if_it_was_added(entries, tmp_path, form):
    (path := tmp_path / "hooks.json").write_text(SAVED[form])
    SettingsFile(hosts.CURSOR, path).put(entries["cursor"])
    # This also fails on a byte order mark, with which a host would skip the file.
    assert json.loads(path.read_text())["version"] == 1
    SettingsFile(hosts.CURSOR, path).take_out()
    assert path.read_text() == SAVED[form]


def test_a_link_and_its_files_mode_stay(entries, tmp_path):
    real, link = tmp_path / "real.json", tmp_path / "link.json"
    real.write_text("\ufeff{}")
    real.chmod(0o640)
    link.symlink_to(real)
    SettingsFile(hosts.CLAUDE_CODE, link).put(entries["claude-code"])
    assert link.is_symlink() and "onFailure" in real.read_text()
    SettingsFile(hosts.CLAUDE_CODE, link).take_out()
    assert (real.read_text(), real.stat().st_mode & 0o777) == ("\ufeff{}", 0o640)


def test_later_edits_outlive_a_reinstall_and_an_undo(entries, tmp_path):
    path = tmp_path / "hooks.json"
    SettingsFile(hosts.CODEX, path).put(entries["codex"])
    settings = json.loads(path.read_text())
    settings["hooks"]["PreToolUse"][0]["hooks"] += THEIRS["hooks"]
    settings["hooks"]["Stop"].append(THEIRS)
    path.write_text(json.dumps(settings, indent=2))
    SettingsFile(hosts.CODEX, path).put(entries_for(parse(["codex", "--wait", "9"])))
    assert path.read_text().count("fednode-hook") == path.read_text().count("--wait 9") > 0
    SettingsFile(hosts.CODEX, path).take_out()
    left = {"PreToolUse": [{"hooks": THEIRS["hooks"]}], "Stop": [THEIRS]}
    assert json.loads(path.read_text()) == {"hooks": left}


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (b"{} // note", "comments"),
        (b'{\n"a": 1,\n}', "line [23]"),
        (b'{"hooks": {}, "hooks": {}}', "hooks"),
        (b"[]", "JSON object"),
        (b'{"hooks": []}', "not an object"),
        (b'{"hooks": {"Stop": {}}}', "hooks.Stop"),
        ("{}".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_file_that_cannot_be_merged_is_named_with_the_cause(tmp_path, saved, cause):
    (tmp_path / "hooks.json").write_bytes(saved)
    with pytest.raises(BadFile, match=f"hooks.json.*{cause}"):
        SettingsFile(hosts.CODEX, tmp_path / "hooks.json")


@pytest.mark.parametrize(
    "saved",
    ["", 'model = "m"\n', "[features] # mine\r\na = true\r\n[b]\r\n", "features.a = true\n[b]"],
)
def test_codex_loses_its_terminals_until_the_undo(tmp_path, saved):
    path = tmp_path / "config.toml"
    path.write_bytes(saved.encode())
    for is_first in (True, False):
        config = CodexConfig(path)
        assert config.save(config.without_terminals()) == is_first
    wanted = tomllib.loads(saved)
    wanted.setdefault("features", {})["unified_exec_tty"] = False
    assert tomllib.loads(path.read_text()) == wanted
    assert CodexConfig(path).restore()
    assert path.read_bytes() == saved.encode()


def test_a_codex_that_asks_for_terminals_is_not_overruled(tmp_path):
    (tmp_path / "config.toml").write_text("[features]\nunified_exec_tty = true\n")
    with pytest.raises(BadFile, match="unified_exec_tty"):
        CodexConfig(tmp_path / "hooks.json").without_terminals()


def run_installed(host, event, text):
    entry = json.loads(Path(host.settings).read_text())["hooks"][event][0]
    command = entry.get("hooks", [entry])[0]["command"]
    return subprocess.run(["sh", "-c", command], input=text, capture_output=True, text=True)


@pytest.mark.parametrize("name", hosts.HOSTS)
def test_the_installed_command_judges_and_the_undo_leaves_nothing(
    bank, talk, tmp_path, monkeypatch, name
):
    token, project = tmp_path / "it's $HOME `x`; é.token", tmp_path / "project"
    shutil.copy(bank.token, token)
    project.mkdir()
    monkeypatch.chdir(project)
    monkeypatch.setenv("HOME", str(tmp_path))
    done = run_command("hook", "install", name, "--token", f"../{token.name}")
    assert "peer's directory" not in done.stderr
    assert ("/hooks" in done.stderr) == (name == "codex")
    # An agent could leave this, to have its hook say yes.
    (project / "json.py").write_text("raise SystemExit(0)")
    chat = talk(name)
    call = chat.event(hosts.CALL, tool_name="Bash", tool_input={"command": "forbidden"})
    refused = run_installed(chat.host, json.loads(call)["hook_event_name"], call)
    assert refused.returncode == 2 and "never allowed" in refused.stderr
    assert "could not run" not in refused.stderr
    run_command("hook", "uninstall", name)
    assert [path.name for path in project.iterdir()] == ["json.py"]


def test_a_command_that_cannot_start_blocks_all_but_an_ending(entries, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gone = json.loads(json.dumps(entries["codex"]).replace(sys.executable, "/gone/python"))
    SettingsFile(hosts.CODEX, Path(hosts.CODEX.settings)).put(gone)
    blocked = run_installed(hosts.CODEX, "PreToolUse", "{}")
    assert blocked.returncode == 2 and "could not run" in blocked.stderr
    assert run_installed(hosts.CODEX, "Stop", "{}").returncode == 1


def test_the_host_waits_longer_than_the_hook_and_fails_closed_where_it_can(entries):
    waiting = entries_for(parse(["gemini", "--wait", "600"]))["BeforeTool"]["hooks"][0]
    assert waiting["timeout"] > 620_000
    assert entries["cursor"]["preToolUse"]["failClosed"] is True
    assert entries["claude-code"]["PreToolUse"]["hooks"][0]["onFailure"] == "block"


def test_the_owners_directory_and_a_second_hook_get_a_warning(bank, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("CLAUDE_CONFIG_DIR", raising=False)
    done = run_command("hook", "install", "cursor", "--user", "-C", bank.directory, "--json")
    assert json.loads(done.stdout)["settings"] == str(tmp_path / "home/.cursor/hooks.json")
    assert "approve its own calls" in done.stderr and "judged twice" not in done.stderr
    done = run_command("hook", "install", "claude-code", "--token", bank.token)
    assert "judged twice" in done.stderr and "no policy" not in done.stderr


def test_no_policy_and_a_token_in_git_get_a_warning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run(["git", "init", "--quiet"], check=True)
    init("bank")
    scope = ("--scope", "agent", "--actor", "coder", "--lineage", f"{BANK}/dev")
    with served(tmp_path / "bank"):
        run_command("token", "create", *scope, "--out", "a.token", "-C", "bank")
        done = run_command("hook", "install", "gemini", "--token", "a.token")
    assert "has no policy, so every call is admitted" in done.stderr
    assert "git would add it" in done.stderr


def test_nothing_is_written_for_a_hook_that_would_block_everything(bank, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    token = json.loads(bank.token.read_text()) | {"url": f"https://{free_address()}"}
    (tmp_path / "down.token").write_text(json.dumps(token))
    for options, cause in (
        (["--token", "down.token"], "cannot be reached"),
        (["--token", bank.token, "--lineage", "bank.example/other"], "could not record under"),
        (["--token", bank.token, "--timeout", "0"], "block every call"),
    ):
        with pytest.raises(FednodeError, match=cause):
            run_command("hook", "install", "codex", *options)
    assert not (tmp_path / ".codex").exists()
