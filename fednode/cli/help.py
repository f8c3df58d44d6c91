"""How help is laid out: commands by task, whole summaries, and examples that can be pasted."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import typer
from typer.core import TyperCommand, TyperGroup
from typer.models import CommandFunctionType

if TYPE_CHECKING:
    from typer._click import Context, HelpFormatter

_TASKS = {
    "Run a peer": ("demo", "init", "serve", "status", "health", "token", "evaluator"),
    "Federate": ("federation", "key", "anchor"),
    "Record and govern": ("commit", "import", "policy", "approve", "resolve", "replay"),
    "Check a workflow": ("plan", "topology"),
    "Read": ("query", "runs", "get", "show", "why", "export"),
    "Give out evidence": ("disclose", "grant", "erase"),
    "Audit": ("fetch", "verify", "audit", "report", "narrow", "merge"),
    "Look after the store": ("fsck", "backup", "compact", "migrate"),
    "Handle an incident": ("fork", "recover", "confirm", "release"),
}


def _write_examples(formatter: HelpFormatter, examples: Iterable[str | None]) -> None:
    """Never wrapped, since a shell would take each part for a command."""
    formatter.write_paragraph()
    for example in filter(None, examples):
        formatter.write(f"{example}\n")


class _Command(TyperCommand):
    def format_epilog(self, ctx: Context, formatter: HelpFormatter) -> None:
        _write_examples(formatter, [self.epilog])


class Group(TyperGroup):
    def format_commands(self, ctx: Context, formatter: HelpFormatter) -> None:
        tasks: Mapping[str, Iterable[str]] = {"Commands": self.commands} if ctx.parent else _TASKS
        for task, names in tasks.items():
            with formatter.section(task):
                formatter.write_dl(
                    [
                        (f"{name:<10}", self.commands[name].get_short_help_str(sys.maxsize))
                        for name in names
                    ]
                )

    def format_epilog(self, ctx: Context, formatter: HelpFormatter) -> None:
        commands = self.commands.values() if ctx.parent else [self.commands["demo"]]
        _write_examples(formatter, (command.epilog for command in commands))


class Commands(typer.Typer):
    def command(
        self, name: str | None = None, **options: Any
    ) -> Callable[[CommandFunctionType], CommandFunctionType]:
        return super().command(name, cls=_Command, **options)
