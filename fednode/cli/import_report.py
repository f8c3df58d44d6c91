"""What `fednode import` says of traces: while it runs, if it stops, and at its end."""

from __future__ import annotations

import shlex
import signal
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fednode.cli.output import count, warn
from fednode.cli.progress import progress
from fednode.integrations.otlp.import_summary import ImportSummary
from fednode.integrations.otlp.importing import READING, STORING, Progress

# `--json` has them all.
_MOST_NAMES = 12


@contextmanager
def watched() -> Iterator[Progress]:
    stored = to_store = 0

    def tell(stage: str, done: int, total: int) -> None:
        nonlocal stored, to_store
        show(f"{stage}: {100 * done // max(total, 1)}%")
        if stage == STORING:
            stored, to_store = done, total

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with progress(READING) as show:
            yield tell
    except BaseException as stop:
        if stored or (to_store and isinstance(stop, KeyboardInterrupt)):
            warn(
                f"The import stopped with at least {stored:,} of {count(to_store, 'new node')} "
                "stored. Run the same command again to finish it."
            )
        raise
    finally:
        signal.signal(signal.SIGTERM, before)


def drawing_command(
    runs: Sequence[str], lineage: str, directory: Path, token: Path | None
) -> str | None:
    if not runs:
        return None
    peer = ("-C", directory) if token is None else ("--token", token)
    return shlex.join(["fednode", "show", runs[0] if len(runs) == 1 else lineage, *map(str, peer)])


def summary_lines(summary: ImportSummary, draw: str | None) -> Iterator[str]:
    if summary.spans:
        yield (
            f"The file has {count(len(summary.runs), 'run')}, {count(summary.prompts, 'prompt')}, "
            f"{count(summary.tools.total(), 'tool call')} and "
            f"{count(summary.failed.total(), 'failure')}, in {count(summary.spans, 'span')}."
        )
    for title, names in (("tools", summary.tools), ("failed", summary.failed)):
        if names:
            yield f"  {title}: {_listed(names)}"
    for what, number in {
        "tool calls that only the messages show": summary.calls_from_messages,
        "log records that joined their spans": summary.records_joined,
        "log records that became children of stored spans": summary.records_as_children,
        "spans that were already stored": summary.already_stored,
        "spans that have erased fields, and stay as they are": summary.erased,
        "spans that an earlier mapping stored, and that stay as they are": summary.earlier_mapping,
    }.items():
        if number:
            yield f"  {what}: {number:,}"
    for what, number in summary.skipped.most_common():
        yield f"  skipped {what}: {number:,}"
    if summary.records_as_children:
        yield (
            "A log record that is imported after its span is no part of its messages, so tool "
            "calls and edges may be missing. Join the files of spans and logs, and import that "
            "under a new lineage."
        )
    if summary.earlier_mapping:
        yield "To get the new mapping, import the file under a new lineage."
    if draw:
        yield f"Draw {'it' if len(summary.runs) == 1 else 'them'} with: {draw}"


def _listed(names: Counter[str]) -> str:
    shown = [f"{name} ({times:,})" for name, times in names.most_common(_MOST_NAMES)]
    more = len(names) - len(shown)
    return ", ".join(shown) + (f", and {more:,} more" if more else "")
