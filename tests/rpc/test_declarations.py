"""One table says who may call each method and when it is resent. Without a row, it is refused."""

from contextlib import closing

import pytest
from google.protobuf.message_factory import GetMessageClass

import fednode
from fednode import errors
from fednode.daemon.local import LocalFederation
from fednode.daemon.services.otlp.service import LogsService, TraceService
from fednode.peer.certificates import new_certificate
from fednode.rpc import methods, server
from fednode.rpc.client import Connection, TlsIdentity
from fednode.rpc.credentials import AccessToken, read_credential
from fednode.rpc.declarations import DECLARED, NOT_DONE, PASSING, UNDECLARED, CallScope, Declaration
from fednode.rpc.lanes import Lanes
from fednode.sdk.client.endpoint import Remote
from fednode.v1 import api_pb2 as api
from fednode.v1 import replica_pb2
from tests.support.peers import BANK
from tests.support.ports import free_address

API = DECLARED[methods.API.full_name]
# Spelt out again, so that no edit of the table alone can open a call to more callers.
FOR_READERS = {"Get", "Expand", "Query", "Wait", "Status", "ReadState", "ReadStanding"}
FOR_READERS |= {"CountWaiting", "CountRefusals"}
FOR_READERS |= {"ListMembers", "ListRuns"}
FOR_AGENTS = FOR_READERS | {"Commit", "DigestSecrets", "LabelResult", "Receive", "ExportFork"}
FOR_OPERATORS_OF_A_LINEAGE = FOR_AGENTS | {
    *("Review", "Disclose", "CreateToken", "ListTokens", "RevokeToken", "CreateGrant", "Erase"),
    *("EraseFields", "Release", "ListTotals", "ReadManifest"),
}


def declare(monkeypatch, declaration):
    """Changes what both ends know of Status."""
    if declaration is UNDECLARED:
        monkeypatch.delitem(API, "Status")
    else:
        monkeypatch.setitem(API, "Status", declaration)
    monkeypatch.setattr(methods, "_method_taking", methods._method_taking.__wrapped__)


def test_every_method_is_declared_and_nothing_else():
    otlp = (TraceService.descriptor, LogsService.descriptor)
    services = (methods.API, methods.AUDIT, methods.PEER, methods.EVALUATOR, *otlp)
    services += tuple(replica_pb2.DESCRIPTOR.services_by_name.values())
    served = {one.full_name: set(one.methods_by_name) for one in services}
    assert {name: set(rows) for name, rows in DECLARED.items()} == served


def test_what_must_not_be_done_twice_is_resent_only_if_it_was_not_done():
    rows = API | DECLARED[methods.AUDIT.full_name]
    once = {name for name, row in rows.items() if row.resent_after == NOT_DONE}
    assert once == {
        *("CreateToken", "CreateGrant", "Disclose", "Fetch", "Release", "SetPolicy", "SetTotal"),
    }


def test_no_call_of_a_reader_takes_a_commits_thread():
    with closing(Lanes(8, 1)) as lanes:
        assert lanes.of("Commit") not in map(lanes.of, FOR_READERS)


def test_an_embedded_peer_refuses_an_undeclared_method_even_to_its_owner(tmp_path, monkeypatch):
    with fednode.open(LocalFederation(tmp_path, [BANK])[BANK]) as peer:
        assert peer.status()["partition"] == BANK
        declare(monkeypatch, UNDECLARED)
        with pytest.raises(errors.Forbidden, match="Status declares no scope"):
            peer.status()


class Counting(methods.Service):
    callers_have = CallScope.ANY_TOKEN
    handled = 0

    def status(self, _caller, _request):
        self.handled += 1
        return api.StatusResponse()


def ask_status(service, failures):
    """Of a real port, which turns the first calls away with `failures`."""

    def identify(_context):
        if failures:
            raise failures.pop(0)("not now")

    identity, address = TlsIdentity(*new_certificate(BANK)), free_address()
    binding = server.Binding(methods.API, service, identify)
    listener = server.Listener(address, server.tls(identity), [binding])
    certificate = identity.certificate_pem.decode()
    token = AccessToken(partition=BANK, address=address, certificate=certificate, secret="s")
    try:
        with closing(Remote(token, retry_for=60)) as remote:
            return remote.call(api.StatusRequest(), api.StatusResponse)
    finally:
        listener.stop(0)


@pytest.mark.parametrize("declaration", [UNDECLARED, Declaration(CallScope.GRANT, PASSING)])
def test_a_port_runs_no_handler_without_a_scope_that_its_callers_have(monkeypatch, declaration):
    declare(monkeypatch, declaration)
    service = Counting()
    with pytest.raises(errors.Forbidden):
        ask_status(service, [])
    assert service.handled == 0


@pytest.mark.parametrize("resent_after", [(), NOT_DONE, PASSING], ids=["none", "once", "always"])
@pytest.mark.parametrize("failure", [errors.Overloaded, errors.Draining, errors.DatabaseAway])
def test_a_call_is_resent_only_as_it_is_declared(monkeypatch, resent_after, failure):
    declare(
        monkeypatch, Declaration(CallScope.ANY_TOKEN, resent_after) if resent_after else UNDECLARED
    )
    service, failures = Counting(), [failure, failure]
    if failure in resent_after:
        ask_status(service, failures)
        assert (service.handled, failures) == (1, [])
    else:
        with pytest.raises(failure):
            ask_status(service, failures)
        assert (service.handled, failures) == (0, [failure])


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with LocalFederation(tmp_path_factory.mktemp("scopes"), [BANK]) as peers:
        peers.start()
        yield peers


@pytest.mark.parametrize(
    ("scope", "lineage", "allowed"),
    [
        ("reader", BANK, FOR_READERS),
        ("agent", BANK, FOR_AGENTS),
        ("approver", BANK, FOR_AGENTS),
        ("operator", f"{BANK}/part", FOR_OPERATORS_OF_A_LINEAGE),
        ("operator", BANK, set(API) - {"ListRevived", "Confirm"}),
    ],
)
def test_a_token_is_refused_every_call_beyond_its_scope(served, tmp_path, scope, lineage, allowed):
    with fednode.connect(served[BANK]) as owner:
        owner.create_token(scope, "clerk", lineage=lineage, out=tmp_path / "token")
    token = read_credential(tmp_path / "token", AccessToken)
    connection = Connection(BANK, token.address, token.certificate.encode(), secret=token.secret)
    with closing(connection):
        for name in set(API) - allowed:
            method = methods.API.methods_by_name[name]
            request, reply = map(GetMessageClass, (method.input_type, method.output_type))
            with pytest.raises(errors.Forbidden):
                list(connection.stream(request(), reply))
