"""The `[publish]` table of fednode.toml: where checkpoints and tiles go."""

import msgspec

from fednode.errors import FednodeError
from fednode.store.objects import check_location


class PublishConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    to: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for location in self.to:
            try:
                check_location(location, writing=True)
            except FednodeError as error:
                raise error.at("publish.to") from None


TEMPLATE = """
# Where each anchor is published, with the log's tiles: directories, as paths from this one, and
# s3://BUCKET/PREFIX. S3 takes its key, region and endpoint from the AWS_* variables.
# [publish]
# to = ["public"]
"""
