from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from fednode.errors import BadFile, BadManifest, InvalidInput, NotAPeer
from fednode.peer.directory import PeerDirectory, init_directory
from fednode.trust.certificate import TLS_NAME, der_to_pem, pem_to_der
from tests.support.trust import make_party


@pytest.fixture
def bank(tmp_path):
    return init_directory(tmp_path / "bank", "bank.example")


def test_a_new_peer_is_a_federation_of_one(bank):
    loaded = PeerDirectory.load(bank.path)
    entry = loaded.federation().entry("bank.example")
    assert loaded == bank and entry.quorum == 0
    assert (entry.peer_address, entry.api_address) == (bank.config.listen, bank.config.api)
    assert entry.peer_address.startswith("127.0.0.1:")
    assert loaded.log_signer(entry).verifier == entry.log_key
    assert loaded.witness_signer(entry).verifier == entry.witness_key
    assert der_to_pem(entry.certificate) == loaded.tls_certificate_pem()


def test_keys_are_private(bank):
    assert (bank.path / "keys").stat().st_mode & 0o777 == 0o700
    assert {key.stat().st_mode & 0o777 for key in (bank.path / "keys").iterdir()} == {0o600}
    for name in ("identity.json", "federation.txt"):
        assert "PRIVATE" not in (bank.path / name).read_text()


def test_a_peer_is_never_overwritten(bank):
    key = bank.tls_key_pem()
    for name in ("fednode.toml", "keys"):
        with pytest.raises(InvalidInput, match=f"already contains a peer's {name}"):
            init_directory(bank.path, "other.example")
        (bank.path / "fednode.toml").unlink(missing_ok=True)
    assert bank.tls_key_pem() == key


@pytest.mark.parametrize(
    "options",
    [
        {"prefix": "Bank"},
        {"algorithm": "md5"},
        {"listen": ""},
        {"listen": "7400"},
        {"listen": "localhost:0"},
        {"listen": "localhost:65536"},
        {"listen": "127.0.0.256:1"},
        {"listen": "::1:7400"},
        {"listen": "0.0.0.0:7400"},
        {"api": "[::]:7400"},
        {"api": "https://bank.example:1"},
        {"listen": "localhost:1", "api": "localhost:1"},
        {"advertise": "0.0.0.0"},
        {"advertise": "bank.example:7400"},
        {"store": "not a URL"},
    ],
    ids=str,
)
def test_bad_options_write_nothing(tmp_path, options):
    with pytest.raises(InvalidInput):
        init_directory(tmp_path / "new", **{"prefix": "bank.example"} | options)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(("host", "dialled"), [("bank.example",) * 2, ("::1", "[::1]")])
def test_others_dial_the_advertised_host(tmp_path, host, dialled):
    peer = init_directory(tmp_path, "bank", listen="0.0.0.0:1", api="[::]:2", advertise=host)
    entry = peer.federation().entry("bank")
    assert (entry.peer_address, entry.api_address) == (f"{dialled}:1", f"{dialled}:2")
    assert peer.config.listen == "0.0.0.0:1"


def test_a_second_partition_shares_its_members_admin_key(bank, tmp_path):
    second = init_directory(tmp_path / "eu", "eu.example", admin_key=bank.path / "keys/admin.key")
    assert second.federation().current.members == bank.federation().current.members
    for wrong in ("keys/log.key", "keys/witness.key", "identity.json"):
        with pytest.raises(BadFile, match=wrong):
            init_directory(tmp_path / "new", "new.example", admin_key=bank.path / wrong)


def test_a_path_that_is_no_peer_or_no_directory(bank, tmp_path):
    for path in (tmp_path, tmp_path / "absent", bank.path / "identity.json"):
        with pytest.raises(NotAPeer):
            PeerDirectory.load(path)
    with pytest.raises(BadFile, match="cannot make"):
        init_directory(bank.path / "identity.json", "new.example")


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("identity.json", "api_address", "api_adress", "identity.json.*api_adress"),
        ("identity.json", "127.0.0.1", "0.0.0.0", "identity.json.*cannot dial"),
        ("fednode.toml", '"sha256"', '"sha3-512"', "was made as bank.example with sha256"),
    ],
)
def test_a_bad_edit_is_named(bank, name, old, new, cause):
    (bank.path / name).write_text((bank.path / name).read_text().replace(old, new))
    with pytest.raises(BadFile, match=cause):
        PeerDirectory.load(bank.path)


def test_no_signer_is_given_for_another_key(bank):
    with pytest.raises(BadManifest, match="log.key"):
        bank.log_signer(make_party("bank.example").identity.entry())


def test_certificates_serve_both_ends_of_a_pinned_handshake(bank, tmp_path):
    vendor = init_directory(tmp_path / "vendor", "vendor.example")
    namesake = init_directory(tmp_path / "namesake", "vendor.example")
    whoami = grpc.unary_unary_rpc_method_handler(
        lambda _, context: context.auth_context()["x509_pem_cert"][0]
    )
    handler = grpc.method_handlers_generic_handler("test", {"WhoAmI": whoami})
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    credentials = grpc.ssl_server_credentials(
        [(bank.tls_key_pem(), bank.tls_certificate_pem())], vendor.tls_certificate_pem(), True
    )
    port = server.add_secure_port("127.0.0.1:0", credentials)

    def call(client, pinned):
        credentials = grpc.ssl_channel_credentials(
            pinned.tls_certificate_pem(), client.tls_key_pem(), client.tls_certificate_pem()
        )
        options = [("grpc.ssl_target_name_override", TLS_NAME), ("grpc.enable_http_proxy", 0)]
        with grpc.secure_channel(f"127.0.0.1:{port}", credentials, options) as channel:
            return channel.unary_unary("/test/WhoAmI")(b"", timeout=30)

    server.start()
    try:
        seen = pem_to_der(call(vendor, bank))
        assert vendor.federation().by_certificate(seen).prefix == "vendor.example"
        for client, pinned in ((namesake, bank), (vendor, namesake)):
            with pytest.raises(grpc.RpcError) as failure:
                call(client, pinned)
            assert failure.value.code() == grpc.StatusCode.UNAVAILABLE
    finally:
        server.stop(0).wait()
