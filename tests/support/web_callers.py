"""A client of the web port that can send any bytes, at any pace."""

import http.client
import json
import socket
import ssl
from typing import NamedTuple
from urllib.parse import urlsplit


class WebAnswer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        """The status and the code, of an answer that has all that an error must."""
        assert self.headers["Content-Type"] == "application/json"
        assert self.headers["Cache-Control"] == "no-store"
        assert self.headers["X-Content-Type-Options"] == "nosniff"
        assert self.json["message"]
        assert self.json["remedy"]
        return self.status, self.json["code"]


def answer_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return WebAnswer(response.status, response.headers, response.read())


class WebCaller:
    def __init__(self, token):
        self.keys = json.loads(token.read_text())
        url = urlsplit(self.keys["url"])
        self.address = (url.hostname, url.port)
        self.tls = ssl.create_default_context(cadata=self.keys["url_certificate"])
        self.tls.verify_flags |= ssl.VERIFY_X509_STRICT

    def dial(self):
        return socket.create_connection(self.address, timeout=60)

    def connect(self, host=None):
        return self.tls.wrap_socket(self.dial(), server_hostname=host or self.address[0])

    def head(self, method, target, *headers, secret=None):
        secret = self.keys["secret"] if secret is None else secret
        lines = [f"{method} {target} HTTP/1.1", "Host: peer", *headers]
        lines += [f"Authorization: Bearer {secret}"] * bool(secret)
        return "\r\n".join([*lines, "", ""]).encode()

    def begin(self, method, target, *headers, body=b"", secret=None):
        """The connection, once so much has been sent."""
        connection = self.connect()
        connection.sendall(self.head(method, target, *headers, secret=secret) + body)
        return connection

    def ask(self, method, target, body=b"", *headers, secret=None):
        size = f"Content-Length: {len(body)}"
        with self.begin(method, target, size, *headers, body=body, secret=secret) as connection:
            return answer_on(connection)

    def step(self, lineage, name="look", **keys):
        return self.ask("POST", "/v1/steps", step_body(lineage, name, **keys))


def step_body(lineage, name="look", **keys):
    return json.dumps({"lineage": lineage, "kind": "tool", "name": name, **keys}).encode()
