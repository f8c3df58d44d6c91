"""Real peers and the real command line, for tests."""

import json
import time
from dataclasses import dataclass

from tests.support import warm_commands
from tests.support.ports import free_address

BANK, VENDOR, NOTARY = "bank.example", "vendor.example", "notary.example"


@dataclass
class Finished:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]


def cli(*arguments, expect=0, stdin=None, **popen):
    """Runs `fednode` as a process. `expect=None` takes any exit code."""
    if arguments[:1] == ("init",) and not {"--listen", "--api"} & set(arguments):
        arguments += ("--listen", free_address(), "--api", free_address())
    if arguments[:1] == ("init",) and "--web" not in arguments:
        arguments += ("--web", free_address())
    done = warm_commands.run([*map(str, arguments)], stdin, 120, **popen)
    finished = Finished(done.returncode, done.stdout.decode(), done.stderr.decode())
    assert "Traceback" not in finished.err, finished.err
    assert expect in (None, finished.code), finished
    return finished


def configure(directory, store="", **storage):
    """Before a peer's first use: its store, and the keys of `[storage]`."""
    path = directory / "fednode.toml"
    text = path.read_text().replace('store = ""', f"store = {json.dumps(store)}")
    lines = [f"{key} = {json.dumps(value)}\n" for key, value in storage.items()]
    path.write_text(text + "[storage]\n" * bool(lines) + "".join(lines))


def eventually(condition, seconds=60, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{what} never came to hold"
        time.sleep(0.02)
    return result
