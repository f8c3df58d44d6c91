"""Gates on the model classes, for requests that no agent's own gate has seen.

They come from `pydantic_ai.direct`, a tool, a hook, or a wrapper that changes or repeats one.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial, wraps
from typing import Any
from weakref import WeakSet

from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from fednode.integrations.pydantic_ai.model_gate import RequestGate, refuse_batch

# None for a request that may go with no gate.
GateFor = Callable[[Model], RequestGate | None]

_GATED: WeakSet[Callable[..., Any]] = WeakSet()


def gate_models(gate_for: GateFor) -> None:
    """Also those of classes that are defined later."""
    on_subclass = vars(Model)["__init_subclass__"].__func__

    def gating(kind: type[Model], /, **options: Any) -> None:
        on_subclass(kind, **options)
        _gate(kind, gate_for)

    Model.__init_subclass__ = classmethod(gating)  # type: ignore[method-assign, assignment]
    _gate(Model, gate_for)  # type: ignore[type-abstract]


def _gate(kind: type[Model], gate_for: GateFor) -> None:
    # What these pass on is judged at the model that gets it.
    if issubclass(kind, WrapperModel | FallbackModel):
        return
    for name in ("request", "request_stream", "count_tokens", "compact_messages", "batch_create"):
        method = getattr(kind, name)
        if method is not getattr(Model, name) and method not in _GATED:
            gated = wraps(method)(_gated(name, method, gate_for))
            _GATED.add(gated)
            setattr(kind, name, gated)
    for derived in kind.__subclasses__():
        _gate(derived, gate_for)


def _gated(name: str, method: Callable[..., Any], gate_for: GateFor) -> Callable[..., Any]:
    def through_gate(model: Model) -> Any:
        send = partial(method, model)
        if (gate := gate_for(model)) is None:
            return send
        return refuse_batch if name == "batch_create" else partial(getattr(gate, name), send)

    async def call(model: Model, /, *args: Any, **options: Any) -> Any:
        return await through_gate(model)(*args, **options)

    @asynccontextmanager
    async def stream(model: Model, /, *args: Any, **options: Any) -> AsyncIterator[Any]:
        async with through_gate(model)(*args, **options) as response:
            yield response

    return stream if name == "request_stream" else call
