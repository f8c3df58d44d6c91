"""Governs an agent of the OpenAI Agents SDK: its model calls, its tools and its hand-offs."""

from fednode import extras

extras.require("openai-agents", "governing an OpenAI agent")

# ruff: noqa: E402
from fednode.integrations.common.ungoverned import ungoverned
from fednode.integrations.openai_agents.governor import govern

__all__ = ["govern", "ungoverned"]
