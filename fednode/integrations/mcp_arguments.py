"""Validates an `MCPServer` tool's arguments once, so that it runs on what was judged."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from mcp.server import MCPServer, Server

from fednode.errors import Ungovernable
from fednode.graph.fields.json_forms import excluded_fields
from fednode.integrations.common.marking import Marking
from fednode.integrations.common.secret_schemas import Bound, Schema, hidden

Arguments = dict[str, Any]

# By the id of a tool's metadata: what its next validation gives or raises.
_PINNED: ContextVar[dict[int, Arguments | Exception]] = ContextVar("fednode_mcp_arguments")


@contextmanager
def pinned(server: MCPServer[Any] | Server[Any], name: str, sent: Arguments) -> Iterator[Arguments]:
    """Validating twice would not do: a default or a validator may give another value each time."""
    metadata = _metadata_of(server, name)
    if metadata is None:
        # A low-level handler gets what was sent, and an unknown tool does not run.
        yield sent
        return
    vars(metadata).setdefault("validate_arguments", partial(_validate, metadata))
    found: Arguments | Exception
    try:
        found = type(metadata).validate_arguments(metadata, sent)
    except Exception as error:  # The server reports it in its own words, and runs nothing.
        found = error
    token = _PINNED.set({id(metadata): found})
    try:
        yield _with_secrets_marked(metadata.arg_model, sent, found)
    finally:
        _PINNED.reset(token)


def _with_secrets_marked(model: Any, sent: Arguments, found: Arguments | Exception) -> Arguments:
    """No type marks a secret in a call that is not valid, or in an excluded parameter."""
    if isinstance(found, Exception):
        schema = model.model_json_schema(schema_generator=Marking)
        return dict(hidden(sent, [Schema(schema, schema)], Bound))
    excluded = {model.model_fields[name].alias or name for name in excluded_fields(model)}
    return {
        name: Bound(value) if name in excluded and value is not None else value
        for name, value in found.items()
    }


def _metadata_of(server: MCPServer[Any] | Server[Any], name: str) -> Any:
    if not isinstance(server, MCPServer):
        return None
    try:
        tool = server._tool_manager.get_tool(name)
        return None if tool is None else tool.fn_metadata
    except AttributeError:
        raise Ungovernable(
            "this version of mcp does not let fednode reach a tool's arguments",
            remedy="Install mcp 2.4.",
        ) from None


def _validate(metadata: Any, arguments: Arguments) -> Arguments:
    found = _PINNED.get({}).pop(id(metadata), None)
    if isinstance(found, Exception):
        raise found
    return type(metadata).validate_arguments(metadata, arguments) if found is None else found
