"""Puts the calls that a conditional edge makes before the gate. The router itself is no step."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from langchain_core.runnables import RunnableConfig

from fednode.integrations.langgraph.internals import is_router


def gated_writer(
    writer: Any, around: Callable[[RunnableConfig], AbstractContextManager[None]]
) -> Any:
    """A node's writer. If it runs a router, it does so inside `around`."""
    if not is_router(writer):
        return writer

    def route(input: Any, config: RunnableConfig, **kwargs: Any) -> Any:
        with around(config):
            return writer.func(input, config, **kwargs)

    async def aroute(input: Any, config: RunnableConfig, **kwargs: Any) -> Any:
        with around(config):
            return await writer.afunc(input, config, **kwargs)

    gated = copy.copy(writer)
    gated.func, gated.afunc = route, aroute
    return gated
