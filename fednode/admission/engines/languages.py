"""The predicate languages of this release. Each engine is imported when it is first needed."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module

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
        _require_extra(DATALOG, "biscuit_auth")
        from fednode.admission.engines.datalog.engine import compile_datalog

        return compile_datalog(_text(source))
    if language == WASM:
        _require_extra(WASM, "wasmtime")
        from fednode.admission.engines.wasm import compile_wasm

        return compile_wasm(source)
    raise BadPredicate(f"there is no language {language!r:.60}. {choices(language, LANGUAGES)}")


def _text(source: bytes) -> str:
    try:
        return source.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BadPredicate("the source is not UTF-8 text") from None


def _require_extra(extra: str, package: str) -> None:
    try:
        import_module(package)
    except ImportError:
        raise MissingEngine(
            f"the language {extra!r} needs the extra fednode[{extra}], which is not installed",
            remedy=f"In a clone of fednode, run: pip install '.[{extra}]'",
        ) from None
