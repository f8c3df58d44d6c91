"""Which model an agent calls, and what its provider may run with no gate."""

from __future__ import annotations

from typing import Any

from agents import Agent, FunctionTool, RunConfig
from agents.models import get_default_model

from fednode.integrations.common import hosted_tools


def model_of(agent: Agent[Any], config: RunConfig | None = None) -> str:
    model = (config and config.model) or agent.model
    if model is None:
        model = config.model_provider.get_model(None) if config else get_default_model()
    name = getattr(model, "model", model)
    return name if isinstance(name, str) else type(model).__name__


def without_gate(agent: Agent[Any], model: str, config: RunConfig | None = None) -> dict[str, str]:
    """By its name in `ungated=`, what each is."""
    found = {
        tool.name: f"the {type(tool).__name__} {tool.name!r}"
        for tool in agent.tools
        if not isinstance(tool, FunctionTool)
    }
    if agent.prompt is not None:
        found["prompt"] = "a stored prompt, which may bring hosted tools"
    if hosted_tools.searches(model):
        found[hosted_tools.WEB_SEARCH] = f"the web search that is built into {model!r}"
    for settings in filter(None, (agent.model_settings, config.model_settings if config else None)):
        for key, _ in hosted_tools.switches(vars(settings)):
            found[key] = f"the model setting {key!r}"
    return found


def added_by(items: list[Any]) -> dict[str, str]:
    return {name: f"{name!r}, which the input offers" for name in hosted_tools.added_by(items)}


def run_by_provider(output: list[Any]) -> list[str]:
    """The tools whose calls an answer reports, such as `web_search`."""
    types = (str(getattr(item, "type", "")) for item in output)
    return [
        one.removesuffix("_call")
        for one in types
        if one.endswith("_call") and one != "function_call"
    ]
