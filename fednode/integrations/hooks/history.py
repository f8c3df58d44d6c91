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

# No event names a fork's origin, but the transcript does. So it does when Claude Code clears a
# conversation and keeps its plan. A false match can only add labels.
_EARLIER_IDS = (
    rb'"(?:requestSessionId|sessionId|forked_from_id|parent_thread_id)": ?"([\w.-]{1,128})"',
    rb'read the full transcript at: [^"]{0,4096}?/([\w.-]{1,128})\.jsonl',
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
        if event.meaning != hosts.PROMPT and not run.has(kind="prompt", name=USER_PROMPT):
            _inherit_as_sub_agent(run)
        _inherit_as_parent(run)
        return
    if not run.has(kind="tool"):
        _inherit_as_fork(run, event)
    if event.meaning != hosts.AGENT_START:
        inherit_from_starter(run, event)


def inherit_from_starter(run: SessionRun, event: HostEvent) -> Row | None:
    """A sub-agent can outlive a `/clear`. Returns its step, if that lies in another run."""
    start = event.sub_agent()
    if not start.key or run.keyed(start):
        return None
    for lineage in {step["lineage"] for step in _open_sub_agents(run)}:
        if step := (starter := run.beside(lineage)).keyed(start):
            _follow(run, [starter])
            return step
    return None


def _inherit_as_fork(run: SessionRun, event: HostEvent) -> None:
    ids = _earlier_ids(event)
    lacks_past = event.meaning != hosts.PROMPT and run.has(name=CONTINUED) and not _has_carried(run)
    deadline = time.monotonic() + _TRANSCRIPT_SECONDS * bool(event.text("transcript_path"))
    while lacks_past and not ids and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        ids = _earlier_ids(event)
    origins = [run.beside(f"{_folder(run)}/{escaped(one)}") for one in sorted(ids)]
    if not _follow(run, origins) and lacks_past:
        run.carry({UNKNOWN_HISTORY})


def _follow(run: SessionRun, others: list[SessionRun]) -> bool:
    """Gives the run their labels. False if nothing is known of them."""
    states = [other.state() for other in others]
    parents = [newest for newest, _ in states if newest]
    labels = {label for _, own in states for label in own}
    if not (parents or labels):
        return False
    if not (_has_carried(run) and labels <= run.state()[1]):
        run.carry(labels, parents)
    return True


def _has_carried(run: SessionRun) -> bool:
    return run.has(kind="prompt", name=CARRY_LABELS)


def _earlier_ids(event: HostEvent) -> set[str]:
    if not os.path.isfile(path := event.text("transcript_path")):
        return set()
    with open(path, "rb") as lines:
        found = {one for line in lines for form in _EARLIER_IDS for one in re.findall(form, line)}
    return {one.decode() for one in found} - {event.session}


def _open_sub_agents(run: SessionRun) -> list[Row]:
    """Those of the host's other conversations."""
    starts = run.beside(_folder(run)).running("prompt", name=SUB_AGENT, since=_LONGEST_SUB_AGENT)
    return [step for step in starts if step["lineage"] != run.lineage]


def _inherit_as_sub_agent(run: SessionRun) -> None:
    """Cursor gives a sub-agent an id of its own and names no parent, so any may be the parent."""
    if not (others := _open_sub_agents(run)):
        return
    links = run.client.headers(lineage=run.lineage, kind="prompt", name=CARRY_LABELS)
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
