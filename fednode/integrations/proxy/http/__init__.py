"""The proxy over streamable HTTP."""
