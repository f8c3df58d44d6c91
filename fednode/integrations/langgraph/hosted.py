"""Tools that a model's provider runs during the model's call, where no gate can stand."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from fednode.errors import Ungovernable

# The provider defines these, but the model's call of one comes back to the graph.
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
_SCHEMAS = {"input_schema", "parameters", "properties", "function_declarations", "toolSpec"}


def offered(parameters: Mapping[str, Any]) -> set[str]:
    """The hosted tools among a model's parameters."""
    tools = parameters.get("tools")
    names = {name for tool in tools for name in _names(tool)} if isinstance(tools, list) else set()
    if parameters.get("web_search_options") is not None:
        names.add("web_search")
    return names | {str(server.get("name")) for server in parameters.get("mcp_servers") or ()}


def _names(tool: Any) -> Iterator[str]:
    if not isinstance(tool, Mapping):
        return
    given = {key: value for key, value in tool.items() if value is not None}
    if "type" in given:
        if given["type"] != "object" and not str(given["type"]).startswith(_RUN_BY_THE_CALLER):
            yield str(given.get("name", given["type"]))
    elif not given.keys() & {"name", "cachePoint", *_SCHEMAS}:
        # As in {"google_search": {}}.
        yield from given


def used(answers: Iterable[Any]) -> set[str]:
    """The hosted tools that a model's answers say have run."""
    blocks = (block for answer in answers for block in getattr(answer, "content_blocks", ()))
    return {str(block.get("name")) for block in blocks if block["type"] == "server_tool_call"}


def check_allowed(names: Iterable[str], ungated: Collection[str]) -> None:
    if refused := sorted(name for name in names if name not in ungated):
        raise Ungovernable(
            f"fednode cannot gate {refused[0]!r}, which the model's provider runs",
            remedy=f"Remove it, or let it run with no gate: govern(..., ungated={refused!r}).",
        )
