"""What differs in each process, or with use, and so is left out of an object's state."""

from __future__ import annotations

import sys

# Each name is a module, and stands for the modules inside it too.
_MACHINERY = (
    *("socket", "_socket", "ssl", "_ssl", "select", "selectors", "truststore"),
    *("threading", "_thread", "queue", "_queue", "concurrent", "multiprocessing", "subprocess"),
    *("asyncio", "_asyncio", "_contextvars", "anyio", "trio", "uvloop"),
    *("io", "_io", "tempfile", "mmap", "random", "weakref", "_weakrefset"),
    *("logging", "structlog", "loguru", "opentelemetry", "prometheus_client"),
)
_CONNECTIONS = (
    *("httpcore", "httpcore2", "urllib3.poolmanager", "urllib3.connectionpool", "grpc"),
    *("aiohttp.connector", "aiohttp.cookiejar", "aiosqlite", "redis.connection", "asyncpg.pool"),
    *("psycopg", "psycopg_binary", "psycopg_pool", "sqlalchemy.pool", "sqlalchemy.engine.base"),
    *("sqlalchemy.engine.cursor", "sqlalchemy.orm.session", "sqlalchemy.orm.state"),
)
_FRAMEWORKS = (
    *("fednode", "pydantic", "pydantic_core"),
    *("langchain", "langchain_core", "langgraph", "langsmith", "deepagents"),
)
# By package, the attributes that its objects set as they are used.
_SET_IN_USE = {
    "httpx": ("_state",),
    "httpx2": ("_state",),
    "openai": ("_platform",),
    "anthropic": ("_platform",),
    "yarl": ("_cache",),
    "langchain_core": ("callbacks", "_tool_call_schema_memo"),
}
_ADDRESS = ("host", "port", "url", "conninfo")


def is_plumbing(kind: type) -> bool:
    """By its own module alone, since a program's subclass may hold anything."""
    return _is_in(kind, (*_MACHINERY, *_CONNECTIONS))


def is_of_framework(code: object) -> bool:
    # A program may have a package named `agents` too.
    is_openai = hasattr(sys.modules.get("agents"), "RunContextWrapper")
    return _is_in(code, _FRAMEWORKS) or (is_openai and _is_in(code, ("agents",)))


def address_of(value: object) -> dict[str, object]:
    """Where a pool connects to, if it says."""
    held = getattr(value, "__dict__", {}) if _is_in(type(value), _CONNECTIONS) else {}
    return {name: held[name] for name in _ADDRESS if name in held}


def set_in_use(kind: type) -> set[str]:
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    return {name for package in packages for name in _SET_IN_USE.get(package, ())}


def _is_in(code: object, modules: tuple[str, ...]) -> bool:
    parts = str(getattr(code, "__module__", "")).split(".")
    return any(".".join(parts[: end + 1]) in modules for end in range(len(parts)))
