"""A governed request as a step's name and fields, and its answer as an outcome's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from fednode.graph.fields.values import RESERVED_PREFIX
from fednode.integrations.common.secret_schemas import Bound, Schema, hidden
from fednode.integrations.proxy.messages import (
    CALL_TOOL,
    GET_PROMPT,
    GET_TASK,
    INVALID_PARAMS,
    READ_RESOURCE,
    TASK_RESULT,
    WATCHED,
    Message,
    Rejected,
    check_case,
    folded,
    object_in,
    written,
)

# The proxy's own fields. No argument may have the prefix, so none can pass for one of them.
OWN_PREFIX = "_mcp_"
SERVER, DEFINITION, OTHER_PARAMS = "_mcp_server", "_mcp_definition", "_mcp_params"

# The parameter that says what each governed method is about.
SUBJECTS = {
    CALL_TOOL: "name",
    GET_PROMPT: "name",
    READ_RESOURCE: "uri",
    TASK_RESULT: "taskId",
    GET_TASK: "taskId",
}
# A call that the server has asked about is repeated with these.
ANSWERS, STATE = "inputResponses", "requestState"
RESULT_FIELDS = ("content", "structuredContent", "contents", "messages", "description")


@dataclass(frozen=True)
class GovernedCall:
    method: str
    subject: str
    arguments: dict[str, Any]
    others: dict[str, Any]

    @classmethod
    def of(cls, request: Message) -> GovernedCall:
        method, others = request["method"], dict(object_in(request, "params"))
        subject, arguments = others.pop(SUBJECTS[method], None), others.pop("arguments", None)
        if not isinstance(subject, str) or not isinstance(arguments, dict | None):
            raise Rejected(
                f"{method} takes `{SUBJECTS[method]}` as text, and any arguments as an object",
                INVALID_PARAMS,
            )
        if method == CALL_TOOL:
            if subject in WATCHED:
                raise Rejected(f"no tool may be called {subject}", INVALID_PARAMS)
            for name in arguments or ():
                if name.startswith((OWN_PREFIX, RESERVED_PREFIX)):
                    raise Rejected(f"the argument {name!r:.60} has a reserved name", INVALID_PARAMS)
        # These say how to answer, and change from one attempt to the next.
        for name in ("_meta", "task"):
            others.pop(name, None)
        return cls(method, subject, arguments or {}, others)

    @property
    def name(self) -> str:
        """A name is permanent, so a URI stays out of it."""
        return self.subject if self.method == CALL_TOOL else self.method

    def fields(self, schema: dict[str, Any]) -> dict[str, Any]:
        others = {OTHER_PARAMS: self.others} if self.others else {}
        if self.method == CALL_TOOL:
            return _with_secrets_bound(self.arguments, schema) | others
        arguments = {"arguments": self.arguments} if self.arguments else {}
        return {SUBJECTS[self.method]: self.subject} | arguments | others


class CallEnding(NamedTuple):
    status: str
    fields: dict[str, Any]


def failed(kind: str, why: str, status: str = "failed") -> CallEnding:
    return CallEnding(status, {"error": why, "error_type": kind})


def ending_of(answer: Message) -> CallEnding:
    """`answer` has a `result` or an `error`, as a response and a finished task do."""
    if not isinstance(result := answer.get("result"), dict):
        error = object_in(answer, "error")
        ending = failed("MCPError", str(error.get("message", "the server gave no result")))
        ending.fields.update({key: error[key] for key in ("code", "data") if key in error})
        return ending
    fields = {name: result[name] for name in RESULT_FIELDS if name in result}
    if result.get("isError"):
        return CallEnding(
            "failed", fields | failed("ToolFailed", "the tool returned an error").fields
        )
    return CallEnding("ok", fields)


def _with_secrets_bound(arguments: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    """What the schema marks as a secret is recorded as a keyed digest, as in Python."""
    text = written(schema)
    if b'"writeOnly"' not in text and b'"password"' not in text:
        return arguments
    try:
        return dict(hidden(arguments, [Schema(schema, schema)], Bound))
    except (TypeError, AttributeError):
        raise Rejected("the tool's schema does not say which arguments are secret") from None


def check_spelling(arguments: dict[str, Any], schema: dict[str, Any]) -> None:
    """A server that ignores case would read `Amount`, where a rule has read `amount`."""
    places: list[tuple[Any, list[Any]]] = [(arguments, [schema])]
    while places:
        value, given = places.pop()
        schemas = list(_alternatives(given, schema))
        if isinstance(value, list):
            inner = [one.get(key) for one in schemas for key in ("items", "prefixItems")]
            places += [(item, inner) for item in value if isinstance(item, dict | list)]
            continue
        properties = [object_in(one, "properties") for one in schemas]
        declared = {name for one in properties for name in one}
        check_case(value, declared)
        # Below the top, an object with a schema and no properties is a map, as of variables.
        if value is arguments or declared or not schemas:
            others = value.keys() - declared
            check_case(others, {*{folded(name): name for name in others}.values()})
        rest = [one.get("additionalProperties") for one in schemas]
        for name, item in value.items():
            if isinstance(item, dict | list):
                places.append((item, [one[name] for one in properties if name in one] or rest))


def _alternatives(given: list[Any], root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    left, seen = list(given), set()
    while left:
        schema = left.pop()
        if isinstance(schema, list):
            left += schema
        elif isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            left += [schema.get(key) for key in ("allOf", "anyOf", "oneOf")]
            if isinstance(ref := schema.get("$ref"), str) and ref.startswith("#"):
                target = root
                for part in ref.split("/")[1:]:
                    target = object_in(target, part)
                left.append(target)
