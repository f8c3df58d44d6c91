"""The keys of the OTLP receiver and the evaluator, which are kept as a peer's own are."""

import json
import os
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from fednode.daemon.services.certificate_watch import expiry_warning
from fednode.file_writing import write_file
from fednode.peer.certificates import NO_END, new_certificate
from fednode.peer.directory import init_directory
from fednode.peer.keys import PASSPHRASE
from tests.support.peers import BANK, cli
from tests.support.ports import free_port
from tests.support.sites import POLICY

END = datetime.now(UTC).replace(microsecond=0) + timedelta(days=10)


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def bank(tmp_path, port):
    path = init_directory(tmp_path / "bank", BANK).path
    with (path / "fednode.toml").open("a") as settings:
        settings.write(f'[otlp]\nlisten = "127.0.0.1:{port}"\n')
    return path


def under(passphrase):
    return os.environ | {PASSPHRASE: passphrase}


@contextmanager
def running(*arguments, env=None):
    """Gives a list, which holds the process's log once it has stopped."""
    command, log = [sys.executable, "-m", "fednode", *map(str, arguments)], []
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as process:
        try:
            assert process.stdout.readline().startswith("ready"), process.stderr.read()
            yield log
        finally:
            process.send_signal(signal.SIGTERM)
            log.append(process.communicate(timeout=60)[1])
    assert process.returncode == 0, log


def shake_hands(port, trusted):
    context = ssl.create_default_context(cadata=trusted.decode())
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.set_alpn_protocols(["h2"])
    with socket.create_connection(("127.0.0.1", port)) as plain:
        context.wrap_socket(plain, server_hostname="localhost").close()


def in_the_clear(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path.name for path in files if b"PRIVATE" in path.read_bytes()]


def ending_soon(key_pem, certificate_pem):
    key = serialization.load_pem_private_key(key_pem, None)
    old = x509.load_pem_x509_certificate(certificate_pem)
    start, extensions = old.not_valid_before_utc, list(old.extensions)
    new = x509.CertificateBuilder(
        old.issuer, old.subject, key.public_key(), 1, start, END, extensions
    )
    return new.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def test_the_receivers_key_follows_the_others_and_survives_a_restore(bank, port, tmp_path):
    cli("key", "encrypt", "-C", bank, env=under("old"))
    with running("serve", "-C", bank, env=under("old")):
        assert in_the_clear(bank) == []
    pinned = (bank / "otlp.crt").read_bytes()
    assert x509.load_pem_x509_certificate(pinned).not_valid_after_utc == NO_END

    (tmp_path / "new").write_text("new")
    (bank / "keys/.otlp.key.0123456789abcdef").write_text("PRIVATE, and left by a kill")
    change = ("key", "encrypt", "--json", "--new-passphrase-file", tmp_path / "new")
    assert "otlp.key" in cli(*change, "-C", bank, env=under("old")).json["encrypted"]
    whole, bare = tmp_path / "whole", tmp_path / "bare"
    cli("backup", "--out", whole, "-C", bank)
    cli("backup", "--out", bare, "--no-keys", "-C", bank)
    assert in_the_clear(tmp_path) == []
    assert list(bare.rglob("otlp*")) == []

    (whole / "fednode.toml.original").replace(whole / "fednode.toml")
    with running("serve", "-C", whole, env=under("new")):
        shake_hands(port, pinned)
    cli("key", "decrypt", "-C", whole, env=under("new"))
    assert "otlp.key" in in_the_clear(whole)


def test_a_receivers_key_that_cannot_be_used_is_refused_and_kept(bank):
    key, secret = bank / "keys/otlp.key", new_certificate("otlp")[0]
    for data, mode, why in (secret, 0o644, "chmod 600"), (secret[:80], 0o600, "does not contain"):
        key.write_bytes(data)
        key.chmod(mode)
        assert why in cli("serve", "--standby", "-C", bank, expect=2).err
        assert key.read_bytes() == data


def test_a_new_host_keeps_the_key_and_one_left_in_the_clear_is_named(bank, port):
    cli("key", "encrypt", "-C", bank, env=under("right"))
    secret, certificate = new_certificate("otlp")
    write_file(bank / "keys/otlp.key", secret, private=True)
    write_file(bank / "otlp.crt", certificate)
    with running("serve", "-C", bank, env=under("right")) as log:
        shake_hands(port, (bank / "otlp.crt").read_bytes())
    assert (bank / "keys/otlp.key").read_bytes() == secret
    assert "exporters need the new one" in log[0] and "otlp.key is not encrypted" in log[0]


def test_the_evaluators_key_takes_the_same_passphrase_and_commands(tmp_path):
    folder = tmp_path / "evaluator"
    serve = ("evaluator", "serve", "--dir", folder)
    with running(*serve, env=under("old")):
        assert "Stop the evaluator" in cli("key", "decrypt", "-C", folder, expect=2).err
    assert in_the_clear(folder) == []
    credential = (folder / "evaluator.token").read_bytes()
    assert "no passphrase" in cli(*serve, expect=2, stdin=b"").err

    (tmp_path / "new").write_text("new")
    cli("key", "encrypt", "--new-passphrase-file", tmp_path / "new", "-C", folder, env=under("old"))
    assert "does not open" in cli(*serve, env=under("old"), expect=2).err
    with running(*serve, env=under("new")):
        assert (folder / "evaluator.token").read_bytes() == credential
    cli("key", "decrypt", "-C", folder, env=under("new"))
    assert in_the_clear(folder) == ["tls.pem"]
    (folder / "tls.pem").chmod(0o640)
    assert "chmod 600" in cli(*serve, expect=2).err


def test_both_certificates_are_warned_of_before_their_end(bank, tmp_path):
    with running("serve", "-C", bank) as quiet:
        pass
    assert "expires" not in quiet[0]
    pair = (bank / "keys/otlp.key").read_bytes(), (bank / "otlp.crt").read_bytes()
    (bank / "otlp.crt").write_bytes(ending_soon(*pair))
    folder, (key, certificate) = tmp_path / "evaluator", new_certificate("own")
    folder.mkdir()
    # An operator's own file may have the certificate first.
    write_file(folder / "tls.pem", ending_soon(key, certificate) + key, private=True)
    cli("key", "encrypt", "-C", folder, env=under("right"))
    assert in_the_clear(folder) == []

    (tmp_path / "policy.toml").write_text(POLICY)
    env = os.environ | {"FEDNODE_EVALUATOR": str(folder / "evaluator.token")}
    with (
        running("evaluator", "serve", "--dir", folder, env=under("right")) as evaluator_log,
        running("serve", "-C", bank, env=env) as peer_log,
    ):
        cli("policy", "set", tmp_path / "policy.toml", "-C", bank)
        shown = json.dumps(cli("status", "--json", "-C", bank).json["sinks"])
    receiver, evaluator = (
        f"the TLS certificate of the {owner} expires at {END:%Y-%m-%d}"
        for owner in ("OTLP receiver", "evaluator")
    )
    for warning in (receiver, evaluator):
        assert warning in shown and peer_log[0].count(warning) == 1
    assert evaluator_log[0].count(evaluator) == 1


def test_the_warning_starts_thirty_days_ahead():
    certificate = ending_soon(*new_certificate("own"))
    assert expiry_warning("it", certificate, END - timedelta(days=31)) == ""
    assert "expires" in expiry_warning("it", certificate, END - timedelta(days=29))
    assert "expired" in expiry_warning("it", certificate, END + timedelta(days=1))
