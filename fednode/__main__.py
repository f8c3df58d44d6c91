"""The `fednode` program. A hook starts for every tool call, so it skips the other commands."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from fednode.integrations.hooks.api import Send

_FOR_PEOPLE = {"install", "uninstall", "policy", "-h", "--help"}


def main() -> None:
    command, arguments = sys.argv[1:2], sys.argv[2:]
    if command == ["hook"] and arguments and not _is_for_people(arguments):
        try:
            from fednode.integrations.hooks.process import run_hook
        except BaseException as error:
            # Any other status would let the tool run.
            print(f"fednode: the hook cannot be loaded: {error!r}", file=sys.stderr)
            sys.exit(2)
        run_hook(arguments, _slow_way)
    from fednode.cli.main import main as run_command

    run_command()


def _is_for_people(arguments: list[str]) -> bool:
    return arguments[0] in _FOR_PEOPLE or arguments[1:] in (["-h"], ["--help"])


def _slow_way(directory: str, token: str | None) -> AbstractContextManager[tuple[str, Send]]:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from fednode.cli.commands.hook import slow_way

    return slow_way(directory, token)


if __name__ == "__main__":
    main()
