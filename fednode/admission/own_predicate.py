"""The predicate that a step brings with it. Its text is a field, and never enters the header."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from fednode.admission.case import PREDICATE_FIELD, Case
from fednode.admission.engines.base import (
    SHADOWABLE,
    BadPredicate,
    MissingEngine,
    Predicate,
    Reads,
    Verdict,
)
from fednode.admission.engines.cel import extensions
from fednode.admission.engines.languages import CEL, DATALOG, Compile
from fednode.admission.missing_inputs import Needs, Unavailable
from fednode.admission.variables import open_value
from fednode.graph.body import field_named
from fednode.graph.kinds import ABSENT, ERROR

# A module is code, which only the policy's owner may supply.
OWN_LANGUAGES = (CEL, DATALOG)

_NOTHING = Reads(frozenset(), frozenset(), frozenset())


@dataclass(frozen=True)
class _Unusable:
    verdict: Verdict
    engine: str = ""
    reads: Reads = _NOTHING

    def evaluate(self, variables: Mapping[str, object]) -> Verdict:
        return self.verdict


def own_predicate(case: Case) -> Predicate:
    """For a step whose core names a language. One that cannot be used never holds."""
    if case.core.predicate not in OWN_LANGUAGES:
        # A later release may take more, so a verifier must not call its admission false.
        return _unusable(ABSENT, f"its language must be {' or '.join(OWN_LANGUAGES)}")
    field = None if case.body is None else field_named(case.body, PREDICATE_FIELD)
    if case.body is None or (field is not None and field.commitment):
        raise Unavailable("the step's own predicate is not open", Needs.OWN_TEXT, PREDICATE_FIELD)
    source = None if field is None else open_value(field)
    if not isinstance(source, str):
        return _unusable(ERROR, "it has no source text")
    try:
        predicate = _compiled(case.compile, case.core.predicate, source)
    except MissingEngine as error:
        return _unusable(ABSENT, str(error))
    except BadPredicate as error:
        return _unusable(ERROR, f"line {error.line} does not compile: {error}")
    # With `totals`, a caller could find out a sum that it may not read.
    if read := predicate.reads.variables.intersection(SHADOWABLE):
        return _unusable(ERROR, f"only a policy can read `{min(read)}`")
    if _predates_extensions(case) and extensions.VERSION in predicate.engine:
        return _unusable(ERROR, "CEL had no extensions when it was judged")
    return predicate


def _predates_extensions(case: Case) -> bool:
    """A step's own predicate always runs, so a recorded decision names any that it could use."""
    engines = case.core.decision.engines
    return case.core.HasField("decision") and not any(
        extensions.VERSION in engine for engine in engines
    )


@lru_cache(maxsize=256)
def _compiled(compile: Compile, language: str, source: str) -> Predicate:
    return compile(language, source.encode(errors="surrogatepass"))


def _unusable(cause: str, detail: str) -> Predicate:
    return _Unusable(Verdict(False, cause, f"the step's own predicate: {detail}"))
