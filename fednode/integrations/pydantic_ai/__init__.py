"""Governs an agent of Pydantic AI: its model requests, its tools and its output functions."""

from fednode import extras

extras.require("pydantic-ai", "governing a Pydantic AI agent")

# ruff: noqa: E402
from fednode.integrations.common.ungoverned import ungoverned
from fednode.integrations.pydantic_ai.governor import govern

__all__ = ["govern", "ungoverned"]
