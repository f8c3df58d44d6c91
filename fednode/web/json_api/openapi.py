"""The OpenAPI document, made from the types that check requests."""

from __future__ import annotations

from functools import cache
from typing import Any

from msgspec.json import schema_components

from fednode.web.json_api.operations import OPERATIONS, Operation
from fednode.web.json_api.responses import ErrorBody

PATH = "/v1/openapi.json"

_SCHEMAS = "#/components/schemas/{name}"
_FAILURES = {
    "400": "The request is wrong. Nothing was stored.",
    "401": "The token is missing, unknown, revoked or expired.",
    "403": "The step was refused, or the token does not allow this.",
    "404": "There is no such node, or the token may not read it.",
    "409": "What is on record does not allow this, or does not yet.",
    "413": "The request is over a limit.",
    "429": "The peer is overloaded. Send the same again.",
    "503": "A peer or its storage is away. Send the same again.",
    "default": "Any other error.",
}


@cache
def document() -> dict[str, Any]:
    bodies = [one.takes for one in OPERATIONS if one.method == "POST"]
    shapes = [ErrorBody, *bodies, *(one.gives for one in OPERATIONS)]
    _, schemas = schema_components(shapes, ref_template=_SCHEMAS)
    paths: dict[str, dict[str, Any]] = {}
    for operation in OPERATIONS:
        paths.setdefault(operation.path, {})[operation.method.lower()] = _described(operation)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "fednode",
            "version": "1",
            "description": "A token file has the address as `url`, the certificate to trust as "
            "`url_certificate`, and the bearer token as `secret`. A refusal is never a 2xx.",
        },
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "responses": {
                status: {"description": text, **_content(ErrorBody)}
                for status, text in _FAILURES.items()
            },
            "schemas": schemas,
        },
    }


def _described(operation: Operation) -> dict[str, Any]:
    described: dict[str, Any] = {"operationId": operation.id, "summary": operation.work.__doc__}
    if operation.method == "POST":
        described["requestBody"] = {"required": True, **_content(operation.takes)}
    else:
        described["parameters"] = _parameters(operation)
    described["responses"] = {
        str(operation.status): {"description": "Done.", **_content(operation.gives)},
        **{status: {"$ref": f"#/components/responses/{status}"} for status in _FAILURES},
    }
    return described


def _content(shape: type) -> dict[str, Any]:
    schema = {"$ref": _SCHEMAS.format(name=shape.__name__)}
    return {"content": {"application/json": {"schema": schema}}}


def _parameters(operation: Operation) -> list[dict[str, Any]]:
    _, schemas = schema_components([operation.takes])
    return [
        {
            "name": name,
            "in": "path" if name == operation.parameter else "query",
            "required": name == operation.parameter,
            "schema": _never_null(schema),
        }
        for name, schema in schemas[operation.takes.__name__]["properties"].items()
    ]


def _never_null(schema: dict[str, Any]) -> dict[str, Any]:
    """A parameter is given or left out."""
    if "anyOf" not in schema:
        return schema
    (given,) = (one for one in schema["anyOf"] if one != {"type": "null"})
    return {**given, **{key: schema[key] for key in schema if key not in ("anyOf", "default")}}
