"""A client of the JSON API that knows only a token file."""

import json
import ssl
from decimal import Decimal
from typing import NamedTuple

import httpx


def not_json(word):
    raise AssertionError(f"{word} is not JSON")


class Reply(NamedTuple):
    status: int
    raw: bytes

    @property
    def json(self):
        return json.loads(self.raw, parse_float=Decimal, parse_constant=not_json)

    def expect(self, status, code=None):
        assert self.status == status, self.raw[:1000]
        body = self.json
        if status >= 400:
            assert body["message"]
            assert body["remedy"]
            assert code in (None, body["code"]), body
        return body


class JsonCaller:
    def __init__(self, token):
        self.token = token = json.loads(token.read_text())
        self._client = httpx.Client(
            base_url=token["url"],
            verify=ssl.create_default_context(cadata=token["url_certificate"]),
            headers={"Authorization": f"Bearer {token['secret']}"},
            timeout=120,
            trust_env=False,
        )

    def send(self, method, target, body=b""):
        answer = self._client.request(method, target, content=body)
        return Reply(answer.status_code, answer.content)

    def close(self):
        self._client.close()

    def get(self, path):
        return self.send("GET", f"/v1/{path}")

    def post(self, path, raw=None, /, **keys):
        return self.send("POST", f"/v1/{path}", json.dumps(keys).encode() if raw is None else raw)

    def step(self, lineage, name, fields=None, **keys):
        return self.post("steps", lineage=lineage, kind="tool", name=name, fields=fields, **keys)

    def ran(self, lineage, name, labels=None, **keys):
        """The outcome's ref. The labels are put on the result."""
        step = self.step(lineage, name, **keys).expect(201)["ref"]
        return self.post("outcomes", step=step, labels=labels).expect(201)["ref"]

    def node(self, ref):
        return self.get(f"nodes/{ref}").expect(200)

    def nodes(self, query):
        return self.get(f"nodes?{query}").expect(200)["nodes"]
