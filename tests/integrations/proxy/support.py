"""A proxy as a process, and a client that writes JSON-RPC by hand."""

import json
import queue
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from tests.support.peers import BANK, eventually
from tests.support.ports import free_address

HERE = Path(__file__).parent
PROXY = [sys.executable, "-m", "fednode", "proxy"]
MODERN = {"_meta": {"io.modelcontextprotocol/protocolVersion": "2026-07-28"}}

POLICY = """
[[label]]
name = "secret"
when = 'node.name == "resources/read" && fields.uri.endsWith("secret")'

[[total]]
name = "payments"
when = 'node.name == "pay"'
per = "run"

[[rule]]
name = "no-leak"
when = 'has(fields._mcp_server) && fields._mcp_server == "mail" && tool_call'
require = '!("secret" in labels)'
reason = "Nothing is mailed after a secret was read."

[[rule]]
name = "large-payments"
when = 'node.name == "pay"'
require = 'fields.amount <= 1000 || approved'
reason = "A large payment needs an approval."

[[rule]]
name = "forbidden"
when = '''node.name == "forbidden" || (has(fields.uri) && fields.uri == "file:///forbidden")
  || (has(fields.taskId) && fields.taskId == "forbidden")'''
require = 'false'
reason = "Never."
"""

_runs, _ids = count(), count(1)


def new_run():
    return f"{BANK}/agent/run-{next(_runs)}"


def request(method, **params):
    return {"jsonrpc": "2.0", "id": next(_ids), "method": method, "params": params}


def call(name, /, params=(), **arguments):
    return request("tools/call", name=name, arguments=arguments, **dict(params))


def cancellation(asked):
    params = {"requestId": asked["id"]}
    return {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params}


def text_of(answer):
    if "error" in answer:
        return answer["error"]["message"]
    return answer["result"]["content"][0]["text"]


def steps_in(peer, run):
    return [one for one in peer.query(run, kind="tool") if one.name != "tools/list"]


def outcome_of(peer, run, *, wait=False):
    """That of the run's last step."""

    def found():
        return (steps := steps_in(peer, run)) and steps[-1].outcome

    return peer.get((eventually(found) if wait else found())["ref"])


def waiting_in(peer, run):
    return eventually(lambda: next(peer.waiting(run), None))


class OverStdio:
    def __init__(self, log, *options, run=None, **popen):
        self.log, self.run = log, run
        server = [sys.executable, HERE / "scripted_server.py", log]
        command = [*PROXY, *options, *(["--lineage", run] if run else []), "--", *server]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(list(map(str, command)), **pipes, **popen)
        self._lines = queue.SimpleQueue()
        self._reader = threading.Thread(target=lambda: [*map(self._lines.put, self.process.stdout)])
        self._reader.start()

    def send(self, message):
        data = message if isinstance(message, bytes) else json.dumps(message).encode()
        self.process.stdin.write(data + b"\n")
        self.process.stdin.flush()
        return message

    def next(self):
        return json.loads(self._lines.get(timeout=60))

    def ask(self, message):
        self.send(message)
        while "method" in (answer := self.next()):
            pass
        return answer

    def received(self):
        """The lines that reached the server, less pings and lists."""
        ping = request("ping")
        assert self.ask(ping)["id"] == ping["id"]
        lines = self.log.read_bytes().splitlines()
        return [line for line in lines if b'"ping"' not in line and b'"tools/list"' not in line]

    def __enter__(self):
        return self

    def __exit__(self, *raised):
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        self.process.terminate()
        self.process.wait(60)
        self._reader.join()
        self.process.stdout.close()


@contextmanager
def over_http(upstream, *options):
    address = free_address()
    command = [*PROXY, "--upstream", upstream, "--listen", address, *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline().startswith(b"ready")
            yield f"http://{address}/mcp"
        finally:
            process.terminate()
    assert process.returncode == 0
