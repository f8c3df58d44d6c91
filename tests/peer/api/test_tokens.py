"""Listing, revoking and expiring tokens."""

from contextlib import closing

import pytest

import fednode
from fednode import errors
from fednode.daemon.local import LocalFederation
from fednode.peer.directory import init_directory
from fednode.peer.directory_lock import COMMAND
from fednode.peer.open import OpenPeer
from fednode.rpc.credentials import AccessToken, read_credential
from tests.support.peers import BANK, cli, eventually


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
    assert read_credential(file, AccessToken).secret not in listed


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


def test_an_expired_token_fails_at_its_next_page_and_its_next_call(home, tmp_path):
    run, file = f"{BANK}/long", tmp_path / "brief"
    with fednode.connect(home) as owner:
        for _ in range(12):
            owner.commit(fednode.Proposal("tool", run, "work", fields={"data": bytes(5 * 2**20)}))
        token_id = owner.create_token("agent", "brief", expires="10s", out=file)
        with fednode.connect(file) as agent:
            nodes = agent.query(run)
            next(nodes)
            eventually(lambda: owner.tokens()[-1]["state"] == "expired")
            for attempt in (lambda: list(nodes), agent.status):
                with pytest.raises(errors.Unauthenticated, match="expired at 20"):
                    attempt()
        assert owner.revoke_token(token_id)["state"] == "revoked"


def test_an_expiry_is_listed_and_recorded(tmp_path, store_url):
    init_directory(tmp_path, BANK, store=store_url)
    options = "--scope", "agent", "--actor", "a", "--out", tmp_path / "a", "-C", tmp_path
    cli("token", "create", "--expires", "2999-01-01", *options)
    assert "until 2999-01-01" in cli("token", "list", "-C", tmp_path).out
    with fednode.open(tmp_path) as bank:
        for wrong in ("2001-01-01", "1970-01-01", "0s", "soon", "", True):
            with pytest.raises(errors.InvalidInput):
                bank.create_token("agent", "b", expires=wrong, out=tmp_path / "b")
        (row,) = bank.tokens()
        (node,) = token_nodes(bank, row["id"])
    assert (row["state"], row["expires"]) == ("live", node.record["expires"])
    assert not (tmp_path / "b").exists()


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


def token_nodes(peer, token_id):
    return [node for node in peer.query(f"{BANK}/_token") if node.fields["id"] == token_id]


def test_making_and_revoking_a_token_are_nodes_that_say_who_did_it(home, make, tmp_path):
    _, file = make("operator", "olga", f"{BANK}/pay")
    with fednode.connect(file) as olga, fednode.connect(home) as owner:
        token_id = olga.create_token("approver", "cfo", lineage=f"{BANK}/pay", out=tmp_path / "t")
        with pytest.raises(errors.Forbidden):
            olga.revoke_token(token_id, by="someone-else")
        for _ in range(2):
            owner.revoke_token(token_id.upper(), by="root")
        made, revoked = token_nodes(owner, token_id)
        owner.disclose(f"{BANK}/_token", out=tmp_path / "bundle", reveal_all=True)
    assert (made.kind, made.actor) == ("grant", "olga")
    assert (revoked.kind, revoked.actor, revoked.parents) == ("revocation", "root", [made.ref])
    stated = {"id": token_id, "scope": "approver", "actor": "cfo", "lineage": f"{BANK}/pay"}
    assert made.fields == revoked.fields == stated
    secret = read_credential(tmp_path / "t", AccessToken).secret
    assert secret.encode() not in (tmp_path / "bundle").read_bytes()
    assert fednode.verify(tmp_path / "bundle", trust=home / "federation.txt")


def test_a_tokens_node_is_no_auditors_grant(home, make):
    token_id, _ = make("agent", "clerk")
    with fednode.connect(home) as owner:
        (made,) = token_nodes(owner, token_id)
        assert (made.actor, list(owner.grants())) == ("operator", [])
        for revoke in (owner.revoke_grant, owner.revoke_policy):
            with pytest.raises(errors.NotFound):
                revoke(made.ref)
        assert token_nodes(owner, token_id) == [made]


def test_a_token_and_its_node_are_stored_together_or_not_at_all(tmp_path, monkeypatch):
    init_directory(tmp_path, BANK)

    def fail(*_):
        raise errors.LimitExceeded("no room")

    monkeypatch.setattr("fednode.partition.auth.credentials.record_made", fail)
    with fednode.open(tmp_path) as bank:
        with pytest.raises(errors.LimitExceeded):
            bank.create_token("agent", "a", out=tmp_path / "a")
        assert bank.tokens() == []


