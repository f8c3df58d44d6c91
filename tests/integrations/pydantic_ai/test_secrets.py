"""No secret of a call reaches the log, in its step or in any message."""

import dataclasses
import json
from typing import Annotated

import pytest

pytest.importorskip("pydantic_ai")

from pydantic import BaseModel, Field, Secret, SecretStr
from pydantic_ai import BinaryContent, PromptedOutput, ToolDefinition
from pydantic_ai.capabilities import MCP
from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.toolsets import ExternalToolset

from tests.integrations.pydantic_ai.test_gates import mcp_toolset
from tests.support.pydantic_agents import clerk, nodes, steps, told
from tests.support.sites import lineage, run  # noqa: F401

# ruff: noqa: F811

SECRET = "hunter2-hunter2"


def logged(run):
    return str([node.fields for node in nodes(run)])


class Login(BaseModel):
    user: str
    password: str = Field(exclude=True)


@dataclasses.dataclass
class Vault:
    key: SecretStr


def typed(user: str, password: SecretStr) -> str:
    return f"Sent {password.get_secret_value()}."


def generic(user: str, password: Secret[str]) -> str:
    return f"Sent {password.get_secret_value()}."


def excluded(user: str, password: Annotated[str, Field(exclude=True)]) -> str:
    return f"Sent {password}."


def modelled(login: Login) -> str:
    return f"Sent {login.password}."


@pytest.mark.parametrize("tool", [typed, generic, excluded, modelled, "mcp"])
def test_a_secret_argument_is_in_no_node(run, tool):
    options = (
        {"toolsets": [mcp_toolset(typed).prefixed("m")]} if tool == "mcp" else {"tools": [tool]}
    )
    name = "m_typed" if tool == "mcp" else tool.__name__
    agent = clerk(run, [(name, {"user": "ann", "password": SECRET})], **options)
    assert told(agent.run_sync("Log in.")) == [f"Sent {SECRET}."]
    assert "fednode:secret:" in str(nodes(run, "tool")[0].fields)
    assert "ann" in str(nodes(run, "tool")[0].fields)
    assert SECRET not in logged(run)


def test_a_validation_error_does_not_quote_a_short_secret(run):
    clerk(run, [("typed", {"password": "p!n"})], tools=[typed]).run_sync("Log in.")
    assert len(steps(run, "prompt")) == 2
    assert "p!n" not in logged(run)


def test_an_external_tools_schema_marks_its_secret(run):
    schema = {"type": "object", "properties": {"pin": {"type": "string", "format": "password"}}}
    toolset = ExternalToolset([ToolDefinition(name="unlock", parameters_json_schema=schema)])
    assert (
        clerk(run, [("unlock", {"pin": SECRET})], toolsets=[toolset]).run_sync("Go.").output.calls
    )
    assert SECRET not in logged(run)


@pytest.mark.parametrize("mode", ["tool", "text"])
def test_a_secret_in_the_output_is_left_out(run, mode):
    given = {"user": "ann", "password": SECRET}
    part = TextPart(json.dumps(given)) if mode == "text" else ToolCallPart("final_result", given)
    output = PromptedOutput(Login) if mode == "text" else Login
    agent = clerk(run, model=FunctionModel(lambda *_: ModelResponse([part])), output_type=output)
    result = agent.run_sync("Make a login.")
    assert result.output.password == SECRET
    clerk(run).run_sync("Go on.", message_history=result.all_messages())
    assert SECRET not in logged(run)


def test_a_secret_result_is_left_out(run):
    def fetch() -> Vault:
        return Vault(SecretStr(SECRET))

    def login() -> Login:
        return Login(user="ann", password=SECRET)

    clerk(run, [("fetch", {}), ("login", {})], tools=[fetch, login]).run_sync("Go.")
    assert steps(run, "prompt") == [("clerk", "ok")] * 2
    assert SECRET not in logged(run)


def test_a_history_leaves_out_an_unknown_tools_arguments_and_a_files_bytes(run):
    history = [
        ModelResponse([ToolCallPart("elsewhere", {"token": SECRET}, "1")]),
        ModelRequest([ToolReturnPart("elsewhere", "fine", "1")]),
    ]
    image = BinaryContent(b"x" * 100_000, media_type="image/png")
    clerk(run).run_sync(["Look.", image], message_history=history)
    assert SECRET not in logged(run)
    assert len(logged(run)) < 2000


def test_a_tool_behind_the_frameworks_bridge_is_one_step_with_its_own_name(run):
    def answer(messages, info):
        if len(messages) > 1:
            return ModelResponse([TextPart("Done.")])
        given = {"tool_name": "typed", "args_json": json.dumps({"user": "ann", "password": SECRET})}
        return ModelResponse([ToolCallPart(info.function_tools[0].name, given)])

    server = MCP(local=mcp_toolset(typed, id="logins"), id="logins").with_authority("none")
    agent = clerk(run, model=FunctionModel(answer), capabilities=[server], labels={"typed": ["x"]})
    assert SECRET in str(told(agent.run_sync("Log in.")))
    assert steps(run) == [("typed", "ok")]
    assert SECRET not in logged(run)
