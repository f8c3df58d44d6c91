"""What the console takes from a provider, and what it does not."""

import base64
import ssl
import threading
import time
from urllib.parse import parse_qs, urlsplit

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from fednode.errors import NoAnswer, Unauthenticated
from fednode.peer.directory import PeerDirectory
from fednode.peer.https.oidc_config import AllowEntry, OidcConfig
from fednode.peer.https.web_access import web_identity
from fednode.web.console.sign_in.oidc import provider as calls
from fednode.web.console.sign_in.oidc.client import OidcClient
from fednode.web.console.sign_in.oidc.provider import IdentityProvider, SignInAttempt
from fednode.web.transport.sockets import tls_context
from tests.support.identity_providers import CLIENT_SECRET, scripted_provider
from tests.support.peers import BANK, cli

ATTEMPT = SignInAttempt("http://127.0.0.1/back", "state", "nonce", "v" * 43)
TREASURY = AllowEntry(claim="groups", value="treasury", scope="approver")
STRANGERS_KEY = ec.generate_private_key(ec.SECP256R1())


def relying_on(scripted, secret=CLIENT_SECRET, tls=None):
    settings = OidcConfig(issuer=scripted.issuer, client_id="fednode", allow=(TREASURY,))
    return IdentityProvider(OidcClient(settings, secret, tls))


def code_from(scripted, provider):
    back = scripted.authorize(provider.authorization_url(ATTEMPT))
    return parse_qs(urlsplit(back).query)["code"][0]


def sign_in(scripted, provider=None):
    provider = provider or relying_on(scripted)
    return provider.person_for(code_from(scripted, provider), ATTEMPT)


@pytest.mark.parametrize(
    ("claims", "why"),
    [
        ({"iss": "http://127.0.0.1"}, "issuer"),
        ({"iss": None}, "iss"),
        ({"aud": "another"}, "Audience"),
        ({"aud": None}, "aud"),
        ({"aud": ["fednode", "another"], "azp": "another"}, "another client"),
        ({"exp": int(time.time()) - 120}, "expired"),
        ({"exp": None}, "exp"),
        ({"nbf": int(time.time()) + 86_400}, "not yet valid"),
        ({"nonce": "another"}, "nonce"),
        ({"nonce": None}, "nonce"),
        ({"sub": None}, "sub"),
        ({"sub": ""}, "subject"),
        ({"sub": 7}, "Subject"),
    ],
)
def test_a_token_with_a_wrong_claim_is_refused(scripted, claims, why):
    scripted.claims = claims
    with pytest.raises(Unauthenticated, match=why):
        sign_in(scripted)


@pytest.mark.parametrize(
    ("key", "algorithm", "kid", "why"),
    [
        (None, "none", None, "algorithm"),
        (CLIENT_SECRET * 4, "HS256", None, "algorithm"),
        (STRANGERS_KEY, "ES256", None, "Signature"),
        (STRANGERS_KEY, "ES256", "unknown", "0 of the provider's keys"),
    ],
    ids=["none", "shared", "stranger", "unknown"],
)
def test_a_token_that_the_provider_did_not_sign_is_refused(scripted, key, algorithm, kid, why):
    scripted.sign = lambda claims: jwt.encode(claims, key, algorithm, {"kid": kid or scripted.kid})
    with pytest.raises(Unauthenticated, match=why):
        sign_in(scripted)


@pytest.mark.parametrize("header", [b'{"alg": "RS256"}', b'{"alg": []}', b"[]", b"\xff"])
def test_a_token_that_fits_no_key_is_refused(scripted, header):
    scripted.sign = lambda _: base64.urlsafe_b64encode(header).decode().rstrip("=") + ".e30.AA"
    with pytest.raises(Unauthenticated, match="not valid"):
        sign_in(scripted)


