"""No line of Python runs for an earlier message, but to turn an object into JSON."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import chats
from fednode.errors import UnencodableField
from fednode.graph.fields.values import JSON, beyond, check_encoded
from fednode.v1 import node_pb2 as pb

# In a process of its own, since a thread that has started cannot be given a tracer.
COUNT = """
import _thread, json, os, sys, threading
from collections import Counter
from itertools import islice
from pathlib import Path

import fednode
from benchmarks import chats
from benchmarks.workload import BANK
from fednode.daemon.local import LocalFederation

package, lines, added = os.path.dirname(fednode.__file__), [], {}
style = chats.STYLES[sys.argv[2]]

def note(frame, event, _):
    # The writer's upkeep follows the number of commits since its last.
    if (file := frame.f_code.co_filename).startswith(package) and "sqlite_writer" not in file:
        lines.append(frame.f_code.co_qualname)
        return note

def turn_after(turns, skipped):
    sys.settrace(None)
    list(islice(turns, skipped))
    lines.clear()
    sys.settrace(note)
    next(turns)
    return Counter(lines)

def traced(work, *arguments):
    sys.settrace(note)
    work(*arguments)

start = _thread.start_new_thread
_thread.start_new_thread = lambda work, arguments: start(traced, (work, *arguments))
threading.settrace(note)
with fednode.open(LocalFederation(Path(sys.argv[1]), [BANK])[BANK]) as peer:
    for number, (name, chat) in enumerate(chats.CHATS.items()):
        turns = chat(peer, chats.lineages(f"{BANK}/{number}", new_runs=False), style())
        # Now and then a turn has some upkeep to do, which the next does not.
        early, late = turn_after(turns, 5), turn_after(turns, 13) & turn_after(turns, 0)
        assert early["encode_fields"] >= 2
        added[name] = {one: n for one, n in (late - early).items() if n >= int(sys.argv[3])}
print(json.dumps(added))
"""


@pytest.mark.parametrize("style", chats.STYLES)
def test_what_runs_more_after_14_more_turns(tmp_path, style):
    # A loop over the new messages in each prompt runs more lines than this, and a bisection fewer.
    least = {"talk": 42, "tools": 168}[style]
    command = [sys.executable, "-c", COUNT, tmp_path, style, str(least)]
    added = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert added.keys() == chats.CHATS.keys()
    # Its messages are dataclasses, of which the log holds only what was said.
    transcribing = added.pop("Pydantic AI")
    assert 0 < sum(transcribing.values()) <= {"talk": 1_100, "tools": 11_000}[style], transcribing
    assert added == {name: {} for name in added}


def test_the_peer_parses_only_the_new_turn():
    before, after = (json.dumps([{"n": n} for n in range(size)]).encode() for size in (99, 100))
    assert beyond(before, after) == b'[0, {"n": 99}]'
    assert beyond(after, after) == b"0"


HISTORY = json.dumps([{"n": n} for n in range(999)]).encode()


def test_and_an_earlier_message_that_has_changed():
    assert beyond(HISTORY, HISTORY.replace(b": 5}", b": -5}")) == b'[{"n": -5}]'


@pytest.mark.parametrize(
    "changed",
    [b'5, "n": 6}', b"5},}", b"5}]", b"5}}", b'"\xff"}', b"05}", b"[" * 199 + b"]" * 199 + b"}"],
    ids=lambda changed: repr(changed[:12]),
)
def test_a_changed_message_is_still_checked(changed):
    rest = beyond(HISTORY, HISTORY.replace(b": 5}", b": " + changed))
    with pytest.raises(UnencodableField):
        check_encoded([pb.Field(name="messages", encoding=JSON, value=rest)])
