"""The optional dependencies, and the one error that says how to install a missing one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from fednode.errors import FednodeError, MissingExtra

# By each extra of pyproject.toml, the modules that show it to be installed.
MODULES = {
    "datalog": ("biscuit_auth",),
    "langgraph": ("langgraph",),
    "mcp": ("mcp",),
    "openai-agents": ("agents",),
    "otlp": (),
    "postgresql": ("psycopg", "psycopg_pool"),
    "pydantic-ai": ("pydantic_ai",),
    "s3": ("obstore",),
    "timestamps": ("pyhanko_certvalidator", "pyhanko_certvalidator.sig_validate"),
    "wasm": ("wasmtime",),
    "witness": (),
}


def require(extra: str, needed_by: str, error: type[FednodeError] = MissingExtra) -> None:
    with importing(extra, needed_by, error):
        for module in MODULES[extra]:
            import_module(module)


@contextmanager
def importing(
    extra: str, needed_by: str, error: type[FednodeError] = MissingExtra
) -> Iterator[None]:
    """Around the imports themselves, where an older version of the library would lack a name."""
    try:
        yield
    except ImportError as cause:
        is_absent = isinstance(cause, ModuleNotFoundError)
        state = "is not installed" if is_absent else f"is too old or broken: {cause}"
        raise error(
            f"{needed_by} needs the extra fednode[{extra}], which {state}",
            remedy=f"In a clone of fednode, run: pip install '.[{extra}]'",
        ) from cause
