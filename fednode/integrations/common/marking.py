"""Has Pydantic write a JSON schema that marks every secret."""

from __future__ import annotations

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue


class Marking(GenerateJsonSchema):
    """Pydantic marks a `SecretStr`, but neither a `Secret[...]` nor an excluded field."""

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        described = super().generate_inner(schema)
        serializer = schema.get("serialization", {}).get("function")
        is_secret = getattr(serializer, "__name__", "") == "_serialize_secret"
        if is_secret or schema.get("serialization_exclude"):
            return {**described, "writeOnly": True}
        return described
