"""MCP tool calls as delegations. The wire carries refs, and each side believes only its peer."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar, Unpack, cast

from fednode import extras
from fednode.errors import (
    Erased,
    FednodeError,
    InvalidInput,
    LimitExceeded,
    Malformed,
    NotFound,
    PayloadMismatch,
    UnencodableField,
    Ungovernable,
    Unlinked,
    error_class,
)
from fednode.graph import kinds
from fednode.graph.fields.argument_types import Types
from fednode.graph.fields.json_forms import Former
from fednode.graph.fields.values import TYPES_FIELD
from fednode.graph.node import Node, Refused
from fednode.graph.proposal import Proposal, texts_of
from fednode.graph.user_input import When
from fednode.integrations.carriers import ERROR_KEY, META_KEY, from_meta, to_meta
from fednode.integrations.common import call_values
from fednode.integrations.receiving import Call, aaccept_call, reply_of
from fednode.sdk.argument_checks import fields_of
from fednode.sdk.concurrency import admitting, in_thread
from fednode.sdk.peer import Peer
from fednode.sdk.run import keys
from fednode.sdk.run.job import Job
from fednode.sdk.run.recorder import Options
from fednode.sdk.run.resume import in_doubt, outcome_that_stands
from fednode.sdk.run.run import Run
from fednode.sdk.run.step import Step

with extras.importing("mcp", "governing MCP"):
    from mcp import Client, ClientSession, MCPError
    from mcp.server import MCPServer, Server
    from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
    from mcp.types import (
        INVALID_REQUEST,
        METHOD_NOT_FOUND,
        CallToolResult,
        PaginatedRequestParams,
        RequestParamsMeta,
    )
    from pydantic import ValidationError

    from fednode.integrations.common.secret_schemas import secrets_in
    from fednode.integrations.mcp_arguments import pinned

S = TypeVar("S", bound="MCPServer[Any] | Server[Any]")

# The parts of a tool's result that its outcome and its reply hold, under MCP's own names.
RESULT_FIELDS = ("content", "structuredContent")
# Other requests that run the server's own functions, with their names in `ungated=`.
_UNGATED = {
    "resources/read": "resources",
    "prompts/get": "prompts",
    "completion/complete": "completions",
}
_MOST_PAGES = 100

_log = logging.getLogger(__name__)


async def call_tool(
    run: Run,
    session: Client | ClientSession,
    name: str,
    arguments: Mapping[str, Any] | None = None,
    *,
    to: str,
    delegate: str | None = None,
    expires: When | timedelta | None = None,
    **options: Unpack[Options],
) -> CallToolResult:
    """Delegates a tool call to the partition `to`, and returns the proven result.

    Raises `Refused` if our policy stops the call, and `Declined` if theirs does or the tool fails.
    """
    fields = call_values.arguments(fields_of(arguments, {}), typed=False)
    _check_no_secret(fields, await _schema_of(session, name))
    delegation = await run.adelegate(
        name, to=to, scope=[name], fields=fields, delegate=delegate, expires=expires, **options
    )
    return await send_call(run, session, delegation)


async def send_call(run: Run, session: Client | ClientSession, delegation: Node) -> CallToolResult:
    """Sends a delegated call. Resending never reruns the tool."""
    meta = cast("RequestParamsMeta", to_meta(delegation))
    try:
        carried = await session.call_tool(delegation.name, delegation.fields, meta=meta)
    except Exception as failure:
        # The tool may have run, with only its answer lost or spoilt.
        try:
            return _proven(await run.areceive(delegation))
        except NotFound:
            failure.add_note(f"{delegation.ref} has no reply yet. `send_call` can send it again.")
        await run.client.acommit(_unproven_error(run, delegation))
        raise
    try:
        outcome = await run.areceive(delegation)
    except NotFound:
        raise _unanswered(delegation, carried) from None
    proven = _proven(outcome)
    if _as_claimed(carried) != _as_claimed(proven):
        _log.warning("the result on the wire is not %s, and was dropped", reply_of(outcome))
    return proven


def govern(
    server: S,
    peer: Peer,
    *,
    actor: str | None = None,
    allow_unlinked: bool = False,
    give_reasons: bool = False,
    ungated: Iterable[str] = (),
) -> S:
    """Gates every tool of an MCP server, now or later.

    Call it after adding other middleware.
    """
    if not isinstance(server, MCPServer | Server):
        raise InvalidInput(f"expected an MCPServer or a Server, not a {type(server).__name__}")
    if any(isinstance(layer, _Gate) for layer in server.middleware):
        raise InvalidInput("this server is already governed", remedy="Call `govern` once.")
    allowed = frozenset(texts_of("ungated", ungated))
    if unknown := allowed - {*_UNGATED.values()}:
        raise InvalidInput(
            f"ungated= cannot name {min(unknown)!r:.60}",
            remedy=f"Use any of: {', '.join(_UNGATED.values())}.",
        )
    server.middleware.append(_Gate(server, peer, actor, allow_unlinked, give_reasons, allowed))
    return server


class ToolFailed(Exception):
    """What a failed outcome records for a tool that returned an error, or no final result."""


@dataclass(frozen=True)
class _Gate:
    server: MCPServer[Any] | Server[Any]
    peer: Peer
    actor: str | None
    allow_unlinked: bool
    give_reasons: bool
    ungated: frozenset[str]

    async def __call__(
        self, ctx: ServerRequestContext[Any, Any], call_next: CallNext
    ) -> HandlerResult:
        if (part := _UNGATED.get(ctx.method)) and part not in self.ungated:
            _log.warning("%s have no gate. To serve them, pass ungated=[%r] to govern", part, part)
            code = Ungovernable.code
            raise MCPError(
                INVALID_REQUEST, f"error[{code}]: {part} have no gate", {ERROR_KEY: code}
            )
        if ctx.method != "tools/call":
            return await call_next(ctx)
        try:
            return await self._serve(ctx, call_next)
        except FednodeError as error:
            _log.warning("a tool call got no reply: %s", error.render())
            # Other messages may describe this peer's insides.
            detail = f": {error}" if isinstance(error, Unlinked | PayloadMismatch) else ""
            return _result(_text(f"error[{error.code}]{detail}"), True, {ERROR_KEY: error.code})

    async def _serve(
        self, ctx: ServerRequestContext[Any, Any], call_next: CallNext
    ) -> CallToolResult:
        if self.server.middleware[-1] is not self:
            raise Ungovernable(
                "middleware was added after `govern`, and could change a call that was admitted",
                remedy="Call `govern` last.",
            )
        params = ctx.params or {}
        name, arguments = params.get("name"), params.get("arguments")
        if not isinstance(name, str) or not isinstance(arguments, Mapping | None):
            raise InvalidInput("a tool call has a name, and an object of arguments")
        call = await aaccept_call(
            self.peer,
            from_meta(params.get("_meta")),
            name,
            arguments or {},
            actor=self.actor,
            allow_unlinked=self.allow_unlinked,
        )
        if call.replied is not None:
            return _result_of(call.replied)
        # Any other parameter, such as `inputResponses`, would be input that no rule has seen.
        proven = {"name": name, "arguments": call.fields, "_meta": params.get("_meta") or {}}
        tool = partial(call_next, replace(ctx, params=proven))
        with pinned(self.server, name, call.fields) as validated:
            finish = await self._work(call, validated, tool)
        # In one go, so that no cancellation comes between the outcome and the reply.
        return await in_thread(lambda: _answer(call, *finish()), shielded=True)

    async def _work(
        self, call: Call, arguments: dict[str, Any], tool: Callable[[], Awaitable[HandlerResult]]
    ) -> Callable[[], tuple[str, dict[str, Any]]]:
        """Runs the tool if it is admitted and has not run. What it gives records the outcome."""
        settled = await in_thread(partial(_settled_fields, call))
        step = call.run.step(
            kinds.TOOL, call.name, call_values.arguments(arguments) if settled is None else settled
        )
        try:
            may_run = await admitting(step.begin)
        except Refused as refused:
            reason = refused.reason if self.give_reasons else "Refused by policy."
            return lambda: ("refused", _text(reason))
        failure: Exception | None = None
        if may_run:
            try:
                fields, is_error = _fields_of(await tool())
                try:
                    step.output(fields)
                except LimitExceeded:
                    # The effect has happened, so the step must not be recorded as failed.
                    step.output(_text("The tool ran, and its result is too large to record."))
                if is_error:
                    failure = ToolFailed("the tool returned an error")
            except Exception as error:
                _log.exception("the tool %r failed", call.name)
                failure = error
        return partial(_finish, step, failure, has_run=may_run)


def _finish(step: Step, failure: Exception | None, *, has_run: bool) -> tuple[str, dict[str, Any]]:
    """Gives the reply's status and fields."""
    if has_run:
        step.end(failure)
    if step.outcome is None:
        raise in_doubt(step.node)
    _check_whole(step.outcome)
    fields = _result_fields(step.outcome.fields)
    if step.outcome.record["status"] == "ok":
        return "done", fields
    return "failed", fields or _text("The tool failed.")


