"""Reads the restricted Datalog. What it accepts is a subset of Biscuit's, whose cost is known."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

from fednode.admission.engines.base import BadPredicate

MAX_SOURCE_CHARS = 32_768
# The engine's parser recurses, and has no limit of its own.
MAX_STATEMENT_TOKENS = 256
MAX_NESTING = 8

Constant = str | int | bool

_TOKEN = re.compile(
    r"(?P<skip>[ \t\r\n]+|//[^\n]*)"
    r'|(?P<text>"(?:[^"\\\n]|\\["\\n])*")'
    r"|(?P<variable>\$\w+)|(?P<number>-?\d{1,19}(?!\w))|(?P<word>[a-zA-Z]\w*)"
    r"|(?P<mark><-|[=!]==?|[<>]=?|&&|\|\||[-+*/!.,;()\[\]])",
    re.ASCII,
)
_OPENERS = {
    ("allow", "if"),
    ("deny", "if"),
    ("check", "if"),
    ("check", "all"),
    ("reject", "if"),
}
_BOOLEANS = {"true": True, "false": False}
_METHODS = ("starts_with", "ends_with", "contains", "length")


class Variable(NamedTuple):
    name: str


class Atom(NamedTuple):
    relation: str
    terms: tuple[Variable | Constant, ...]
    line: int = 1

    @property
    def variables(self) -> frozenset[str]:
        return frozenset(term.name for term in self.terms if isinstance(term, Variable))


class ClauseBody(NamedTuple):
    source: str
    atoms: tuple[Atom, ...]
    # The number of tokens in its expressions.
    tested: int


class Clause(NamedTuple):
    """A fact has no body. A check or a policy has no head, and a body for each `or`."""

    source: str
    line: int
    head: Atom | None
    bodies: tuple[ClauseBody, ...]


class _Token(NamedTuple):
    kind: str
    text: str
    line: int
    # A comment becomes a space, so that the engine reads these same tokens.
    spaced: bool


def parse(source: str) -> list[Clause]:
    if len(source) > MAX_SOURCE_CHARS:
        raise BadPredicate(f"a program has at most {MAX_SOURCE_CHARS:,} characters")
    return [_statement(tokens) for tokens in _split(list(_tokens(source)), ";") if tokens]


def _tokens(source: str) -> Iterator[_Token]:
    position, line, spaced = 0, 1, False
    while position < len(source):
        found = _TOKEN.match(source, position)
        if found is None:
            rest = source[position : position + 20].partition("\n")[0]
            raise BadPredicate(f"this Datalog has nothing like {rest!r}", line=line)
        if found.lastgroup != "skip":
            yield _Token(str(found.lastgroup), found[0], line, spaced)
        position, spaced = found.end(), found.lastgroup == "skip"
        line += found[0].count("\n")


def _split(tokens: Sequence[_Token], separator: str) -> list[list[_Token]]:
    parts: list[list[_Token]] = [[]]
    opened: list[_Token] = []
    for token in tokens:
        if token.text == separator and not opened:
            parts.append([])
            continue
        parts[-1].append(token)
        if token.text in ("(", "["):
            opened.append(token)
            if len(opened) > MAX_NESTING:
                _refuse(token, f"brackets nest at most {MAX_NESTING} deep")
        elif token.text in (")", "]"):
            if not opened:
                _refuse(token, "a bracket closes that was never opened")
            opened.pop()
    if opened:
        _refuse(opened[0], "a bracket is never closed")
    return parts


def _statement(tokens: Sequence[_Token]) -> Clause:
    first = tokens[0]
    if len(tokens) > MAX_STATEMENT_TOKENS:
        _refuse(first, f"a statement has at most {MAX_STATEMENT_TOKENS} words and signs")
    if tuple(token.text for token in tokens[:2]) in _OPENERS:
        bodies = tuple(_body(part, first) for part in _split(tokens[2:], "or"))
        return Clause(_source(tokens), first.line, None, bodies)
    before, *after = _split(tokens, "<-")
    if not _is_atom(before) or len(after) > 1:
        _refuse(first, "expected a fact, a rule, a check, `allow if` or `deny if`")
    head, bodies = _atom(before), tuple(_body(part, first) for part in after)
    _check_bound(head.variables, bodies[0].atoms if bodies else (), first)
    return Clause(_source(tokens), first.line, head, bodies)


def _body(tokens: Sequence[_Token], start: _Token) -> ClauseBody:
    atoms: list[Atom] = []
    tested: list[_Token] = []
    for part in _split(tokens, ","):
        if not part:
            _refuse(start, "a condition is missing")
        if _is_atom(part):
            atoms.append(_atom(part))
        else:
            _check_expression(part)
            tested += part
    _check_bound(frozenset(one.text for one in tested if one.kind == "variable"), atoms, start)
    return ClauseBody(_source(tokens), tuple(atoms), len(tested))


def _is_atom(tokens: Sequence[_Token]) -> bool:
    return len(tokens) > 1 and tokens[0].kind == "word" and tokens[1].text == "("


def _atom(tokens: Sequence[_Token]) -> Atom:
    name, terms, commas = tokens[0], tokens[2:-1:2], tokens[3:-1:2]
    if tokens[-1].text != ")" or len(tokens) % 2 or any(one.text != "," for one in commas):
        _refuse(name, f"expected {name.text:.60}(TERM, ...), and then `,` or `;`")
    return Atom(name.text, tuple(map(_term, terms)), name.line)


def _term(token: _Token) -> Variable | Constant:
    if token.kind == "variable":
        return Variable(token.text)
    if token.kind == "number":
        return int(token.text)
    if token.kind == "text":
        return re.sub(r"\\(.)", lambda found: found[1].replace("n", "\n"), token.text[1:-1])
    if token.text not in _BOOLEANS:
        _refuse(token, f"{token.text!r:.60} is not a variable, text, a whole number or a boolean")
    return _BOOLEANS[token.text]


def _check_expression(tokens: Sequence[_Token]) -> None:
    previous = ""
    for token in tokens:
        if previous == "." and token.kind == "number":
            _refuse(token, "Datalog has whole numbers only")
        if previous == "." and token.text not in _METHODS:
            _refuse(token, f"the only methods are {', '.join(_METHODS)}")
        if previous != "." and token.kind == "word" and token.text not in _BOOLEANS:
            _refuse(token, f"{token.text!r:.60} cannot be here. Is a `,` or `;` missing?")
        previous = token.text


def _check_bound(variables: frozenset[str], atoms: Sequence[Atom], start: _Token) -> None:
    if unbound := variables.difference(*(atom.variables for atom in atoms)):
        _refuse(start, f"no relation gives {min(unbound):.60} a value")


def _source(tokens: Sequence[_Token]) -> str:
    return "".join(" " * token.spaced + token.text for token in tokens).lstrip()


def _refuse(token: _Token, message: str) -> NoReturn:
    raise BadPredicate(message, line=token.line)
