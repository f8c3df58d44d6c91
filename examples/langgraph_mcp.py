"""A bank's LangGraph agent calls a vendor's MCP tool, and an auditor checks both as one bundle.

Needs the extras `langgraph` and `mcp`. The model is scripted, and two peers start on loopback.
"""

import asyncio
import os
from pathlib import Path
from tempfile import TemporaryDirectory

from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from mcp import Client
from mcp.server import MCPServer

import fednode
from fednode.daemon.local import LocalFederation
from fednode.integrations import langgraph, mcp

os.environ["LANGSMITH_TRACING"] = "false"

BANK, VENDOR = "bank.example", "vendor.example"
POLICY = """
[[rule]]
name = "vendor-advice-needs-a-person"
when = 'node.name == "pay" && "from:vendor.example" in labels'
require = 'fields.amount <= 1000 || approved'
reason = "A payment that rests on the vendor's answer needs an approval."
"""
SCRIPT = [
    AIMessage("", tool_calls=[{"id": "1", "name": "check", "args": {"payee": "Acme"}}]),
    AIMessage(
        "", tool_calls=[{"id": "2", "name": "pay", "args": {"payee": "Acme", "amount": 25_000}}]
    ),
    AIMessage("Paid."),
]

server = MCPServer("screening", log_level="WARNING")


@server.tool()
def screen(payee: str) -> str:
    return f"{payee} is clear"


@tool
async def check(payee: str) -> str:
    """Asks the vendor whether a payee may be paid."""
    async with Client(server) as client:
        run = langgraph.current_run()
        answer = await mcp.call_tool(run, client, "screen", {"payee": payee}, to=VENDOR)
    return answer.content[0].text


@tool
def pay(payee: str, amount: int) -> str:
    """Sends money."""
    print(f"paid {payee} {amount:,}")
    return "TX-1"


def build_agent():
    model = GenericFakeChatModel(messages=iter(SCRIPT))
    builder = StateGraph(MessagesState)
    builder.add_node("agent", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_node("tools", ToolNode([check, pay]))
    builder.add_edge(START, "agent").add_edge("tools", "agent")
    builder.add_conditional_edges("agent", tools_condition)
    return builder.compile(checkpointer=InMemorySaver())


async def run_agent(bank: fednode.Peer) -> None:
    agent = langgraph.govern(build_agent(), bank, lineage=f"{BANK}/payments", actor="clerk")
    thread = {"configurable": {"thread_id": "invoice-7"}}
    result = await agent.ainvoke({"messages": [("user", "Pay Acme's invoice.")]}, thread)
    for interrupt in result["__interrupt__"]:
        print("waiting:", interrupt.value["reason"])
        await bank.aapprove(interrupt.value["refusal"], actor="treasurer")
    await agent.ainvoke(None, thread)


def main(folder: Path) -> None:
    grants, bundle = [folder / "bank.grant", folder / "vendor.grant"], folder / "pay.fedproof"
    with LocalFederation(folder, [BANK, VENDOR]) as peers:
        peers.start()
        with fednode.connect(peers[BANK]) as bank, fednode.connect(peers[VENDOR]) as vendor:
            bank.set_policy(POLICY)
            mcp.govern(server, vendor, actor="screener")
            asyncio.run(run_agent(bank))
            payment = next(node.ref for node in bank.query(kind="tool") if node.name == "pay")
            bank.create_grant(f"{BANK}/payments", reveal=["amount"], out=grants[0])
            vendor.create_grant(f"{VENDOR}/delegated", reveal=["content"], out=grants[1])
        fednode.fetch(payment, grants=grants, trust=peers.manifest, out=bundle)

    report = fednode.verify(bundle, trust=peers.manifest, expect=payment)
    partitions = sorted({node.partition for node in report.nodes})
    print(f"audit: {report.verdict}, across {' and '.join(partitions)}")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(Path(temporary))
