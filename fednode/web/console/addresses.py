"""Where the console's pages lie: `/console/PAGE` for anyone, `/console/FOLDER/PAGE` once signed in.

A browser sends a host's cookies to all of its ports, where an agent may run a server. So each
sign-in has a random folder, and its cookie is sent only there.
"""

from __future__ import annotations

import re
import secrets

ROOT = "/console/"
FIRST_PAGE = "inbox"

_PATH = re.compile(rf"{ROOT}(?:([0-9a-f]{{32}})(?:/|\Z))?(.*)", re.DOTALL)
_PAGE = re.compile(r"[a-z][a-z0-9-]*(\?[!-~]*)?")


def new_folder() -> str:
    return secrets.token_hex(16)


def folder_and_page(path: str) -> tuple[str, str]:
    """Either may be empty."""
    match = _PATH.fullmatch(path)
    return (match[1] or "", match[2]) if match else ("", "")


def page_or_first(asked: str) -> str:
    """A page's name and query, from someone who might rather lead the browser elsewhere."""
    return asked if _PAGE.fullmatch(asked) else FIRST_PAGE
