"""Listing and revoking tokens."""

import pytest

import fednode
from fednode import errors
from fednode.daemon.directory import init_directory
from fednode.daemon.local import LocalFederation
from fednode.rpc.credentials import Token, read_credential
from tests.support.peers import BANK, cli


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with LocalFederation(tmp_path_factory.mktemp("tokens"), [BANK]) as peers:
        peers.start()
        yield peers[BANK]


@pytest.fixture
def make(home, tmp_path):
    def make(scope, actor, lineage=None):
        with fednode.connect(home) as owner:
            token_id = owner.create_token(scope, actor, lineage=lineage, out=tmp_path / actor)
        return token_id, tmp_path / actor

    return make


def test_a_revoked_token_fails_on_the_connection_that_it_already_has(home, make):
    token_id, file = make("agent", "clerk")
    with fednode.connect(file) as agent:
        agent.status()
        revoked = cli("token", "revoke", token_id, "-C", home, "--json").json
        with pytest.raises(errors.Unauthenticated, match="revoked"):
            agent.commit(fednode.Proposal("tool", f"{BANK}/run", "work"))
    assert (revoked["actor"], revoked["state"], revoked["lineage"]) == ("clerk", "revoked", BANK)
    assert cli("token", "revoke", token_id.upper(), "-C", home, "--json").json == revoked
    assert revoked in cli("token", "list", "-C", home, "--json").rows
    listed = cli("token", "list", "-C", home).out
    assert f"{token_id}  revoked" in listed
    assert read_credential(file, Token).secret not in listed


def test_revoking_ends_a_query_that_is_under_way(home, make):
    token_id, file = make("agent", "reader")
    run = f"{BANK}/large"
    with fednode.connect(home) as owner, fednode.connect(file) as agent:
        for _ in range(12):
            owner.commit(fednode.Proposal("tool", run, "work", fields={"data": bytes(5 * 2**20)}))
        nodes = agent.query(run)
        next(nodes)
        owner.revoke_token(token_id)
        with pytest.raises(errors.Unauthenticated):
            list(nodes)


def test_a_confined_operator_reaches_only_the_tokens_under_its_lineage(make):
    own, file = make("operator", "lead", f"{BANK}/pay")
    inside, _ = make("agent", "inside", f"{BANK}/pay/eu")
    outside = [make("agent", "near", f"{BANK}/payroll"), make("operator", "whole")]
    with fednode.connect(file) as operator:
        assert [row["id"] for row in operator.tokens()] == [own, inside]
        for token_id, other in outside:
            with pytest.raises(errors.NotFound):
                operator.revoke_token(token_id)
            with fednode.connect(other) as holder:
                assert holder.status()["partition"] == BANK
        assert operator.revoke_token(inside)["state"] == "revoked"


def test_either_store_keeps_a_revocation(tmp_path, store_url):
    init_directory(tmp_path, BANK, store=store_url)
    with fednode.open(tmp_path) as bank:
        ids = [bank.create_token("agent", actor, out=tmp_path / actor) for actor in "ab"]
        bank.revoke_token(ids[0])
    with fednode.open(tmp_path) as bank:
        states = {row["id"]: row["state"] for row in bank.tokens()}
    assert states == {ids[0]: "revoked", ids[1]: "live"}


@pytest.mark.parametrize("scope", ["agent", "approver"])
def test_only_operators_list_and_revoke(make, scope):
    token_id, file = make(scope, "holder")
    with fednode.connect(file) as holder:
        with pytest.raises(errors.Forbidden):
            holder.tokens()
        with pytest.raises(errors.Forbidden):
            holder.revoke_token(token_id)


@pytest.mark.parametrize("wrong", ["", "5f", "z" * 16, "s3cret" * 7])
def test_what_is_not_an_id_revokes_nothing_and_is_not_quoted(home, wrong):
    with fednode.connect(home) as owner, pytest.raises(errors.InvalidInput) as raised:
        owner.revoke_token(wrong)
    assert "s3cret" not in raised.value.render()
