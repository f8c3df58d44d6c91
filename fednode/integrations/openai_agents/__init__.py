"""Governs an agent of the OpenAI Agents SDK: its model calls, its tools and its hand-offs."""

from importlib.util import find_spec

from fednode.errors import MissingExtra

if find_spec("agents") is None:
    raise MissingExtra(
        "governing an OpenAI agent needs the extra `openai-agents`",
        remedy="In a clone of fednode, run: pip install '.[openai-agents]'",
    )

from fednode.integrations.common.ungoverned import ungoverned
from fednode.integrations.openai_agents.governor import govern

__all__ = ["govern", "ungoverned"]
