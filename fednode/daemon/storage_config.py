"""The `[storage]` table of fednode.toml: where bodies lie when they are not in the database."""

from __future__ import annotations

import msgspec

from fednode.errors import FednodeError, InvalidInput
from fednode.store.objects import check_location

_LEAST_THRESHOLD = 1024


class StorageConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    objects: str = ""
    object_threshold: int = 256 * 1024
    cold: str = ""

    def __post_init__(self) -> None:
        for key in ("objects", "cold"):
            if location := getattr(self, key):
                try:
                    check_location(location, writing=True)
                except FednodeError as error:
                    raise error.at(f"storage.{key}") from None
        if self.object_threshold < _LEAST_THRESHOLD:
            raise InvalidInput(f"storage.object_threshold is at least {_LEAST_THRESHOLD:,} bytes")


TEMPLATE = """
# Where large bodies go, and where `fednode compact` puts old ones: a folder, or s3://BUCKET/PREFIX.
# With SQLite the defaults are the folders `objects` and `cold`. With PostgreSQL there are none.
# [storage]
# objects = "s3://bank-evidence/objects"
# object_threshold = 262144
# cold = "s3://bank-evidence/cold"
"""
