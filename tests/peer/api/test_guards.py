"""Who gets an answer from each listener, and what the others are told."""

from contextlib import closing

import msgspec
import pytest

import fednode
from fednode import errors
from fednode.daemon.local import LocalFederation
from fednode.peer.directory import PeerDirectory, init_directory
from fednode.rpc.client import Connection, TlsIdentity
from fednode.rpc.credentials import AccessToken, Grant, read_credential
from fednode.v1 import api_pb2 as api
from fednode.v1 import peer_pb2 as rpc
from tests.support.peers import BANK, VENDOR

RUN = f"{BANK}/run"


@pytest.fixture(scope="module")
def peers(tmp_path_factory):
    with LocalFederation(tmp_path_factory.mktemp("guards"), [BANK, VENDOR]) as peers:
        peers.start()
        with fednode.connect(peers[BANK]) as bank:
            bank.commit(fednode.Proposal("tool", RUN, "work"))
            bank.create_token("agent", "clerk", out=peers.root / "token")
            bank.create_grant(RUN, out=peers.root / "grant")
        yield peers


@pytest.fixture
def token(peers):
    return read_credential(peers.root / "token", AccessToken)


@pytest.fixture
def grant(peers):
    return read_credential(peers.root / "grant", Grant)


@pytest.fixture
def stranger(tmp_path):
    """It has a member's name, and keys of its own."""
    return init_directory(tmp_path / "stranger", VENDOR)


def dial(token, secret, pinned=None):
    pinned = pinned or token.certificate.encode()
    return closing(Connection(BANK, token.address, pinned, secret=secret))


def status(token, secret, pinned=None):
    with dial(token, secret, pinned) as connection:
        return connection.call(api.StatusRequest(), api.StatusResponse).partition


def fetch(token, secret):
    with dial(token, secret) as connection:
        return list(
            connection.stream(api.FetchRequest(ask=api.Ask(targets=[RUN])), api.FetchResponse)
        )


def ask_as_peer(peers, caller, pinned=None):
    bank = PeerDirectory.load(peers[BANK])
    identity = caller and TlsIdentity(caller.tls_key_pem(), caller.tls_certificate_pem())
    pinned = (pinned or bank).tls_certificate_pem()
    with closing(Connection(BANK, bank.config.listen, pinned, identity=identity)) as connection:
        return connection.call(rpc.ResolveRequest(), rpc.ResolveResponse, 30).head


def test_each_secret_opens_its_own_service_only(token, grant):
    assert status(token, token.secret) == BANK
    assert fetch(token, grant.secret)
    for call, others in ((status, grant), (fetch, token)):
        for secret in ("", "wrong", others.secret):
            with pytest.raises(errors.Unauthenticated):
                call(token, secret)


def test_a_client_refuses_a_certificate_that_it_has_not_pinned(peers, token, stranger):
    with pytest.raises(errors.UnpinnedCertificate):
        status(token, token.secret, stranger.tls_certificate_pem())
    with pytest.raises(errors.UnpinnedCertificate):
        ask_as_peer(peers, PeerDirectory.load(peers[VENDOR]), pinned=stranger)


def test_a_peer_refuses_a_certificate_that_is_not_in_the_manifest(peers, stranger):
    assert ask_as_peer(peers, PeerDirectory.load(peers[VENDOR])).startswith(BANK.encode())
    # Under TLS 1.3 the refusal races with the client's first write, so once is not enough.
    for caller in (stranger, None) * 10:
        with pytest.raises(errors.UnpinnedCertificate):
            ask_as_peer(peers, caller)


def test_the_api_port_serves_no_call_between_peers(token):
    with dial(token, token.secret) as connection, pytest.raises(errors.NewerFormat):
        connection.call(rpc.ResolveRequest(), rpc.ResolveResponse)


@pytest.mark.parametrize(
    "request_",
    [
        api.SetPolicyRequest(),
        api.AnchorRequest(),
        api.DiscloseRequest(ask=api.Ask(targets=[RUN])),
        api.CreateTokenRequest(scope="operator", actor="clerk"),
        api.CreateGrantRequest(lineage=RUN),
        api.JoinRequest(),
    ],
    ids=lambda request: type(request).__name__,
)
def test_an_agent_cannot_operate(token, request_):
    with dial(token, token.secret) as connection, pytest.raises(errors.Forbidden):
        list(connection.stream(request_, api.StatusResponse))


def test_a_large_field_and_a_wide_join_cross_grpc(peers):
    with fednode.connect(peers[BANK]) as bank, fednode.connect(peers[VENDOR]) as vendor:
        fields = {"scan": b"\x01" * 20_000_000}
        order = bank.run(f"{BANK}/large").delegate("read", to=VENDOR, scope=["*"], fields=fields)
        assert vendor.accept(order.ref).request.fields == fields
        step = fednode.Proposal("tool", f"{BANK}/wide", "part", share_with=[VENDOR])
        refs = [node.ref for node in bank.commit_many([step] * 10_000)]
        join = vendor.commit(fednode.Proposal("tool", f"{VENDOR}/wide", "join", parents=refs))
        assert set(join.parents) == set(refs)


def test_a_token_file_is_no_grant_file(peers):
    with pytest.raises(errors.BadFile, match="is a grant, and a token is needed"):
        fednode.connect(peers.root / "grant")
    with pytest.raises(errors.BadFile, match="is a token, and a grant is needed"):
        read_credential(peers.root / "token", Grant)


def test_a_token_saved_on_windows_reads_the_same(token, tmp_path):
    path = tmp_path / "token"
    path.write_text(f"\n{token.to_bytes().decode()}\n", encoding="utf-8-sig", newline="\r\n")
    assert read_credential(path, AccessToken) == token
    assert token.secret not in repr(token)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"address": "no port"}, "address"),
        ({"address": ""}, "address"),
        ({"partition": "two words"}, "partition"),
        ({"secret": "caf\u00e9"}, "secret"),
        ({"secret": ""}, "secret"),
        ({"certificate": "none"}, "certificate"),
        ({"adress": ""}, "adress"),
    ],
)
def test_a_damaged_token_names_its_fault(token, tmp_path, change, cause):
    path = tmp_path / "t"
    path.write_bytes(msgspec.json.encode(msgspec.to_builtins(token) | change))
    with pytest.raises(errors.BadFile, match=f"/t: .*{cause}"):
        read_credential(path, AccessToken)
