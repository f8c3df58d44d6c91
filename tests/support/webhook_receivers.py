"""A webhook receiver on loopback, which checks each delivery with the standard's own library."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from standardwebhooks import Webhook

import fednode
from fednode.daemon.services.webhooks.signing import new_key, write_keys
from tests.support.peers import BANK, eventually

URL_SECRET = "T0KEN-in-the-path"


class WebhookReceiver(ThreadingHTTPServer):
    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}/hooks/{URL_SECRET}"
        # Each is the headers, the body and the status that it got.
        self.attempts = []
        # From a body, to a status and headers, or to bytes that are sent as they are.
        self.answer = lambda body: (200, {})
        self.secret = ""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *raised):
        self.shutdown()
        self.server_close()

    def add_to(self, directory, name="team", **keys):
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in keys.items()]
        with (directory / "fednode.toml").open("a") as config:
            config.write(f'[[webhooks.to]]\nname = "{name}"\nurl = "{self.url}"\n{"".join(lines)}')
        path = directory / f"keys/webhook-{name}.secret"
        write_keys(path, [new_key()])
        self.secret = path.read_text().strip()

    def taken(self):
        verify = Webhook(self.secret).verify
        return [verify(body, headers) for headers, body, status in self.attempts if status == 200]

    def heard(self):
        return [(one["type"], one["data"].get("ref")) for one in self.taken()]

    def ids(self):
        return [headers["webhook-id"] for headers, _, _ in self.attempts]

    def wait_for(self, type, ref=None):
        eventually(lambda: (type, ref) in self.heard(), what=type)
        return self.taken()[self.heard().index((type, ref))]["data"]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        answer = self.server.answer(json.loads(body))
        if isinstance(answer, bytes):
            self.wfile.write(answer)
            return
        self.server.attempts.append((dict(self.headers), body, answer[0]))
        self.send_response(answer[0])
        for name, value in answer[1].items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *arguments):
        pass


def wire_policy(terms=""):
    return f"""[[rule]]
name = "wires"
when = 'node.kind == "tool" && node.name != "look"'
require = 'fields.amount <= 1000 || approved'
{terms}
"""


def wire(peer, run="pay/1", name="wire"):
    """The ref of a refusal that waits."""
    with pytest.raises(fednode.Refused) as refused:
        peer.commit(fednode.Proposal("tool", f"{BANK}/{run}", name, fields={"amount": 98765.25}))
    return refused.value.refusal.ref
