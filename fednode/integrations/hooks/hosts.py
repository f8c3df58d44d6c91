"""What each coding agent calls its events, and how it wants to be answered."""

from __future__ import annotations

from typing import NamedTuple

SESSION, PROMPT, CALL, RESULT, FAILURE, DECLINED = (
    "session", "prompt", "call", "result", "failure", "declined"
)  # fmt: skip
AGENT_START, AGENT_END, TURN_END, SESSION_END = (
    "agent-start", "agent-end", "turn-end", "session-end"
)  # fmt: skip
# The host waits for a yes before these.
GATES = (PROMPT, CALL, AGENT_START)
# At these, exit 2 tells the model to go on, and so a lasting failure would loop.
ENDINGS = (AGENT_END, TURN_END, SESSION_END)


class Host(NamedTuple):
    name: str
    title: str
    settings: str
    # The host's name for each event that is installed, and what it means.
    events: dict[str, str]
    # Its own setting by which a hook that fails blocks.
    fail_closed: dict[str, object]
    session_key: str = "session_id"
    # The variable that moves the folder of the user's settings.
    folder_variable: str = ""
    timeout_units_per_second: int = 1
    allows_comments: bool = False


_SHARED = {
    "SessionStart": SESSION,
    "UserPromptSubmit": PROMPT,
    "PreToolUse": CALL,
    "PostToolUse": RESULT,
    "SubagentStart": AGENT_START,
    "SubagentStop": AGENT_END,
    "Stop": TURN_END,
}
CLAUDE_CODE = Host(
    "claude-code",
    "Claude Code",
    ".claude/settings.json",
    _SHARED
    | {"PostToolUseFailure": FAILURE, "PermissionDenied": DECLINED, "SessionEnd": SESSION_END},
    {"onFailure": "block"},
    folder_variable="CLAUDE_CONFIG_DIR",
)
CODEX = Host("codex", "Codex", ".codex/hooks.json", _SHARED, {}, folder_variable="CODEX_HOME")
GEMINI = Host(
    "gemini",
    "Gemini CLI",
    ".gemini/settings.json",
    {
        "SessionStart": SESSION,
        "BeforeAgent": PROMPT,
        "BeforeTool": CALL,
        "AfterTool": RESULT,
        "AfterAgent": TURN_END,
        "SessionEnd": SESSION_END,
    },
    {},
    timeout_units_per_second=1000,
    allows_comments=True,
)
CURSOR = Host(
    "cursor",
    "Cursor",
    ".cursor/hooks.json",
    {
        "beforeSubmitPrompt": PROMPT,
        "preToolUse": CALL,
        "postToolUse": RESULT,
        "postToolUseFailure": FAILURE,
        "subagentStart": AGENT_START,
        "subagentStop": AGENT_END,
        "stop": TURN_END,
        "sessionEnd": SESSION_END,
    },
    {"failClosed": True},
    session_key="conversation_id",
)
HOSTS = {host.name: host for host in (CLAUDE_CODE, CODEX, GEMINI, CURSOR)}

ENDING_EVENTS = frozenset(
    name for host in HOSTS.values() for name, meaning in host.events.items() if meaning in ENDINGS
)
# No tool runs on an answer to these. Any other event that a host's table lacks is blocked. That
# includes Cursor's beforeShellExecution and beforeMCPExecution, whose `allow` may stand for the
# user's own.
IDLE_EVENTS = frozenset({
    "AfterModel", "BeforeModel", "BeforeToolSelection", "ConfigChange", "CwdChanged", "Interrupt",
    "Notification", "PermissionRequest", "PostCompact", "PostToolBatch", "PreCompact",
    "PreCompress", "SessionEnd", "Setup", "StopFailure", "TaskCompleted", "TaskCreated",
    "TeammateIdle", "afterAgentResponse", "afterAgentThought", "afterFileEdit",
    "afterMCPExecution", "afterShellExecution", "preCompact", "sessionStart",
})  # fmt: skip


def admitting(host: Host, meaning: str | None) -> str:
    """The other hosts would take an `allow` for the user's consent. Cursor needs one to go on."""
    if host is not CURSOR or meaning not in GATES:
        return "{}"
    return '{"continue":true}' if meaning == PROMPT else '{"permission":"allow"}'
