"""The program's commands and options, for checking the text that names them."""

import re

import typer.main

from fednode.cli.main import app

PROGRAM = typer.main.get_command(app)


def walk(command=PROGRAM, path=()):
    """Every command and group, with the words that lead to it."""
    yield path, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from walk(inner, (*path, name))


def unknown_in(line):
    """The first command or option in `fednode LINE` that does not exist, or None."""
    command, words = PROGRAM, line.split()
    while hasattr(command, "commands") and words and re.fullmatch("[a-z][a-z-]*", words[0]):
        name = words.pop(0)
        if name not in command.commands:
            return name
        command = command.commands[name]
    known = {"-h", "--help", *(name for option in command.params for name in option.opts)}
    if words[:1] == ["COMMAND"]:
        return None
    shown = re.findall(r"(?<![\w-])(--[a-z][a-z-]*|-[A-Za-z]\b)", " ".join(words))
    return next((option for option in shown if option not in known), None)
