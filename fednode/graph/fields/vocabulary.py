"""What in a value belongs to its format, and so stands in everybody's records and rules."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

# A closed list, since `type` or `role` may as well have a diagnosis or a job under it.
_GROUPS = {
    "JSON Schema": """
        string number integer boolean object array null properties required default format
        description title pattern date-time duration hostname uri-reference password binary base64
    """,
    "messages": """
        text image audio video file user human ai model tool assistant system developer function
        content contents message messages prompt result results output input arguments parameters
        resource resource_link document image_url input_text input_image input_file output_text
        tool_use tool_result tool_call tool_calls function_call function_call_output tool-call
        tool-return user-prompt system-prompt retry-prompt thinking reasoning refusal request
        response ephemeral end_turn stop length max_tokens stop_sequence optional forbidden
    """,
    "tools": """
        create update delete insert replace remove search command directory stdout stderr status
        success failure failed error warning pending running completed cancelled interrupted
        in_progress unknown enabled disabled files_with_matches notebook isImage isError
        noOutputExpected userModified replaceAll truncated
    """,
    "rules": """
        fields labels approved matches exists contains startsWith endsWith require reason
    """,
}
_WORDS = frozenset(word.lower() for group in _GROUPS.values() for word in group.split())
_LONGEST_WORD = max(map(len, _WORDS))

# As a program names a key: `content`, `addressLine2`, `Content-Type`, `first name`.
_NAME = re.compile(r"[A-Za-z_$@][A-Za-z0-9_.:/-]*+(?: [a-z]++)*+")
_MOST_DIGITS_IN_NAME = 3

_MEDIA_KEYS = frozenset({"mimetype", "mime_type", "media_type", "content_type", "content-type"})
_MEDIA_TYPE = re.compile(r"(?:text|image|audio|video|application)/[\w.+-]++(?:; ?charset=[\w-]+)?")
_SCHEMA_LINK = re.compile(r"https?://json-schema\.org/[\w./#-]*+|#/(?:\$defs|definitions)/\w++")
# Beside one of these, `name` is a tool's.
_OF_TOOL = frozenset(
    {"inputSchema", "input_schema", "parameters", "arguments", "args", "tool_call_id"}
)
_TOOL_TYPES = ("tool", "tool_use", "tool_call", "function", "function_call")


def is_word(text: str) -> bool:
    return len(text) <= _LONGEST_WORD and text.lower() in _WORDS


def is_data(key: str) -> bool:
    """Such as an account number, an address or a person's name. Other keys are in every record."""
    return not _NAME.fullmatch(key) or sum(map(str.isdigit, key)) > _MOST_DIGITS_IN_NAME


def is_format(record: Mapping[Any, object], key: object) -> bool:
    """Whether what the record has under that key only says how to read the rest."""
    value = record[key]
    if not isinstance(key, str):
        return False
    if isinstance(value, bool):
        return is_word(key)
    if isinstance(value, list):
        keys = record.get("properties") if key == "required" else None
        return isinstance(keys, dict) and all(isinstance(one, str) and one in keys for one in value)
    if not isinstance(value, str):
        return False
    if key in ("$schema", "$ref"):
        return _SCHEMA_LINK.fullmatch(value) is not None
    if key.lower() in _MEDIA_KEYS:
        return _MEDIA_TYPE.fullmatch(value) is not None
    return names_tool(record, key)


def names_tool(record: Mapping[Any, object], key: str) -> bool:
    """That name is in its step's header anyway. One that could be a person's does not count."""
    value = record[key]
    is_place = key in ("tool_name", "toolName") or (
        key == "name" and (record.get("type") in _TOOL_TYPES or not _OF_TOOL.isdisjoint(record))
    )
    return (
        is_place
        and isinstance(value, str)
        and not (is_data(value) or " " in value or value.istitle())
    )
