"""The settings for: Serving as a witness over HTTP."""

import msgspec


class WitnessConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


TEMPLATE = ""
