"""Private keys: their permissions, and their passphrase."""

import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import fednode
from fednode.errors import BadFile, InvalidInput, NewerFormat
from fednode.peer import keys
from fednode.peer.admin.key_encryption import decrypt_keys, encrypt_keys
from fednode.peer.admin.rotation import stage_key
from fednode.peer.directory import PeerDirectory, init_directory
from fednode.peer.keys import PASSPHRASE, PASSPHRASE_FILE, KeyFile
from tests.support.peers import BANK, cli

ROLES = ("log", "witness", "admin", "tls")
PAGE = Path(__file__).parents[2] / "docs/reference/key-file.md"
EXAMPLE = re.search(r"```text\n(.*?)```", PAGE.read_text(), re.DOTALL)[1].encode()


@pytest.fixture(autouse=True)
def nothing_unlocked(monkeypatch):
    monkeypatch.setattr(keys, "_unlocked", {})


@pytest.fixture
def bank(tmp_path):
    directory = init_directory(tmp_path / "bank", BANK)
    for role in ROLES:
        stage_key(directory, role)
    return directory


def under(passphrase):
    return os.environ | {PASSPHRASE: passphrase}


def contents(directory):
    return {path.name: path.read_bytes() for path in (directory.path / "keys").iterdir()}


def in_the_clear(directory):
    return [name for name, data in contents(directory).items() if b"PRIVATE" in data]


def stored(folder, data):
    (folder / "key").write_bytes(data)
    (folder / "key").chmod(0o600)
    return KeyFile.read(folder / "key")


@contextmanager
def on_a_terminal(*arguments, answers):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "fednode", *map(str, arguments)]
    with subprocess.Popen(
        command, stdin=theirs, stderr=theirs, stdout=subprocess.PIPE, start_new_session=True
    ) as process:
        os.close(theirs)
        try:
            for answer in answers:
                shown = b""
                while not shown.endswith(b": "):
                    shown += os.read(ours, 1024)
                os.write(ours, answer + b"\n")
            yield process
        finally:
            process.terminate()
            process.wait()
            os.close(ours)


def test_the_documented_file_opens_however_the_accent_is_composed(tmp_path, monkeypatch):
    monkeypatch.setenv(PASSPHRASE, "cafe\u0301")
    assert stored(tmp_path, EXAMPLE).key() == b"not a key\n"
    assert stored(tmp_path, EXAMPLE.replace(b"\n", b"\r\n")).key() == b"not a key\n"
    for damaged in (
        EXAMPLE[:-6],
        EXAMPLE[:40],
        EXAMPLE.replace(b"AAEC", b"BAEC"),
        EXAMPLE.replace(b" 17 ", b" 40 "),
        EXAMPLE.replace(b" 17 ", b" 1 "),
        EXAMPLE + b"more\n",
    ):
        with pytest.raises(BadFile, match="damaged"):
            stored(tmp_path, damaged).key()
    with pytest.raises(NewerFormat):
        stored(tmp_path, EXAMPLE.replace(b"v1", b"v2")).key()


def test_every_key_is_encrypted_changed_and_decrypted(bank, tmp_path):
    before = contents(bank)
    assert "no passphrase" in cli("key", "encrypt", "-C", bank.path, expect=2, stdin=b"x\nx\n").err
    done = cli("key", "encrypt", "--json", "-C", bank.path, env=under("old"))
    assert done.json["encrypted"] == sorted(set(before) - {"tls.crt", "web.crt"})
    assert in_the_clear(bank) == []

    (tmp_path / "new").write_text("new\n")
    change = ("key", "encrypt", "--new-passphrase-file", tmp_path / "new", "-C", bank.path)
    encrypted = contents(bank)
    cli(*change, env=under("wrong"), expect=2)
    assert contents(bank) == encrypted
    cli(*change, env=under("old"))
    cli("key", "decrypt", "-C", bank.path, env=under("old"), expect=2)
    cli("key", "decrypt", "-C", bank.path, env=os.environ | {PASSPHRASE_FILE: tmp_path / "new"})
    assert contents(bank) == before


def test_a_key_that_missed_a_change_of_passphrase_can_catch_up(bank, tmp_path, monkeypatch):
    admin, away = bank.path / "keys/admin.key", tmp_path / "admin.key"
    key = KeyFile.read(admin).key()
    encrypt_keys(bank, "old")
    admin.rename(away)
    monkeypatch.setenv(PASSPHRASE, "old")
    encrypt_keys(bank, "new")
    away.rename(admin)

    keys._unlocked.clear()
    with pytest.raises(BadFile) as refusal:
        KeyFile.read(admin).unlock(lambda: ["new"])
    assert "may have an earlier one" in refusal.value.remedy
    encrypt_keys(bank, "new")
    keys._unlocked.clear()
    assert KeyFile.read(admin).unlock(lambda: ["new"])[0] == key


def test_only_what_needs_a_key_needs_the_passphrase(bank, tmp_path):
    encrypt_keys(bank, "right")
    cli("status", "-C", bank.path)
    cli("token", "create", "--scope=agent", "--actor=a", "--out", tmp_path / "t", "-C", bank.path)
    anchor = ("anchor", "create", "--out", tmp_path / "anchor", "-C", bank.path)
    for command in (anchor, ("serve", "-C", bank.path), ("serve", "--standby", "-C", bank.path)):
        assert "no passphrase" in cli(*command, expect=2, stdin=b"").err
    assert "does not open" in cli("serve", "-C", bank.path, env=under("wrong"), expect=2).err
    with pytest.raises(BadFile, match="no passphrase"):
        fednode.open(bank.path)
    cli(*anchor, env=under("right"))


