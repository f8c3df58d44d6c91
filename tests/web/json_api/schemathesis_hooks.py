"""Gives two in three generated requests a real lineage or ref, so that they reach the log."""

import json
import os
import zlib

import schemathesis

REAL = json.loads(os.environ["REAL_VALUES"])


@schemathesis.hook
def before_call(_context, case, _kwargs):
    for given in (case.body, case.query, case.path_parameters):
        for name in REAL.keys() & given.keys() if isinstance(given, dict) else ():
            text = given[name]
            if isinstance(text, str) and 0 < len(text) < 100:
                number = zlib.crc32(repr(given).encode(errors="replace"))
                given[name] = text if number % 3 == 0 else REAL[name][number % len(REAL[name])]
    if isinstance(case.body, dict) and case.body.get("step") in REAL["step"]:
        # An outcome names its step in one way.
        case.body |= {name: None for name in ("lineage", "key") if case.body.get(name)}
    # A refusal that nobody answers would be waited for.
    if isinstance(wait := (case.query or {}).get("wait"), int | float) and 1 < wait <= 30:
        case.query["wait"] = 0
