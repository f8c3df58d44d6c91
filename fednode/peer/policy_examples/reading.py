"""The file of examples. Every fault is reported with its line, since it could hide a check."""

from __future__ import annotations

import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from typing import Any, NoReturn

import msgspec

from fednode.admission.toml_lines import KeyPath, line_of, lines_of, syntax_error
from fednode.errors import BadFile, FednodeError
from fednode.files import StrPath, read_text
from fednode.graph import kinds
from fednode.graph.names import check_partition
from fednode.graph.user_input import parse_time, parse_time_from
from fednode.text import choices
from fednode.toml_files import LONG_TOML_KEY

ADMITTED, REFUSED, WAITING = VERDICTS = ("admitted", "refused", "waiting")
# What a [[step]] does is told by which of these keys it has.
NAME, APPROVE, DENY, RETRY = ACTIONS = ("name", "approve", "deny", "retry")

# A Monday at noon, so that no result depends on when the test runs.
START = parse_time(datetime(2026, 1, 5, 12, tzinfo=UTC))

_TEXT, _TEXTS = (str, "text in quotes"), (list[str], "a list of texts in quotes")
_TABLE = (dict[str, Any], "a table, such as { amount = 5 }")
_TIME = (Any, "")
_FILE = {"partition": _TEXT, "state": _TABLE, "step": (list[dict[str, Any]], "written [[step]]")}
_COMMON = {"time": _TIME, "expect": _TEXT, "rules": _TEXTS}
_ANSWER = {"actor": _TEXT, "roles": _TEXTS, **_COMMON}
_KEYS: dict[str, dict[str, tuple[Any, str]]] = {
    NAME: {
        **dict.fromkeys((NAME, "id", "kind", "run", "actor", "zone"), _TEXT),
        **dict.fromkeys(("fields", "record"), _TABLE),
        **dict.fromkeys(("labels", "clears"), _TEXTS),
        "framework": (bool, "true or false"),
        **_COMMON,
    },
    APPROVE: {APPROVE: _TEXT, **_ANSWER},
    DENY: {DENY: _TEXT, **_ANSWER},
    RETRY: {RETRY: _TEXT, **_COMMON},
}
_KINDS = sorted(kinds.STEPS - {kinds.APPROVAL, kinds.REPLY})


@dataclass(frozen=True)
class Example:
    line: int
    action: str
    # The step's name, or the one that is approved, denied or retried.
    subject: str
    time: int
    expect: str
    # Exactly those that refuse it, or that warn of it if it is admitted. None for any.
    rules: frozenset[str] | None
    keys: Mapping[str, Any]


@dataclass(frozen=True)
class Examples:
    partition: str
    state: Mapping[str, Any]
    state_line: int
    steps: list[Example] = field(default_factory=list)


def read_examples(path: StrPath) -> Examples:
    text = read_text(path).removeprefix("\ufeff").replace("\r\n", "\n")
    try:
        return _Reader(text).examples()
    except FednodeError as error:
        raise error.at(str(path)) from None


class _Reader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._time = START
        # By `id`, or else by name, the steps so far.
        self._known: set[str] = set()
        self._ids: set[str] = set()

    def examples(self) -> Examples:
        document = self._document()
        self._check_keys((), document, _FILE, "the file")
        steps = document.get("step", [])
        if not any("expect" in step for step in steps):
            self._refuse((), 'no [[step]] expects anything. Add one with expect = "refused"')
        partition = document.get("partition", "test.example")
        try:
            check_partition(partition)
        except FednodeError as error:
            self._refuse(("partition",), str(error))
        lines = lines_of(self._text)
        examples = Examples(partition, document.get("state", {}), lines.get(("state",), 1))
        for number, step in enumerate(steps):
            place = ("step", number)
            examples.steps.append(self._example(place, lines.get(place, 1), step))
        return examples

    def _document(self) -> dict[str, Any]:
        if found := LONG_TOML_KEY.search(self._text):
            line = self._text.count("\n", 0, found.start()) + 1
            raise _bad(line, "a name has too many dotted parts")
        try:
            return tomllib.loads(self._text)
        except (ValueError, RecursionError) as error:
            line, message = syntax_error(self._text, error)
            raise _bad(line, f"not valid TOML: {message:.200}") from None

    def _example(self, place: KeyPath, line: int, step: dict[str, Any]) -> Example:
        actions = [one for one in ACTIONS if one in step]
        if len(actions) != 1:
            every = {key: kind for keys in _KEYS.values() for key, kind in keys.items()}
            self._check_keys(place, step, every, "a [[step]]")
            self._refuse(place, f"a [[step]] has exactly one of: {', '.join(ACTIONS)}")
        (action,) = actions
        self._check_keys(place, step, _KEYS[action], f"a [[step]] with `{action}`")
        for key, known in (("expect", VERDICTS), ("kind", _KINDS)):
            if key in step and step[key] not in known:
                advice = choices(step[key], known)
                self._refuse((*place, key), f"`{key}` cannot be {step[key]!r:.60}. {advice}")
        subject = step[action]
        if action == NAME:
            self._note(place, step)
        elif subject not in self._known:
            advice = choices(subject, sorted(self._known)) if self._known else ""
            message = f"no earlier step has the id or name {subject!r:.60}. {advice:.200}"
            self._refuse((*place, action), message.strip())
        if action in (APPROVE, DENY) and "actor" not in step:
            self._refuse(place, f"a [[step]] with `{action}` needs an `actor`")
        if "time" in step:
            self._time = self._time_of((*place, "time"), step["time"])
        rules = frozenset(step["rules"]) if "rules" in step else None
        return Example(line, action, subject, self._time, step.get("expect", ADMITTED), rules, step)

    def _note(self, place: KeyPath, step: dict[str, Any]) -> None:
        if step.get("id") in self._ids:
            self._refuse((*place, "id"), f"an earlier step has the id {step['id']!r:.60}")
        if "id" in step:
            self._ids.add(step["id"])
        self._known.update(step[key] for key in (NAME, "id") if key in step)

    def _time_of(self, place: KeyPath, given: object) -> int:
        text, time = str(given).removeprefix("+"), None
        # A number could be meant as seconds from now, or from 1970.
        if isinstance(given, date | str) and not text.replace(".", "").strip().isdigit():
            with suppress(FednodeError):
                time = parse_time_from(text, self._time)
        if time is None:
            self._refuse(place, '`time` is as in 2026-03-01T14:30:00Z, or as in "+2h" for later')
        return time

    def _check_keys(
        self, place: KeyPath, given: dict[str, Any], known: Mapping[str, tuple[Any, str]], of: str
    ) -> None:
        for key, value in given.items():
            if key not in known:
                self._refuse((*place, key), f"{of} has no key {key!r:.60}. {choices(key, known)}")
            kind, description = known[key]
            try:
                msgspec.convert(value, kind)
            except msgspec.ValidationError:
                self._refuse((*place, key), f"`{key}` must be {description}")

    def _refuse(self, place: KeyPath, message: str) -> NoReturn:
        raise _bad(line_of(self._text, place), message) from None


def _bad(line: int, message: str) -> BadFile:
    return BadFile(f"line {line}: {message}", remedy="Correct that line of the examples.")