def _answer(call: Call, status: str, fields: dict[str, Any]) -> CallToolResult:
    if call.job is None:
        return _result(fields, status != "done", None)
    return _result_of(_reply(call.job, status, fields))


def _result_of(reply: Node) -> CallToolResult:
    _check_whole(reply)
    return _result(reply.fields, reply.record["status"] != "done", to_meta(reply))


def _settled_fields(call: Call) -> dict[str, Any] | None:
    """Those of a step that will not run again. Its defaults need not be what they are now."""
    steps = call.run.client.query(call.run.lineage, kind=kinds.TOOL) if call.job else ()
    ours = [step for step in steps if step.name == call.name and not keys.is_inside(step.key)]
    if not ours:
        return None
    if outcome_that_stands(ours[-1]) is None:
        return None
    types = ours[-1].types
    return ours[-1].fields | ({TYPES_FIELD: Types(types)} if types else {})


async def _schema_of(session: Client | ClientSession, name: str) -> Mapping[str, Any]:
    """Empty for a tool that the server does not list."""
    cursor = None
    for _ in range(_MOST_PAGES):
        try:
            if isinstance(session, Client):
                page = await session.list_tools(cursor=cursor)
            else:
                page = await session.list_tools(params=PaginatedRequestParams(cursor=cursor))
        except MCPError as error:
            if error.code != METHOD_NOT_FOUND:
                raise
            break
        for tool in page.tools:
            if tool.name == name:
                return tool.input_schema
        if (cursor := page.next_cursor) is None:
            break
    return {}


