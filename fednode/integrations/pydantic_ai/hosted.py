"""What a model's provider may run with no gate."""

from __future__ import annotations

from pydantic_ai.messages import ModelResponse, NativeToolCallPart
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.settings import ModelSettings

from fednode.integrations.common import hosted_tools

# The first two come back to the program as calls. The last only searches the program's own tools.
_HARMLESS = ("memory", "computer", "tool_search")


def without_gate(
    model: Model, settings: ModelSettings | None, parameters: ModelRequestParameters
) -> dict[str, str]:
    """By its name in `ungated=`, what each is."""
    if parameters.native_tools:
        # This drops a tool that the model lacks, and for which a local one stands in.
        parameters = model.prepare_request(settings, parameters)[1]
    found = {
        tool.unique_id: f"the {type(tool).__name__} {tool.unique_id!r}"
        for tool in parameters.native_tools
        if tool.kind not in _HARMLESS
    }
    if hosted_tools.searches(model.model_name):
        found[hosted_tools.WEB_SEARCH] = f"the web search that is built into {model.model_name!r}"
    for setting, value in {**(model.settings or {}), **(settings or {})}.items():
        # A provider's own setting has its name in front, as in `openrouter_plugins`.
        key = setting.partition("_")[2]
        if value and setting.endswith(("_native_tools", "_mcp_servers")):
            found[setting] = f"the model setting {setting!r}"
            continue
        for name, _ in hosted_tools.switches({setting: value, key: value}):
            found[name] = f"the model setting {name!r}"
    return found


def run_by_provider(response: ModelResponse) -> dict[str, str]:
    names = (part.tool_name for part in response.parts if isinstance(part, NativeToolCallPart))
    return {one: f"{one!r}, which the model has used" for one in names if one not in _HARMLESS}
