"""Tools that a model's provider runs during the model's call, where no gate can stand."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from functools import cache, wraps
from itertools import chain
from operator import attrgetter
from typing import Any

from langchain_core.language_models import BaseChatModel, BaseLanguageModel

from fednode.errors import Ungovernable
from fednode.integrations.common import hosted_tools
from fednode.integrations.langgraph.recording.open_steps import RUNNING

# In a call's metadata: the hosted tools that the model's own fields switch on.
_IN_FIELDS = "fednode_hosted"
_METADATA = "_get_ls_params_with_defaults"
MODEL_KEYS = ("model", "model_name", "model_id")


def offered(parameters: Mapping[str, Any]) -> set[str]:
    """The hosted tools among a model's fields, or a call's parameters."""
    models = (parameters.get(key) for key in MODEL_KEYS)
    names = {
        hosted_tools.WEB_SEARCH
        for one in models
        if isinstance(one, str) and hosted_tools.searches(one)
    }
    for key, value in hosted_tools.switches(parameters):
        if key == "tools":
            names.update(hosted_tools.among(value))
        elif key == "mcp_servers" and isinstance(value, list | tuple):
            names.update(
                str(one.get("name", key) if isinstance(one, Mapping) else key) for one in value
            )
        else:
            names.add(hosted_tools.WEB_SEARCH if key == "web_search_options" else key)
    return names


def offered_in_call(call: Mapping[str, Any], messages: Iterable[Any]) -> set[str]:
    """`call` is what a callback is told."""
    contents = map(attrgetter("content"), messages)
    blocks = [*chain.from_iterable(filter(list.__instancecheck__, contents))]
    return {
        *offered(call.get("invocation_params") or {}),
        *(call.get("metadata") or {}).get(_IN_FIELDS, ()),
        *hosted_tools.added_by(blocks),
    }


@cache
def follow_models() -> None:
    """A callback is told only some of a model's fields, and `mcp_servers` is not among them."""

    def telling(metadata_of: Any) -> Any:
        @wraps(metadata_of)
        def call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            metadata = metadata_of(model, *args, **kwargs)
            names = () if RUNNING.get() is None else offered(dict(model))
            return {**metadata, _IN_FIELDS: sorted(names)} if names else metadata

        return call

    for kind in (BaseLanguageModel, BaseChatModel):
        setattr(kind, _METADATA, telling(getattr(kind, _METADATA)))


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
