"""The predicate languages of this release. Each compiler imports its engine when first called."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from fednode.admission import cel
from fednode.admission.engine import Predicate

DEFAULT_LANGUAGE = cel.LANGUAGE

COMPILERS: Mapping[str, Callable[[str], Predicate]] = {cel.LANGUAGE: cel.compile_cel}
