"""The command line: parse, call, print. The commands are in `commands/`; the rest is shared."""
