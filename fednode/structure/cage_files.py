"""Reads a bundle's or a topology's JSON, and refuses what two parsers could read differently."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any, NoReturn

from fednode.errors import BadFile
from fednode.files import StrPath, read_text, within_memory
from fednode.graph.density import check_file_values
from fednode.structure.cage import MAX_FILE_BYTES


def read_document(path: StrPath) -> Any:
    try:
        with within_memory(path):
            text = read_text(path, MAX_FILE_BYTES)
            check_file_values(text, "a CAGE file")
            return json.loads(text, object_pairs_hook=_distinct, parse_constant=_not_json)
    except (ValueError, RecursionError) as error:
        why = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise BadFile(
            f"{path} cannot be read as JSON: {why}", remedy="Correct that part of the file."
        ) from error


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {key!r:.80} twice")
    return value


def _not_json(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a JSON number")
