"""The predicate languages of this release. Each engine is imported when it is first needed."""

from __future__ import annotations

from collections.abc import Callable

from fednode import extras
from fednode.admission.engines.base import BadPredicate, MissingEngine, Predicate
from fednode.admission.engines.cel.engine import compile_cel
from fednode.text import choices

CEL, DATALOG, WASM = LANGUAGES = ("cel", "datalog", "wasm")
DEFAULT_LANGUAGE = CEL

# Takes a language and a source: UTF-8 text, or a module's bytes. Raises BadPredicate.
Compile = Callable[[str, bytes], Predicate]


def compile_predicate(language: str, source: bytes) -> Predicate:
    if language == CEL:
        return compile_cel(_text(source))
    if language == DATALOG:
        extras.require(DATALOG, f"the language {language!r}", MissingEngine)
        from fednode.admission.engines.datalog.engine import compile_datalog

        return compile_datalog(_text(source))
    if language == WASM:
        extras.require(WASM, f"the language {language!r}", MissingEngine)
        from fednode.admission.engines.wasm import compile_wasm

        return compile_wasm(source)
    raise BadPredicate(f"there is no language {language!r:.60}. {choices(language, LANGUAGES)}")


def _text(source: bytes) -> str:
    try:
        return source.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BadPredicate("the source is not UTF-8 text") from None
