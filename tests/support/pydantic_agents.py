"""Scripted agents of Pydantic AI, and what their runs leave in the log."""

import json

import pytest

pytest.importorskip("pydantic_ai")

from pydantic_ai import Agent, DeferredToolRequests
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from fednode.integrations.pydantic_ai import govern

SMALL, LARGE = ({"payee": "Acme", "amount": amount} for amount in (900, 5000))
BAD = {"payee": "Mallory", "amount": 900}


def scripted(*turns, name="scripted"):
    """Each turn is a list of (tool, arguments). It goes by the history, as a new process must."""

    def answer(messages, _info):
        turn = sum(isinstance(one, ModelResponse) for one in messages)
        calls = turns[turn] if turn < len(turns) else ()
        parts = [
            ToolCallPart(tool, json.dumps(given), f"{turn}-{place}")
            for place, (tool, given) in enumerate(calls)
        ]
        return ModelResponse(parts or [TextPart("Done.")])

    async def stream(messages, info):
        for place, part in enumerate(answer(messages, info).parts):
            if isinstance(part, TextPart):
                yield part.content
            else:
                yield {
                    place: DeltaToolCall(part.tool_name, part.args, tool_call_id=part.tool_call_id)
                }

    return FunctionModel(answer, stream_function=stream, model_name=name)


def wire_to(paid):
    def wire(payee: str, amount: int) -> str:
        paid.append(amount)
        return f"TX-{amount}"

    return wire


def clerk(run, *turns, labels=None, dynamic=(), ungated=(), **options):
    options.setdefault("output_type", [str, DeferredToolRequests])
    agent = Agent(options.pop("model", scripted(*turns)), name="clerk", **options)
    return govern(agent, run, labels=labels, dynamic=dynamic, ungated=ungated)


def nodes(run, kind=""):
    return [run.client.get(one) for one in run.client.query(run.lineage, kind=kind)]


def steps(run, kind="tool"):
    """Each with the status of its outcome."""
    return [(one.name, one.outcome and one.outcome["status"]) for one in nodes(run, kind)]


def told(result):
    parts = (part for message in result.all_messages() for part in message.parts)
    return [part.content for part in parts if isinstance(part, ToolReturnPart)]
