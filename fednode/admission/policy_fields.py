"""A policy as the fields of its node: its text, and the bytes of each module that it names."""

from __future__ import annotations

from collections.abc import Mapping

from fednode.admission.case import SOURCE_FIELD
from fednode.admission.languages import Compile, compile_predicate
from fednode.admission.policy import Policy, module_names, parse_policy
from fednode.admission.variables import open_value
from fednode.errors import Malformed
from fednode.graph.body import field_named
from fednode.v1 import node_pb2 as pb

MODULE_PREFIX = "module:"


def policy_values(source: str, modules: Mapping[str, bytes] | None = None) -> dict[str, object]:
    named = {MODULE_PREFIX + name: data for name, data in (modules or {}).items()}
    return {SOURCE_FIELD: source, **named}


def policy_in(body: pb.Body, compile: Compile = compile_predicate) -> Policy:
    """Raises Unavailable if the text, or a module that it names, is withheld or erased."""
    source = _value(body, SOURCE_FIELD)
    if not isinstance(source, str):
        raise Malformed("its policy has no source text")
    found = {name: _value(body, MODULE_PREFIX + name) for name in module_names(source)}
    modules = {name: data for name, data in found.items() if isinstance(data, bytes)}
    return parse_policy(source, modules, compile)


def _value(body: pb.Body, name: str) -> object:
    field = field_named(body, name)
    return None if field is None else open_value(field)
