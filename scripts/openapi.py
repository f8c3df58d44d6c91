"""Writes the JSON API's OpenAPI document into the docs. Run `make docs`."""

from __future__ import annotations

import json
from pathlib import Path

from fednode.web.json_api.openapi import document

FILE = Path(__file__).parent.parent / "docs/reference/openapi.json"

if __name__ == "__main__":
    FILE.write_text(json.dumps(document(), indent=1) + "\n", encoding="utf-8")
