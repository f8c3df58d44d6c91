"""The command that destroys what nobody may see again."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fednode.cli.options import HERE, Directory, Json, TokenFile, group, reach
from fednode.cli.output import EXIT_INSUFFICIENT, answer, count, warn
from fednode.cli.progress import progress
from fednode.errors import InvalidInput

if TYPE_CHECKING:
    from fednode.sdk.client.erasure import Erasure, Place

app = group()

_WHERE = {
    "field": "the field {field}",
    "sent": "the field {field}, sent to {partition}. Only {partition} can erase its copy",
    "own-event": "the field {field} of a policy or another own event, which cannot be erased",
    "header": "its header or a field's name, which cannot be erased",
    "key": "its key, which cannot be erased",
    "damaged": "its fields are damaged, so they could not be searched",
}


@app.command(epilog="Example: fednode erase bank.example/payments/run-42 --field account -C bank")
def erase(
    target: Annotated[
        str, typer.Argument(metavar="REF|LINEAGE", help="A node, or every node under a lineage.")
    ],
    field: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="The field to erase. Repeats.")
    ] = None,
    all_fields: Annotated[bool, typer.Option("--all-fields", help="Erase every field.")] = False,
    with_copies: Annotated[
        bool, typer.Option("--with-copies", help="Also erase each field that holds the value.")
    ] = False,
    preview: Annotated[
        bool, typer.Option("--preview", help="Show what would go, and change nothing.")
    ] = False,
    yes: Annotated[
        bool, typer.Option("--yes", help="Erase copies, or in several runs, without asking.")
    ] = False,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Destroy a value and its salt, for good. Exits 3 while a known copy remains."""

    def confirm(listed: Erasure) -> bool:
        working.close()
        _ask(listed, as_json)
        working.enter_context(progress("Erasing"))
        return True

    with reach(directory, token) as peer, ExitStack() as working:
        working.enter_context(progress("Searching" if preview else "Erasing"))
        result = peer.erase(
            target,
            field or (),
            all_fields=all_fields,
            with_copies=with_copies,
            preview=preview,
            confirm=None if yes else confirm,
        )
    answer(as_json, _json(result, preview), *_lines(result, preview))
    if not result.complete:
        sys.exit(EXIT_INSUFFICIENT)


def _ask(listed: Erasure, as_json: bool) -> None:
    """Returns only on a yes."""
    runs = len({one.run for one in listed.erased})
    what = f"{count(len(listed.erased), 'field')} in {count(runs, 'run')}"
    if sys.stdin is None or not sys.stdin.isatty():
        answer(as_json, _json(listed, True), *_lines(listed, True))
        raise InvalidInput(
            f"erasing {what} needs a confirmation, so nothing was erased",
            remedy="Check the list, then run the same command with --yes.",
        )
    for line in _lines(listed, True):
        warn(line)
    print(f"Erase {what}, for good? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise InvalidInput("nothing was erased", remedy="Answer y to erase what is listed.")


def _rows(result: Erasure) -> list[dict[str, Any]]:
    records = {node.parents[0]: node.ref for node in result.records}
    fields = defaultdict(set)
    for one in result.erased:
        fields[one.ref, one.span, one.run].add(one.field)
    return [
        {"ref": ref, "span": span, "run": run, "fields": sorted(names), "record": records.get(ref)}
        for (ref, span, run), names in fields.items()
    ]


def _json(result: Erasure, preview: bool) -> dict[str, Any]:
    rows = _rows(result)
    return {
        # A span has no ref, which readers of `erased` count on.
        "erased": [row for row in rows if row["ref"]],
        "erased_spans": [row for row in rows if not row["ref"]],
        "still_held": result.still_held,
        "remaining": [asdict(one) for one in result.remaining],
        "unsought": result.unsought,
        "confined_to": result.confined_to,
        "complete": result.complete,
        "preview": preview,
    }


def _lines(result: Erasure, preview: bool) -> Iterator[str]:
    for row in _rows(result):
        holder = _holder(row["ref"], row["span"], row["run"])
        yield f"{'Would erase' if preview else 'Erased'} {', '.join(row['fields'])} of {holder}"
    if not result.erased:
        yield "Nothing was left to erase."
    if result.remaining:
        places = count(len(result.remaining), "place")
        yield f"Copies {'would remain' if preview else 'remain'} in {places}:"
        yield from map(_remaining_line, result.remaining)
    if any(one.where == "field" for one in result.remaining):
        yield "To erase the fields among them too, run the command with --with-copies."
    if result.unsought:
        yield f"Too short to search for, so copies may remain: {', '.join(result.unsought)}."
    if result.confined_to:
        yield (
            f"This token sees only {result.confined_to}, so copies may remain outside it. "
            "An operator of the whole partition can list them with the same command."
        )


def _remaining_line(one: Place) -> str:
    where = _WHERE.get(one.where, "{where} {field}").format(**asdict(one))
    return f"  {_holder(one.ref, one.span, one.run)}: {where}"


def _holder(ref: str, span: str, run: str) -> str:
    return f"{ref or f'the waiting span {span}'} in {run}"
