"""A policy as it lies on disk."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fednode.admission.policy import module_names
from fednode.errors import BadPolicy
from fednode.files import StrPath, read_bytes, read_text


@contextmanager
def policy_files(file: StrPath) -> Iterator[tuple[str, dict[str, bytes]]]:
    """Its text, and the modules that it names, which lie beside it. A fault names the file."""
    source, folder = read_text(file), Path(file).parent
    try:
        yield source, {name: read_bytes(folder / name) for name in module_names(source)}
    except BadPolicy as error:
        raise error.at(str(file)) from None
