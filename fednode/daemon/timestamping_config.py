"""The settings for: Getting RFC 3161 timestamps for anchors."""

import msgspec


class TimestampsConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


TEMPLATE = ""
