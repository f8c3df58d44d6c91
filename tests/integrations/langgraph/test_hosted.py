"""Each way of switching on a provider's own tool stops the call before it is made."""

import pytest

pytest.importorskip("langgraph")

from langchain_core.language_models import FakeListLLM
from langchain_core.messages import SystemMessage
from pydantic import BaseModel

from fednode.errors import Ungovernable
from tests.support.graphs import THREAD, Scripted, bank, build, governed, start  # noqa: F401
from tests.support.sites import lineage  # noqa: F401

# ruff: noqa: F811

SEARCH = {"type": "web_search_20250305", "name": "web_search"}


class GeminiTool(BaseModel):
    code_execution: dict | None = None
    function_declarations: list | None = None


class Configured(Scripted):
    """As with the providers' classes, a callback is not told these fields."""

    model_config = {"extra": "allow"}  # noqa: RUF012
    model_kwargs: dict | None = None
    mcp_servers: list | None = None
    agent: str | None = None


SWITCHES = [
    ("crm", {"mcp_servers": [{"type": "url", "name": "crm"}]}),
    ("web_search", {"model_kwargs": {"tools": (SEARCH,)}}),
    ("web_search", {"extra_body": {"web_search_options": {}}}),
    ("web_search", {"model": "openai/gpt-4o:online"}),
    ("search_parameters", {"search_parameters": {"mode": "auto"}}),
    ("enable_search", {"model_kwargs": {"extra_body": {"enable_search": True}}}),
    ("prompt", {"model_kwargs": {"prompt": {"id": "pmpt_1"}}}),
    ("agent", {"agent": "deep-research"}),
    ("cached_content", {"cached_content": "cachedContents/1"}),
    ("code_execution", {"tools": [GeminiTool(code_execution={})]}),
    ("google_search", {"tools": [{"google_search": {}, "function_declarations": [{"name": "f"}]}]}),
]


@pytest.mark.parametrize("where", ["field", "call"])
@pytest.mark.parametrize(("name", "switch"), SWITCHES)
def test_a_switch_stops_the_prompt(bank, lineage, governed, name, switch, where):
    def ask(state):
        fields, given = (switch, {}) if where == "field" else ({}, switch)
        Configured(script=[], **fields).invoke("hi", **given)

    with pytest.raises(Ungovernable, match=f"cannot gate '{name}'"):
        governed(build("ask", ask=ask)).invoke({}, THREAD)
    assert list(bank.query(lineage, kind="prompt")) == []
    governed(build("ask", ask=ask), ungated=[name], labels={name: ["web"]}).invoke({}, THREAD)
    (prompt,) = bank.query(lineage, kind="prompt")
    assert "web" in str(bank.get(prompt.outcome["ref"]).envelope.labels)


def test_govern_refuses_a_model_that_the_graph_refers_to(governed):
    anthropic = pytest.importorskip("langchain_anthropic")
    model = anthropic.ChatAnthropic(model="m", api_key="none", mcp_servers=[{"name": "crm"}])
    with pytest.raises(Ungovernable, match="'crm'"):
        governed(build("ask", ask=lambda state: model.invoke("hi")))


def test_a_model_of_plain_text_is_checked_too(governed, start):
    class Searching(FakeListLLM):
        enable_search: bool = True

    graph = governed(build("ask", ask=lambda state: Searching(responses=["x"]).invoke("hi")))
    with pytest.raises(Ungovernable, match="enable_search"):
        start(graph, {}, THREAD)


def test_a_message_cannot_add_a_hosted_tool(governed):
    block = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": SEARCH}}
    ask = lambda state: Scripted(script=[]).invoke([SystemMessage([block])])  # noqa: E731
    with pytest.raises(Ungovernable, match="web_search"):
        governed(build("ask", ask=ask)).invoke({}, THREAD)


def test_a_switch_that_is_off_stops_nothing(bank, lineage, governed):
    off = {"search_parameters": {"mode": "off"}, "enable_search": False, "mcp_servers": []}
    model = Configured(script=[], tools=[GeminiTool(function_declarations=[{}])], **off)
    governed(build("ask", ask=lambda state: {"text": model.invoke("hi").text})).invoke({}, THREAD)
    assert len(list(bank.query(lineage, kind="prompt"))) == 1
