"""What in a value belongs to its format, and so stands in everybody's records and rules."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from fednode.graph.fields.identifiers import identifiers_in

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
        summary_text reasoning_text
    """,
    "traces": """
        tool_call_response server_tool_call server_tool_call_response tool-result tool-calls
        tool-error error-text error-json execution-denied content_filter content-filter
        function_response redacted_thinking guardrail_intervened image_file input_audio
        chat.completion chat.completion.chunk embedding exception constructor langchain langgraph
        AIMessage AIMessageChunk HumanMessage SystemMessage ToolMessage ChatGeneration
        ChatGenerationChunk LLMResult tool_call_chunk tool_call_with_context __start__ __end__
        normal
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
# In these parts of a message, `name` can be nothing else.
_CALL_PARTS = ("tool_call_response", "server_tool_call", "server_tool_call_response")
_CALL_IDS = frozenset({"call_id", "tool_call_id", "toolCallId", "tool_use_id", "toolUseId"})
# Beside one of these, `id` is a call's or an answer's.
_OF_CALL = frozenset({"arguments", "args", "function", "choices", "system_fingerprint"})
_NAMED_AS_CALL = re.compile(r"(?:call|tool|toolu|tooluse|chatcmpl)(?:[-_0-9].*)?")
# As providers and frameworks make ids. An account number has no small letter, or is shorter.
_PROVIDERS_ID = re.compile(
    r"""(?:call(?:_[0-9]{2})?|(?:srv|mcp)?toolu|msg|resp|rs|fc|pyd_ai|chatcmpl(?:-tool)?)
        (?:_bdrk|_vrtx)?[-_](?=[0-9A-Z]*+[a-z])[A-Za-z0-9]{24,64}
    | tooluse_(?=[0-9A-Z_-]*+[a-z])[A-Za-z0-9_-]{22}
    | (?:lc_|(?:lc_)?run--?)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}(?:-[0-9]{1,3})?
    """,
    re.VERBOSE,
)
# LangChain gives a call one of these where its provider gives none.
_RANDOM_UUID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}")
# What a provider says of every answer. Elsewhere, `priority` may be said of a person.
_ANSWER_STATES = {
    "service_tier": ("standard", "priority", "batch", "scale"),
    "inference_geo": ("global", "not_available"),
    "speed": ("standard",),
    "finish_state": ("complete", "suspended"),
    "phase": ("commentary", "final_answer"),
}
_BESIDE_STATES = frozenset(
    {"input_tokens", "usage", "token_usage", "model_provider", "annotations", "content"}
)
# Beside a list or a dict under one of these, `model` is a language model.
_OF_ANSWER = ("choices", "usage", "messages", "token_usage", "contents")
_MODEL_KEYS = frozenset({"model", "model_name", "model_provider", "system_fingerprint"})
# The field `span` says where and when a step ran. Its name and its resource may say more.
_SPAN_KEYS = frozenset(
    {"role", "kind", "scope", "started", "ended", "status", "trace_id", "span_id", "parent_span_id"}
    | {"failed_part"}
)
# As the conventions name spans: an operation or an HTTP method, and what it acts on.
_SPAN_NAME = re.compile(r"(?:[a-z_.]++|[A-Z]{3,7})(?: [a-z0-9_./:{}-]++){1,3}|[a-z]++_[a-z]++ \w++")
_MODEL_API = re.compile(r"https?://[\w.:/-]+/(?:chat/completions|responses|messages|embeddings)")
_SPAN_TIME = re.compile(r"[0-9-]{10}T[0-9:]{8}\.[0-9]{9}Z")
# Attributes that describe the program, and are the same whoever talks to it.
_PROGRAM_ATTRIBUTE = re.compile(
    r"""service\.(?:name|version|namespace|instance\.id) | server\.(?:address|port)
    | (?:telemetry\.(?:sdk|distro|auto)|process\.runtime|otel\.(?:scope|library))
        \.(?:name|version|language|description)
    | k8s\.(?:cluster|node|namespace|pod|container|deployment|replicaset)
        \.(?:name|uid|ip|start_time)
    | os\.(?:type|name|version|description) | deployment\.environment(?:\.name)? | otel\.status_code
    | code\.(?:function(?:\.name)?|namespace|file(?:path|\.path)|line(?:no|\.number))
    | gen_ai\.(?:system|provider\.name|operation\.name|agent\.name|openai\.api_base
        |(?:request|response)\.model|tool\.(?:name|type|description|definitions))
    | llm\.(?:system|provider|model_name|request\.type|(?:request\.functions|tools)\.[\w.]++)
    | ai\.(?:operationId|model\.\w++|response\.model|prompt\.tools|toolCall\.name)
    | tool\.(?:name|description|parameters) | exception\.type | event\.name
    | (?:\w++\.)*(?:langgraph_(?:node|path|triggers)|ls_(?:provider|model_name|integration))
    | gen_ai\.(?:agent\.description|workflow\.name|usage\.[\w.]++) | asgi\.[\w.]++ | span\.type
    | http\.(?:server_name|user_agent|(?:response\.)?status_code) | llm_request\.context
    | traceloop\.(?:entity\.name|span\.kind|workflow\.name) | (?:\w++\.)*ls_retriever_name
    | function_declarations | adk_agent_name | model_version | bash_(?:command_class|argv0)
    | (?:rpc|a2a)\.(?:method|service|system) | http\.route | kagent\.runtime | tool_name_safe
    | gen_ai\.(?:agent\.tools|task\.name|response\.finish_reasons) | operation\.name
    """,
    re.VERBOSE,
)
# A company's own records have these keys too, so their values must look like a program's.
_ALSO_ORDINARY = frozenset({"service.name", "event.name", "operation.name", "model_version"})
_SCHEMA_TYPE = re.compile(r"""["']type["']: ?["'](?:object|string|number|integer|boolean|array)""")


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
    if _PROGRAM_ATTRIBUTE.fullmatch(key):
        return _describes_program(key, value)
    if key in _SPAN_KEYS and _is_span(record):
        return True
    if key == "kwargs" and isinstance(value, dict) and {"tags", "metadata"} <= record.keys():
        return value.keys() <= {"name", "run_type", "tags"} and not _has_identifier(value)
    if key == "caller" and value == {"type": "direct"}:
        return record.get("type") in _TOOL_TYPES
    if isinstance(value, bool):
        return is_word(key)
    if isinstance(value, list):
        if key == "id" and record.get("type") == "constructor" and "lc" in record:
            return True
        keys = record.get("properties") if key == "required" else None
        return isinstance(keys, dict) and all(isinstance(one, str) and one in keys for one in value)
    if not isinstance(value, str):
        return False
    if value in _ANSWER_STATES.get(key, ()) and not _BESIDE_STATES.isdisjoint(record):
        return True
    if key in ("$schema", "$ref"):
        return _SCHEMA_LINK.fullmatch(value) is not None
    if key.lower() in _MEDIA_KEYS:
        return _MEDIA_TYPE.fullmatch(value) is not None
    if key in _MODEL_KEYS and _is_of_language_model(record, value):
        return key == "system_fingerprint" or not (" " in value or _has_identifier(value))
    if key in ("http.url", "url.full"):
        return _MODEL_API.fullmatch(value) is not None and not _has_identifier(value)
    if key == "name" and (_is_span(record) or "time_unix_nano" in record):
        is_plain = _SPAN_NAME.fullmatch(value) and not _has_identifier(value)
        return bool(is_plain) or _is_programs(value)
    return names_tool(record, key) or _numbers_call(record, key)


def is_providers_id(record: Mapping[Any, object], key: object) -> bool:
    """Whether it was drawn at random for a call or a message, and so tells of nobody."""
    value = record.get(key)
    if not isinstance(value, str) or not (key == "id" or key in _CALL_IDS):
        return False
    is_langchains = (record.get("type"), key) in (("tool_call", "id"), ("tool", "tool_call_id"))
    return bool(_PROVIDERS_ID.fullmatch(value) or (is_langchains and _RANDOM_UUID.fullmatch(value)))


def mentions_providers_id(text: bytes) -> bool:
    return _PROVIDERS_ID.search(text.decode(errors="replace")) is not None


def is_tracers(record: Mapping[Any, object]) -> bool:
    """A span's own record or its attributes. As a whole, many another span has the same."""
    keys = [*map(str, record)]
    if 2 * sum("." in key for key in keys) <= len(keys):
        keys = [key for key in keys if key not in _ALSO_ORDINARY]
    return _is_span(record) or any(map(_PROGRAM_ATTRIBUTE.fullmatch, keys))


