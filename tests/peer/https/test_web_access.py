"""What token files say of the web port, and that it stays true."""

import json
import shutil
import socket
import ssl
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding

import fednode
from fednode.daemon.services.web import check_own_certificate
from fednode.errors import BadFile, InvalidInput
from fednode.file_writing import write_file
from fednode.peer.admin.key_encryption import encrypt_keys
from fednode.peer.certificates import new_tls_key, pem_of
from fednode.peer.config import WEB_CERTIFICATE, WEB_KEY, Config, WebConfig
from fednode.peer.directory import PeerDirectory, init_directory
from fednode.peer.https.web_access import web_access, web_identity
from fednode.peer.keys import KeyFile
from fednode.web.transport.sockets import distrust_of, tls_context
from tests.support.operations import served
from tests.support.peers import BANK, cli
from tests.support.ports import free_address
from tests.support.web_callers import WebCaller

RUN = f"{BANK}/run"


@pytest.fixture
def bank(tmp_path):
    return init_directory(tmp_path / "bank", BANK)


def with_web(directory, **keys):
    web = msgspec.structs.replace(directory.config.web, **keys)
    config = msgspec.structs.replace(directory.config, web=web)
    write_file(directory.path / "fednode.toml", config.to_toml().encode(), private=True)
    return PeerDirectory.load(directory.path)


def access(directory):
    return web_access(directory, directory.identity().api_address)


def distrust(directory, root, host):
    identity = web_identity(directory, directory.identity().api_address)
    return distrust_of(tls_context(identity, directory.path), root, host)


@pytest.mark.parametrize(
    ("api", "web", "url"),
    [
        ("0.0.0.0:2", "0.0.0.0:3", "https://peer.example:3"),
        ("192.0.2.1:2", "192.0.2.1:3", "https://peer.example:3"),
        ("192.0.2.1:2", "192.0.2.9:3", "https://192.0.2.9:3"),
        ("0.0.0.0:2", "127.0.0.1:3", "https://127.0.0.1:3"),
        ("[::1]:2", "[::1]:3", "https://[::1]:3"),
    ],
)
def test_the_url_has_the_advertised_host_and_the_certificate_names_it(tmp_path, api, web, url):
    made = init_directory(tmp_path, BANK, api=api, web=web, advertise="peer.example")
    first = (tmp_path / WEB_CERTIFICATE).read_text()
    assert access(made) == (url, first)
    assert distrust(made, first, url[8:-2].strip("[]")) == ""
    assert "mismatch" in distrust(made, first, "other.example")


def test_the_certificate_changes_only_for_a_new_host_or_key(bank, caplog):
    first = access(bank).url_certificate
    assert access(with_web(bank, listen="0.0.0.0:9")).url_certificate == first
    public = with_web(bank, url="https://peer.example/", hosts=("192.0.2.1",))
    url, second = access(public)
    assert url == "https://peer.example"
    assert "new token files" in caplog.text
    assert distrust(public, second, "192.0.2.1") == ""
    # A standby listens elsewhere, and needs no name that the other lacks.
    assert access(with_web(public, listen="192.0.2.2:9", hosts=())).url_certificate == second
    (bank.path / WEB_KEY).unlink()
    assert access(public).url_certificate not in (first, second)


def test_the_key_is_encrypted_with_the_others_and_a_token_needs_no_passphrase(bank, tmp_path):
    encrypt_keys(bank, "a passphrase")
    assert KeyFile.read(bank.path / WEB_KEY).is_encrypted
    file = tmp_path / "token"
    cli("token", "create", "--scope=agent", "--actor=a", "--out", file, "-C", bank.path)
    with served(bank.path, passphrase="a passphrase"):
        assert WebCaller(file).step(RUN).status == 201
    assert not any(b"PRIVATE KEY" in one.read_bytes() for one in bank.path.rglob("*.*"))


def test_a_restored_backup_shows_the_same_certificate_and_serves_nobody_yet(bank, tmp_path):
    with fednode.open(bank.path) as peer:
        peer.create_token("agent", "a", out=tmp_path / "token")
    cli("backup", "--out", tmp_path / "backup", "-C", bank.path)
    with served(tmp_path / "backup"):
        assert WebCaller(tmp_path / "token").step(RUN).error == (503, "unconfirmed")


def test_a_busy_port_stops_a_peer_but_not_a_copy_that_runs_beside_it(bank, tmp_path):
    copy = shutil.copytree(bank.path, tmp_path / "copy")
    host, _, port = bank.config.web.listen.partition(":")
    with socket.create_server((host, int(port))):
        assert "web.listen: cannot listen" in cli("serve", "-C", bank.path, expect=2).err
        with served(copy, listen=free_address(), api=free_address()):
            # It would lead to the original.
            assert "url" not in json.loads((copy / "owner.token").read_text())
    assert "serving no JSON API" in (copy / "serve.log").read_text()


def issued(name, key, issuer, issuer_key):
    names = [x509.Name.from_rfc4514_string(f"CN={one}") for one in (issuer, name)]
    now, day = datetime.now(UTC), timedelta(days=1)
    return (
        x509.CertificateBuilder(*names, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - day)
        .not_valid_after(now + 90 * day)
        .add_extension(x509.BasicConstraints(name == issuer, None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .sign(issuer_key, hashes.SHA256())
        .public_bytes(Encoding.PEM)
    )


def test_tokens_hold_the_root_of_an_operators_own_chain(bank, caplog, monkeypatch):
    # Python 3.13 would ask this test's authority for extensions that it lacks.
    monkeypatch.setattr(ssl, "VERIFY_X509_STRICT", 0)
    root_key, chain = new_tls_key(), bank.path / "chain.pem"
    root = issued("root", root_key, "root", root_key)
    own = with_web(bank, url="https://peer.example", certificate=chain.name)
    for _renewal in range(2):
        write_file(bank.path / WEB_KEY, pem_of(key := new_tls_key()), private=True)
        chain.write_bytes((leaf := issued("peer.example", key, "root", root_key)) + root)
        check_own_certificate(own)
        assert access(own).url_certificate == root.decode()
    assert caplog.text == ""
    check_own_certificate(with_web(own, url="https://other.example"))
    assert "will refuse web.certificate" in caplog.text

    for content, message in ((leaf, "ends in its root"), (root, "not the private key")):
        chain.write_bytes(content)
        with pytest.raises(BadFile, match=message):
            check_own_certificate(own)
    with pytest.raises(BadFile, match="is not set"):
        check_own_certificate(with_web(bank, key=WEB_KEY))


@pytest.mark.parametrize(
    "web",
    [
        {"url": "http://peer.example"},
        {"url": "https://peer.example/api"},
        {"url": "https://user:password@peer.example"},
        {"url": "https://0.0.0.0:3"},
        {"hosts": ("no host",)},
        {"listen": "0.0.0.0:2"},
    ],
)
def test_a_wrong_setting_is_named(web):
    with pytest.raises(InvalidInput, match=f"web.{min(web)}") as caught:
        Config(prefix=BANK, listen="127.0.0.1:1", api="127.0.0.1:2", web=WebConfig(**web))
    assert "password" not in str(caught.value)
