"""Who gets which rights, and the mistakes that are named at the start."""

import pytest

from fednode.errors import BadFile
from fednode.peer.config import Config
from fednode.peer.https.oidc_config import AllowEntry
from fednode.web.console.sign_in.oidc.claims import PersonClaims
from fednode.web.console.sign_in.oidc.client import OidcClient

PEER = """\
prefix = "bank.example"
listen = "127.0.0.1:1"
api = "127.0.0.1:2"
web.listen = "127.0.0.1:3"
[oidc]
issuer = "https://login.bank.example"
client_id = "fednode"
client_secret_file = "oidc.secret"
"""
PAY, HR = "bank.example/pay", "bank.example/pay-hr"
ADA = {"email": "Ada@Bank.example", "email_verified": True}


def group(value, scope="approver", lineage="", *roles):
    return AllowEntry(claim="groups", value=value, scope=scope, lineage=lineage, roles=roles)


@pytest.mark.parametrize(
    ("condition", "sources", "matches"),
    [
        ({"claim": "groups", "value": "risk"}, [{"groups": ["a", "risk"]}], True),
        ({"claim": "groups", "value": "risk"}, [{"groups": "risk"}], True),
        ({"claim": "groups", "value": "risk"}, [{"groups": "no-risk"}], False),
        ({"claim": "groups", "value": "risk"}, [{"groups": {"risk": False}}], False),
        ({"claim": "groups", "value": "risk"}, [{"groups": []}, {"groups": ["risk"]}], False),
        ({"claim": "realm_access.roles", "value": "r"}, [{"realm_access": {"roles": ["r"]}}], True),
        ({"claim": "realm_access.roles", "value": "r"}, [{"realm_access": ["r"]}], False),
        ({"claim": "https://a.example/r", "value": "r"}, [{"https://a.example/r": ["r"]}], True),
        ({"claim": "in.my.app.roles", "value": "r"}, [{"in": {"my.app": {"roles": "r"}}}], True),
        ({"email": "ada@bank.example"}, [ADA], True),
        ({"email": "ada@bank.example"}, [ADA | {"email_verified": "true"}], True),
        ({"email": "ada@bank.example"}, [ADA | {"email_verified": "false"}], False),
        ({"email": "ada@bank.example"}, [{"email": ADA["email"]}], False),
        ({"email": "ada@bank.example"}, [{"email": ADA["email"]}, ADA], True),
        ({"email": "ada@bank.example"}, [{"email": ADA["email"]}, ADA | {"email": "e@x"}], False),
        ({"email_domain": "bank.example"}, [ADA], True),
        ({"email_domain": "bank.example"}, [ADA | {"email_verified": False}], False),
        ({"email_domain": "bank.example"}, [ADA | {"email": "e@notbank.example"}], False),
        ({"email_domain": "bank.example"}, [ADA | {"email": "e@ban\u212a.example"}], False),
        ({"email_domain": "bank.example", "claim": "hd", "value": "bank.example"}, [ADA], False),
    ],
)
def test_who_matches(condition, sources, matches):
    entry = AllowEntry(scope="reader", **condition)
    assert bool(PersonClaims(tuple(sources)).rights([entry])) == matches


@pytest.mark.parametrize(
    ("entries", "offered"),
    [
        ([], []),
        ([group("other")], []),
        (
            [group("a", "approver", PAY, "risk"), group("b", "approver", HR, "hr")],
            [("approver", PAY, ("risk",)), ("approver", HR, ("hr",))],
        ),
        (
            [group("a", "approver", PAY, "risk"), group("b", "approver", "", "staff")],
            [("approver", PAY, ("risk", "staff")), ("approver", "", ("staff",))],
        ),
        (
            [
                group("a", "approver", "", "x"),
                group("b", "approver", "", "y"),
                group("other", "approver", "", "z"),
                group("a", "approver", PAY),
                group("a", "reader"),
            ],
            [("approver", "", ("x", "y"))],
        ),
        (
            [group("a", "reader"), group("a", "operator", PAY), group("b", "approver", PAY, "x")],
            [("reader", "", ()), ("operator", PAY, ()), ("approver", PAY, ("x",))],
        ),
    ],
)
def test_a_role_counts_only_in_the_lineage_that_it_was_given_for(entries, offered):
    rights = PersonClaims(({"groups": ["a", "b"]},)).rights(entries)
    assert [(one.scope, one.lineage, one.roles) for one in rights] == offered


def test_a_name_is_short_text():
    assert PersonClaims(({"name": " ", "preferred_username": "ada"},)).name == "ada"
    assert PersonClaims(({"name": "a\u202e\ud800"},)).name == "a\\u202e\\ud800"
    assert len(PersonClaims(({"name": "a" * 10**5},)).name) == 200


@pytest.fixture
def read(tmp_path):
    def client(text=PEER, secret=b"hush"):
        (tmp_path / "oidc.secret").write_bytes(secret)
        (tmp_path / "fednode.toml").write_text(text)
        return OidcClient.read(Config.read(tmp_path / "fednode.toml"), tmp_path)

    return client


def allowing(keys):
    return f"{PEER}allow = [{{{keys}}}]"


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (PEER.replace("https", "http"), "oidc.issuer is not the https URL"),
        (PEER.replace("//", "//me:hush@"), "oidc.issuer"),
        (PEER.replace("n.bank.example", "n/.well-known/openid-configuration"), "oidc.issuer"),
        (PEER.replace("issuer", "# issuer"), "needs oidc.issuer"),
        (PEER.replace("client_id", "# client_id"), "needs oidc.client_id"),
        (PEER.replace("web.", "# web."), "needs web.listen"),
        (PEER.replace("client_secret", "# client_secret"), "secret is missing"),
        (PEER.replace("oidc.secret", "hush"), "client_secret_file names no file"),
        (PEER + 'client_secret = "hush"', "unknown field `client_secret`"),
        (PEER + 'ca_file = "oidc.secret"', "ca_file: cannot read certificates"),
        (PEER + 'ca_file = "absent"', "ca_file: cannot read certificates"),
        (PEER + "session_seconds = 86400", "session_seconds"),
        (allowing('scope = "reader"'), "entry 1: it does not say who"),
        (allowing('scope = "reader", claim = "groups"'), "claim and value go together"),
        (allowing('scope = "reader", claim = "email", value = "a@b"'), "anyone may claim"),
        (allowing('scope = "reader", email = "*@b"'), "not one address"),
        (allowing('scope = "reader", email_domain = "@b"'), "not one domain"),
        (allowing('scope = "owner", email = "a@b"'), "not a person's scope"),
        (allowing('scope = "reader", email = "a@b", roles = ["r"]'), "only an approver"),
        (allowing('scope = "reader", email = "a@b", lineage = "pay"'), "not under bank.example"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_is_named(read, text, why):
    with pytest.raises(BadFile, match=why) as raised:
        read(text)
    assert "hush" not in str(raised.value).partition("fednode.toml")[2] + raised.value.remedy


def test_the_secret_is_read_as_people_save_it_and_the_variable_wins(read, monkeypatch):
    client = read(secret=b"\xef\xbb\xbfhush\r\n")
    assert client.secret == "hush"
    assert "hush" not in repr(client)
    monkeypatch.setenv("FEDNODE_OIDC_CLIENT_SECRET", "other\n")
    assert read().secret == "other"
