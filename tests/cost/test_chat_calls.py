"""A longer history adds only the Python calls that turn its messages into JSON."""

import json
import subprocess
import sys
from pathlib import Path

from fednode.graph.fields.values import beyond

# In a process of its own, since a thread that has started cannot be given a profiler.
COUNT = """
import _thread, json, os, sys, threading
from collections import Counter
from itertools import islice
from pathlib import Path

import fednode
from benchmarks import chats
from benchmarks.workload import BANK
from fednode.daemon.local import LocalFederation

package, calls, added = os.path.dirname(fednode.__file__), [], {}

def note(frame, event, _):
    if event == "call" and frame.f_code.co_filename.startswith(package):
        calls.append(frame.f_code.co_name)

def turn_after(turns, skipped):
    sys.setprofile(None)
    list(islice(turns, skipped))
    calls.clear()
    sys.setprofile(note)
    next(turns)
    return Counter(calls)

def profiled(work, *arguments):
    sys.setprofile(note)
    work(*arguments)

start = _thread.start_new_thread
_thread.start_new_thread = lambda work, arguments: start(profiled, (work, *arguments))
threading.setprofile(note)
with fednode.open(LocalFederation(Path(sys.argv[1]), [BANK])[BANK]) as peer:
    for number, (name, chat) in enumerate(chats.CHATS.items()):
        turns = chat(peer, chats.lineages(f"{BANK}/{number}", new_runs=False))
        early, late = turn_after(turns, 9), turn_after(turns, 19)
        assert early["encode_fields"] >= 2
        added[name] = {one: n / 40 for one, n in (late - early).items() if n >= 20}
print(json.dumps(added))
"""


def test_calls_that_each_earlier_message_adds_to_a_turn(tmp_path):
    command = [sys.executable, "-c", COUNT, tmp_path]
    added = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    most = {
        "run.step": 0,
        "OpenAI Agents with a session": 0,
        "OpenAI Agents with to_input_list": 0,
        # Two for the node's state, and three for the prompt.
        "LangGraph": 5,
        # Two at each of the model's gates, and the marks that carry labels.
        "Pydantic AI": 6,
    }
    assert added.keys() == most.keys()
    for name, calls in added.items():
        assert sum(calls.values()) <= most[name] * 1.1, (name, calls)


def test_the_peer_parses_only_the_new_turn():
    before, after = (json.dumps([{"n": n} for n in range(size)]).encode() for size in (99, 100))
    assert beyond(before, after) == b'[0, {"n": 99}]'
    assert beyond(after, after) == b"0"
