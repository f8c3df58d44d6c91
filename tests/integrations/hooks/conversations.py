"""Plays a host's side, with a process of the hook for each event or with its code in this one."""

import json
import uuid
from pathlib import Path
from typing import NamedTuple

from typer.testing import CliRunner

import fednode
from fednode.cli.commands.hook import slow_way
from fednode.cli.main import app
from fednode.integrations.hooks import hosts, written_json
from fednode.integrations.hooks.blocked import Blocked
from fednode.integrations.hooks.events import HostEvent
from fednode.integrations.hooks.options import parse
from fednode.integrations.hooks.process import record_event
from tests.support.peers import BANK, Finished, cli
from tests.support.ports import free_address

POLICY = """
[[label]]
name = "web"
when = 'has(fields.command) && fields.command.contains("browse")'

[[rule]]
name = "never"
when = 'has(fields.command) && fields.command.contains("forbidden")'
require = 'fields.command == ""'
reason = "That is never allowed."

[[rule]]
name = "no-mail-after-web"
when = 'has(fields.command) && fields.command.contains("mail")'
require = '!("web" in labels)'
reason = "No mail after a web page."

[[rule]]
name = "ask-first"
when = 'has(fields.command) && fields.command.contains("deploy")'
require = 'approved'
reason = "A person decides that."
"""


def run_command(*words):
    """In this process, which saves the second that loading the commands takes."""
    done = CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done


def init(directory):
    ports = [word for port in ("--listen", "--api", "--web") for word in (port, free_address())]
    run_command("init", directory, "--prefix", BANK, *ports)


class Served(NamedTuple):
    peer: fednode.Peer
    directory: Path
    token: Path


class Conversation:
    def __init__(self, bank, host):
        self.bank, self.host, self.id = bank, hosts.HOSTS[host], str(uuid.uuid4())
        self.lineage = f"{BANK}/dev/{host}/{self.id}"
        self.options = ["--token", bank.token]

    def event(self, meaning, **more):
        name = next(name for name, one in self.host.events.items() if one == meaning)
        return json.dumps({"hook_event_name": name, self.host.session_key: self.id, **more})

    def send(self, meaning, expect=0, **more):
        return self.send_text(self.event(meaning, **more), expect)

    def send_text(self, text, expect=0):
        return cli("hook", self.host.name, *self.options, stdin=text.encode(), expect=expect)

    def tool(self, meaning, command, id=None, expect=0, **more):
        if self.host is not hosts.GEMINI:
            more["tool_use_id"] = id or str(uuid.uuid4())
        return self.send(meaning, expect, tool_name="Bash", tool_input={"command": command}, **more)

    def call(self, command, id=None, expect=0):
        return self.tool(hosts.CALL, command, id, expect)

    def result(self, command, id=None, expect=0, output="out"):
        key = "tool_output" if self.host is hosts.CURSOR else "tool_response"
        return self.tool(hosts.RESULT, command, id, expect, **{key: output})

    def nodes(self, kind=None):
        return [*self.bank.peer.query(self.lineage, kind=kind)]

    def steps(self):
        """Each as its command or name, and its outcome's status."""
        return [
            (node.fields.get("command", node.name), node.outcome and node.outcome["status"])
            for node in self.nodes()
            if node.kind in ("tool", "prompt")
        ]


class QuickConversation(Conversation):
    """For what is recorded, which does not depend on the process."""

    def send_text(self, text, expect=0):
        options, done = parse([self.host.name, *map(str, self.options)]), Finished(0, "", "")
        try:
            record_event(options, HostEvent(self.host, written_json.load(text)), slow_way)
        except Blocked as error:
            done = Finished(2, "", str(error))
        assert done.code == expect, done
        return done
