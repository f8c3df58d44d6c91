"""The log of a served peer.

Invariant: it holds no field value and no secret. Only fednode's own messages are written to keep
that rule. Any other exception may quote its input, so it shows as its type and its stack alone.
"""

from __future__ import annotations

import json
import logging
import re
import sys
import threading
import traceback
from datetime import UTC, datetime
from types import TracebackType

from fednode.errors import FednodeError

_URL_CREDENTIALS = re.compile(r"(?<=://)[^\s/]*@")
_NAMED_SECRET = re.compile(
    r"(?i)((?:password|secret|token|signature|credential)=|bearer )(?:'[^']*'|[^\s&]+)"
)
_MOST_CAUSES = 8

_log = logging.getLogger(__name__)


def configure(log_format: str, log_level: str) -> None:
    """Takes over the process's logging, and its reports of uncaught exceptions."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLog() if log_format == "json" else _TextLog())
    level = logging.getLevelNamesMapping()[log_level.upper()]
    # Below warnings, libraries log the URLs and the data that they handle.
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    logging.getLogger("fednode").setLevel(level)
    # It warns at every try to reconnect. The store says once that its database is away.
    logging.getLogger("psycopg.pool").setLevel(max(level, logging.ERROR))
    logging.captureWarnings(True)
    # Its report of a failed write would print the record's arguments.
    logging.raiseExceptions = False
    sys.excepthook = _uncaught
    threading.excepthook = lambda hook: _uncaught(hook.exc_type, hook.exc_value, None)
    sys.unraisablehook = lambda hook: _uncaught(hook.exc_type, hook.exc_value, None)


def _uncaught(
    _kind: type[BaseException], error: BaseException | None, _stack: TracebackType | None
) -> None:
    if not isinstance(error, SystemExit):
        _log.error("an exception was not caught", exc_info=error)


class _JsonLog(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": _time(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _message(record),
            **getattr(record, "facts", {}),
        }
        if stack := _stack(record):
            entry["exception"] = stack
        return json.dumps(entry)


class _TextLog(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        lines = [f"{_time(record)} {record.levelname} {_message(record)}"]
        if stack := _stack(record):
            lines += ["Traceback (most recent call last):", *stack]
        # What others wrote cannot move the cursor or forge a line.
        return "\n  ".join(
            "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
            for line in lines
        )


def _time(record: logging.LogRecord) -> str:
    time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
    return time.replace("+00:00", "Z")


def _message(record: logging.LogRecord) -> str:
    if record.name.partition(".")[0] != "fednode":
        # Even a library's template may have been formatted already.
        return f"{record.name} reported a problem at {record.filename}:{record.lineno}"
    if not (isinstance(record.args, tuple) and record.args):
        return _without_secrets(record.getMessage())
    safe = (_describe(one) if isinstance(one, BaseException) else one for one in record.args)
    return _without_secrets(record.msg % tuple(safe))


def _describe(error: BaseException) -> str:
    if isinstance(error, FednodeError):
        return str(error)
    return type(error).__name__


def _stack(record: logging.LogRecord) -> list[str]:
    """Each exception's frames and then its type: the one raised, and then what led to it."""
    lines: list[str] = []
    pending = [record.exc_info[1] if record.exc_info else None]
    shown = 0
    while pending and shown < _MOST_CAUSES:
        if (error := pending.pop(0)) is None:
            continue
        lines += (
            f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
            for frame, line in traceback.walk_tb(error.__traceback__)
        )
        lines.append(f"{'from' if shown else 'raised'} {type(error).__name__}")
        shown += 1
        pending.append(error.__cause__ or error.__context__)
        pending += error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return lines


def _without_secrets(text: str) -> str:
    return _NAMED_SECRET.sub(r"\1***", _URL_CREDENTIALS.sub("***@", text))
