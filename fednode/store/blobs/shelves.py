"""A store's two shelves: the folder or bucket for large bodies, and the one for cold packs."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fednode.errors import Damaged, ObjectsAway
from fednode.store.blobs.locations import bodies_at, is_in_s3
from fednode.store.blobs.objects import Objects
from fednode.store.schema import SHELF, STORE_ID, Meta
from fednode.store.tables.extents import BODIES, PACKS, top_of

OBJECTS_FOLDER = "objects"
COLD_FOLDER = "cold"

_NAME = re.compile(f"({BODIES}[0-9a-f]{{2}}/|{PACKS})[0-9a-f]+")


@dataclass
class Shelves:
    """Contacts nothing until a body is needed. An empty location is the default folder."""

    base: Path
    objects: str = ""
    cold: str = ""

    def of(self, name: str) -> Objects:
        if not _NAME.fullmatch(name):
            raise Damaged(f"{name!r:.200} is not the name of an object")
        return self.at(top_of(name))

    def at(self, top: str) -> Objects:
        return self._cold if top == PACKS else self._objects

    def mark(self, top: str, store: str | None) -> None:
        self.at(top).put(_marker(top, store), b"")

    def check_marked(self, top: str, store: str | None) -> None:
        """An empty mount point or a wrong bucket must not pass for the place that was used."""
        shelf, marker = self.at(top), _marker(top, store)
        if shelf.get(marker) is None:
            raise ObjectsAway(f"{shelf.location} is out of reach, or has lost {marker}")

    def check_reached(self, top: str, meta: Meta) -> None:
        """As `check_marked`, if anything was ever put there."""
        if meta.get(SHELF + top):
            self.check_marked(top, meta.get(STORE_ID))

    def is_local(self, top: str) -> bool:
        """It lies by the peer's directory, so a copy of that directory has another."""
        location = self.cold if top == PACKS else self.objects
        return not (is_in_s3(location) or os.path.isabs(location))

    @cached_property
    def _objects(self) -> Objects:
        return bodies_at(self.objects or OBJECTS_FOLDER, self.base, BODIES)

    @cached_property
    def _cold(self) -> Objects:
        return bodies_at(self.cold or COLD_FOLDER, self.base, PACKS)


def _marker(top: str, store: str | None) -> str:
    return f"{top}store-{store}"
