"""Commands."""

from fednode.cli.options import group

app = group()
