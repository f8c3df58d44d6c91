"""The SQL that the source holds, and the SQL that the product issues."""

import ast
import re
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

import fednode
from fednode.store.sql import postgres_sessions, sqlite_session

PACKAGE = Path(fednode.__file__).parent
_SESSIONS = (
    sqlite_session.SqliteSession,
    postgres_sessions._Session,
    postgres_sessions.SnapshotSession,
    postgres_sessions.WriterSession,
)
_PASSING_ON = ("run", "run_many", "one", "all", "scan", "many", "_write")
_VERB = re.compile(r"\s*(WITH|SELECT|INSERT|UPDATE|DELETE) ")
# A statement, or a part of one that a helper completes.
_SQL = re.compile(r"\b(SELECT|INSERT INTO|UPDATE|DELETE FROM|WHERE|ORDER BY) |\w [<>]?=? \?")


class Statement(NamedTuple):
    # Within the package, as in "store/tables/nodes.py".
    file: str
    sql: str
    params: tuple = ()


def _tidy(sql):
    return " ".join(sql.split())


@contextmanager
def collecting():
    """Gives each distinct statement that reads or writes rows, with one set of its parameters."""
    found = {}

    def note(sql, params):
        if _VERB.match(sql):
            frame = sys._getframe(2)
            while frame.f_code.co_name in _PASSING_ON:
                frame = frame.f_back
            file = Path(frame.f_code.co_filename)
            if file.is_relative_to(PACKAGE):
                statement = Statement(file.relative_to(PACKAGE).as_posix(), sql, tuple(params))
                # Lists of any length are one statement, and an empty one has no plan to speak of.
                same = re.sub(r"\?(,\?)*", "?", _tidy(sql))
                if "IN (NULL)" not in same:
                    found.setdefault((statement.file, same), statement)

    def watched(method):
        def one(self, sql, params=()):
            note(sql, params)
            return method(self, sql, params)

        def many(self, sql, rows):
            rows = list(rows)
            for row in rows[:1]:
                note(sql, row)
            return method(self, sql, rows)

        return many if method.__name__ == "run_many" else one

    with pytest.MonkeyPatch.context() as patch:
        for session in _SESSIONS:
            for name in {"run", "run_many", "all", "scan"} & vars(session).keys():
                patch.setattr(session, name, watched(vars(session)[name]))
        yield found


@contextmanager
def rows_read():
    """Counts statements and the rows that they give. Their plans show that they pass no others."""
    read = Counter()

    def watched(method):
        def counted(self, sql, params=()):
            rows = method(self, sql, params)
            read.update(statements=1, rows=len(rows))
            return rows

        return counted

    with pytest.MonkeyPatch.context() as patch:
        for session in _SESSIONS:
            if "all" in vars(session):
                patch.setattr(session, "all", watched(session.all))
        yield read


def in_source():
    """Each literal, with a NUL in the place of whatever is put into it."""
    for path in sorted(PACKAGE.rglob("*.py")):
        if path.parent.name != "v1":
            for text in _literals(ast.parse(path.read_text())):
                if _SQL.search(text) and not text.lstrip().startswith("CREATE"):
                    yield Statement(path.relative_to(PACKAGE).as_posix(), _tidy(text))


def _literals(node):
    if isinstance(node, ast.JoinedStr):
        yield "".join(
            part.value if isinstance(part, ast.Constant) else "\0" for part in node.values
        )
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from _literals(child)


def is_issued(literal, issued):
    pattern = ".*".join(map(re.escape, literal.sql.split("\0")))
    if _VERB.match(literal.sql) and " WHERE " in literal.sql:
        # So that a longer statement does not vouch for it.
        pattern += "$"
    return any(re.search(pattern, _tidy(one.sql)) for one in issued)
