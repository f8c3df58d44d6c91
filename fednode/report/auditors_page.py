"""The auditor's page for one verification, with the command that repeats it."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence

from fednode.proof.verification_report import Report
from fednode.report.page.render import Expectations, render


def verify_command(
    bundle: str, trust: str, required: Expectations, options: Sequence[str] = ()
) -> str:
    words = ["fednode", "verify", bundle, "--trust", trust, *options]
    return shlex.join([*words, *(word for pair in required for word in pair)])


def page_of(
    found: Report,
    bundle: str,
    trust: str,
    required: Expectations,
    digests: Mapping[str, str],
    options: Sequence[str] = (),
) -> bytes:
    """The page gets passed on, so name the files without their directories."""
    command, strict = verify_command(bundle, trust, required, options), "--strict" in options
    return render(found, command=command, expect=required, strict=strict, digests=digests)