def test_a_token_with_no_node_gets_one_when_it_is_revoked(tmp_path, monkeypatch):
    init_directory(tmp_path, BANK)
    with fednode.open(tmp_path) as bank:
        with monkeypatch.context() as earlier:
            earlier.setattr("fednode.partition.auth.credentials.record_made", lambda *_: None)
            token_id = bank.create_token("agent", "a", out=tmp_path / "a")
        bank.revoke_token(token_id)
        found = [(node.kind, node.actor) for node in token_nodes(bank, token_id)]
    assert found == [("grant", ""), ("revocation", "operator")]
    cli("fsck", "-C", tmp_path)


def test_a_frozen_peer_revokes_with_no_node_and_makes_no_token(tmp_path):
    init_directory(tmp_path, BANK)
    with fednode.open(tmp_path) as bank:
        token_id = bank.create_token("agent", "a", out=tmp_path / "a")
        bank.find_final_head(unwitnessed=True)
        assert bank.revoke_token(token_id)["state"] == "revoked"
        with pytest.raises(errors.Frozen):
            bank.create_token("agent", "b", out=tmp_path / "b")
        assert [node.kind for node in bank.query(f"{BANK}/_token")] == ["grant"]


def test_nothing_that_a_token_makes_outlasts_it(home, tmp_path):
    with fednode.connect(home) as owner:
        owner.create_token("operator", "temp", expires="1d", out=tmp_path / "temp")
        end = owner.tokens()[-1]["expires"]
    with fednode.connect(tmp_path / "temp") as temp:
        with pytest.raises(errors.Forbidden, match="outlast"):
            temp.create_token("operator", "temp", expires="2d", out=tmp_path / "late")
        with pytest.raises(errors.Forbidden, match="outlast"):
            temp.create_grant(BANK, expires="2d", out=tmp_path / "late")
        assert not (tmp_path / "late").exists()
        temp.create_token("operator", "heir", out=tmp_path / "heir")
        temp.create_grant(BANK, out=tmp_path / "grant")
        assert temp.tokens()[-1]["expires"] == temp.grants()[-1]["expires"] == end
        temp.create_token("agent", "brief", expires="1h", out=tmp_path / "brief")
        assert temp.tokens()[-1]["expires"] < end


def test_roles_are_listed_recorded_and_given_to_the_caller(tmp_path, store_url):
    init_directory(tmp_path, BANK, store=store_url)
    file, roles = tmp_path / "cfo", ["a, b", "finance", "risk"]
    given = [word for role in ("risk", *roles) for word in ("--role", role)]
    options = "--scope", "approver", "--actor", "cfo", "--out", file, "-C", tmp_path
    cli("token", "create", *given, *options)
    assert "roles: a, b, finance, risk" in cli("token", "list", "-C", tmp_path).out
    with fednode.open(tmp_path) as bank:
        (row,) = bank.tokens()
        (node,) = token_nodes(bank, row["id"])
    assert row["roles"] == node.fields["roles"] == roles
    with closing(OpenPeer(tmp_path, COMMAND)) as peer:
        secret = read_credential(file, AccessToken).secret
        assert peer.coordinator.partition.access.caller(secret).roles == tuple(roles)


@pytest.mark.parametrize(
    ("scope", "roles", "complaint"),
    [
        ("agent", ["risk"], "only an approver's token has roles"),
        ("operator", ["risk"], "only an approver's token has roles"),
        ("approver", [""], "a role must be non-empty"),
        ("approver", "risk", "roles"),
        ("approver", [str(number) for number in range(33)], "at most 32 roles"),
    ],
)
def test_wrong_roles_make_no_token(home, tmp_path, scope, roles, complaint):
    with fednode.connect(home) as owner:
        before = owner.tokens()
        with pytest.raises(errors.InvalidInput, match=complaint):
            owner.create_token(scope, "holder", roles=roles, out=tmp_path / "token")
        assert owner.tokens() == before
    assert not (tmp_path / "token").exists()


def test_roles_are_kept_by_a_move_to_postgresql_and_a_backup(tmp_path, postgres_server):
    home = LocalFederation(tmp_path, [BANK])[BANK]
    with fednode.open(home) as bank:
        bank.create_token("approver", "cfo", roles=["risk"], out=tmp_path / "cfo")
    cli("migrate", "--to", postgres_server.new_store(), "-C", home)
    cli("backup", "--out", tmp_path / "copy", "-C", home)
    for directory in (home, tmp_path / "copy"):
        assert cli("token", "list", "--json", "-C", directory).json["roles"] == ["risk"]
