"""A predicate's source without its comments, which are their author's notes and never leave."""

from __future__ import annotations

import re

from fednode.admission.engines.languages import CEL, DATALOG

# Each matches a string, which stays, or a comment. Line ends stay too, for the lines in errors.
_LEXERS = {
    CEL: re.compile(
        r"""(?P<text>(?<![\w.])[bB]?[rR](?:'''.*?'''|\"\"\".*?\"\"\"|'[^'\n]*'|"[^"\n]*")"""
        r"""|'''(?:\\.|[^\\])*?'''|\"\"\"(?:\\.|[^\\])*?\"\"\""""
        r"""|'(?:\\.|[^\\'\n])*'|"(?:\\.|[^\\"\n])*"|`[^`\n]*`)|//[^\n]*""",
        re.DOTALL,
    ),
    DATALOG: re.compile(r'(?P<text>"(?:\\.|[^\\"\n])*")|//[^\n]*'),
}
_WAT_CODE = re.compile(rb'"(?:\\.|[^\\"\n])*"|;;[^\r\n]*|\(;')
_WAT_BLOCK = re.compile(rb"\(;|;\)")


def text_without_comments(language: str, source: str) -> str:
    return _LEXERS[language].sub(lambda found: found["text"] or "", source)


def module_without_comments(module: bytes) -> bytes:
    """A binary module has none. In the text format, block comments nest."""
    if module.startswith(b"\0asm"):
        return module
    kept: list[bytes] = []
    at = depth = 0
    while found := (_WAT_BLOCK if depth else _WAT_CODE).search(module, at):
        token = found[0]
        if not depth:
            kept += (module[at : found.start()], token if token.startswith(b'"') else b" ")
        depth += {b"(;": 1, b";)": -1}.get(token, 0)
        at = found.end()
    return b"".join(kept) + module[at:]
