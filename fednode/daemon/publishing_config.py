"""The settings for: Publishing checkpoints and tiles outside the federation."""

import msgspec


class PublishConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


TEMPLATE = ""
