"""The ways in which a request has a model's provider run tools of its own."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from itertools import compress
from operator import methodcaller
from typing import Any

from fednode.errors import Ungovernable

WEB_SEARCH = "web_search"
# Each client library passes these on as part of the request.
_NESTED = ("model_kwargs", "extra_body", "extra_args", "http_options")
_SWITCHES = (
    "web_search_options",  # OpenAI, LiteLLM
    "mcp_servers",  # Anthropic
    "search_parameters",  # xAI
    "enable_search",  # Qwen
    "plugins",  # OpenRouter
    "data_sources",  # Azure OpenAI
    "connectors",  # Cohere
    "cached_content",  # Gemini, whose cache holds the tools
)
# As in gpt-4o-search-preview, openai/gpt-4o:online, sonar-pro and groq/compound.
_SEARCHING_MODELS = {"search", "online", "sonar", "compound"}
# The provider defines these, but the model's call of one comes back to the program.
_RUN_BY_THE_CALLER = (
    "function",
    "custom",
    "namespace",
    "bash_",
    "text_editor_",
    "memory_",
    "computer",
    "local_shell",
    "apply_patch",
)
_OFFERS = ("non_standard", "additional_tools", "tool_addition")
_SCHEMAS = {"name", "input_schema", "parameters", "properties"}
_NO_TOOLS = {
    "function_declarations",
    "functionDeclarations",
    "computer_use",
    "toolSpec",
    "cachePoint",
}


def check_allowed(without_gate: Mapping[str, str], ungated: Collection[str]) -> None:
    """`without_gate` says what each is, by its name in `ungated=`."""
    for name, what in without_gate.items():
        if name not in ungated:
            raise Ungovernable(
                f"fednode cannot gate {what}",
                remedy=f"Remove it, or let it run with no gate: govern(..., ungated=[{name!r}]).",
            )


def switches(request: Any) -> Iterator[tuple[str, Any]]:
    """The keys that may bring hosted tools, with their values."""
    request = _as_mapping(request)
    for key in ("tools", *_SWITCHES):
        value = request.get(key)
        is_off = value is None or value is False or (isinstance(value, list | tuple) and not value)
        if not is_off and _as_mapping(value).get("mode") != "off":
            yield key, value
    # A stored prompt of OpenAI's, and an agent that Gemini hosts. Both words have other uses.
    if "id" in _as_mapping(request.get("prompt")):
        yield "prompt", request["prompt"]
    if isinstance(request.get("agent"), str):
        yield "agent", request["agent"]
    for key in _NESTED:
        if request.get(key):
            yield from switches(request[key])


def searches(model: str) -> bool:
    """The model has a web search built in."""
    return not _SEARCHING_MODELS.isdisjoint(re.split("[-:/]", model))


def among(tools: Any) -> Iterator[str]:
    """The names of the hosted ones."""
    for tool in tools if isinstance(tools, list | tuple) else ():
        given = {key: value for key, value in _as_mapping(tool).items() if value is not None}
        if "type" in given:
            if given["type"] != "object" and not str(given["type"]).startswith(_RUN_BY_THE_CALLER):
                yield str(given.get("name", given["type"]))
        elif not given.keys() & _SCHEMAS:
            # As in {"google_search": {}}.
            yield from given.keys() - _NO_TOOLS


def added_by(items: Collection[Any]) -> Iterator[str]:
    """The hosted tools that input items, or a message's blocks, offer in mid-conversation."""
    given = items if {dict}.issuperset(map(type, items)) else [*map(_as_mapping, items)]
    kinds = map(methodcaller("get", "type"), given)
    for item in compress(given, map(_OFFERS.__contains__, kinds)):
        if (kind := item["type"]) == "non_standard":
            yield from added_by([item.get("value")])
        elif kind == "additional_tools":
            yield from among(item.get("tools"))
        else:
            yield from among([_as_mapping(item.get("tool")).get("definition")])


def _as_mapping(one: Any) -> Mapping[str, Any]:
    if isinstance(one, (dict, Mapping)):
        return one
    # A provider's own Pydantic class.
    return vars(one) if hasattr(type(one), "model_fields") else {}
