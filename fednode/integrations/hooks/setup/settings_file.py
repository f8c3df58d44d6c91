"""A host's settings, with our hooks put in or taken out."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fednode.integrations.hooks import hosts
from fednode.integrations.hooks.setup.json_text import JsonPath, JsonText
from fednode.integrations.hooks.setup.saved_text import delete, fault_in, read_saved, save

# A word of each installed command, by which it is found again.
MARK = "fednode-hook"
_BOM = "\ufeff"
# Blanks that nobody would type tell the undo what was there before.
_DROPPED_BOM = " \t "
_NEW_FILE = "{\n} \n"


def settings_path(host: hosts.Host, *, user: bool) -> Path:
    if not user:
        return Path(host.settings)
    if folder := os.environ.get(host.folder_variable):
        return Path(folder, Path(host.settings).name)
    home = os.environ.get("GEMINI_CLI_HOME") if host is hosts.GEMINI else None
    return Path(home or Path.home(), host.settings)


class SettingsFile:
    def __init__(self, host: hosts.Host, path: Path) -> None:
        self.host, self.path = host, path
        self._saved = read_saved(path)
        text = self._saved or ""
        self._bom = next((one for one in (_BOM, _DROPPED_BOM) if text.startswith(one)), "")
        self._json = JsonText(text.removeprefix(self._bom))
        if self._json.bare != self._json.text and not host.allows_comments:
            raise fault_in(self.path, f"it has comments, which {host.title} does not allow there")
        if not self._json.bare.strip():
            self._json.text += _NEW_FILE if self._saved is None else self._first_object
        self._check()

    @property
    def settings(self) -> dict[str, Any]:
        value: dict[str, Any] = self._json.value()
        return value

    def has_ours(self) -> bool:
        return any(self._ours())

    def put(self, entries: dict[str, dict[str, Any]]) -> bool:
        """An entry for each event. False if the file had just these."""
        events = self.settings.get("hooks", {})
        found = [(path[1], events[path[1]][path[2]]) for path in self._ours()]
        if len(found) == len(entries) and dict(found) == entries and not self._has_bad_bom:
            return False
        self._remove_ours()
        if "hooks" not in self.settings:
            self._json.append((), {}, "hooks")
        if self.host is hosts.CURSOR and "version" not in self.settings:
            self._json.append((), 1, "version")
        for event, entry in entries.items():
            if event not in self.settings["hooks"]:
                self._json.append(("hooks",), [], event)
            self._json.append(("hooks", event), entry)
        save(self.path, (_DROPPED_BOM if self._has_bad_bom else self._bom) + self._json.text)
        return True

    def take_out(self) -> bool:
        """False if the file had none of ours."""
        if not self.has_ours():
            return False
        self._remove_ours()
        if self._json.is_added_and_empty(("hooks",)):
            # A version that the user wrote stands before the hooks that were added.
            if self.host is hosts.CURSOR and [*self.settings][-2:] == ["hooks", "version"]:
                self._json.remove(("version",))
            self._json.remove(("hooks",))
        text = _BOM * bool(self._bom) + self._json.text
        if text == _NEW_FILE:
            delete(self.path)
        else:
            save(self.path, text.removesuffix(self._first_object))
        return True

    @property
    def _first_object(self) -> str:
        """For a file that had none."""
        return "\n{\n} ".replace("\n", self._json.newline)

    @property
    def _has_bad_bom(self) -> bool:
        """Codex skips such a file, and so runs every tool. Gemini CLI does not start."""
        return self._bom == _BOM and self.host is not hosts.CLAUDE_CODE

    def _ours(self) -> Iterator[JsonPath]:
        for event, entries in self.settings.get("hooks", {}).items():
            for place, entry in enumerate(entries if isinstance(entries, list) else ()):
                inner = entry.get("hooks") if isinstance(entry, dict) else None
                inner = inner if isinstance(inner, list) else []
                if _is_ours(entry) or (inner and all(map(_is_ours, inner))):
                    yield "hooks", event, place
                else:
                    places = (at for at, handler in enumerate(inner) if _is_ours(handler))
                    yield from (("hooks", event, place, "hooks", at) for at in places)

    def _remove_ours(self) -> None:
        for path in reversed([*self._ours()]):
            self._json.remove(path)
            if self._json.is_added_and_empty(path[:2]):
                self._json.remove(path[:2])

    def _check(self) -> None:
        try:
            settings = self._json.value()
        except (ValueError, RecursionError) as error:
            raise fault_in(self.path, f"it is not valid JSON: {error}") from None
        if not isinstance(settings, dict):
            raise fault_in(self.path, "it does not hold a JSON object")
        if not isinstance(events := settings.get("hooks", {}), dict):
            raise fault_in(self.path, "`hooks` is not an object")
        for event in self.host.events:
            if not isinstance(events.get(event, []), list):
                raise fault_in(self.path, f"`hooks.{event}` is not a list")


def _is_ours(handler: object) -> bool:
    return isinstance(handler, dict) and f"' {MARK} " in str(handler.get("command"))
