"""What erasures have noted, and the state of bound runs. The rows lie in `meta`."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

from fednode.errors import Damaged
from fednode.store.sql.database import Session, placeholders

# With a run and a note's name: what one erasure took from that run.
BY_RUN = "erased "
# With a node's id or its body's commitment: what of it holds an erased value.
BY_NODE = "holds "
# The same for spans that wait, which have neither yet.
WAITING = "waiting copy "
# A whole note in one row, as they were kept before they were indexed.
UNINDEXED = "copies "
PIECE = "piece "
# With a binding's id and a name: what its rules know of the run.
OF_BOUND_RUN = "bound "

_A_QUERY = 500
_LINES_A_PIECE = 32
# It starts a line that names another piece.
_LINK = ">"


class MetaNotes:
    def __init__(self, session: Session) -> None:
        self._session = session

    def has(self, sort: str) -> bool:
        sql = "SELECT name FROM meta WHERE name >= ? AND name < ? LIMIT 1"
        return self._session.one(sql, _range(sort)) is not None

    def starting(self, sort: str, start: str = "") -> dict[str, str]:
        return self._named(sort, *_range(sort + start))

    def between(self, sort: str, low: str, high: str) -> dict[str, str]:
        return self._named(sort, sort + low, sort + high)

    def _named(self, sort: str, low: str, high: str) -> dict[str, str]:
        sql = "SELECT name, value FROM meta WHERE name >= ? AND name < ? ORDER BY name"
        rows = self._session.all(sql, (low, high))
        return {name.removeprefix(sort): value for name, value in rows}

    def get(self, sort: str, keys: Sequence[str]) -> dict[str, str]:
        found: dict[str, str] = {}
        for at in range(0, len(keys), _A_QUERY):
            names = [sort + key for key in keys[at : at + _A_QUERY]]
            sql = f"SELECT name, value FROM meta WHERE name IN ({placeholders(len(names))})"
            found.update(
                (row[0].removeprefix(sort), row[1]) for row in self._session.all(sql, names)
            )
        return found

    def put(self, sort: str, rows: Mapping[str, str]) -> None:
        stored = self.get(sort, list(rows))
        if changed := [(sort + key, one) for key, one in rows.items() if stored.get(key) != one]:
            self._session.run_many(
                "INSERT INTO meta VALUES (?, ?) "
                "ON CONFLICT (name) DO UPDATE SET value = excluded.value",
                changed,
            )

    def remove(self, sort: str, keys: Iterable[str]) -> None:
        for key in keys:
            self._session.run("DELETE FROM meta WHERE name = ?", (sort + key,))

    def shared(self, names: Iterable[str]) -> Iterator[str]:
        """The lines of these lists. A piece that several have is read once."""
        seen = {""}
        while pending := [name for name in dict.fromkeys(names) if name not in seen]:
            seen.update(pending)
            pieces, links = self.get(PIECE, pending), []
            for name in pending:
                if _name(pieces.get(name, "")) != name:
                    raise Damaged("a stored note of an erasure's copies is missing or altered")
                for line in pieces[name].split("\n"):
                    if line.startswith(_LINK):
                        links.append(line.removeprefix(_LINK))
                    else:
                        yield line
            names = links


def share(lines: Sequence[str], pieces: dict[str, str]) -> str:
    """Adds a list of lines to the rows to be put as `PIECE`, and returns its name, empty for none.

    It is a tree of pieces, each cut and named by what it holds. So a list that is much like
    an earlier one adds only the pieces in which they differ.
    """
    while lines:
        level = {_name(text): text for text in _cut(lines)}
        pieces |= level
        if len(level) == 1:
            return next(iter(level))
        lines = [_LINK + name for name in level]
    return ""


def _range(start: str) -> tuple[str, str]:
    return start, start[:-1] + chr(ord(start[-1]) + 1)


def _name(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _cut(lines: Sequence[str]) -> Iterator[str]:
    start = 0
    for end, line in enumerate(lines, 1):
        # Two lines at least, so that each level is shorter than the one below. A CRC would not do:
        # it is linear, and never cuts some lists whose lines differ only in digits.
        is_cut = end - start > 1 and int(_name(line), 16) % _LINES_A_PIECE == 0
        if is_cut or end == len(lines):
            yield "\n".join(lines[start:end])
            start = end
