"""How help is laid out: commands by task, whole summaries, and examples that can be pasted."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup
from typer.models import CommandFunctionType

if TYPE_CHECKING:
    from typer._click import Context, HelpFormatter


def _write_examples(formatter: HelpFormatter, examples: Iterable[str | None]) -> None:
    """Never wrapped, since a shell would take each part for a command."""
    formatter.write_paragraph()
    for example in filter(None, examples):
        formatter.write(f"{example}\n")


def _usage(argument: TyperArgument) -> str:
    name = argument.display_name_raw + ("" if argument.nargs == 1 else "...")
    return name if argument.required else f"[{name}]"


class _Command(TyperCommand):
    """Shows arguments as a man page does, where Typer would add braces and Python's types."""

    def _arguments(self) -> list[TyperArgument]:
        return [one for one in self.params if isinstance(one, TyperArgument)]

    def collect_usage_pieces(self, ctx: Context) -> list[str]:
        return ["[OPTIONS]", *map(_usage, self._arguments())]

    def format_options(self, ctx: Context, formatter: HelpFormatter) -> None:
        options = (one for one in self.get_params(ctx) if not isinstance(one, TyperArgument))
        sections = {
            "Arguments": [(_usage(one), one.help or "") for one in self._arguments()],
            "Options": [row for one in options if (row := one.get_help_record(ctx))],
        }
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)

    def format_epilog(self, ctx: Context, formatter: HelpFormatter) -> None:
        _write_examples(formatter, [self.epilog])


class _CommandList(TyperGroup):
    def format_commands(self, ctx: Context, formatter: HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for name, command in self.commands.items():
            heading = getattr(command, "rich_help_panel", None) or "Commands"
            summary = command.get_short_help_str(sys.maxsize)
            sections.setdefault(heading, []).append((f"{name:<10}", summary))
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)

    def format_epilog(self, ctx: Context, formatter: HelpFormatter) -> None:
        commands = self.commands.values() if ctx.parent else [self.commands["demo"]]
        _write_examples(formatter, (command.epilog for command in commands))


class HelpSection(typer.Typer):
    """Commands that the help lists together, under `heading`."""

    def __init__(
        self, heading: str | None = None, *, summary: str | None = None, completion: bool = False
    ) -> None:
        super().__init__(
            cls=_CommandList,
            help=summary,
            no_args_is_help=True,
            add_completion=completion,
            rich_markup_mode=None,
            pretty_exceptions_enable=False,
            context_settings={"help_option_names": ["-h", "--help"]},
        )
        self._heading = heading

    def command(
        self, name: str | None = None, **options: Any
    ) -> Callable[[CommandFunctionType], CommandFunctionType]:
        return super().command(name, cls=_Command, rich_help_panel=self._heading, **options)

    def group(self, name: str, summary: str) -> HelpSection:
        """A command with subcommands, such as `fednode token`."""
        group = HelpSection(summary=summary)
        self.add_typer(group, name=name, rich_help_panel=self._heading)
        return group
