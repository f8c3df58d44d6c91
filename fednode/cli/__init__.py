"""The command line: parse, call, print. Commands import what they need as they run."""
