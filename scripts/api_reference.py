"""Writes docs/reference/python-api.md, from signatures and docstrings. `make docs` runs it."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

PAGE = Path(__file__).parent.parent / "docs/reference/python-api.md"
OPENING = """\
# Python API

Generated from docstrings by `make docs`. `help(...)` gives each name's types, defaults and details.
`name=` marks an optional argument. [The how-to pages](../how-to/agents/python.md) have examples.

A name marked † has an async twin that starts with `a`, as in `await peer.acommit(...)` or
`async for node in peer.aquery(...)`.

A step's `**options` are `parents`, `key`, `actor`, `zone`, `labels`, `clears`, `share_with`,
`predicate`, `under` and `idempotent`: see [proposals](python.md#proposals). `**filters` are
`kinds`, `zones`, `after` and `before`. `**scope` adds `reveal`, `reveal_all` and `withhold`.
"""

# The public names of each module. None stands for its `__all__`.
MODULES: dict[str, str | None] = {
    "fednode": None,
    "fednode.integrations.langgraph": None,
    "fednode.integrations.openai_agents": None,
    "fednode.integrations.pydantic_ai": None,
    "fednode.integrations.mcp": "govern call_tool send_call",
    "fednode.integrations.carriers": "to_headers from_headers to_baggage from_baggage "
    "strip_baggage to_meta from_meta to_a2a from_a2a",
    "fednode.integrations.receiving": "accept_call receive_result",
    "fednode.integrations.importing": "import_file",
    "fednode.integrations.cage": "import_bundle",
    "fednode.integrations.cage_export": "export_run",
}

# These have no underscore only because other modules of fednode call them.
INTERNAL = {
    "Audit": "count",
    "FednodeError": "at in_proposal out_of_batch render",
    "Node": "encoded_fields",
    "Peer": "send",
    "PlanStatus": "at",
    "Proposal": "encode from_json",
    "Refused": "with_denial",
    "Report": "caveats checks_of rechecked sums_of",
    "Run": "client cursor",
    "Step": "abegin arguments_now begin cursor end give_back output_encoded outside parent_ref",
}

# Programs call these classes. They are handed instances of the others.
CONSTRUCTED = {"Parent", "PlanRunner", "Proposal", "Work"}
# The rest of a report's attributes are the verifier's working notes.
ATTRIBUTES = {"Report": "verdict findings not_checked nodes as_of"}


class Entry(NamedTuple):
    name: str
    usage: str
    summary: str
    is_class: bool = False


def summary_of(name: str, thing: Any) -> str:
    """The first paragraph of its own docstring. A dataclass's made-up one does not count."""
    text = inspect.cleandoc(thing.__doc__ or "")
    if inspect.isclass(thing) and text.startswith(f"{name}("):
        return ""
    return " ".join(text.partition("\n\n")[0].split())


def parameters_of(function: Any) -> str:
    shown: list[str] = []
    for one in inspect.signature(function).parameters.values():
        if one.kind == one.KEYWORD_ONLY and not any(word.startswith("*") for word in shown):
            shown.append("*")
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            shown.append(("*" if one.kind == one.VAR_POSITIONAL else "**") + one.name)
        elif one.name != "self":
            shown.append(one.name + ("" if one.default is one.empty else "="))
    return f"({', '.join(shown)})"


def usage_of(owner: Any, name: str) -> str:
    thing = getattr(owner, name)
    if isinstance(thing, property | cached_property):
        return f"`{name}`"
    prefix = "await " if inspect.iscoroutinefunction(thing) else ""
    twin = "†" if hasattr(owner, f"a{name}") else ""
    return f"`{prefix}{name}{parameters_of(thing)}`{twin}"


def less_twins(names: list[str]) -> list[str]:
    return [name for name in names if not (name.startswith("a") and name[1:] in names)]


def members_of(cls: type, public: list[Any]) -> list[str]:
    """Its methods and properties, less those that a public base class lists already."""
    bases = [base for base in cls.__mro__[1:] if base in public or base.__module__ == "builtins"]
    hidden = {name for base in bases for name in dir(base)}
    hidden.update(INTERNAL.get(cls.__name__, "").split())
    return less_twins(
        [
            name
            for name, member in inspect.getmembers(cls)
            if not name.startswith("_") and name not in hidden
            if inspect.isroutine(member) or isinstance(member, property | cached_property)
        ]
    )


def class_entries(cls: type, public: list[Any]) -> Iterator[Entry]:
    name, usage = cls.__name__, ""
    if name in CONSTRUCTED:
        usage = f"`{name}{parameters_of(cls)}`"
    elif dataclasses.is_dataclass(cls):
        fields = ATTRIBUTES.get(name, "").split() or [one.name for one in dataclasses.fields(cls)]
        usage = f"Attributes: {', '.join(f'`{field}`' for field in fields)}."
    elif bases := [base for base in cls.__bases__ if base in public]:
        usage = f"Extends `{bases[0].__name__}`."
    yield Entry(name, usage, summary_of(name, cls), is_class=True)
    for member in members_of(cls, public):
        dotted = f"{name}.{member}"
        yield Entry(dotted, usage_of(cls, member), summary_of(dotted, getattr(cls, member)))


def entries_of(module_name: str) -> Iterator[Entry]:
    """Its functions, and then each class with its members."""
    module = import_module(module_name)
    names = less_twins((MODULES[module_name] or "").split() or module.__all__)
    public = [getattr(module, name) for name in names]
    for name, thing in zip(names, public, strict=True):
        if not inspect.isclass(thing):
            yield Entry(name, usage_of(module, name), summary_of(name, thing))
    for cls in filter(inspect.isclass, public):
        yield from class_entries(cls, public)


def lines_of(entry: Entry) -> str:
    if entry.is_class:
        return f"\n### {entry.name}\n\n" + f"{entry.summary} {entry.usage}".strip() + "\n\n"
    return f"- {entry.usage}: {entry.summary}\n"


def page() -> str:
    sections = [f"\n## {name}\n\n" + "".join(map(lines_of, entries_of(name))) for name in MODULES]
    return (OPENING + "".join(sections)).replace("\n\n\n", "\n\n")


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
