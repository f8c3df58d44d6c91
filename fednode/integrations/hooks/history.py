"""Carries labels between conversations that share a model's context under different ids."""

from __future__ import annotations

import os
import re
import time

from fednode.integrations.hooks import hosts
from fednode.integrations.hooks.api import Row
from fednode.integrations.hooks.events import SUB_AGENT, USER_PROMPT, HostEvent, HostStep, escaped
from fednode.integrations.hooks.session_run import CARRY_LABELS, SessionRun

CONTINUED = "continue-session"
UNKNOWN_HISTORY = "unknown-history"

# No event names a fork's origin, but the transcript does. A false match can only add labels.
_EARLIER_ID = (
    rb'"(?:requestSessionId|sessionId|forked_from_id|parent_thread_id)": ?"([\w.-]{1,128})"'
)
# Claude Code writes a fork's transcript a moment after the fork starts.
_TRANSCRIPT_SECONDS, _POLL_SECONDS = 2, 0.1
_LONGEST_SUB_AGENT = "1d"


def note_start(run: SessionRun, event: HostEvent) -> None:
    """Marks a conversation that has a past, though its run has none."""
    if event.text("source") in ("resume", "fork", "compact") and not run.has():
        step = HostStep("prompt", CONTINUED, {"source": event.text("source")})
        run.end(run.propose(step), "ok", {})


def inherit(run: SessionRun, event: HostEvent) -> None:
    """Before a step is judged, gives its run the labels of what the model has already read."""
    if event.host is hosts.CURSOR:
        if event.meaning != hosts.PROMPT and not run.has(name=USER_PROMPT):
            _inherit_as_sub_agent(run)
        _inherit_as_parent(run)
    elif not run.has(kind="tool"):
        _inherit_as_fork(run, event)


def _inherit_as_fork(run: SessionRun, event: HostEvent) -> None:
    if run.has(name=CARRY_LABELS) and run.has(name=CONTINUED):
        return
    ids = _earlier_ids(event)
    must_have_past = event.meaning != hosts.PROMPT and run.has(name=CONTINUED)
    deadline = time.monotonic() + _TRANSCRIPT_SECONDS
    while must_have_past and not ids and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        ids = _earlier_ids(event)
    states = [run.beside(f"{_folder(run)}/{escaped(one)}").state() for one in sorted(ids)]
    if parents := [newest for newest, _ in states if newest]:
        run.carry({label for _, labels in states for label in labels}, parents)
    elif must_have_past:
        run.carry({UNKNOWN_HISTORY})


def _earlier_ids(event: HostEvent) -> set[str]:
    if not os.path.isfile(path := event.text("transcript_path")):
        return set()
    with open(path, "rb") as transcript:
        found = {one.decode() for line in transcript for one in re.findall(_EARLIER_ID, line)}
    return found - {event.session}


def _inherit_as_sub_agent(run: SessionRun) -> None:
    """Cursor gives a sub-agent an id of its own and names no parent, so any may be the parent."""
    starts = run.beside(_folder(run)).running("prompt", name=SUB_AGENT, since=_LONGEST_SUB_AGENT)
    if not (others := [step for step in starts if step["lineage"] != run.lineage]):
        return
    links = run.client.headers(lineage=run.lineage, name=CARRY_LABELS)
    linked = {parent for link in links for parent in link["parents"]}
    if new := [step["ref"] for step in others if step["ref"] not in linked]:
        run.carry(set(), new)


def _inherit_as_parent(run: SessionRun) -> None:
    """The end of a sub-agent brings its labels, but that event cannot block, and may be lost."""
    starts = run.running("prompt", name=SUB_AGENT)
    labels = {label for start in starts for label in labels_from_sub_agent(run, start)}
    if labels and not labels <= run.state()[1]:
        run.carry(labels)


def labels_from_sub_agent(run: SessionRun, start: Row) -> set[str]:
    """Those of each run that may have been this sub-agent."""
    links = run.client.headers(lineage=_folder(run), name=CARRY_LABELS, since=start["time"])
    lineages = {link["lineage"] for link in links if start["ref"] in link["parents"]}
    labels: set[str] = set()
    for child in map(run.beside, lineages - {run.lineage}):
        labels |= child.state()[1]
    return labels


def _folder(run: SessionRun) -> str:
    return run.lineage.rpartition("/")[0]