def _check_no_secret(fields: Mapping[str, Any], schema: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        former = Former(loose=True)
        former.form(value)
        if former.has_secret or (name != TYPES_FIELD and secrets_in({name: value}, schema)):
            raise UnencodableField(
                f"the argument {name!r} has a secret, and a server runs only on recorded values",
                remedy="Send the secret's name, or pass it in the transport's authentication.",
            )


def _reply(job: Job, status: str, fields: dict[str, Any]) -> Node:
    if status == "done":
        with suppress(Refused):
            return job.reply(fields)
        fields = _text("The tool ran, and its result was not released.")
    # After the tool has run, `refused` would tell the caller that nothing happened.
    decline = job.refuse if status == "refused" else job.fail
    with suppress(Refused):
        return decline(fields)
    # No policy can stop a no that has no fields.
    return decline()


def _fields_of(result: HandlerResult) -> tuple[dict[str, Any], bool]:
    if result is not None and not isinstance(result, dict):
        result = result.model_dump(mode="json", by_alias=True, exclude_none=True)
    if result is None or result.get("resultType", "complete") != "complete":
        return _text("A governed tool must answer in one round."), True
    return _result_fields(result), bool(result.get("isError"))


def _result_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: fields[name] for name in RESULT_FIELDS if name in fields}


def _text(text: str) -> dict[str, Any]:
    return {"content": [{"type": "text", "text": text}]}


def _result(
    fields: Mapping[str, Any], is_error: bool, meta: dict[str, Any] | None
) -> CallToolResult:
    parts = {"content": [], **_result_fields(fields), "isError": is_error, "_meta": meta}
    try:
        return CallToolResult.model_validate(parts)
    except ValidationError:
        raise Malformed(
            "the reply's fields are not an MCP tool's result",
            remedy="Read them with `run.receive`, and tell the delegate.",
        ) from None


def _check_whole(node: Node) -> None:
    if node.erased:
        raise Erased(f"{node.erased[0]!r} of {node.ref} was erased")


def _proven(outcome: Node) -> CallToolResult:
    _check_whole(outcome)
    return _result(outcome.fields, False, to_meta(reply_of(outcome)))


def _as_claimed(result: CallToolResult) -> tuple[object, ...]:
    ref = (result.meta or {}).get(META_KEY)
    return ref, result.content, result.structured_content, result.is_error


def _unproven_error(run: Run, delegation: Node) -> Proposal:
    """The error's text may be the server's, and no reply brings its label into the run."""
    return Proposal(
        kinds.DIVERGENCE,
        delegation.lineage,
        delegation.name,
        parents=[delegation],
        fields={"how": "an error with no reply"},
        actor=run.actor,
        labels=[f"from:{delegation.record['to']}"],
    )


def _unanswered(delegation: Node, carried: CallToolResult) -> FednodeError:
    """The server's word only picks among our own codes. None of its text is passed on."""
    message = f"{delegation.record['to']} has recorded no reply to {delegation.ref}"
    kind = error_class(str((carried.meta or {}).get(ERROR_KEY)))
    if kind is FednodeError:
        return Unlinked(message, remedy="Check that the server is governed, by that partition.")
    return Unlinked(
        f"{message}; its server says, without proof: {kind.code}",
        remedy="Once that is put right, send the same delegation again with `send_call`.",
    )
