"""Turns off Codex's terminals, since no hook is asked about what the model types into one."""

from __future__ import annotations

import re
import tomllib
from pathlib import Path
from typing import Any

from fednode.integrations.hooks.setup.saved_text import delete, fault_in, read_saved, save
from fednode.integrations.hooks.setup.settings_file import MARK

_SWITCH = "unified_exec_tty"
_NOTE = f"  # {MARK}"
_HEADER = re.compile(r"^[ \t]*\[[ \t]*features[ \t]*\][^\r\n]*", re.MULTILINE)
_OUR_LINE = re.compile(rf"(?:\r?\n|\A)(?:features\.)?{_SWITCH} = false{_NOTE}")
_OUR_HEADER = re.compile(rf"(?:\r?\n|\A)\[features\]{_NOTE}(?=\s*\Z)")
_DOTTED = re.compile(r"^(?=[ \t]*features[ \t]*\.)[^\r\n]*", re.MULTILINE)


class CodexConfig:
    def __init__(self, hooks_file: Path) -> None:
        self.path = hooks_file.with_name("config.toml")
        self._saved = read_saved(self.path)

    def without_terminals(self) -> str:
        """The text to save."""
        text = self._saved or ""
        try:
            features = _features(text)
        except tomllib.TOMLDecodeError as error:
            raise fault_in(self.path, f"it is not valid TOML: {error}") from None
        if features.get(_SWITCH) is False:
            return text
        newline = "\r\n" if "\r\n" in text else "\n"
        line = f"{_SWITCH} = false{_NOTE}"
        table = f"[features]{_NOTE}{newline}{line}"
        for changed in (
            _HEADER.sub(lambda found: found[0] + newline + line, text, 1),
            _DOTTED.sub(lambda found: f"{found[0]}{newline}features.{line}", text, 1),
            table if self._saved is None else text + newline + table,
        ):
            if _has_no_terminals(changed):
                return changed
        raise fault_in(
            self.path,
            f"it must set `features.{_SWITCH}` to false, or the model could type commands that no "
            "hook sees",
        )

    def save(self, text: str) -> bool:
        """False if the file had that text."""
        if is_new := text != self._saved:
            save(self.path, text)
        return is_new

    def restore(self) -> bool:
        if self._saved is None:
            return False
        text = _OUR_HEADER.sub("", _OUR_LINE.sub("", self._saved))
        if not text and self._saved.startswith("["):
            delete(self.path)
            return True
        return self.save(text)


def _features(text: str) -> dict[str, Any]:
    features = tomllib.loads(text.removeprefix("\ufeff")).get("features")
    return features if isinstance(features, dict) else {}


def _has_no_terminals(text: str) -> bool:
    try:
        return _features(text).get(_SWITCH) is False
    except tomllib.TOMLDecodeError:
        return False
