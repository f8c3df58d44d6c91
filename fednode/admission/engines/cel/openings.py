"""The opening of a `when`: its first terms, joined by `&&`, that read only a step's names.

The engine stops at a false term. So where the opening is false, it runs nothing of the rest.
"""

from __future__ import annotations

from fednode.admission.engines.cel.syntax_tree import Expr, children

# Many steps have the same values of these.
RECURRING = frozenset({"partition", "kind", "name", "actor", "zone"})

_AND = "_&&_"
_TEXT_TESTS = frozenset({"_==_", "_!=_", "startsWith", "endsWith", "contains"})


def cut_to_opening(root: Expr) -> frozenset[str] | None:
    """Changes `root`. Gives the texts that it compares the lineage with, or None if it has none."""
    texts: set[str] = set()
    terms = _terms(root)
    kept = next((at for at, term in enumerate(terms) if not _reads_names(term, texts)), len(terms))
    for term in terms[kept:]:
        term.constant.bool = True
        for part in ("ident", "select", "call", "list", "struct", "loop"):
            term.ClearField(part)
    return frozenset(texts) if kept else None


def _terms(expr: Expr) -> list[Expr]:
    if expr.call.function != _AND:
        return [expr]
    return [term for operand in expr.call.args for term in _terms(operand)]


def _reads_names(expr: Expr, texts: set[str]) -> bool:
    """Each run has a lineage of its own, so that counts only where it meets a literal."""
    parts = children(expr)
    if parts and _node_key(parts[0]) == "lineage":
        function = expr.call.function
        if function == "@in" and parts[1].HasField("list"):
            literals = list(parts[1].list.elements)
        elif function in _TEXT_TESTS:
            literals = parts[1:]
        else:
            return False
        texts.update(one.constant.string for one in literals)
        return all(one.constant.HasField("string") for one in literals)
    if key := _node_key(expr):
        return key in RECURRING
    is_variable = expr.ident.name.removeprefix(".") in ("node", "fields")
    return not is_variable and all(_reads_names(part, texts) for part in parts)


def _node_key(expr: Expr) -> str:
    if expr.select.operand.ident.name == "node":
        return expr.select.field
    if expr.call.function == "_[_]" and expr.call.args[0].ident.name == "node":
        return expr.call.args[1].constant.string
    return ""
