"""Reading TOML that a person wrote, at a bounded cost."""

from __future__ import annotations

import re
import tomllib
from typing import TypeVar

import msgspec

from fednode.files import StrPath, parsing, read_text

T = TypeVar("T")

# The TOML parser takes quadratic time and memory over the parts of one key. A key starts a line,
# or follows a brace or a comma.
LONG_TOML_KEY = re.compile(
    r"""(?:^[ \t\[]*+|[{,][ \t]*+)"""
    r"""(?:(?:[\w-]++|"(?:[^"\\\n]++|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){64}""",
    re.MULTILINE,
)


def read_toml(path: StrPath, shape: type[T]) -> T:
    with parsing(path):
        text = read_text(path)
        if LONG_TOML_KEY.search(text):
            raise ValueError("a name has too many dotted parts")
        return msgspec.convert(tomllib.loads(text), type=shape)
