"""Reading proposals from JSON Lines."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

from fednode.errors import FednodeError, InvalidInput, LimitExceeded
from fednode.files import decode_text, within_memory
from fednode.graph.fields.values import without_repeated_keys
from fednode.graph.limits.json_values import check_file_values
from fednode.graph.names import MAX_NAME_CHARS
from fednode.graph.proposal import MAX_PROPOSALS, MAX_REQUEST_BYTES, Proposal, with_raw_bytes
from fednode.v1 import api_pb2 as api

MAX_LINE_BYTES = MAX_REQUEST_BYTES

# Room for the framing, and for the key that a client adds.
_OVERHEAD_BYTES = 40


@dataclass
class Batch:
    """As much as fits in one request, so that a file within the limits is all or nothing."""

    source: str
    proposals: list[api.Proposal] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    size: int = 0

    def locate(self, error: FednodeError) -> FednodeError:
        if 0 < error.item <= len(self.lines):
            return error.out_of_batch().at(f"{self.source}, line {self.lines[error.item - 1]}")
        return error.at(
            f"{self.source}, line {self.lines[0]}" if len(self.lines) == 1 else self.source
        )


def read_batches(stream: BinaryIO, source: str) -> Iterator[Batch]:
    batch = Batch(source)
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES + 1), b""), 1):
        try:
            with within_memory("it"):
                proposal = _parse(line)
        except FednodeError as error:
            raise error.at(f"{source}, line {number}") from None
        if proposal is None:
            continue
        size = proposal.ByteSize() + _OVERHEAD_BYTES
        if batch.lines and (
            len(batch.lines) == MAX_PROPOSALS or batch.size + size > MAX_REQUEST_BYTES
        ):
            yield batch
            batch = Batch(source)
        batch.proposals.append(proposal)
        batch.lines.append(number)
        batch.size += size
    if batch.lines:
        yield batch


def _parse(line: bytes) -> api.Proposal | None:
    if len(line) > MAX_LINE_BYTES:
        raise LimitExceeded(f"a line may be at most {MAX_LINE_BYTES >> 20} MiB")
    text = decode_text(line, "it").strip()
    if not text:
        return None
    check_file_values(text, "a line")
    try:
        row = json.loads(text, object_pairs_hook=without_repeated_keys)
    except RecursionError:
        raise LimitExceeded("it is nested too deeply") from None
    except ValueError as error:
        raise InvalidInput(
            _fault(text, error), remedy="Write each proposal as one JSON object on one line."
        ) from None
    if isinstance(row, dict) and any(len(key) > MAX_NAME_CHARS for key in row):
        # Guessing which key was meant would take forty times its size.
        raise InvalidInput(f"a proposal has no key of more than {MAX_NAME_CHARS} characters")
    if isinstance(row, dict) and "encodings" in row:
        row["fields"] = with_raw_bytes(row.get("fields"), row.pop("encodings"))
    return Proposal.from_json(row).encode()


def _fault(text: str, error: ValueError) -> str:
    if text.startswith("["):
        return "this starts a JSON array, which is not JSON Lines"
    if "\r" in text:
        return "lines must end in LF or CRLF, and these end in CR alone"
    if isinstance(error, json.JSONDecodeError):
        return f"this is not JSON: {error.msg} at column {error.colno}"
    return f"this is not JSON: {error}"
