"""A server made with the `mcp` package, which speaks both eras. With a port, over HTTP."""

import sys
from typing import Annotated

from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Elicit, Resolve
from pydantic import BaseModel

server = MCPServer("official", log_level="WARNING")


class Sure(BaseModel):
    sure: bool


def confirm() -> Elicit[Sure]:
    return Elicit("Sure?", Sure)


@server.tool()
async def pay(amount: int, answer: Annotated[Sure, Resolve(confirm)], ctx: Context) -> str:
    await ctx.report_progress(1, 2)
    return f"paid {amount}: {answer.sure}"


@server.resource("file:///notes")
def notes() -> str:
    return "noted"


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", port=int(sys.argv[1]))
    else:
        server.run()
