"""What `fednode hook install` writes, checks and says."""

from __future__ import annotations

import math
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from importlib.resources import files
from itertools import product
from pathlib import Path
from typing import Any

from fednode.errors import BadFile, Forbidden, InvalidInput, Unreachable
from fednode.graph.names import check_lineage, is_reserved, is_under
from fednode.integrations.hooks import hosts
from fednode.integrations.hooks.api import SlowWay, client_for
from fednode.integrations.hooks.blocked import Blocked
from fednode.integrations.hooks.options import HookOptions
from fednode.integrations.hooks.setup.codex_config import CodexConfig
from fednode.integrations.hooks.setup.settings_file import MARK, SettingsFile, settings_path

# The host waits this much longer than the hook does, since its own timeout lets the tool run.
_MARGIN_SECONDS = 40
# For a hook that cannot start, or is killed. They run in /bin/sh, whatever the user's shell is.
_OR_BLOCK = '"$@" || { [ $? = 2 ] || echo "fednode: the hook could not run." >&2; exit 2; }'
_OR_WARN = '"$@" || exit 1'
_TRUST_STEPS = {
    hosts.CODEX.name: "Codex skips a new or changed hook, and runs every tool unjudged, until you "
    "trust it. Start Codex, trust the project, and trust each of these hooks in /hooks.",
    hosts.GEMINI.name: "Gemini CLI runs hooks only in a folder that you have trusted.",
    hosts.CURSOR.name: "Cursor runs a project's hooks only in a workspace that you have trusted.",
}


def starter_policy() -> str:
    return files(__package__).joinpath("starter-policy.toml").read_text(encoding="utf-8")


def install(file: SettingsFile, entries: dict[str, dict[str, Any]]) -> list[Path]:
    """Returns the files that it changed. It writes none until it knows that it can edit each."""
    changed = []
    if file.host is hosts.CODEX:
        config = CodexConfig(file.path)
        changed += [config.path] * config.save(config.without_terminals())
    return [file.path] * file.put(entries) + changed


def uninstall(file: SettingsFile) -> list[Path]:
    changed = [file.path] * file.take_out()
    if file.host is hosts.CODEX:
        config = CodexConfig(file.path)
        changed += [config.path] * config.restore()
    return changed


def check_peer(options: HookOptions, slow_way: SlowWay) -> str:
    """Returns the lineage that the conversations will lie under."""
    try:
        with ExitStack() as closing:
            client = client_for(options.directory, options.token, slow_way, closing)
            lineage = check_lineage((options.lineage or client.lineage).rstrip("/"))
            if not is_under(lineage, client.lineage) or is_reserved(lineage):
                raise InvalidInput(
                    f"the hook could not record under {lineage}",
                    remedy=f"Give --lineage a path under {client.lineage}.",
                )
            if client.scope not in ("agent", "owner"):
                raise Forbidden(
                    f"a token of scope {client.scope} cannot propose steps",
                    remedy="Use one from `fednode token create --scope agent`.",
                )
            any(client.headers(lineage=lineage, limit=1))
            return f"{lineage}/{options.host.name}"
    except Blocked as error:
        raise Unreachable(
            str(error).partition(". Ask the user")[0].rstrip("."),
            remedy="Serve the peer and check the token, or the hook would block every call.",
        ) from None


def entries_for(options: HookOptions) -> dict[str, dict[str, Any]]:
    if os.name != "posix":
        raise InvalidInput("the installed command needs /bin/sh", remedy="On Windows, use WSL.")
    host, words = options.host, [*_program(), "hook", *options.arguments()]
    seconds = math.ceil(options.timeout + options.wait) + _MARGIN_SECONDS
    entries = {}
    for event, meaning in host.events.items():
        script = _OR_WARN if meaning in hosts.ENDINGS else _OR_BLOCK
        handler: dict[str, Any] = {
            "type": "command",
            "command": f"/bin/sh -c '{script}' {MARK} {' '.join(map(_quoted, words))}",
            "timeout": seconds * host.timeout_units_per_second,
        }
        if meaning in hosts.GATES:
            handler |= host.fail_closed
        # With no matcher, an entry is for every tool.
        entries[event] = handler if host is hosts.CURSOR else {"hooks": [handler]}
    return entries


def _quoted(word: str) -> str:
    """Hosts put values in place of $NAME even between quotes, so no name may follow a $."""
    return shlex.quote(word).replace("$", "$''")


def _program() -> list[str]:
    """It never imports from the project's folder, where the agent could write a `json.py`."""
    package = Path(str(files("fednode"))).resolve()
    where = [sys.executable, "-I", "-c", "import fednode; print(*fednode.__path__)"]
    found = subprocess.run(where, capture_output=True, check=False).stdout
    if found and Path(os.fsdecode(found.strip())).resolve() == package:
        return [sys.executable, "-I", "-m", "fednode"]
    return ["/usr/bin/env", f"PYTHONPATH={package.parent}", sys.executable, "-P", "-m", "fednode"]


def warnings_for(options: HookOptions, file: SettingsFile) -> Iterator[str]:
    host, settings = options.host, file.settings
    if options.token is None or Path(options.token).name == "owner.token":
        yield (
            "An agent with a shell can read the peer's directory, and so approve its own calls and "
            "change the policy. Serve the peer as another user, and install with --token and a "
            "token of scope agent."
        )
    switches = settings.get("hooksConfig")
    is_off = isinstance(switches, dict) and switches.get("enabled") is False
    if is_off or settings.get("disableAllHooks") is True:
        yield f"{file.path} switches all hooks off. Until you change that, nothing is judged."
    # Cursor also runs the hooks in Claude Code's settings.
    shared = (hosts.CLAUDE_CODE, hosts.CURSOR)
    for one, is_users in product(shared if host in shared else [host], (False, True)):
        other = settings_path(one, user=is_users)
        with suppress(BadFile):
            if other.resolve() != file.path.resolve() and SettingsFile(one, other).has_ours():
                yield (
                    f"{other} has the hook too. An agent that runs both has each call judged "
                    "twice, so an approval cannot admit it. Uninstall one."
                )
    if host.name in _TRUST_STEPS:
        yield _TRUST_STEPS[host.name]
