"""Which node a call belongs to, in whatever thread or task it is made.

A worker that reads a queue may be serving any node, and nothing tells it from other code. That
holds inside a step of another run too, which lacks the node's labels. So no caller is excused.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from fednode.errors import Ungovernable
from fednode.integrations.common.queues import check_job, is_idle_worker, may_serve_another_run
from fednode.integrations.common.threads import carrying
from fednode.integrations.common.ungoverned import OUTSIDE
from fednode.integrations.langgraph.recording.open_steps import RUNNING, CallSite, open_sites

REDUCING = ContextVar("fednode_langgraph_reducing", default=False)


def site_of_call(name: str) -> CallSite | None:
    """Where a call of this tool or model belongs. It never guesses."""
    if REDUCING.get():
        raise Ungovernable(
            f"{name!r} was called in a reducer, where it can be no step",
            remedy="Make the call in a node, and return its result.",
        )
    check_job(repr(name))
    site = RUNNING.get()
    if OUTSIDE.get() or (site is not None and site.is_open) or not _may_serve_other_than(site):
        return site
    raise Ungovernable(
        f"{name!r} was called in a thread or task that may be working for a governed node",
        remedy="If it works for no node, put `@ungoverned()` on its handler or "
        "`with ungoverned():` around the call, after "
        "`from fednode.integrations.langgraph import ungoverned`. If it works for a node, "
        "have the node submit it to a ThreadPoolExecutor, or hand over `fednode.carry(function)`.",
    )


def may_be_for_node() -> bool:
    """False where `site_of_call` lets a call run with no step."""
    if REDUCING.get() or RUNNING.get() is not None or may_serve_another_run():
        return True
    return _may_serve_other_than(None) and not OUTSIDE.get()


def _may_serve_other_than(site: CallSite | None) -> bool:
    if site is None:
        return bool(open_sites()) or is_idle_worker()
    return not all(map(site.shares_run_with, open_sites()))


def carried(function: Callable[..., Any]) -> Callable[..., Any]:
    """For another thread, which then works for whatever this one does."""
    is_inside = REDUCING.get() or RUNNING.get() is not None
    return carrying(function, REDUCING, RUNNING) if is_inside else function