def test_a_new_key_works_at_once_and_the_withdrawn_one_does_not(scripted):
    provider, old = relying_on(scripted), (scripted.key, "ES256", {"kid": scripted.kid})
    sign_in(scripted, provider)
    scripted.new_key()
    assert sign_in(scripted, provider).subject == "u1"
    scripted.sign = lambda claims: jwt.encode(claims, *old)
    with pytest.raises(Unauthenticated):
        sign_in(scripted, provider)


def test_userinfo_adds_only_what_the_token_lacks(scripted):
    scripted.userinfo = {"name": "Another", "groups": ["treasury"]}
    scripted.claims = {"name": "Ada"}
    person = sign_in(scripted)
    assert (person.name, person.why_not(TREASURY)) == ("Ada", "")
    scripted.claims["groups"], scripted.asked = [], []
    assert sign_in(scripted).rights([TREASURY]) == []
    assert "/userinfo" not in scripted.asked


def test_userinfo_about_somebody_else_is_refused(scripted):
    scripted.userinfo = {"sub": "u2", "groups": ["treasury"]}
    with pytest.raises(Unauthenticated, match="another subject"):
        sign_in(scripted)


def test_the_secret_goes_in_the_form_where_only_that_is_taken(scripted):
    scripted.discovery = {"token_endpoint_auth_methods_supported": ["client_secret_post"]}
    assert sign_in(scripted).subject == "u1"


def test_a_wrong_secret_is_named_and_not_quoted(scripted):
    with pytest.raises(NoAnswer, match="^the token endpoint answered 401: invalid_client$"):
        sign_in(scripted, relying_on(scripted, "wrong"))


@pytest.mark.parametrize(
    ("discovery", "why"),
    [
        ({"issuer": "https://login.example/"}, "must be exactly .*'https://login.example/'"),
        ({"token_endpoint": "http://login.example/token"}, "not an https URL"),
        ({"authorization_endpoint": "javascript:alert(1)"}, "not an https URL"),
        ({"jwks_uri": None}, "jwks_uri"),
    ],
)
def test_bad_discovery_is_named(scripted, discovery, why):
    scripted.discovery = discovery
    with pytest.raises(NoAnswer, match=why):
        relying_on(scripted).discover()


@pytest.mark.parametrize("path", ["/token", "/keys", "/userinfo"])
@pytest.mark.parametrize(
    ("answer", "why"),
    [((200, b" " * (2**20 + 1)), "larger than"), ((502, b"<html>"), "502"), ((200, []), "JSON")],
    ids=["large", "html", "list"],
)
def test_an_answer_that_cannot_be_used_is_named(scripted, path, answer, why):
    scripted.instead[path] = lambda: answer
    with pytest.raises(NoAnswer, match=why):
        sign_in(scripted)


def test_a_silent_provider_is_given_up(scripted, monkeypatch):
    provider, over = relying_on(scripted), threading.Event()
    code = code_from(scripted, provider)
    monkeypatch.setattr(calls, "CALL_SECONDS", 0.1)
    scripted.instead["/token"] = lambda: (over.wait(60), (200, b""))[1]
    with pytest.raises(NoAnswer, match="no answer"):
        provider.person_for(code, ATTEMPT)
    over.set()


def test_a_private_authority_is_trusted_only_if_it_is_given(tmp_path):
    cli("init", tmp_path / "login", "--prefix", BANK)
    identity = web_identity(PeerDirectory.load(tmp_path / "login"), "127.0.0.1:1")
    trusting = ssl.create_default_context(cadata=identity.certificate_pem.decode())
    with scripted_provider(tls_context(identity, tmp_path)) as scripted:
        with pytest.raises(NoAnswer, match="CERTIFICATE_VERIFY_FAILED"):
            relying_on(scripted).discover()
        assert sign_in(scripted, relying_on(scripted, tls=trusting)).subject == "u1"
        scripted.discovery = {"jwks_uri": scripted.issuer.replace("https", "http")}
        with pytest.raises(NoAnswer, match="not an https URL"):
            relying_on(scripted, tls=trusting).discover()
