"""A small OpenID provider on loopback, which signs in whoever it is told to, and can misbehave."""

import base64
import hashlib
import json
import secrets
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import jwt
from cryptography.hazmat.primitives.asymmetric import ec

from fednode.peer.config import Config

CLIENT_SECRET = "hush: 100% +é"


class ScriptedProvider:
    def __init__(self, issuer):
        self.issuer = issuer
        self.new_key()
        self.reset()

    def reset(self):
        # Over the ID token's usual claims. None leaves one out.
        self.claims = {}
        self.userinfo = {}
        self.discovery = {}
        # By path: a function that gives a status and a body.
        self.instead = {}
        self.sign = lambda claims: jwt.encode(claims, self.key, "ES256", {"kid": self.kid})
        self.asked = []
        self._codes = {}

    def new_key(self):
        self.key, self.kid = ec.generate_private_key(ec.SECP256R1()), secrets.token_hex(4)

    def authorize(self, url):
        """Where it sends the browser back to."""
        query = dict(parse_qsl(urlsplit(url).query))
        assert (query["response_type"], query["code_challenge_method"]) == ("code", "S256")
        self._codes[code := secrets.token_hex()] = query
        return f"{query['redirect_uri']}?{urlencode({'code': code, 'state': query['state']})}"

    def answer(self, path, headers, form):
        self.asked.append(path)
        if path in self.instead:
            return self.instead[path]()
        if path == "/token":
            return self._token(headers, form)
        if path == "/keys":
            key = jwt.algorithms.ECAlgorithm.to_jwk(self.key.public_key(), as_dict=True)
            return 200, {"keys": [{"kty": "RSA", "use": "enc"}, key | {"kid": self.kid}]}
        if path == "/userinfo":
            assert headers["Authorization"] == "Bearer access"
            return 200, {"sub": self.claims.get("sub", "u1")} | self.userinfo
        return 200, {
            "issuer": self.issuer,
            "authorization_endpoint": f"{self.issuer}/authorize?tenant=bank",
            "token_endpoint": f"{self.issuer}/token",
            "jwks_uri": f"{self.issuer}/keys",
            "userinfo_endpoint": f"{self.issuer}/userinfo",
        } | self.discovery

    def _token(self, headers, form):
        if "token_endpoint_auth_methods_supported" in self.discovery:
            client = [form.get("client_id"), form.get("client_secret")]
        else:
            pair = base64.b64decode(headers["Authorization"].removeprefix("Basic ")).decode()
            client = [*map(unquote, pair.split(":"))]
        if client != ["fednode", CLIENT_SECRET]:
            return 401, {"error": "invalid_client", "error_description": str(client)}
        asked = self._codes.pop(form["code"], {})
        challenge = base64.urlsafe_b64encode(
            hashlib.sha256(form["code_verifier"].encode()).digest()
        )
        shown = challenge.decode().rstrip("="), form["redirect_uri"]
        if shown != (asked.get("code_challenge"), asked.get("redirect_uri")):
            return 400, {"error": "invalid_grant"}
        now = int(time.time())
        usual = {"iss": self.issuer, "aud": "fednode", "sub": "u1", "iat": now, "exp": now + 300}
        claims = usual | {"nonce": asked["nonce"]} | self.claims
        given = {name: value for name, value in claims.items() if value is not None}
        return 200, {"id_token": self.sign(given), "access_token": "access"}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()))
        status, body = self.server.provider.answer(self.path, self.headers, form)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def scripted_provider(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        scheme = "https" if tls else "http"
        server.provider = ScriptedProvider(f"{scheme}://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.provider
        finally:
            server.shutdown()


def use_provider(directory, issuer, more, secret=CLIENT_SECRET):
    """Sets up a peer that is not yet served. Gives the address of its console, on loopback."""
    (directory / "oidc.secret").write_text(secret)
    with (directory / "fednode.toml").open("a") as settings:
        settings.write(f'[oidc]\nissuer = "{issuer}"\nclient_id = "fednode"\n')
        settings.write(f'client_secret_file = "oidc.secret"\n{more}')
    return f"http://{Config.read(directory / 'fednode.toml').web.listen}/console/"