def _is_of_language_model(record: Mapping[Any, object], name: str) -> bool:
    if record.keys() == {"model", "config"}:
        # ADK's request, where it leaves the contents out.
        return name.islower() and "-" in name
    return any(isinstance(record.get(key, ""), list | dict | None) for key in _OF_ANSWER)


def _describes_program(key: str, value: object) -> bool:
    if key == "tool.parameters":
        # Its schema, and not a call's arguments.
        return _SCHEMA_TYPE.search(str(value)) is not None
    is_prose = " " in str(value) and key != "service.name"
    return key not in _ALSO_ORDINARY or not (is_prose or _has_identifier(value))


def _has_identifier(value: object) -> bool:
    return any(identifiers_in(str(value).encode(errors="replace")))


def _is_span(record: Mapping[Any, object]) -> bool:
    time = record.get("started" if "span_id" in record else "ended")
    return isinstance(time, str) and _SPAN_TIME.fullmatch(time) is not None


def _is_programs(name: str) -> bool:
    return not (is_data(name) or " " in name)


def _numbers_call(record: Mapping[Any, object], key: str) -> bool:
    """Such as `call_0`, which the next chat has too. An id that looks random is in no other."""
    value = str(record[key])
    is_call = record.get("type") in (*_TOOL_TYPES, *_CALL_PARTS) or record.get("role") == "tool"
    is_named = _NAMED_AS_CALL.fullmatch(value) is not None
    if key in _CALL_IDS or (key == "id" and is_call):
        fits = is_named or value[-1:].isdigit()
    else:
        fits = key == "id" and not _OF_CALL.isdisjoint(record) and is_named
    return fits and _is_programs(value) and not _has_identifier(value)


def names_tool(record: Mapping[Any, object], key: str) -> bool:
    """That name is in its step's header anyway. One that could be a person's does not count."""
    value = record[key]
    is_in_chat = record.get("type") in (*_CALL_PARTS, "tool_call") or record.get("role") == "tool"
    if key == "name" and is_in_chat:
        return isinstance(value, str) and _is_programs(value)
    is_place = key in ("tool_name", "toolName") or (
        key == "name" and (record.get("type") in _TOOL_TYPES or not _OF_TOOL.isdisjoint(record))
    )
    if not (is_place and isinstance(value, str) and _is_programs(value)):
        return False
    is_call = record.get("type") in _TOOL_TYPES or key != "name"
    return not value.istitle() or (is_call and any(is_providers_id(record, one) for one in record))
