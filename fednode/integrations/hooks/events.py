"""One event of any host, in the same terms."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from fednode.integrations.hooks import hosts, written_json
from fednode.integrations.hooks.blocked import Blocked

Fields = dict[str, Any]

USER_PROMPT, SUB_AGENT, SUB_AGENT_PROMPT = "user-prompt", "sub-agent", "sub-agent-prompt"
_PLAIN = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-")


def escaped(text: str) -> str:
    """A segment of a lineage that no other text gives, and that is never reserved."""
    return "".join(
        chr(byte) if byte in _PLAIN or (place and byte in b"._") else f"={byte:02X}"
        for place, byte in enumerate(text.encode(errors="surrogatepass"))
    )


class HostStep:
    """A step that the host starts, and may later report the end of."""

    def __init__(self, kind: str, name: str, fields: Fields, key: str | None = None) -> None:
        self.kind, self.name, self.fields, self.key = kind, name, fields, key


class HostEvent:
    def __init__(self, host: hosts.Host, given: Fields) -> None:
        # Cursor also runs the hooks in Claude Code's settings, and sends them its own events.
        is_cursor = "cursor_version" in given and host is hosts.CLAUDE_CODE
        self.host, self._given = hosts.CURSOR if is_cursor else host, given
        name = self._required("hook_event_name")
        self.meaning = self.host.events.get(name)
        if self.meaning is None and name not in hosts.IDLE_EVENTS:
            raise Blocked(
                f"{name!r:.60} is not an event of {self.host.title} that this hook can judge. "
                f"`fednode hook install {self.host.name}` sets the right ones."
            )

    def text(self, *names: str) -> str:
        """The first of these that the host sent."""
        values = (self._given.get(name) for name in names)
        return next((value for value in values if value and isinstance(value, str)), "")

    def _required(self, name: str) -> str:
        if not (value := self.text(name)):
            raise Blocked(f"the input has no text in `{name}`. Is it from {self.host.title}?")
        return value

    @property
    def session(self) -> str:
        is_about_agent = self.meaning in (hosts.AGENT_START, hosts.AGENT_END)
        parent = self.text("parent_conversation_id") if is_about_agent else ""
        return parent or self._required(self.host.session_key)

    def prompt(self) -> HostStep:
        if not isinstance(self._given.get("prompt"), str):
            raise Blocked("the input has no text in `prompt`.")
        name = SUB_AGENT_PROMPT if self.text("agent_id") else USER_PROMPT
        sent = {key: self._given[key] for key in ("attachments",) if self._given.get(key)}
        return HostStep("prompt", name, {"prompt": self._given["prompt"], **sent})

    def tool(self) -> HostStep:
        name = self._required("tool_name")
        if "tool_input" not in self._given:
            raise Blocked("the input has no `tool_input`.")
        arguments = self._given["tool_input"]
        if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
            # An MCP tool's arguments may come as JSON text.
            arguments = _loaded(arguments)
        if not isinstance(arguments, dict):
            arguments = {} if arguments is None else {"input": arguments}
        return HostStep("tool", name, arguments, _key("call", self.text("tool_use_id")))

    def sub_agent(self) -> HostStep:
        fields = {"agent_type": self.text("agent_type", "subagent_type")}
        if task := self.text("task"):
            fields["task"] = task
        return HostStep(
            "prompt", SUB_AGENT, fields, _key("agent", self.text("agent_id", "subagent_id"))
        )

    def tool_ending(self) -> tuple[str, Fields]:
        """The outcome's status and fields."""
        given = self._given
        if self.meaning == hosts.RESULT:
            result = given.get("tool_response", given.get("tool_output"))
            if self.host is hosts.CURSOR and isinstance(result, str):
                with suppress(ValueError):
                    result = written_json.load(result)
            has_failed = isinstance(result, dict) and (
                result.get("isError") is True or (self.host is hosts.GEMINI and result.get("error"))
            )
            return "failed" if has_failed else "ok", {"result": result}
        error = {"error": self.text("error", "error_message", "reason")}
        if self.meaning == hosts.DECLINED or given.get("failure_type") == "permission_denied":
            return "refused", error
        return "interrupted" if given.get("is_interrupt") is True else "failed", error

    def agent_ending(self) -> tuple[str, Fields]:
        status = {"error": "failed", "aborted": "interrupted"}.get(self.text("status"), "ok")
        answer = self.text("last_assistant_message", "prompt_response", "summary")
        return status, {"answer": answer} if answer else {}


def _loaded(arguments: str) -> Any:
    try:
        return written_json.load(arguments)
    except ValueError as error:
        raise Blocked(f"`tool_input` is not valid JSON: {error}.") from None


def _key(what: str, host_id: str) -> str | None:
    return f"{what}:{escaped(host_id)}" if host_id else None
