"""Governs a LangGraph graph: its nodes, its tool and model calls, and edits of its state."""

from importlib.util import find_spec

from fednode.errors import MissingExtra

if find_spec("langgraph") is None:
    raise MissingExtra(
        "governing a LangGraph graph needs the extra `langgraph`",
        remedy="In a clone of fednode, run: pip install '.[langgraph]'",
    )

from fednode.integrations.common.ungoverned import ungoverned
from fednode.integrations.langgraph.governor import govern
from fednode.integrations.langgraph.recording.open_steps import current_run
from fednode.integrations.langgraph.routes import Routes, routes

__all__ = ["Routes", "current_run", "govern", "routes", "ungoverned"]
