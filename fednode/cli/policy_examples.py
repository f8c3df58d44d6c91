"""What `policy test --examples` prints."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path

from fednode.cli.output import EXIT_INVALID, count, emit, say, warn
from fednode.peer.policy_examples.reading import ADMITTED, NAME
from fednode.peer.policy_examples.running import Tried


def show_tried(tried: Sequence[Tried], file: Path, as_json: bool) -> int:
    """Returns the code to exit with."""
    failed = [one for one in tried if not one.is_as_expected]
    for example, got in failed:
        title = example.subject if example.action == NAME else f"{example.action} {example.subject}"
        if as_json:
            rules = None if example.rules is None else sorted(example.rules)
            expected = {"expected": example.expect, "expected_rules": rules}
            emit({"line": example.line, "step": title, **expected, **got._asdict()})
        else:
            say(
                f"{file}: line {example.line}: {title}: expected "
                f"{_verdict(example.expect, example.rules)}, "
                f"got {_verdict(got.verdict, got.rules or None)}. {got.why}".rstrip()
            )
    (warn if as_json else say)(f"Of {count(len(tried), 'example')}, {len(failed):,} failed.")
    return EXIT_INVALID if failed else 0


def _verdict(verdict: str, rules: Collection[str] | None) -> str:
    if rules is None:
        return verdict
    link = "with a warning by" if verdict == ADMITTED else "by"
    return f"{verdict} {link} {', '.join(sorted(rules)) or 'no rule'}"