def test_a_peer_unlocked_on_a_terminal_follows_a_rotation_of_every_key(tmp_path):
    path, draft = tmp_path / "bank", tmp_path / "next.txt"
    cli("init", path, "--prefix", BANK, env=under("right"))
    bank = PeerDirectory.load(path)
    before = contents(bank)
    with on_a_terminal("serve", "-C", path, answers=[b"right"]) as served:
        assert served.stdout.readline().startswith(b"ready")
        assert "Stop the peer" in cli("key", "decrypt", "-C", path, expect=2).err
        cli("key", "rotate", "log", "-C", path, env=under("wrong"), expect=2)
        assert contents(bank) == before
        for role in ROLES:
            cli("key", "rotate", role, "-C", path, env=under("right"))
        assert in_the_clear(bank) == []
        cli("anchor", "create", "--out", tmp_path / "old", "-C", path)
        previous = ("--from", path / "federation.txt")
        cli("federation", "create", draft, path / "identity.json", *previous, "-C", path)
        cli("federation", "sign", draft, "-C", path, env=under("right"))
        cli("federation", "join", draft, "-C", path)
        cli("anchor", "create", "--out", tmp_path / "new", "-C", path)
    cli("anchor", "verify", tmp_path / "new", "--trust", draft)
    after = contents(bank)
    assert after.keys() == before.keys()
    assert {name for name in after if after[name] in before.values()} == {"web.key", "web.crt"}
    assert in_the_clear(bank) == []


def test_a_new_passphrase_is_typed_twice(bank, monkeypatch):
    before = contents(bank)
    for answers, code in ([b"one", b"two"], 2), ([b"one"] * 2, 0), ([b"one", b"two", b"two"], 0):
        with on_a_terminal("key", "encrypt", "-C", bank.path, answers=answers) as process:
            assert process.wait() == code
    monkeypatch.setenv(PASSPHRASE, "two")
    assert len(decrypt_keys(bank)) == 9
    assert contents(bank) == before


def test_an_encrypted_admin_key_is_not_copied_in_the_clear(bank, tmp_path):
    encrypt_keys(bank, "right")
    command = ("init", tmp_path / "eu", "--prefix=eu", "--admin-key", bank.path / "keys/admin.key")
    with on_a_terminal(*command, answers=[b"right"]) as process:
        assert process.wait() == 0
    assert in_the_clear(PeerDirectory.load(tmp_path / "eu")) == []


@pytest.mark.parametrize("variables", [{PASSPHRASE: ""}, {PASSPHRASE_FILE: os.devnull}])
def test_an_empty_passphrase_makes_no_peer(tmp_path, monkeypatch, variables):
    monkeypatch.setattr(os, "environ", os.environ | variables)
    with pytest.raises(InvalidInput, match="empty"):
        init_directory(tmp_path / "bank", BANK)
    assert not (tmp_path / "bank").exists()


@pytest.mark.parametrize(
    ("change", "rename"), [("encrypt", 4), ("change", 1), ("change", 9), ("decrypt", 3)]
)
def test_a_killed_change_loses_nothing(bank, tmp_path, monkeypatch, change, rename):
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    before = contents(bank)
    if change != "encrypt":
        encrypt_keys(bank, "old")
        monkeypatch.setenv(PASSPHRASE, "old")
    (tmp_path / "new").write_text("new")
    words = ["encrypt", "--new-passphrase-file", tmp_path / "new"]
    command = ["strace", "-o", os.devnull, "-e", f"inject=/^rename:signal=KILL:when={rename}"]
    command += [sys.executable, "-B", "-m", "fednode", "key"]
    command += [*(["decrypt"] if change == "decrypt" else words), "-C", bank.path]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    assert len(contents(bank)) == len(before) + 1

    cli("key", *words, "-C", bank.path)
    assert in_the_clear(bank) == []
    monkeypatch.setenv(PASSPHRASE, "new")
    decrypt_keys(bank)
    assert contents(bank) == before


def test_a_key_that_others_can_read_is_refused_with_the_command_that_mends_it(bank):
    for name in in_the_clear(bank):
        for mode in (0o640, 0o604, 0o620):
            (bank.path / "keys" / name).chmod(mode)
            with pytest.raises(BadFile, match=f"{name} is open") as raised:
                fednode.open(bank.path)
        subprocess.run(["sh", "-c", raised.value.remedy.split("`")[1]], check=True)
    fednode.open(bank.path).close()


def test_root_may_lend_a_key_to_a_service_through_its_group(tmp_path, monkeypatch):
    if os.geteuid() != 0:
        pytest.skip("needs root, to own the file")
    path = stored(tmp_path, EXAMPLE).path
    monkeypatch.setattr(os, "geteuid", lambda: 10001)
    path.chmod(0o440)
    assert KeyFile.read(path).is_encrypted
    for owner, mode in (0, 0o444), (0, 0o460), (10001, 0o440):
        os.chown(path, owner, 10001)
        path.chmod(mode)
        with pytest.raises(BadFile, match="open to other users"):
            KeyFile.read(path)
