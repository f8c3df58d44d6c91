"""Governs a LangGraph graph: its nodes, its tool and model calls, and edits of its state."""

from fednode import extras

extras.require("langgraph", "governing a LangGraph graph")

# ruff: noqa: E402
from fednode.integrations.common.ungoverned import ungoverned
from fednode.integrations.langgraph.governor import govern
from fednode.integrations.langgraph.recording.open_steps import current_run
from fednode.integrations.langgraph.routes import Routes, routes

__all__ = ["Routes", "current_run", "govern", "routes", "ungoverned"]
